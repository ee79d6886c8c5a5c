"""Small volumes and clips with one bright block, and an ONNX model that finds it."""

from pathlib import Path

import av
import nibabel
import numpy as np
import onnx
import pydicom
from onnx import TensorProto, helper, numpy_helper
from pydicom import uid

SHAPE = (12, 16, 20)
BLOCK = np.s_[2:4, 10:14, 4:8]
OPTIONS = ["--preprocess", "unit", "--labels", "labels.txt"]


def volume(has_block=True, seed=0, shape=SHAPE, block=BLOCK):
    values = np.random.default_rng(seed).integers(0, 60, shape, np.uint8)
    if has_block:
        values[block] = 250
    return values


def holds(block, point):
    return all(part.start <= at < part.stop for part, at in zip(block, point, strict=True))


def model(path="blocks.onnx", shape=SHAPE, channels=1, gain=2000.0):
    """Class 1's logit is `gain` × the mean of relu(pooled brightness − 0.5). Class 0's is 1."""
    rank = len(shape)
    arrays = {
        "kernel": np.full((1, channels, *[1] * rank), 1 / channels),
        "bias": [-0.5],
        "weights": [[0, gain]],
        "offsets": [1, 0],
    }
    nodes = [
        helper.make_node(
            "AveragePool", ["x"], ["p"], "pool", kernel_shape=[2] * rank, strides=[2] * rank
        ),
        helper.make_node("Conv", ["p", "kernel", "bias"], ["c"], "conv"),
        helper.make_node("Relu", ["c"], ["r"], "features"),
        helper.make_node("GlobalAveragePool", ["r"], ["g"], "mean"),
        helper.make_node("Flatten", ["g"], ["f"], "flat"),
        helper.make_node("Gemm", ["f", "weights", "offsets"], ["l"], "dense"),
        helper.make_node("Softmax", ["l"], ["y"], "softmax"),
    ]
    return _saved(path, nodes, arrays, [1, channels, *shape], [1, 2])


def _saved(path, nodes, arrays, given, made):
    graph = helper.make_graph(
        nodes,
        "blocks",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, given)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, made)],
        [numpy_helper.from_array(np.array(x, np.float32), name) for name, x in arrays.items()],
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path
    )
    Path("labels.txt").write_text("clear\nblock\n")
    return ["-m", path, *OPTIONS]


def segmenter(path="voxels.onnx"):
    """Calls each voxel that is brighter than a half a block."""
    arrays = {
        "kernel": np.reshape([0, 50], (2, 1, 1, 1, 1)),
        "bias": [25, 0],
        "one": np.ones([1] * 5),
    }
    nodes = [
        helper.make_node("Conv", ["x", "one"], ["f"], "features"),
        helper.make_node("Conv", ["f", "kernel", "bias"], ["l"], "scores"),
        helper.make_node("Softmax", ["l"], ["y"], "softmax", axis=1),
    ]
    return _saved(path, nodes, arrays, [1, 1, *SHAPE], [1, 2, *SHAPE])


def logit(fed, gain=2000.0):
    """Class 1's logit by hand, for values from 0 to 1 with the channels last."""
    halves = [n for side in fed.shape[:-1] for n in (side // 2, 2)]
    pooled = fed.mean(-1).reshape(halves).mean(tuple(range(1, len(halves), 2)))
    return gain * np.maximum(pooled - 0.5, 0).mean()


def nifti(path, values, affine=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(values, np.eye(4) if affine is None else affine), path)
    return path


def series(folder, values, heights=None):
    """A CT series of axial slices, whose files' names are in no useful order."""
    Path(folder).mkdir(parents=True)
    series_id, names = uid.generate_uid(), np.random.default_rng(0).permutation(len(values))
    for number, (name, plane) in enumerate(zip(names, values, strict=True)):
        dataset = pydicom.Dataset()
        dataset.SOPClassUID, dataset.SeriesInstanceUID = uid.CTImageStorage, series_id
        dataset.set_pixel_data(plane.astype(np.uint16) + 1000, "MONOCHROME2", 16)
        dataset.RescaleSlope, dataset.RescaleIntercept = 1, -1000
        dataset.PatientName, dataset.InstanceNumber = "Secret^Name", len(values) - number
        dataset.PixelSpacing, dataset.ImageOrientationPatient = [0.5, 0.75], [1, 0, 0, 0, 1, 0]
        dataset.ImagePositionPatient = [10, 20, heights[number] if heights else 30 + 3 * number]
        dataset.save_as(f"{folder}/I{name}", enforce_file_format=True)
    return [Path(f"{folder}/I{name}") for name in names]


def frames(count=24, bright=range(8, 10), size=(32, 48)):
    """Frames whose grey is their number, of which some have a white block at x 8–16, y 16–24."""
    values = np.broadcast_to(
        np.arange(count, dtype=np.uint8)[:, None, None, None], (count, *size, 3)
    ).copy()
    values[list(bright), 16:24, 8:16] = 255
    return values


def video(path, values, codec="libx264", rotation=0, options=None):
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(
            codec, 10, {"g": "6", "crf": "4"} if codec == "libx264" else {}
        )
        stream.codec_context.height, stream.codec_context.width = values.shape[1:3]
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in values:
            container.mux(
                stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24"))
            )
        container.mux(stream.encode())
    return path
