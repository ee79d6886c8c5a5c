"""Models with several inputs, with no channel axis, or with no picture at all."""

from pathlib import Path

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers
from PIL import Image
from support import BOTH, FORMS, HORIZONTAL, PATCHES, VERTICAL, by_index, inside, pixels, stored

from cnnviz_cli.models.fixed_inputs import read_inputs

FACTS = ["-m", FORMS / "image_and_facts.keras"]
RUNTIMES = pytest.mark.parametrize("runtime", ["auto", "tensorflow"])


@RUNTIMES
def test_facts_shape_the_answer_and_the_stored_result(cli, records, runtime):
    options = [BOTH, *FACTS, "--runtime", runtime, "--input"]
    maps = records("gradcam", *options, "facts=2,0", "--class", 0, "--class", 1)
    assert by_index(maps[0])[0] == pytest.approx(0.8808, abs=1e-4)
    assert all(inside(record["peak"], PATCHES[index]) for index, record in enumerate(maps))
    assert stored(maps[0]["outputs"][0])["settings"]["inputs"] == {"facts": [2, 0]}
    np.save("facts.npy", [[0, 2]])
    assert by_index(*records("predict", *options, "facts=facts.npy"))[0] < 0.5
    assert cli("check", *options, "facts=2,0", "--baseline", "cnnviz-out").code == 0
    assert cli("check", *options, "facts=0,2", "--baseline", "cnnviz-out").refused("--input")


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ([], "--input facts=NUMBERS"),
        (["fact=2,0"], "Did you mean facts"),
        (["facts=1,2,3"], "3 number"),
        (["facts=2,,0"], "not numbers"),
        (['facts="1,000"'], "not numbers"),
        (["facts=2,5;0"], "not numbers"),
        (["facts=nan,0"], "finite"),
        (["2,0"], "NAME=NUMBERS"),
        (["facts=2,0", "facts=0,2"], "twice"),
        ([f"facts={BOTH}"], "not shaped like the image"),
        (["facts=2,0", f"image={BOTH}"], "no input for the pictures"),
    ],
)
def test_wrong_inputs_are_named(cli, typed, words):
    assert cli("predict", BOTH, *FACTS, *(f"--input={one}" for one in typed)).refused(words)


@given(
    st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=5),
    st.sampled_from([",", ", ", ";", " ", "\r\n", "\t"]),
    st.sampled_from(["{}", "[{}]", " {}\n"]),
)
def test_numbers_are_read_as_typed_or_saved(numbers, separator, frame):
    text = frame.format(separator.join(map(repr, numbers)))
    Path("n.csv").write_text(text, encoding="utf-8-sig")
    assert [one.numbers for one in read_inputs([f"a={text}", "b=n.csv"])] == [tuple(numbers)] * 2


@RUNTIMES
@pytest.mark.slow
def test_a_siamese_model_s_second_picture_is_scaled_like_the_first(cli, records, runtime):
    keras.utils.set_random_seed(0)
    body = keras.Sequential([layers.Conv2D(3, 4, 4, activation="relu"), layers.GlobalMaxPool2D()])
    pair = [keras.Input((96, 96, 3), name=name) for name in ("left", "right")]
    apart = keras.ops.square(body(pair[0]) - body(pair[1]))
    model = keras.Model(pair, layers.Dense(1, "sigmoid", kernel_initializer="ones")(apart))
    model.save("m.keras")
    options = ["-m", "m.keras", "--preprocess", "signed", "--runtime", runtime]
    assert cli("predict", BOTH, *options).refused("--input right=PICTURE")
    for name, other in (("right", HORIZONTAL), ("left", VERTICAL)):
        own = model([pixels(path)[None] / 127.5 - 1 for path in (HORIZONTAL, other)]).numpy()
        (record,) = records("gradcam", HORIZONTAL, *options, "--input", f"{name}={other}")
        assert by_index(record)[1] == pytest.approx(own.item(), abs=1e-5)
    assert "vertical" not in str(stored(record["outputs"][0])["settings"])
    Path("cut.png").write_bytes(BOTH.read_bytes()[:60])
    assert cli("predict", BOTH, *options, "--input", "right=cut.png").refused("--input right")


@pytest.mark.parametrize(
    ("shape", "size", "options"),
    [
        ((12, 16), (12, 16), []),
        ((144,), (12, 12), []),
        ((432,), (12, 12, 3), ["--runtime", "tensorflow"]),
        ((192,), (12, 16), ["--input-size", "16x12", "--runtime", "tensorflow"]),
    ],
)
def test_a_digit_classifier_has_the_pixel_methods(cli, records, shape, size, options):
    kernel = np.zeros((*size, 2), np.float32)
    kernel[1:4, 8:11, ..., 0] = 0.1
    last = layers.Dense(2, "softmax")
    model = keras.Sequential([keras.Input(shape), layers.Flatten(), last])
    last.set_weights([kernel.reshape(-1, 2), np.zeros(2)])
    model.save("m.keras")
    digit = np.random.default_rng(0).integers(200, 256, size, np.uint8)
    Image.fromarray(digit).save("digit.png")
    options = ["gradcam", "digit.png", "-m", "m.keras", "--preprocess", "unit", *options]
    assert cli(*options).refused("no feature map", "occlusion", "integrated-gradients")
    own = model(digit.reshape(1, *shape) / 255).numpy()[0]
    for record in records(*options, "--method", "occlusion", "--method", "integrated-gradients"):
        assert by_index(record) == pytest.approx(own, abs=1e-5)
        assert inside(record["peak"], (8, 1, 10, 3))


def test_a_flat_input_takes_the_shape_that_the_model_gives_it(records):
    planes = [layers.Reshape((3, 96, 96)), layers.Permute((2, 3, 1))]
    plain = keras.models.load_model(FORMS / "two_backbones.keras")
    keras.Sequential([keras.Input((96 * 96 * 3,)), *planes, plain]).save("m.keras")
    (record,) = records("gradcam", HORIZONTAL, "-m", "m.keras", "--runtime", "tensorflow")
    assert by_index(record)[0] == pytest.approx(0.95929, abs=1e-4)


def boxes_and_scores(image):
    cells = layers.Conv2D(5, 8, 8, activation="sigmoid")(image)
    rows = layers.Reshape((-1, 5))(cells)
    return rows[..., :4], rows[..., 4]


@pytest.mark.parametrize(
    ("shape", "build", "words"),
    [
        ((32, 32, 3), boxes_and_scores, "lists boxes"),
        ((32, 32, 3), layers.Conv2D(7, 8, 8, activation="sigmoid"), "boxes in a layout"),
    ],
)
def test_unknown_boxes_are_refused(cli, shape, build, words):
    image = keras.Input(shape)
    keras.Model(image, build(image)).save("m.keras")
    assert cli("predict", BOTH, "-m", "m.keras", "--preprocess", "raw").refused(words)
