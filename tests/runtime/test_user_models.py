"""Models as users build and save them."""

import json
import shutil
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers
from PIL import Image
from support import (
    BOTH,
    MODELS,
    PATCHES,
    STRIPES,
    by_index,
    dense,
    inside,
    pixels,
    stripes_parts,
    taped_gradcam,
)

FILES = {
    "sequential.keras": [],
    "transfer.keras": [],
    "sigmoid.keras": [],
    "unscaled.keras": ["--preprocess", "unit"],
    "two_heads.keras": [],
    "keras2_transfer.h5": [],
    "keras2_twice_nested.h5": ["--preprocess", "signed"],
}
BATCH = np.float32(pixels(BOTH))[None]


@pytest.fixture
def explained(records):
    """Both classes of both.png, which must peak on their own patches."""

    def run(model, *options, image=BOTH):
        found = records("gradcam", image, "-m", model, "--class", 0, "--class", 1, *options)
        for index, record in enumerate(found):
            assert inside(record["peak"], PATCHES[index]), record["peak"]
        return found

    return run


def save(
    head, shape=(96, 96, 3), stem=lambda x: x / 255, path="model.keras", loss=None, dtype=None
):
    """The trained striped backbone between a stem and a head of the test's choosing."""
    backbone, (kernel, bias) = stripes_parts()
    image = keras.Input(shape, dtype=dtype)
    model = keras.Model(image, head(backbone(stem(image)), kernel, bias))
    if loss:
        model.compile(loss=loss)
    model.save(path)
    return model


def pooled(maps):
    return layers.GlobalAveragePooling2D()(maps)


def softmax_head(maps, kernel, bias):
    return dense(kernel, bias, "softmax")(pooled(maps))


@pytest.fixture(scope="module")
def reference():
    """The striped model's logits and class 0's heatmap, from Keras and a tape."""
    backbone, (kernel, bias) = stripes_parts()

    def head(maps):
        return tf.reduce_mean(maps, (1, 2)) @ kernel + bias

    return head(backbone(BATCH / 255)).numpy()[0], taped_gradcam(backbone, head, BATCH / 255, 0)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.slow
def test_saved_files_work_in_every_command_on_both_runtimes(explained, records, name):
    options = ["-m", MODELS / name, *FILES[name]]
    compiled, plain = (
        explained(*options[1:], "--runtime", which) for which in ("auto", "tensorflow")
    )
    for ours, theirs in zip(compiled, plain, strict=True):
        assert ours["layer"].rpartition("/")[2] == "features"
        np.testing.assert_allclose(ours["heatmap"], theirs["heatmap"], atol=1e-3)
        assert ours["class"]["logit"] == pytest.approx(theirs["class"]["logit"], abs=1e-3)
    (grid,) = records("activations", BOTH, *options, "--layer", "features")
    (sheet,) = records("filters", *options, "--layer", "features", "--steps", 3)
    assert grid["layer"] == sheet["layer"] == compiled[0]["layer"]
    assert len(sheet["filters"]) == len(grid["channels"]) == 16
    assert not [
        entry
        for entry in records("cache", "list")
        if "runs on TensorFlow" in entry["content"] and entry["model"] == name
    ]


def conv_head(maps, kernel, bias):
    classifier = layers.Conv2D(3, 1, activation="softmax")
    scores = classifier(layers.GlobalAveragePooling2D(keepdims=True)(maps))
    classifier.set_weights([kernel[None, None], bias])
    return layers.Flatten()(scores)


