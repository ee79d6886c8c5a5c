"""Keras models of volumes and clips, against Keras's own outputs and GradientTape."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from stacks import nifti
from support import conversion_failures

import cnnviz

SHAPE = (6, 16, 20)


def each(layer, name=None):
    return layers.TimeDistributed(layer, name=name)


def volume_parts():
    stem = [
        layers.Conv3D(4, 3, padding="same", activation="relu"),
        layers.MaxPool3D((1, 2, 2)),
        layers.BatchNormalization(),
        layers.Conv3D(5, (2, 3, 3), (2, 1, 1), "same", activation="relu", name="features"),
    ]
    pools = [
        layers.AveragePooling3D(2, padding="same"),
        layers.MaxPool3D(2, padding="same"),
        layers.AveragePooling3D((1, 1, 2), padding="same"),
    ]
    return stem, [*pools, layers.GlobalAveragePooling3D()]


def lstm_parts():
    stem = [each(layers.Conv2D(4, 3, 2, "same", activation="relu"), "features")]
    return stem, [each(layers.MaxPool2D(2)), each(layers.Flatten()), layers.LSTM(5)]


def backbone_parts():
    inner = [layers.Conv2D(4, 3, 2, "same", activation="relu", name="features")]
    backbone = keras.Sequential([*inner, layers.GlobalAveragePooling2D()])
    return [each(backbone)], [layers.GlobalAveragePooling1D()]


def convlstm_parts():
    recurrent = layers.ConvLSTM2D(3, 3, return_sequences=True, name="features")
    return [recurrent], [layers.MaxPool3D((1, 2, 2)), layers.Flatten()]


def built(parts, channels):
    keras.utils.set_random_seed(0)
    stem, tail = parts()
    tail.append(layers.Dense(3))
    model = keras.Sequential([keras.Input((*SHAPE, channels)), *stem, *tail, layers.Softmax()])
    return model, stem, tail


def compiled(path):
    lens = cnnviz.load(path, preprocess="unit")
    lens.session.probe.backend.compiles_at_once = True
    return lens


def through(steps, values):
    for step in steps:
        values = step(values)
    return values


def noise(channels):
    return np.random.default_rng(0).integers(0, 256, (*SHAPE, channels), np.uint8)


def unit(heat):
    return np.maximum(heat, 0) / heat.max()


@pytest.mark.parametrize(
    ("parts", "channels", "grid", "corner"),
    [
        (volume_parts, 1, (3, 8, 10), (0.5, 0.5, 0.5)),
        (lstm_parts, 3, (6, 8, 10), (1, 1, 0)),
        pytest.param(convlstm_parts, 3, (6, 14, 18), (1, 1, 0), marks=pytest.mark.slow),
    ],
)
def test_compiled_answers_and_maps_are_kerass_own(own_cache, parts, channels, grid, corner):
    model, stem, tail = built(parts, channels)
    model.save("m.keras")
    fed = tf.constant(noise(channels)[None] / 255, tf.float32)
    maps = through(stem, fed)
    with tf.GradientTape() as tape:
        tape.watch(maps)
        logit = through(tail, maps)[0, 1]
    result = compiled("m.keras").gradcam(noise(channels), 1, method="hirescam", layer="features")
    assert result.prediction.probability == pytest.approx(float(model(fed)[0, 1]), 1e-4)
    assert result.heatmap.shape == grid
    expected = (maps * tape.gradient(logit, maps)).numpy()[0].sum(-1)
    np.testing.assert_allclose(result.heatmap, unit(expected), atol=1e-3)
    # The first cell's centre, as x, y and z. "same" pads a stride of 2 only at the end.
    np.testing.assert_allclose(np.array(result.record["transform"])[:, 3], corner, atol=0.2)
    assert not conversion_failures()


@pytest.mark.slow
def test_smoothgrad_of_a_compiled_volume_model_is_that_of_the_live_one(own_cache):
    model, _, _ = built(volume_parts, 1)
    model.save("m.keras")
    lenses = compiled("m.keras"), cnnviz.load(model, preprocess="unit")
    ours, live = (lens.gradcam(noise(1), 1) for lens in lenses)
    assert ours.method == "smoothgrad"
    np.testing.assert_allclose(ours.heatmap, live.heatmap, atol=0.02)
    assert not conversion_failures()


def test_a_backbone_over_frames_is_explained_inside():
    model, (wrapper,), tail = built(backbone_parts, 3)
    convolution, pooling = wrapper.layer.layers
    maps = convolution(noise(3) / np.float32(255))
    with tf.GradientTape() as tape:
        tape.watch(maps)
        logit = through(tail, pooling(maps)[None])[0, 1]
    expected = (maps.numpy() * tape.gradient(logit, maps).numpy().mean((0, 1, 2))).sum(-1)
    result = cnnviz.load(model, preprocess="unit").gradcam(noise(3), 1)
    assert (result.method, result.layer.rpartition("/")[2]) == ("gradcam", "features")
    np.testing.assert_allclose(result.heatmap, unit(expected), atol=1e-4)
    assert result.record["frames"] == list(range(6))


@pytest.mark.slow
def test_a_segmenter_of_volumes_gives_shares_of_voxels():
    keras.utils.set_random_seed(0)
    steps = [
        layers.Reshape((*SHAPE, 1)),
        layers.Conv3D(4, 2, 2, activation="relu", name="features"),
        layers.Conv3DTranspose(2, 2, 2, activation="softmax"),
    ]
    model = keras.Sequential([keras.Input(SHAPE), *steps])
    result = cnnviz.load(model, preprocess="unit").gradcam(nifti("a.nii", noise(1)[..., 0]), 1)
    share = (np.argmax(model(noise(1)[None, ..., 0] / 255), -1) == 1).mean()
    assert result.prediction.probability == pytest.approx(share, abs=1e-3)
    assert (result.layer, result.heatmap.shape) == ("features", (3, 8, 10))
