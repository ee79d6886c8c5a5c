"""Tiny ONNX models that go by colour, and plain pictures for them. Neither needs compiling."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

COLOURS = {"cat": (220, 30, 30), "dog": (30, 220, 30), "fox": (30, 30, 220)}
NAMES = list(COLOURS)
OPTIONS = ["--preprocess", "unit", "--labels", "labels.txt"]


def model(path, weights=None, activation="Softmax", side=32, where=1.0, bias=0.0):
    """The logits are `weights` (3 × classes) times the mean colour, weighted by `where`."""
    weights = 20 * np.eye(3) if weights is None else np.asarray(weights)
    where = np.asarray(where) / np.mean(where)
    constants = {
        "kernel": np.eye(3)[..., None, None],
        "where": where,
        "weights": weights,
        "bias": bias,
    }
    nodes = [
        helper.make_node("Conv", ["image", "kernel"], ["features"]),
        helper.make_node("Mul", ["features", "where"], ["weighted"]),
        helper.make_node("GlobalAveragePool", ["weighted"], ["pooled"]),
        helper.make_node("Flatten", ["pooled"], ["colour"]),
        helper.make_node("MatMul", ["colour", "weights"], ["product"]),
        helper.make_node("Add", ["product", "bias"], ["logits"]),
        helper.make_node(activation, ["logits"], ["out"]),
    ]
    graph = helper.make_graph(
        nodes,
        "colours",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["n", 3, side, side])],
        [helper.make_tensor_value_info("out", TensorProto.FLOAT, ["n", weights.shape[1]])],
        [numpy_helper.from_array(np.array(v, np.float32), name) for name, v in constants.items()],
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path
    )
    Path("labels.txt").write_text("\n".join(NAMES[: weights.shape[1]]))
    return ["-m", path, *OPTIONS]


def segmenter(path, weights, activation="Softmax", side=32, bias=0.0):
    """Each pixel's logits are `weights` (3 × classes) times its colour."""
    kernel = np.transpose(weights)[..., None, None]
    constants = {"same": np.eye(3)[..., None, None], "kernel": kernel}
    constants["bias"] = np.broadcast_to(bias, len(kernel))
    axis = {"axis": 1} if activation == "Softmax" else {}
    nodes = [
        helper.make_node("Conv", ["image", "same"], ["features"]),
        helper.make_node("Conv", ["features", "kernel", "bias"], ["logits"]),
        helper.make_node(activation, ["logits"], ["out"], **axis),
    ]
    graph = helper.make_graph(
        nodes,
        "pixels",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, side, side])],
        [helper.make_tensor_value_info("out", TensorProto.FLOAT, [1, len(kernel), side, side])],
        [numpy_helper.from_array(np.array(v, np.float32), name) for name, v in constants.items()],
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path
    )
    return ["-m", path, "--preprocess", "unit"]


def picture(colour, seed, side=32):
    noise = np.random.default_rng(seed).normal(0, 8, (side, side, 3))
    return np.clip(noise + COLOURS.get(colour, colour), 0, 255).astype(np.uint8)


def save(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.uint8(pixels)).save(path)


def folder(path, colour, count, start=0):
    for number in range(start, start + count):
        save(f"{path}/{number}.png", picture(colour, [number, *str(path).encode()]))


def folders(root="val", count=10):
    for name in NAMES:
        folder(f"{root}/{name}", name, count)