SAME_ANSWER = {
    "softmax inside": {"head": softmax_head},
    "softmax layer": {"head": lambda m, k, b: layers.Softmax()(dense(k, b)(pooled(m)))},
    "softmax function": {"head": lambda m, k, b: keras.ops.softmax(dense(k, b)(pooled(m)))},
    "log softmax": {"head": lambda m, k, b: dense(k, b, "log_softmax")(pooled(m))},
    "bare logits": {
        "head": lambda m, k, b: dense(k, b)(pooled(m)),
        "loss": keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    },
    "1x1 classifier": {"head": conv_head},
    "dropout forced on": {
        "head": lambda m, k, b: softmax_head(layers.SpatialDropout2D(0.5)(m, training=True), k, b)
    },
    "augmentation forced on": {
        "head": softmax_head,
        "stem": lambda x: layers.RandomRotation(0.4)(x, training=True) / 255,
    },
    "stopped gradient": {"head": lambda m, k, b: softmax_head(keras.ops.stop_gradient(m), k, b)},
    "normalization": {
        "head": softmax_head,
        "stem": lambda x: layers.Normalization(mean=0, variance=255**2)(x),
    },
    "bytes in": {
        "head": softmax_head,
        "dtype": "uint8",
        "stem": lambda x: layers.Rescaling(1 / 255)(x),
    },
    "keras 3 h5": {
        "head": softmax_head,
        "path": "model.h5",
        "stem": lambda x: layers.Rescaling(1 / 255)(x),
    },
}


@pytest.mark.parametrize("form", SAME_ANSWER)
@pytest.mark.slow
def test_every_form_of_one_model_gives_its_answer(explained, reference, form):
    save(**SAME_ANSWER[form])
    record, _ = explained(SAME_ANSWER[form].get("path", "model.keras"))
    logits, heatmap = reference
    assert record["layer"] == "body/features"
    assert record["class"]["logit"] == pytest.approx(logits[0], abs=1e-3)
    assert record["class"]["probability"] == pytest.approx(
        tf.nn.softmax(logits).numpy()[0], abs=1e-4
    )
    np.testing.assert_allclose(record["heatmap"], heatmap, atol=1e-3)


@pytest.mark.parametrize(
    ("library", "policy"), [(keras, "mixed_float16"), (tf_keras, "mixed_bfloat16")]
)
def test_mixed_precision_runs_in_float32(explained, reference, library, policy):
    library.mixed_precision.set_global_policy(policy)
    try:
        model = rebuilt(library)
    finally:
        library.mixed_precision.set_global_policy("float32")
    model.save("mixed.keras")
    np.testing.assert_allclose(explained("mixed.keras")[0]["heatmap"], reference[1], atol=0.02)


def rebuilt(library, data_format="channels_last"):
    """The striped model, built afresh with either Keras."""
    trained = keras.models.load_model(STRIPES, compile=False)
    kinds, layout = library.layers, {"data_format": data_format}
    stack = [
        library.Input((96, 96, 3) if data_format == "channels_last" else (3, 96, 96)),
        kinds.Rescaling(1 / 255),
    ]
    for layer in trained.layers[1:-2]:
        if isinstance(layer, layers.Conv2D):
            stack.append(
                kinds.Conv2D(
                    layer.filters,
                    layer.kernel_size,
                    padding=layer.padding,
                    activation="relu",
                    **layout,
                )
            )
        else:
            stack.append(kinds.MaxPooling2D(**layout))
    model = library.Sequential(
        [*stack, kinds.GlobalAveragePooling2D(**layout), kinds.Dense(3, "softmax")]
    )
    model.set_weights(trained.get_weights())
    return model


def test_channels_first(explained, reference):
    rebuilt(keras, "channels_first").save("model.keras")
    np.testing.assert_allclose(explained("model.keras")[0]["heatmap"], reference[1], atol=1e-3)


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "keras2"])
@pytest.mark.slow
def test_unzipped_folders_and_wrong_extensions(explained, library):
    rebuilt(library).save("model.keras")
    zipfile.ZipFile("model.keras").extractall("folder")
    shutil.copy("model.keras", "renamed.h5")
    assert explained("folder")[0]["heatmap"] == explained("renamed.h5")[0]["heatmap"]


def test_one_sigmoid_unit_is_two_classes(records):
    path = MODELS / "sigmoid.keras"
    expected = float(keras.models.load_model(path, compile=False)(BATCH)[0, 0])
    (record,) = records("predict", BOTH, "-m", path)
    zero, one = sorted(record["predictions"], key=lambda p: p["index"])
    assert (zero["probability"], one["probability"]) == pytest.approx(
        (1 - expected, expected), abs=1e-4
    )
    assert zero["logit"] == -one["logit"]


