"""Xception with seeded weights, against each recipe written out step by step."""

import keras
import matplotlib
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from support import SAMPLES, pixels, taped_gradcam, tile_of

from cnnviz_cli.commands.activations import Viewer
from cnnviz_cli.commands.filters import FilterVisualiser
from cnnviz_cli.commands.gradcam import Explainer
from cnnviz_cli.images.find import find_images
from cnnviz_cli.options.looking import ActivationsOptions, FiltersOptions, GradcamOptions
from cnnviz_cli.render.sheets import LABEL, MARGIN, TITLE
from cnnviz_cli.running.runner import run
from cnnviz_cli.running.session import Session
from cnnviz_cli.runtime.opening import open_probe

pytestmark = pytest.mark.slow
PHOTO = SAMPLES / "chelsea.png"
BATCH = (
    np.float32(Image.open(PHOTO).convert("RGB").resize((299, 299), Image.Resampling.BICUBIC))[None]
    / 127.5
    - 1
)


@pytest.fixture(scope="module")
def xception():
    keras.utils.set_random_seed(7)
    model = keras.applications.Xception(weights=None, classifier_activation=None)
    # Without statistics from a picture, the signal of an untrained network fades to nothing.
    for layer in model.layers:
        layer.momentum = 0.0
    model(BATCH, training=True)
    return model


@pytest.fixture(scope="module")
def session(xception, tmp_path_factory):
    weights = tmp_path_factory.mktemp("xception") / "seeded.weights.h5"
    xception.save_weights(weights)
    return Session(open_probe("xception", weights=str(weights)))


def up_to(model, layer):
    return keras.Model(model.input, model.get_layer(layer).output)


def as_bytes(values):
    return np.clip((values - values.mean()) / values.std() * 64 + 128, 0, 255).astype(np.uint8)


def test_gradcam(xception, session, tmp_path):
    options = GradcamOptions(target=["260"], out=tmp_path)
    (record,), _ = next(run(Explainer(session, options), find_images([str(PHOTO)])))
    head = keras.Sequential(xception.layers[-2:])
    expected = taped_gradcam(up_to(xception, "block14_sepconv2_act"), head, BATCH, 260)
    assert record["layer"] == "block14_sepconv2_act"
    assert expected.max() == 1
    np.testing.assert_allclose(record["heatmap"], expected, atol=2e-3)
    # Enlarged, then coloured, then blended: not added and rescaled. Two unpadded convolutions
    # centre the first cell on pixel 3. One pooling is padded unevenly, which moves its branch on
    # by 4 pixels and its shortcut not at all.
    photo = pixels(PHOTO)
    first = np.array(record["transform"])[:, 2]
    scale = np.array(photo.shape[1::-1]) / 299
    np.testing.assert_allclose((first + 0.5) / scale - 0.5, 3 + 2, atol=0.01)
    xs, ys = (first[i] + 32 * scale[i] * np.arange(10) for i in (0, 1))
    rows = [np.interp(np.arange(photo.shape[1]), xs, row) for row in expected]
    large = np.transpose(
        [np.interp(np.arange(photo.shape[0]), ys, one) for one in np.transpose(rows)]
    )
    blend = 0.6 * photo + 0.4 * 255 * matplotlib.colormaps["jet"](large)[..., :3]
    assert np.abs(pixels(record["outputs"][0]) - blend).max() < 6


def test_activation_tiles(xception, session, tmp_path):
    options = ActivationsOptions(out=tmp_path, layer=["block2_sepconv1"], channels="0-17")
    (record,), _ = next(run(Viewer(session, options), find_images([str(PHOTO)])))
    maps = up_to(xception, "block2_sepconv1")(BATCH).numpy()[0]
    grid, side = pixels(record["outputs"][0]).astype(int), 147
    for channel in (0, 15, 17):
        left = MARGIN + channel % 16 * (side + 1)
        top = TITLE + LABEL + channel // 16 * (side + 1 + LABEL)
        expected = matplotlib.colormaps["viridis"](as_bytes(maps[..., channel]), bytes=True)[
            ..., :3
        ]
        assert np.abs(grid[top : top + side, left : left + side] - expected).max() <= 3
        assert grid[top - LABEL : top, left : left + 20].min() < 100, "the tile has no number"


def test_filter_pattern(xception, session, tmp_path):
    options = FiltersOptions(out=tmp_path, method="pixel", filters="2,5", steps=3)
    ((record, _),) = FilterVisualiser(session, options).run(options.out)
    assert record["layer"] == "block3_sepconv1"
    headless = keras.applications.Xception(weights=None, include_top=False)
    headless.set_weights(xception.get_weights()[:-2])
    features = up_to(headless, "block3_sepconv1")
    image = tf.constant(
        np.random.default_rng([0, 5]).uniform(0.4, 0.6, (1, 200, 200, 3)), tf.float32
    )
    for _ in range(3):
        with tf.GradientTape() as tape:
            tape.watch(image)
            objective = tf.reduce_mean(features(image)[:, 2:-2, 2:-2, 5])
        image += 10 * tf.math.l2_normalize(tape.gradient(objective, image))
    expected = as_bytes(image.numpy()[0])[25:-25, 25:-25]
    # Rounding flips the odd ReLU, and each step spreads that a little.
    assert np.abs(tile_of(record, 1) - expected.astype(int)).mean() < 2
    final = features(image).numpy()[0, 2:-2, 2:-2, 5].mean()
    assert record["filters"][1]["activation"] == pytest.approx(final, rel=0.01)
