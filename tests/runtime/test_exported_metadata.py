"""What ONNX and .tflite files say of themselves, and endings that rank the scores."""

import io
import zipfile
from pathlib import Path

import flatbuffers
import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema
from onnx import helper, numpy_helper
from PIL import Image
from support import BOTH, FORMS, by_index

import cnnviz
from cnnviz_cli.runtime.tflite.metadata import read_metadata

COLOUR = (255, 51, 0)
BODY = "c = Conv(x, eye)  g = GlobalAveragePool(c)  f = Flatten(g)  p = Softmax(f)"
NAMES = ["cat", "dog, big", "fox"]


def softmax(values):
    return np.exp(values) / np.exp(values).sum()


def saved(ending="y = Identity(p)", gives="float[1,3] y", takes="[1,3,8,8]", **said):
    """Each class's logit is the mean of one of the input's channels."""
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : 3]> '
        f"m (float{takes} x) => ({gives}) <int64[1] k = {{2}}> {{ {BODY} {ending} }}"
    )
    eye = np.eye(3, dtype=np.float32)[..., None, None]
    model.graph.initializer.append(numpy_helper.from_array(eye, "eye"))
    helper.set_model_props(model, said)
    onnx.save(model, "m.onnx")
    Image.new("RGB", (8, 8), COLOUR).save("a.png")
    return model


@pytest.mark.parametrize(
    ("pixel_range", "options", "fed"),
    [
        ("Normalized_0_1", [], [0, 0.2, 1]),
        ("normalized_1_1", [], [-1, -0.6, 1]),
        ("NominalRange_0_255", ["--preprocess", "unit"], [0, 0.2, 1]),
        ("Normalized_0_1", ["--loader", "opencv"], [0, 0.2, 1]),
    ],
)
def test_onnx_scaling_and_colour_order(records, pixel_range, options, fed):
    saved(**{"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": pixel_range})
    (record,) = records("predict", "a.png", "-m", "m.onnx", *options)
    np.testing.assert_allclose(by_index(record), softmax(fed), atol=1e-5)


@pytest.mark.parametrize(
    ("said", "labels"),
    [
        ({"names": "{0: 'cat', 1: 'dog, big', 2: 'fox'}"}, NAMES),
        ({"class_names": '["cat", "dog, big", "fox"]'}, NAMES),
        ({"labels": "a, b, c"}, ["a", "b", "c"]),
        ({"names": "['stale', 'pair']", "author": "a, b, c"}, ["class 0", "class 1", "class 2"]),
    ],
)
def test_onnx_labels(said, labels):
    saved(**said)
    assert list(cnnviz.load("m.onnx").labels) == labels


@pytest.mark.parametrize(
    ("ending", "gives", "label"),
    [
        ("y = ArgMax<axis=1>(p)", "int64[1,1] y", "class 0"),
        ("v, i = TopK(p, k)  y = Softmax(v)", "float[1,2] y, int64[1,2] i", "class 0"),
        ("i = ArgMax<axis=1>(p)  y = Gather<axis=1>(p, i)", "float[1,1,1] y", "class 0"),
        (
            'y = ai.onnx.ml.ZipMap<classlabels_strings=["cat", "dog", "fox"]>(p)'
            "  i = ArgMax<axis=1>(p)",
            "int64[1,1] i, seq(map(string, float)) y",
            "cat",
        ),
    ],
)
def test_the_scores_before_a_ranking_are_explained(ending, gives, label):
    saved(ending, gives)
    lens = cnnviz.load("m.onnx", preprocess="unit")
    found = lens.predict("a.png")
    np.testing.assert_allclose([said.probability for said in found], softmax([1, 0.2, 0]), 1e-5)
    assert (found[0].label, lens.gradcam("a.png").empty) == (label, False)


@pytest.mark.parametrize("indices", [[0, 4, 8], [[0, 0, 0, 0], [1, 1, 0, 0], [2, 2, 0, 0]]])
def test_sparse_weights(records, indices):
    model = saved()
    model.graph.initializer.pop()
    values = numpy_helper.from_array(np.float32([1, 2, 3]), "eye")
    places = numpy_helper.from_array(np.array(indices))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [3, 3, 1, 1]))
    onnx.save(model, "m.onnx")
    (record,) = records("predict", "a.png", "-m", "m.onnx", "--preprocess", "unit")
    np.testing.assert_allclose(by_index(record), softmax([1, 0.4, 0]), atol=1e-5)


@pytest.mark.parametrize(
    ("takes", "words"),
    [("[1,3,1,500]", "one-dimensional signal"), ("[1,3,60000,60000]", "60000×60000")],
)
def test_inputs_that_are_no_pictures(cli, takes, words):
    saved(takes=takes)
    assert cli("predict", "a.png", "-m", "m.onnx", "--preprocess", "unit").refused(words)


def test_the_leads_of_a_signal_are_no_grey_picture(cli):
    model = saved(takes="[1,12,500]")
    model.graph.initializer[-1].CopyFrom(numpy_helper.from_array(np.ones((3, 12, 5), "f"), "eye"))
    onnx.save(model, "m.onnx")
    assert cli("predict", "a.png", "-m", "m.onnx").refused("one-dimensional signal")


def tflite_metadata(mean, std, labels_file):
    """By the field numbers of LiteRT's metadata schema."""
    builder = flatbuffers.Builder()

    def table(offsets, **bytes_):
        builder.StartObject(8)
        for field, offset in offsets.items():
            builder.PrependUOffsetTRelativeSlot(field, offset, 0)
        for field, value in bytes_.items():
            builder.PrependUint8Slot(int(field[1:]), value, 0)
        return builder.EndObject()

    def vector(offset):
        builder.StartVector(4, 1, 4)
        builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    numbers = [builder.CreateNumpyVector(np.float32([value])) for value in (mean, std)]
    given = table({4: vector(table({1: table(dict(enumerate(numbers)))}, f0=1))})
    made = table({6: vector(table({0: builder.CreateString(labels_file)}, f2=2))})
    builder.Finish(table({3: vector(table({2: vector(given), 3: vector(made)}))}), b"M001")
    return np.frombuffer(builder.Output(), np.uint8)


def test_tflite_labels_and_scaling():
    model = schema.ModelT.InitFromPackedBuf((FORMS / "quantised.tflite").read_bytes())
    model.buffers.append(schema.BufferT(tflite_metadata(0, 255, "en.txt")))
    model.metadata = [schema.MetadataT(b"TFLITE_METADATA", len(model.buffers) - 1)]
    builder, packed = flatbuffers.Builder(), io.BytesIO()
    builder.Finish(model.Pack(builder), b"TFL3")
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("labels_fr.txt", "plat\ndroit\n")
        archive.writestr("en.txt", "10 flat\r\n0 upright\r\n")
    Path("m.tflite").write_bytes(builder.Output() + packed.getvalue())
    lens = cnnviz.load("m.tflite")
    assert lens.labels == ("10 flat", "0 upright")
    told = cnnviz.load(FORMS / "quantised.tflite", preprocess="unit")
    assert [said.logit for said in lens.predict(BOTH)] == [x.logit for x in told.predict(BOTH)]


def test_a_dictionary_in_a_tflite_file_gives_names_and_settings():
    settings = {"task": "pose", "imgsz": [96, 128], "kpt_shape": [17, 3], "names": {0: "person"}}
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("temp_meta.txt", str(settings))
    found = read_metadata(content.getvalue(), None, False)
    assert found.label_lists == (("person",),)
    assert (found.task, found.size, found.keypoint_fields) == ("pose", (128, 96), 51)
