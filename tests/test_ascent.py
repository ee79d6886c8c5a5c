"""The shortcuts that drawing takes give the numbers of the plain computation."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from ai_edge_litert.interpreter import Interpreter
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers
from support import conversion_failures, tile_of
from tensorflow.lite.python.convert import convert_graphdef

from cnnviz_cli.runtime.graph.trimming import trimmed
from cnnviz_cli.runtime.graph.winograd import with_fewer_products
from cnnviz_cli.runtime.opening import open_probe
from cnnviz_cli.support.arrays import Size

paddings = st.sampled_from(["SAME", "VALID"])


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_close(got, expected, share):
    assert np.abs(expected).max() > 0
    np.testing.assert_allclose(got, expected, atol=share * np.abs(expected).max())


@settings(max_examples=15)
@given(st.integers(20, 31), st.integers(18, 21), st.integers(2, 5), st.integers(3, 4), paddings)
def test_winograd_s_convolution_matches_tensorflow_s(rows, columns, height, width, padding):
    def layer(maps):
        return tf.nn.relu(
            tf.nn.conv2d(maps, normal(height, width, 96, 80), 1, padding) + normal(80)
        )

    maps = normal(1, rows, columns, 96)
    with tf.Graph().as_default() as graph:
        given_maps = tf.compat.v1.placeholder(tf.float32, maps.shape)
        output = layer(given_maps)
    direct = convert_graphdef(graph.as_graph_def(), [given_maps], [output])
    interpreter = Interpreter(model_content=with_fewer_products(direct))
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], maps)
    interpreter.invoke()
    got = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    assert_close(got, layer(maps), 2e-5)
    kinds = [operation["op_name"] for operation in interpreter._get_ops_details()]
    assert kinds.count("CONV_2D") > 1
    assert kinds.count("DELEGATE") == 1


STEPS = {
    "same": lambda x: tf.nn.conv2d(x, normal(3, 2, 2, 2), 1, "SAME"),
    "valid": lambda x: tf.nn.conv2d(x, normal(2, 3, 2, 2), 1, "VALID"),
    "strided": lambda x: tf.nn.conv2d(x, normal(3, 3, 2, 2), 2, "SAME"),
    "dilated": lambda x: tf.nn.conv2d(x, normal(3, 3, 2, 2), 1, "SAME", dilations=2),
    "depthwise": lambda x: tf.nn.depthwise_conv2d(x, normal(5, 5, 2, 1), [1] * 4, "SAME"),
    "padded": lambda x: tf.pad(x, ((0, 0), (1, 4), (3, 0), (0, 0))),
    "residual": lambda x: x + tf.nn.relu(STEPS["same"](x) + normal(2)),
    "by column": lambda x: x * normal(x.shape[2], 2),
    "by cell": lambda x: x + normal(*x.shape),
    "by plane": lambda x: x - normal(*x.shape[1:]),
    "excited": lambda x: x * tf.sigmoid(tf.reduce_mean(x, (1, 2), keepdims=True)),
    "pooled": lambda x: tf.nn.max_pool2d(x, 3, 1, "SAME"),
    "frozen norm": lambda x: tf.compat.v1.nn.fused_batch_norm(
        x, *np.ones((4, 2), "f"), is_training=False
    )[0],
    "live norm": lambda x: tf.compat.v1.nn.fused_batch_norm(x, *np.ones((2, 2), "f"))[0],
}


@settings(max_examples=100)
@given(st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=4), st.data())
def test_a_trimmed_computation_gives_that_part_of_the_whole(steps, data):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        whole = given_maps = tf.compat.v1.placeholder(tf.float32, (1, 33, 38, 2))
        for step in steps:
            whole = STEPS[step](whole)
        top, left = start = [data.draw(st.integers(0, side - 1)) for side in whole.shape[1:3]]
        size = [data.draw(st.integers(1, whole.shape[1 + i] - start[i])) for i in (0, 1)]
        tensors = [whole, trimmed(whole, start, size)]
        expected, got = session.run(tensors, {given_maps: normal(1, 33, 38, 2)})
    np.testing.assert_allclose(
        got,
        expected[:, top : top + size[0], left : left + size[1]],
        atol=1e-5 * np.abs(expected).max(),
    )


def residual_network():
    """Wide enough for Winograd's convolution, and smooth, so that rounding flips no gate."""
    keras.utils.set_random_seed(0)
    image = keras.Input((41, 46, 3))
    x = layers.Conv2D(64, 3, padding="same", activation="tanh", name="first")(image)
    branch = layers.Conv2D(64, 3, padding="same")(x)
    branch = layers.BatchNormalization(gamma_initializer="uniform")(branch)
    x = layers.Activation("tanh", name="block")(x + branch)
    x = layers.Conv2D(64, 3, 2)(layers.ZeroPadding2D(1)(x)) + layers.Conv2D(64, 1, 2)(x)
    x = layers.Conv2D(5, 3, padding="same", name="last")(layers.Activation("tanh")(x))
    model = keras.Model(image, layers.Dense(2)(layers.GlobalAveragePooling2D()(x)))
    model.save("model.keras")
    return model


