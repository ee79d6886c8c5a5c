""".tflite files as the converter writes them, against the interpreter's own numbers."""

from functools import cache
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from support import (
    BOTH,
    FORMS,
    HORIZONTAL,
    PATCHES,
    VERTICAL,
    by_index,
    dense,
    imported_by,
    inside,
    pixels,
)

UNIT = ["--preprocess", "unit"]


@cache
def converted(integers=None, white=1.0, batch=None, side=96, first=False, halves=False):
    """The striped model, for pixels that run up to `white`, with a crop after its last map."""
    trained = keras.models.load_model(FORMS / "bare_box.keras")
    image = keras.Input((3, side, side) if first else (side, side, 3), batch)
    x = (keras.layers.Permute((2, 3, 1))(image) if first else image) * (255 / white)
    for layer in trained.layers[1 : trained.layers.index(trained.get_layer("features")) + 1]:
        x = layer(x)
    x = keras.layers.GlobalAveragePooling2D(keepdims=True)(
        keras.layers.Cropping2D(((2, 0), (1, 0)))(x)
    )
    head = dense(20.0 * (2 * np.eye(2) - 1), np.zeros(2), "softmax")
    model = keras.Model(image, head(keras.layers.Flatten()(x)))
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    if integers or halves:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if halves:
        converter.target_spec.supported_types = [tf.float16]
    if integers:
        pictures = [np.float32(pixels(path)) for path in (BOTH, HORIZONTAL, VERTICAL)]
        pictures[0][0, :2] = [[0], [255]]
        converter.representative_dataset = lambda: ([one[None] * white / 255] for one in pictures)
        converter.inference_input_type = converter.inference_output_type = integers
    return converter.convert()


def own_output(content, white):
    interpreter = Interpreter(model_content=content)
    (given,), (output,) = interpreter.get_input_details(), interpreter.get_output_details()
    image = pixels(HORIZONTAL) * (white / 255)
    image = image.transpose(2, 0, 1) if given["shape"][1] == 3 else image
    scale, zero = given["quantization"]
    batch = np.array([np.rint(image / scale) + zero if scale else image] * given["shape"][0])
    interpreter.resize_tensor_input(given["index"], batch.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(given["index"], batch.astype(given["dtype"]))
    interpreter.invoke()
    scale, zero = output["quantization"]
    return (interpreter.get_tensor(output["index"])[0].astype(float) - zero) * (scale or 1)


KINDS = {
    "channels first, in halves, four at once": ({"first": True, "halves": True, "batch": 4}, UNIT),
    "any size": ({"side": None}, [*UNIT, "--input-size", 96]),
    "int8 for 0-1": ({"integers": tf.int8}, UNIT),
    "int8 fed its levels": ({"integers": tf.int8}, ["--preprocess", "raw"]),
    "uint8 for pixels": ({"integers": tf.uint8, "white": 255.0}, []),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_gives_its_own_numbers_and_its_patches(records, kind):
    how, options = KINDS[kind]
    Path("m.tflite").write_bytes(converted(**how))
    options = ["-m", "m.tflite", *options]
    own = own_output(converted(**how), how.get("white", 1))
    assert own[0] > 0.9
    (record,) = records("predict", HORIZONTAL, *options)
    assert by_index(record) == pytest.approx(own, abs=1 / 256 if "integers" in how else 1e-5)
    found = records("gradcam", BOTH, *options, "--method", "scorecam", "--class", 0, "--class", 1)
    for index, record in enumerate(found):
        assert inside(record["peak"], PATCHES[index])
        np.testing.assert_allclose(record["transform"], [[4, 0, 5.5], [0, 4, 9.5]], atol=0.01)


def test_a_quantised_input_is_not_fed_what_it_would_clip(cli):
    Path("m.tflite").write_bytes(converted(integers=tf.int8))
    assert cli("predict", BOTH, "-m", "m.tflite").refused("--preprocess")
    assert cli("predict", BOTH, "-m", "m.tflite", "--preprocess", "signed").refused("from 0 to 1")


def test_weights_may_be_variables(records):
    module = tf.Module()
    module.gain = tf.Variable([2.0, 1, 0])
    module.set = tf.function(lambda v: module.gain.assign(v), input_signature=[tf.TensorSpec([3])])
    module.call = tf.function(
        lambda x: tf.reduce_mean(x, (1, 2)) * module.gain,
        input_signature=[tf.TensorSpec((1, 96, 96, 3))],
    )
    tf.saved_model.save(module, "saved", {"call": module.call, "set": module.set})
    Path("m.tflite").write_bytes(tf.lite.TFLiteConverter.from_saved_model("saved").convert())
    (record,) = records("predict", BOTH, "-m", "m.tflite", *UNIT)
    own = pixels(BOTH).mean((0, 1)) / 255 * [2, 1, 0]
    assert by_index(record, "logit") == pytest.approx(own, abs=1e-3)


def test_it_needs_no_framework(own_cache):
    model = ["-m", FORMS / "quantised.tflite", "--preprocess", "raw"]
    modules, code = imported_by("check", BOTH, *model)
    assert (code, modules & {"tensorflow", "keras", "torch", "onnx", "pydicom"}) == (0, set())
