"""Models made of random blocks. RANDOM_MODELS=300 asks for a longer run."""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from blocks import BLOCKS, LINEAR, build, chains, weighted
from hypothesis import HealthCheck, event, given, settings
from hypothesis import strategies as st
from keras import layers, ops
from PIL import Image

from cnnviz_cli.runtime.opening import open_probe

pytestmark = pytest.mark.slow
many = settings(
    max_examples=int(os.environ.get("RANDOM_MODELS", 8)), suppress_health_check=list(HealthCheck)
)
HEIGHT, WIDTH, PATCH = 56, 72, 12


def colours(image):
    detector = layers.Conv2D(2, 1, activation="relu", use_bias=False)
    kernel = np.array([[1, -1], [0, 0], [-1, 1]])[None, None]
    return weighted(detector, layers.Rescaling(1 / 255)(image), kernel)


def attended(x):
    scores = weighted(layers.Conv2D(1, 1, use_bias=False), x, np.ones((1, 1, 2, 1)))
    attention = layers.Softmax(axis=1)(layers.Reshape((-1, 1))(scores))
    return 20 * layers.Flatten()(layers.Dot(1)([attention, layers.Reshape((-1, 2))(x)]))


def flattened(x):
    flat = layers.Flatten()(layers.Permute((3, 1, 2))(x))
    cells = x.shape[1] * x.shape[2]
    kernel = np.repeat(np.eye(2), cells, axis=0) * 40 / cells
    return weighted(layers.Dense(2, use_bias=False), flat, kernel)


POOLS = {
    "mean": lambda x: 40 * layers.GlobalAveragePooling2D()(x),
    "maximum": lambda x: 2 * layers.GlobalMaxPooling2D()(x),
    "attention": attended,
    "flatten": flattened,
}
FROM_LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
# By name: the output from each branch's logits, the loss, and the probabilities from that output.
HEADS = {
    "softmax": (lambda each: layers.Softmax()(sum(each)), None, lambda y: y),
    "sigmoids": (lambda each: ops.sigmoid(sum(each)), None, lambda y: y),
    "sigmoid": (lambda each: ops.sigmoid(sum(each)[:, 1:]), None, lambda y: [1 - y[0], y[0]]),
    "log softmax": (lambda each: ops.log_softmax(sum(each)), None, np.exp),
    "logits": (sum, FROM_LOGITS, lambda y: np.exp(y) / np.exp(y).sum()),
    "mean of softmaxes": (
        lambda each: layers.Average()([ops.softmax(x) for x in (*each, each[0] / 2)]),
        None,
        lambda y: y,
    ),
    "mean of sigmoids": (
        lambda each: layers.Average()([ops.sigmoid(x) for x in (*each, each[0] / 2)]),
        None,
        lambda y: y,
    ),
    "bare": (sum, None, lambda y: [None, None]),
}


def planted(index, left, top):
    picture = np.full((HEIGHT, WIDTH, 3), 128, np.uint8)
    picture[top : top + PATCH, left : left + PATCH] = np.eye(3)[2 * index] * 255
    return picture


@many
@given(
    trunk=chains(BLOCKS, 4),
    branches=st.lists(
        st.tuples(chains(BLOCKS, 3), st.sampled_from(list(POOLS))), min_size=1, max_size=2
    ),
    head=st.sampled_from(list(HEADS)),
    index=st.integers(0, 1),
    runtime=st.sampled_from(["auto", "tensorflow"]),
    seed=st.integers(0, 999),
)
def test_probabilities_are_keras_s_and_the_peak_is_on_the_patch(
    records, trunk, branches, head, index, runtime, seed
):
    keras.utils.clear_session(free_memory=False)
    image = keras.Input((HEIGHT, WIDTH, 3))
    shared, stride = build(colours(image), trunk)
    built = [build(shared, chain, stride) for chain, _ in branches]
    pooled = [POOLS[pool](x) for (x, _), (_, pool) in zip(built, branches, strict=True)]
    logits = [weighted(layers.Dense(2, use_bias=False), x, 2 * np.eye(2) - 1) for x in pooled]
    finish, loss, probabilities = HEADS[head]
    model = keras.Model(image, finish(logits))
    if loss:
        model.compile(loss=loss)
    model.save("model.keras")
    # Of a few places, the first that no crop hides from the model.
    corners = np.random.default_rng(seed).integers(0, (WIDTH - PATCH, HEIGHT - PATCH), (12, 2))
    batch = np.float32([planted(index, *corner) for corner in corners])
    effects = keras.Model(image, sum(logits))(batch).numpy()[:, index]
    chosen = int(np.argmax(effects >= 0.9 * effects.max()))
    Image.fromarray(np.uint8(batch[chosen])).save("patch.png")

    (record,) = records(
        "gradcam", "patch.png", "-m", "model.keras", "--class", index, "--runtime", runtime
    )
    event(f"{len(record['layer'].split('+'))} layers on {runtime}")
    own = model(batch[chosen : chosen + 1]).numpy()[0]
    got = sorted(record["predictions"], key=lambda one: one["index"])
    assert [one["probability"] for one in got] == pytest.approx(list(probabilities(own)), abs=1e-4)
    if head == "bare":
        assert [one["logit"] for one in got] == pytest.approx(own, abs=1e-3)
    middle, peak = corners[chosen] + (PATCH - 1) / 2, [record["peak"][axis] for axis in "xy"]
    assert np.abs(peak - middle).max() <= PATCH / 2 + max(stride for _, stride in built) / 2


@many
@given(chains(LINEAR, 5))
def test_a_cell_lies_at_the_centre_of_its_receptive_field(chain):
    keras.utils.clear_session(free_memory=False)
    image = keras.Input((112, 128, 2))
    last, _ = build(image, [*chain, ("convolution", 1, 1, "same")])
    grey = keras.Input((112, 128, 1))
    keras.Model(grey, keras.Model(image, last)(ops.tile(grey, (1, 1, 1, 2)))).save("model.keras")
    layer = open_probe("model.keras", runtime="tensorflow").model.description.layers[-1]
    row, column = np.array(layer.shape[:2]) // 2
    ones = tf.ones((1, 112, 128, 2))
    with tf.GradientTape() as tape:
        tape.watch(ones)
        cell = keras.Model(image, last)(ones)[0, row, column, 0]
    field = tape.gradient(cell, ones).numpy()[0, ..., 0]
    centre = [np.average(axis + 0.5, weights=field) for axis in np.indices(field.shape)[::-1]]
    placed = layer.placement.points(layer.shape)[:, row, column] * (128, 112)
    # A transposed convolution's cells lean to either side in turn, and so may those beside padding.
    leans = any(name == "transposed" for name, *_ in chain)
    np.testing.assert_allclose(placed, centre, atol=1 if leans else 0.2)