def test_several_sigmoids_are_independent(explained):
    model = save(lambda m, k, b: dense(k, b, "sigmoid")(pooled(m)))
    got = [record["class"]["probability"] for record in explained("model.keras")]
    assert got == pytest.approx(model(BATCH).numpy()[0, :2], abs=1e-4)


def one_unit(maps, kernel, bias):
    return dense(kernel[:, 1:2] - kernel[:, :1], bias[:1])(pooled(maps))


def test_regression_has_a_value_and_no_probability(records, cli):
    model = save(one_unit, loss="mse")
    (record,) = records("gradcam", BOTH, "-m", "model.keras")
    assert record["class"]["probability"] is None
    assert record["class"]["logit"] == pytest.approx(float(model(BATCH)[0, 0]), abs=1e-3)
    assert inside(record["peak"], PATCHES[1])
    assert cli("gradcam", BOTH, "-m", "model.keras", "--score").refused("regression")


def test_one_bare_logit_is_binary_by_its_loss_or_its_labels(explained):
    save(one_unit, loss=keras.losses.BinaryCrossentropy(from_logits=True))
    explained("model.keras")
    save(one_unit)
    Path("labels.txt").write_text("across\ndown\n")
    assert explained("model.keras", "--labels", "labels.txt")[1]["class"]["label"] == "down"


def test_an_average_of_softmaxes_keeps_its_probabilities(records):
    model = save(
        lambda m, k, b: layers.Average()([softmax_head(m, k / 9, b), softmax_head(m, k / 20, b)])
    )
    (record,) = records("predict", BOTH, "-m", "model.keras")
    got = [p["probability"] for p in sorted(record["predictions"], key=lambda p: p["index"])]
    assert got == pytest.approx(model(BATCH).numpy()[0], abs=1e-4)


def test_two_classifiers_need_a_choice(cli, explained, records):
    save(lambda m, k, b: [dense(k, b, "softmax", name)(pooled(m)) for name in ("shape", "colour")])
    assert cli("predict", BOTH, "-m", "model.keras").refused("--head", "shape", "colour")
    assert cli("predict", BOTH, "-m", "model.keras", "--head", "shap").refused("Did you mean shape")
    explained("model.keras", "--head", "colour")
    assert len(records("activations", BOTH, "-m", "model.keras")) == 5


@pytest.mark.parametrize("head", [lambda m, *_: m, lambda m, *_: pooled(m)], ids=["maps", "pooled"])
def test_a_model_without_a_head_still_shows_its_layers(cli, records, head):
    save(head)
    assert cli("gradcam", BOTH, "-m", "model.keras").refused("no classifier head")
    assert len(records("activations", BOTH, "-m", "model.keras")) == 5
    assert records("filters", "-m", "model.keras", "--steps", 2)[0]["layer"].startswith("body/")


def test_any_size_asks_and_width_comes_first(cli, explained):
    save(softmax_head, shape=(None, None, 3))
    assert cli("predict", BOTH, "-m", "model.keras").refused("--input-size")
    wide = Image.new("RGB", (160, 96), "grey")
    wide.paste(Image.open(BOTH))
    wide.save("wide.png")
    record, _ = explained("model.keras", "--input-size", "160x96", image="wide.png")
    rows, columns = np.shape(record["heatmap"])
    assert columns / rows == pytest.approx(160 / 96, abs=0.15)
    assert cli("predict", BOTH, "-m", STRIPES, "--input-size", 50).refused("96×96")


@pytest.mark.parametrize("shape", [(96, 96, 1), (96, 96)])
@pytest.mark.slow
def test_grey_models(explained, records, cli, shape):
    save(
        softmax_head,
        shape,
        lambda x: layers.Concatenate()([layers.Reshape((96, 96, 1))(x / 255)] * 3),
    )
    explained("model.keras")
    for method in ("fourier", "pixel"):
        (sheet,) = records("filters", "-m", "model.keras", "--method", method, "--steps", 2)
        assert not all(tile["dead"] for tile in sheet["filters"])
    assert cli("predict", BOTH, "-m", "model.keras", "--preprocess", "caffe").refused("one channel")