def tape_gradient(model, layer, image, score):
    features = keras.Model(model.inputs[0], model.get_layer(layer).output)
    watched = tf.constant(image)
    with tf.GradientTape() as tape:
        tape.watch(watched)
        interior = features(watched)[:, 2:-2, 2:-2]
        total = score(interior)
    return interior.numpy(), tape.gradient(total, watched).numpy()


@pytest.mark.parametrize("layer", ["first", "block", "last"])
def test_a_layer_s_interior_and_its_gradient_match_a_tape(own_cache, layer):
    model, image = residual_network(), normal(1, 41, 46, 3)
    interior, expected = tape_gradient(
        model, layer, image, lambda maps: tf.reduce_sum(maps * normal(*maps.shape))
    )
    for runtime in ("auto", "tensorflow"):
        probe = open_probe("model.keras", preprocess="raw", runtime=runtime)
        landscape = probe.landscape(Size(46, 41), layer)
        assert_close(landscape.target(image), interior, 1e-4)
        assert_close(landscape.towards(normal(*interior.shape))(image)[0], expected, 1e-4)
    assert conversion_failures() == []


def test_the_pixel_method_is_the_classic_recipe(records):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((None, None, 3)),
            layers.Conv2D(64, 3, activation="tanh"),
            layers.Conv2D(64, 3, activation="tanh"),
            layers.Conv2D(4, 3, name="last"),
        ]
    )
    model.save("model.keras")
    (record,) = records(
        *("filters", "-m", "model.keras", "--input-size", 40, "--preprocess", "unit"),
        *("--method", "pixel", "--layer", "last", "--filters", 2, "--size", 200, "--steps", 3),
    )
    image = np.random.default_rng([0, 2]).uniform(0.4, 0.6, (1, 200, 200, 3)).astype(np.float32)
    for step in range(4):
        interior, gradient = tape_gradient(model, "last", image, lambda m: tf.reduce_sum(m[..., 2]))
        if step < 3:
            image = image + 10 * gradient / np.linalg.norm(gradient)
    expected = np.clip((image - image.mean()) / image.std() * 64 + 128, 0, 255)[0, 25:-25, 25:-25]
    assert record["filters"][0]["activation"] == pytest.approx(interior[..., 2].mean(), rel=1e-3)
    assert np.abs(tile_of(record, 0) - expected).max() < 1.1


@pytest.mark.parametrize("method", ["fourier", "pixel"])
@pytest.mark.parametrize("runtime", ["auto", "tensorflow"])
def test_layers_after_a_dense_layer_on_a_map_can_be_drawn(cli, method, runtime):
    """As in ConvNeXt. The filter is the red channel, which the picture should raise."""
    body = [layers.Dense(1, "gelu"), layers.Conv2D(1, 1, kernel_initializer="ones", name="last")]
    model = keras.Sequential([keras.Input((16, 16, 3)), layers.Conv2D(3, 1), *body])
    model.layers[0].kernel.assign(np.eye(3)[None, None])
    model.layers[1].kernel.assign([[1.0], [-1], [-1]])
    model.save("model.keras")
    result = cli(
        *("filters", "-m", "model.keras", "--preprocess", "signed", "--layer", "last"),
        *("--method", method, "--runtime", runtime, "--json"),
    )
    red, green, blue = tile_of(result.records[0], 0).mean(axis=(0, 1))
    assert red > max(green, blue) + 60
    assert "does not convert" not in result.err


SIZE_BOUND = {
    "transposed": lambda layers: layers.Conv2DTranspose(4, 3, 2, "same"),
    "bilinear": lambda layers: layers.UpSampling2D(interpolation="bilinear"),
    "dilated": lambda layers: layers.Conv2D(4, 3, dilation_rate=3),
    "cropped": lambda layers: layers.CenterCrop(9, 9),
}


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "keras2"])
@pytest.mark.parametrize("kind", SIZE_BOUND)
def test_another_size_gives_what_a_model_built_for_it_gives(library, kind):
    def network(side):
        parts = library.layers
        body = [parts.Conv2D(4, 3, 2), SIZE_BOUND[kind](parts), parts.Conv2D(2, 3, name="last")]
        inner = library.Sequential([library.Input((side, side, 3)), *body], name="inner")
        head = [parts.GlobalAveragePooling2D(), parts.Dense(3), parts.Softmax()]
        return library.Sequential([library.Input((side, side, 3)), inner, *head])

    small, large, image = network(26), network(45), normal(1, 45, 45, 3)
    large.set_weights(small.get_weights())
    small.save("model.keras")
    probe = open_probe("model.keras", preprocess="raw", runtime="tensorflow")
    maps = large.layers[0](image)
    got = probe.landscape(Size(45, 45), "inner/last").target(image)
    assert_close(got, maps[:, 2:-2, 2:-2], 1e-5)
    logits = large.layers[2](large.layers[1](maps))
    assert_close(probe.landscape(Size(45, 45), None).target(image), logits, 1e-4)
