"""Keras transformers: tokens as maps, and attention rollout."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from keras import layers, ops
from PIL import Image

from cnnviz_cli.images.geometry import Box
from cnnviz_cli.models.description import LayerInfo
from cnnviz_cli.runtime.survey.layers import fit_tokens
from cnnviz_cli.runtime.survey.places import Place

PIXELS = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
WIDTH = 8


def save_vit(class_token):
    """With a class token, patches come from a convolution; without, as in Keras's own example."""
    keras.utils.set_random_seed(0)
    image = keras.Input(PIXELS.shape)
    x = layers.Rescaling(1 / 127.5, -1)(image)
    if class_token:
        x = layers.Reshape((-1, WIDTH))(layers.Conv2D(WIDTH, 8, 8)(x))
        token = layers.Dense(WIDTH, bias_initializer="random_normal")(x[:, :1] * 0)
        x = layers.Concatenate(1)([token, x])
    else:
        x = layers.Dense(WIDTH)(layers.Reshape((24, -1))(ops.image.extract_patches(x, 8)))
    for block in range(2):
        normed = layers.LayerNormalization(name=f"norm{block}")(x)
        attention = layers.MultiHeadAttention(2, 4, name=f"attention{block}")
        x = layers.Add(name=f"block{block}")([x, attention(normed, normed)])
    x = x[:, 0] if class_token else layers.GlobalAveragePooling1D()(x)
    model = keras.Model(image, layers.Dense(3, "softmax", name="head")(x))
    model.save("vit.keras")
    Image.fromarray(PIXELS).save("noise.png")
    return model


def rollout_by_hand(model, index, class_token):
    """The paper's matrix form, on attention worked out from the weights."""
    x = keras.Model(model.input, model.get_layer("norm0").input)(PIXELS[None].astype("float32"))
    attentions = []
    with tf.GradientTape() as tape:
        tape.watch(x)
        for block in range(2):
            normed, own = model.get_layer(f"norm{block}")(x), model.get_layer(f"attention{block}")
            scores = tf.einsum("bqhd,bkhd->bhqk", own.query_dense(normed), own.key_dense(normed))
            attentions.append(tf.nn.softmax(scores / 2))
            x += own.output_dense(
                tf.einsum("bhqk,bkhd->bqhd", attentions[-1], own.value_dense(normed))
            )
        chance = model.get_layer("head")(x[:, 0] if class_token else ops.mean(x, 1))[0, index]
        log_odds = tf.math.log(chance / (1 - chance))
    relevance = identity = np.eye(x.shape[1])
    for attention, gradient in zip(attentions, tape.gradient(log_odds, attentions), strict=True):
        mean = np.mean(attention * gradient, axis=(0, 1))
        relevance = relevance + np.where(mean > 0, mean, mean / 4) @ relevance
    heat = (relevance - identity)[0, 1:] if class_token else (relevance - identity).sum(0)
    return (heat.clip(0) / heat.max()).reshape(4, 6)


@pytest.mark.parametrize(
    ("class_token", "default"),
    [pytest.param(True, "norm1", marks=pytest.mark.slow), (False, "block1")],
)
def test_a_keras_vit_is_explained_by_rollout(cli, records, class_token, default):
    model = save_vit(class_token)
    runtime = "auto" if class_token else "tensorflow"
    arguments = ["gradcam", "noise.png", "-m", "vit.keras", "--class", 1, "--runtime", runtime]
    (record,) = records(*arguments)
    assert (record["method"], record["layer"]) == ("rollout", default)
    np.testing.assert_allclose(record["heatmap"], rollout_by_hand(model, 1, class_token), atol=1e-3)
    np.testing.assert_allclose(record["transform"], [[8, 0, 3.5], [0, 8, 3.5]], atol=1e-2)
    if class_token:
        assert cli(*arguments, "--layer", "block1").refused("only the class token", default)
        (record,) = records(*arguments, "--layer", "attention0")
        assert (record["method"], np.shape(record["heatmap"])) == ("gradcam", (4, 6))
    else:
        # Behind a mean and one dense layer, Grad-CAM is the tokens times the class's weights.
        (record,) = records(*arguments, "--method", "gradcam")
        tokens = keras.Model(model.input, model.get_layer(default).output)(PIXELS[None])
        heat = np.reshape(tokens[0] @ model.get_layer("head").kernel[:, 1:2], (4, 6))
        np.testing.assert_allclose(record["heatmap"], heat.clip(0) / heat.max(), atol=1e-3)


@given(st.integers(2, 9), st.integers(2, 9), st.integers(0, 5), st.integers(0, 2), st.booleans())
def test_a_grid_is_found_among_any_tokens(rows, columns, before, after, channels_first):
    grid = np.meshgrid((np.arange(columns) + 0.5) / columns, (np.arange(rows) + 0.5) / rows)
    points = np.pad(np.reshape(grid, (2, -1)), ((0, 0), (before, after)), constant_values=np.nan)
    order = (0, 2, 1) if channels_first else (0, 1, 2)
    output = np.arange(points.shape[1] * 3.0).reshape(1, -1, 3)
    points = points[:, None, None] if channels_first else points[:, None, :, None]
    place = Place(points, 1 / np.array([columns, rows]), Box(0, 0, 1, 1))
    own = output.transpose(order)
    layer = fit_tokens(LayerInfo("tokens", "Add", own.shape[1:], "other"), place)
    assert (layer.shape, layer.set_aside) == ((rows, columns, 3), (before, after))
    assert layer.maps(own)[0, 1, 0, 0] == 3 * (before + columns)
    np.testing.assert_array_equal(layer.holding(layer.maps(own), own), own)
