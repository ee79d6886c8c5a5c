"""Forms of model that a reading of layer types gets wrong."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from blocks import convolution
from keras import layers, ops
from PIL import Image
from support import (
    BOTH,
    EXPECTED,
    FORMS,
    HORIZONTAL,
    PATCHES,
    VERTICAL,
    by_index,
    dense,
    inside,
    pixels,
    stored,
)

RUNTIMES = pytest.mark.parametrize("runtime", ["auto", "tensorflow"])
BATCH = np.float32(pixels(BOTH))[None]


def saved(head, loss=None, shape=(96, 96, 3), stem=lambda x: x):
    """`head` gets a 24×24 map: horizontal stripes in channel 0, and vertical ones in channel 1."""
    trained = keras.models.load_model(FORMS / "bare_box.keras")
    body = keras.Model(trained.input, trained.get_layer("features").output, name="body")
    image = keras.Input(shape)
    model = keras.Model(image, head(body(stem(image))))
    if loss:
        model.compile(loss=loss)
    model.save("model.keras")
    return model


def logits(maps, gain=40.0):
    return dense(gain * (2 * np.eye(2) - 1), np.zeros(2))(layers.GlobalAveragePooling2D()(maps))


def test_without_evidence_numbers_are_values(cli, records):
    model = ["-m", FORMS / "bare_box.keras"]
    result = cli("gradcam", HORIZONTAL, *model, "--json")
    (record,) = result.records
    assert by_index(record) == [None] * 4
    assert by_index(record, "logit") == pytest.approx(EXPECTED["bare_box.keras"][1], abs=1e-3)
    assert "--output" in record["notices"][0]
    assert record["notices"] == stored(record["outputs"][0])["notices"]
    assert record["notices"][0] in result.err
    assert cli("check", BOTH, *model, "--min-probability", 0.5).refused("--output")
    assert cli("predict", BOTH, *model, "--output", "probabilities").refused("outside 0-1")
    assert records("predict", BOTH, *model, "--output", "values")[0]["notices"] == []


def test_a_box_is_not_taken_for_the_classifier(cli, records):
    model, own = ["-m", FORMS / "class_and_box.keras"], EXPECTED["class_and_box.keras"][0]
    assert cli("predict", BOTH, *model).refused("--head", "box", "kind")
    model += ["--head", "kind"]
    assert by_index(records("predict", BOTH, *model)[0], "logit") == pytest.approx(own, abs=1e-3)
    assert cli("check", HORIZONTAL, *model, "--expect", 0).code == 0
    assert cli("check", HORIZONTAL, *model, "--expect", 1).code == 1
    for output, activation in (("logits", tf.nn.softmax), ("multilabel-logits", tf.sigmoid)):
        (record,) = records("predict", BOTH, *model, "--output", output)
        assert by_index(record) == pytest.approx(activation(own).numpy(), abs=1e-4)


def by_hand(scores):
    return ops.exp(scores / 9) / ops.sum(ops.exp(scores / 9), axis=1, keepdims=True)


HEADS = {
    "softmax by hand": (by_hand, None, lambda y: y),
    "softmax under from_logits": (
        ops.softmax,
        keras.losses.CategoricalCrossentropy(from_logits=True),
        lambda y: y,
    ),
    "independent logits": (
        lambda x: x,
        keras.losses.BinaryCrossentropy(from_logits=True),
        lambda y: tf.sigmoid(y).numpy(),
    ),
    "hard sigmoids": (ops.hard_sigmoid, "binary_crossentropy", lambda y: y),
    "logits under a loss for probabilities": (lambda x: x, "categorical_crossentropy", None),
    "sigmoids under a regression's loss": (ops.sigmoid, "mse", None),
    "scaled sigmoids": (lambda x: ops.sigmoid(x) / 2, None, None),
}


@pytest.mark.parametrize("name", HEADS)
def test_a_probability_is_the_model_s_own_or_its_file_s(records, name):
    finish, loss, probabilities = HEADS[name]
    own = saved(lambda maps: finish(logits(maps, 5.0)), loss)(np.float32(pixels(VERTICAL))[None])
    (record,) = records("predict", VERTICAL, "-m", "model.keras", "--runtime", "tensorflow")
    if probabilities:
        assert by_index(record) == pytest.approx(probabilities(own.numpy()[0]), abs=1e-5)
    else:
        assert by_index(record) == [None, None]
        assert by_index(record, "logit") == pytest.approx(own.numpy()[0], abs=1e-4)


def test_nothing_is_squashed_twice_on_request(cli):
    model = FORMS / "average_sigmoid.keras"
    assert cli("predict", BOTH, "-m", model, "--output", "logits").refused("twice")


@RUNTIMES
@pytest.mark.parametrize("activation", [ops.sigmoid, ops.softmax])
@pytest.mark.slow
def test_a_mean_of_probabilities_that_round_to_1_still_has_a_map(records, activation, runtime):
    picture = np.float32(pixels(HORIZONTAL))[None]
    unit = float(saved(lambda maps: logits(maps, 1.0))(picture)[0, 0])
    model = saved(lambda m: layers.Average()([activation(logits(m, n / unit)) for n in (20, 25)]))
    assert model(picture)[0, 0] == 1
    (record,) = records("gradcam", HORIZONTAL, "-m", "model.keras", "--runtime", runtime)
    assert inside(record["peak"], PATCHES[0])


@RUNTIMES
def test_a_straight_through_gradient_is_a_tape_s(records, runtime):
    def head(maps):
        return ops.softmax(logits(maps + ops.stop_gradient(ops.round(maps) - maps)))

    body = saved(head).get_layer("body")
    (record,) = records(
        "gradcam",
        BOTH,
        "-m",
        "model.keras",
        "--class",
        0,
        "--layer",
        "features",
        "--runtime",
        runtime,
    )
    expected = np.maximum(body(BATCH).numpy()[0] @ [1, -1], 0)
    np.testing.assert_allclose(record["heatmap"], expected / expected.max(), atol=1e-3)


def test_a_stop_that_only_froze_the_backbone_hides_nothing(records):
    def head(maps):
        pooled = ops.stop_gradient(layers.GlobalAveragePooling2D()(maps))
        return dense(40 * np.eye(2), np.zeros(2), "softmax")(pooled)

    saved(head)
    (record,) = records("gradcam", BOTH, "-m", "model.keras", "--class", 1)
    assert inside(record["peak"], PATCHES[1])


def test_two_crops_of_one_input_each_keep_their_place(records, cli):
    wide = np.full((96, 192, 3), 128, np.uint8)
    wide[:48, :96], wide[48:, 96:] = pixels(BOTH)[:48], pixels(BOTH)[48:]
    Image.fromarray(wide).save("wide.png")
    body = saved(lambda maps: maps).get_layer("body")
    image = keras.Input((96, 192, 3))
    mixed = layers.Add(name="mixed")([body(image[:, :, :96]), body(image[:, :, 96:])])
    keras.Model(image, ops.softmax(logits(mixed))).save("model.keras")
    found = records("gradcam", "wide.png", "-m", "model.keras", "--class", 0, "--class", 1)
    assert inside(found[0]["peak"], PATCHES[0])
    assert inside(found[1]["peak"], np.add(PATCHES[1], (96, 0, 96, 0)))
    assert cli("gradcam", "wide.png", "-m", "model.keras", "--layer", "mixed").refused("mixes")


def test_a_place_that_the_model_refutes_is_not_used(cli, records):
    # The kernel's one weight is in a corner, so each cell sees a place far from its middle.
    shift = layers.DepthwiseConv2D(21, padding="same", use_bias=False, name="shift")
    model = saved(lambda maps: ops.softmax(logits(shift(maps))))
    shift.set_weights([np.pad(np.ones((1, 1, 2, 1)), ((0, 20), (0, 20), (0, 0), (0, 0)))])
    model.save("model.keras")
    assert cli("gradcam", BOTH, "-m", "model.keras", "--layer", "shift").refused("wrong ones")
    (record,) = records("gradcam", BOTH, "-m", "model.keras", "--class", 0)
    assert "from before them" in record["notices"][0]
    assert inside(record["peak"], PATCHES[0])


def test_rounding_noise_is_no_map(records):
    model = FORMS / "attention_softmax.keras"
    (record,) = records("gradcam", BOTH, "-m", model, "--layer", "score")
    assert record["empty"]
    assert "sums to zero" in record["notices"][0]


def test_one_branch_alone_says_what_it_leaves_out(records):
    model = ["-m", FORMS / "two_backbones.keras"]
    assert [r["name"] for r in records("layers", *model) if r["default"]] == ["b", "a"]
    a, both = records("gradcam", BOTH, *model, "--layer", "a", "--layer", "a+b", "--class", 0)
    assert ("around a" in a["notices"][0], both["notices"]) == (True, [])
    assert len({Path(record["outputs"][0]) for record in (a, both)}) == 2


def test_without_a_map_the_other_methods_are_named_and_work(cli, records):
    kernel = np.zeros((8, 8, 3, 2))
    kernel[6, 1, :, 0] = 1
    head = dense(kernel.reshape(-1, 2), np.zeros(2), "softmax")
    image = keras.Input((8, 8, 3))
    keras.Model(image, head(layers.Flatten()(image / 255))).save("model.keras")
    Image.new("RGB", (8, 8), "white").save("white.png")
    assert cli("gradcam", "white.png", "-m", "model.keras").refused("no feature map", "occlusion")
    (record,) = records(
        "gradcam",
        "white.png",
        "-m",
        "model.keras",
        "--method",
        "integrated-gradients",
        "--integrate-from",
        "black",
    )
    assert (record["peak"], record["layer"]) == ({"x": 1, "y": 6}, None)
    np.testing.assert_allclose(record["transform"], np.eye(2, 3), atol=1e-3)


def test_a_model_of_bytes_is_followed_through_a_crop_and_differentiated(records):
    body = saved(lambda maps: maps).get_layer("body")
    image = keras.Input((96, 400, 3), dtype="uint8")
    keras.Model(image, ops.softmax(logits(body(ops.cast(image, "float32")[:, :, 304:])))).save(
        "model.keras"
    )
    Image.fromarray(np.pad(pixels(BOTH), ((0, 0), (304, 0), (0, 0)), "mean")).save("wide.png")
    methods = ["--method", "gradcam", "--method", "guided"]
    for record in records("gradcam", "wide.png", "-m", "model.keras", "--class", 1, *methods):
        assert inside(record["peak"], np.add(PATCHES[1], (304, 0, 304, 0)))


@pytest.mark.parametrize("levels", [1, 2, 3])
@pytest.mark.slow
def test_a_feature_pyramid_s_sum_has_a_place(records, levels):
    def head(fine):
        coarse = fine
        for _ in range(levels):
            coarse = convolution(coarse, 3, 2)
        merged = layers.Add(name="merged")([fine, layers.UpSampling2D(2**levels)(coarse)])
        return ops.softmax(logits(merged))

    saved(head)
    (record,) = records("gradcam", BOTH, "-m", "model.keras", "--class", 1)
    assert record["layer"] == "merged"
    assert inside(record["peak"], PATCHES[1])


def test_one_sigmoid_under_a_squared_error_is_two_classes_with_a_notice(records):
    own = float(saved(lambda maps: ops.sigmoid(logits(maps)[:, :1]), "mse")(BATCH)[0, 0])
    (record,) = records("predict", BOTH, "-m", "model.keras")
    assert by_index(record) == pytest.approx([1 - own, own], abs=1e-5)
    assert "--output values" in record["notices"][0]
    (record,) = records("predict", BOTH, "-m", "model.keras", "--output", "values")
    assert by_index(record, "logit") == pytest.approx([own], abs=1e-5)