def test_heat_follows_a_crop_inside_the_model(records):
    save(softmax_head, (192, 192, 3), lambda x: layers.CenterCrop(96, 96)(x) / 255)
    framed = Image.new("RGB", (192, 192), "grey")
    framed.paste(Image.open(BOTH), (48, 48))
    framed.save("framed.png")
    (record,) = records("gradcam", "framed.png", "-m", "model.keras", "--class", 0)
    assert inside(record["peak"], np.add(PATCHES[0], 48))
    (record,) = records(
        "gradcam", "framed.png", "-m", "model.keras", "--class", 0, "--method", "occlusion"
    )
    cells = np.array(record["heatmap"])
    assert cells.sum() == pytest.approx(cells[3:9, 3:9].sum()), "heat on what the model never saw"
    assert inside(record["peak"], np.add(PATCHES[0], 48))


def test_occlusion_sees_past_one_branch_s_crop(records):
    image = keras.Input((48, 48, 3))
    halves = [layers.Cropping2D(((0, 0), cut))(image / 255) for cut in ((0, 24), (24, 0))]
    maps = [layers.Conv2D(1, 1, kernel_initializer="ones")(half) for half in halves]
    pooled = layers.GlobalAveragePooling2D()(layers.Add()(maps))
    keras.Model(image, layers.Dense(2, kernel_initializer="ones")(pooled)).save("model.keras")
    Image.new("RGB", (48, 48), "white").save("white.png")
    (record,) = records("gradcam", "white.png", "-m", "model.keras", "--method", "occlusion")
    np.testing.assert_allclose(record["heatmap"], 1, atol=1e-3)


@pytest.mark.parametrize("crop", ["CenterCrop", "RandomCrop"])
@pytest.mark.slow
def test_keras2_crops_which_are_conditionals(records, crop):
    inner = rebuilt(tf_keras)
    tf_keras.Sequential(
        [tf_keras.Input((192, 96, 3)), getattr(tf_keras.layers, crop)(96, 96), inner]
    ).save("model.h5")
    Image.fromarray(np.pad(pixels(BOTH), ((48, 48), (0, 0), (0, 0)), "mean")).save("framed.png")
    for record in records(
        "gradcam",
        "framed.png",
        "-m",
        "model.h5",
        "--class",
        0,
        "--method",
        "gradcam",
        "--method",
        "guided",
    ):
        assert inside(record["peak"], np.add(PATCHES[0], (0, 48, 0, 48)))


def test_heat_follows_padding_inside_the_model(records):
    save(
        softmax_head,
        (48, 96, 3),
        lambda x: layers.Resizing(96, 96, pad_to_aspect_ratio=True)(x / 255),
    )
    Image.fromarray(pixels(BOTH)[8:56]).save("top.png")
    (record,) = records(
        "gradcam",
        "top.png",
        "-m",
        "model.keras",
        "--class",
        0,
        "--save",
        "heatmap",
        "--colormap",
        "gray",
    )
    heat = pixels(record["outputs"][0])[..., 0].sum(axis=1)
    assert heat @ np.arange(48) / heat.sum() == pytest.approx(16, abs=3)  # the patch spans 2 to 30


@pytest.mark.parametrize(
    "flip", [lambda x: keras.ops.flip(x, 2), lambda x: x[:, ::-1], layers.Permute((2, 1, 3))]
)
@pytest.mark.slow
def test_a_flipped_branch_is_turned_back(records, flip):
    backbone, (kernel, bias) = stripes_parts()
    image = keras.Input((96, 96, 3))
    branches = [
        dense(kernel, bias)(pooled(backbone(x / 255))) for x in (image[..., ::-1], flip(image))
    ]
    keras.Model(image, layers.Softmax()(layers.Add()(branches))).save("model.keras")
    Image.fromarray(np.pad(pixels(BOTH)[:48], ((0, 48), (0, 0), (0, 0)), "mean")).save("one.png")
    found = records(
        *("gradcam", "one.png", "-m", "model.keras", "--top", 2),
        *("--layer", "body/features", "--layer", "body/features#2"),
    )
    (both,) = records("gradcam", "one.png", "-m", "model.keras")
    assert both["layer"] == "body/features+body/features#2"
    # A transposed copy sees the stripes as the other class.
    for layer in ("body/features", "body/features#2"):
        peaks = [record["peak"] for record in [both, *found] if layer in record["layer"].split("+")]
        assert sum(bool(peak) and inside(peak, PATCHES[0]) for peak in peaks) >= 2


