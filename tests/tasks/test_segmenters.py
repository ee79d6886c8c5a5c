"""Segmenters: each class's share of the picture, and its evidence over its pixels or a region."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers
from PIL import Image
from support import (
    BOTH,
    FORMS,
    HORIZONTAL,
    PATCHES,
    STRIPES,
    by_index,
    inside,
    pixels,
    taped_gradcam,
)

from cnnviz_cli.images.fit import fit_photo
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.tasks.task import on_input

SEGMENTER = FORMS / "segmenter.keras"
BATCH = np.float32(pixels(BOTH))[None]
LIVE = ["--runtime", "tensorflow"]


@pytest.fixture(scope="module")
def whole():
    return keras.models.load_model(SEGMENTER)


def shares_of(model):
    return np.bincount(model(BATCH).numpy().argmax(-1).ravel()) / 96**2


@pytest.mark.parametrize("runtime", ["auto", "tensorflow"])
def test_a_class_is_explained_over_its_pixels_or_a_region(records, whole, runtime):
    options = [BOTH, "-m", SEGMENTER, "--runtime", runtime]
    assert by_index(*records("predict", *options)) == pytest.approx(shares_of(whole), abs=1e-5)
    for index, record in enumerate(records("gradcam", *options, "--class", 0, "--class", 1)):
        assert record["layer"] == "features"
        assert inside(record["peak"], PATCHES[index])
    methods = ["--method", "occlusion", "--method", "integrated-gradients", "--method", "hirescam"]
    for record in records("gradcam", *options, "--region", "56,58,84,86", *methods):
        assert (record["class"]["index"], record["region"]) == (1, [56, 58, 84, 86])
        assert inside(record["peak"], PATCHES[1])


@pytest.mark.parametrize("region", [None, (4, 40, 28, 90)])
def test_a_u_net_is_explained_at_its_bottleneck_as_the_paper_has_it(records, region):
    keras.utils.set_random_seed(2)
    image = keras.Input((96, 96, 3))
    skip = layers.Conv2D(4, 3, padding="same", activation="relu")(layers.Rescaling(1 / 255)(image))
    low = layers.Conv2D(6, 3, padding="same", activation="tanh", name="low")(
        layers.MaxPool2D(8)(skip)
    )
    joined = layers.Concatenate()([layers.Conv2DTranspose(4, 8, 8)(low), skip])
    scores = layers.Conv2D(3, 1)(layers.Conv2D(4, 3, padding="same", activation="tanh")(joined))
    model = keras.Model(image, scores)
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.save("m.keras")
    typed = ["--region", ",".join(map(str, region))] if region else []
    (record,) = records("gradcam", BOTH, "-m", "m.keras", *LIVE, *typed)
    index = record["class"]["index"]
    cells = model(BATCH).numpy().argmax(-1) == index
    if region:
        cells[:] = False
        cells[:, region[1] : region[3], region[0] : region[2]] = True
    decode, skipped = keras.Model([low, skip], scores), keras.Model(image, skip)(BATCH)

    def summed(maps):
        return keras.ops.sum(decode([maps, skipped]) * np.float32(cells[..., None]), (1, 2))

    own = taped_gradcam(keras.Model(image, low), summed, BATCH, index)
    assert (record["layer"], own.max()) == ("low", 1)
    np.testing.assert_allclose(record["heatmap"], own, atol=1e-3)


ENDINGS = {
    "flattened": (lambda x: layers.Softmax()(layers.Reshape((-1, 3))(x)), []),
    "channels first": (lambda x: layers.Softmax(axis=1)(layers.Permute((3, 1, 2))(x)), []),
    "enlarged last": (lambda x: layers.UpSampling2D(2, name="more")(layers.Softmax()(x)), []),
    "bare": (lambda x: x, ["--output", "logits"]),
}


@pytest.mark.parametrize("final_activation", ENDINGS)
def test_other_endings_give_the_same_shares(cli, records, whole, final_activation):
    end, said = ENDINGS[final_activation]
    keras.Model(whole.input, end(whole.get_layer("up_sampling2d").output)).save("m.keras")
    options = ["gradcam", BOTH, "-m", "m.keras", *LIVE, "--class", 1]
    (record,) = records(*options, *said)
    assert by_index(record) == pytest.approx(shares_of(whole), abs=1e-5)
    assert (record["layer"], inside(record["peak"], PATCHES[1])) == ("features", True)
    assert not said or cli(*options).refused("for each pixel", "--output")


def test_one_sigmoid_is_two_classes(records, whole):
    scores = whole.get_layer("up_sampling2d").output
    model = keras.Model(whole.input, keras.ops.sigmoid(scores[..., :1] - scores[..., 2:]))
    model.save("m.keras")
    share = (model(BATCH).numpy() > 0.5).mean()
    (record,) = records("gradcam", BOTH, "-m", "m.keras", *LIVE, "--class", 1)
    assert by_index(record) == pytest.approx([1 - share, share], abs=1e-5)
    assert inside(record["peak"], PATCHES[0])


def test_a_mask_beside_a_classifier_is_chosen_by_name(records, whole):
    kind = layers.Dense(2, "softmax", name="kind")(layers.GlobalMaxPool2D()(whole.output))
    keras.Model(whole.input, [whole.output, kind]).save("m.keras")
    options = ["predict", BOTH, "-m", "m.keras"]
    assert len(by_index(*records(*options))) == 2
    shares = by_index(*records(*options, "--head", "softmax"))
    assert shares == pytest.approx(shares_of(whole), abs=1e-5)


def test_an_absent_class_has_no_share_and_no_map(records):
    (record,) = records("gradcam", HORIZONTAL, "-m", SEGMENTER, "--class", 1, "--score")
    assert (record["class"]["probability"], record["empty"]) == (0, True)
    assert "--region" in record["notices"][-1]


def test_regions_keep_their_own_files_and_are_checked_again(cli, records):
    options = [BOTH, "-m", SEGMENTER]
    regions = [["--region", "0,0,48,48"], ["--region", "70,70,71,71"], []]
    paths = {
        records("gradcam", *options, "--class", 1, *one)[0]["outputs"][0] for one in regions[::-1]
    }
    assert len(paths) == 3
    assert cli("check", *options, "--baseline", "cnnviz-out", "--expect", 0).code == 0
    assert cli("check", HORIZONTAL, *options[1:], "--expect", 1).code == 1
    assert records("filters", *options[1:], "--class", 0, "--steps", 2)[0]["filters"]
    assert cli("gradcam", *options, "--region", "100,0,120,20").refused("outside", "96×96")
    assert cli("gradcam", *options, "--region", "9,0,3,20").refused("LEFT,TOP,RIGHT,BOTTOM")
    assert cli("gradcam", BOTH, "-m", STRIPES, *regions[0]).refused("for segmenters")


@given(st.integers(0, 39), st.integers(0, 19), st.sampled_from(["stretch", "crop", "pad"]))
def test_a_region_follows_the_picture_onto_the_input(x, y, fit):
    photo = fit_photo(Image.new("RGB", (40, 20)), Size(10, 10), 3, fit, "bilinear")
    left, top, width, height = {
        "stretch": (0, 0, 40, 20),
        "crop": (10, 0, 20, 20),
        "pad": (0, -8, 40, 40),
    }[fit]
    expected = [(x - left) / width, (y - top) / height, (40 - left) / width, (20 - top) / height]
    assert on_input((x, y, 99, 99), photo) == pytest.approx(expected)