def test_a_name_used_twice_needs_its_path_and_a_layer_called_twice_a_number(cli, records):
    def tower(name):
        return keras.Sequential([layers.Conv2D(2, 3, name="conv")], name=name)

    image, shared = keras.Input((16, 16, 3)), layers.ReLU(name="act")
    maps = shared(tower("b")(shared(tower("a")(image / 255))))
    keras.Model(image, layers.Dense(2, "softmax")(pooled(maps))).save("model.keras")
    assert cli("gradcam", BOTH, "-m", "model.keras", "--layer", "conv").refused("a/conv", "b/conv")
    assert records("gradcam", BOTH, "-m", "model.keras")[0]["layer"] == "act#2"
    assert records("gradcam", BOTH, "-m", "model.keras", "--layer", "a")[0]["layer"] == "a"


def test_scaling_is_never_guessed(cli, records):
    result = cli("predict", BOTH, "-m", MODELS / "unscaled.keras")
    assert result.refused("--preprocess", "raw", "unit", "signed", "imagenet", "caffe")
    assert records("layers", "-m", MODELS / "unscaled.keras")
    save(softmax_head, stem=lambda x: (x - 0.45) / 0.22)  # arithmetic, but for 0–1 pixels
    assert cli("predict", BOTH, "-m", "model.keras").refused("--preprocess")
    assert "fed 0-255" in cli("predict", BOTH, "-m", STRIPES).err


@pytest.mark.parametrize(
    ("white", "scale", "offset", "dtype"),
    [
        (65535, 1 / 65535, 0, "float32"),
        (65535, 1 / 65535, 0, "uint16"),
        (4095, 2 / 4095, -1, "float32"),
    ],
)
def test_a_model_of_deeper_pictures_is_not_fed_8_bits(cli, records, white, scale, offset, dtype):
    backbone, head = stripes_parts()
    image = keras.Input((96, 96, 3), dtype=dtype)
    features = layers.GlobalAveragePooling2D()(backbone(layers.Rescaling(scale, offset)(image)))
    model = keras.Model(image, dense(*head, "softmax")(features))
    model.save("model.keras")
    result = cli("predict", BOTH, "-m", "model.keras")
    assert result.refused(f"white was {white}")
    scaling = ["--mean", 0, "--std", result.err.partition("0 and std = ")[2].partition(".\n")[0]]
    (record,) = records("predict", BOTH, "-m", "model.keras", *scaling)
    expected = model((BATCH * white / 255).round().astype(dtype))[0]
    np.testing.assert_allclose(by_index(record), expected, atol=1e-3)
    assert records("gradcam", BOTH, "-m", "model.keras", *scaling)[0]["layer"].endswith("features")


def test_a_model_that_scales_by_the_pictures_own_norm_takes_8_bits(cli):
    save(softmax_head, stem=layers.UnitNormalization((1, 2, 3)))
    assert "fed 0-255" in cli("predict", BOTH, "-m", "model.keras").err


def test_an_explicit_preprocess_wins(records):
    expected = keras.models.load_model(STRIPES, compile=False)(BATCH / 255).numpy()[0].max()
    (record,) = records("predict", BOTH, "-m", STRIPES, "--preprocess", "unit")
    assert record["predictions"][0]["probability"] == pytest.approx(expected, abs=1e-4)


def test_labels_must_fit(cli):
    Path("labels.json").write_text(json.dumps({"a": 0, "b": 1}))
    assert cli("predict", BOTH, "-m", STRIPES, "--labels", "labels.json").refused(
        "2 labels", "3 classes"
    )
