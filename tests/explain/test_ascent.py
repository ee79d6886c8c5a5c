"""The gradients that draw filters equal those of a plain GradientTape."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers
from support import conversion_failures, tile_of

from cnnviz_cli.models.targets import Target
from cnnviz_cli.runtime.opening import open_probe


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_close(got, expected, share):
    assert np.abs(expected).max() > 0
    np.testing.assert_allclose(got, expected, atol=share * np.abs(expected).max())


def residual_network():
    """Smooth, so that rounding flips no gate."""
    keras.utils.set_random_seed(0)
    image = keras.Input((41, 46, 3))
    x = layers.Conv2D(8, 3, padding="same", activation="tanh", name="first")(image)
    branch = layers.Conv2D(8, 3, padding="same")(x)
    branch = layers.BatchNormalization(gamma_initializer="uniform")(branch)
    x = layers.Activation("tanh", name="block")(x + branch)
    x = layers.Conv2D(8, 3, 2)(layers.ZeroPadding2D(1)(x)) + layers.Conv2D(8, 1, 2)(x)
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
        model, layer, image, lambda maps: tf.reduce_mean(maps[..., 3] - maps[..., 1])
    )
    for runtime in ("auto", "tensorflow"):
        probe = open_probe("model.keras", preprocess="raw", runtime=runtime)
        found = probe.pixel_gradient(image, [Target(3, versus=1, layer=layer)])
        assert_close(found.scores, [np.mean(interior[..., 3] - interior[..., 1])], 1e-4)
        assert_close(found.at_pixels, expected, 1e-4)
    assert conversion_failures() == []


@pytest.mark.parametrize(("library", "file"), [(keras, "model.keras"), (tf_keras, "model.h5")])
def test_kernels_that_bypass_the_converter_give_the_same_gradient(own_cache, library, file):
    def normed(x):
        norm = library.layers.BatchNormalization()
        y = norm(x)
        norm.set_weights(list(np.random.default_rng(0).uniform(0.5, 1.5, (4, 64))))
        return y

    def convolved(x, **options):
        return library.layers.Conv2D(64, 3, padding="same", bias_initializer="ones", **options)(x)

    image = library.Input((12, 12, 3))
    x = normed(convolved(convolved(image), strides=2))
    shared = convolved(library.layers.Activation("tanh")(x))  # its norm must not be folded into it
    x = convolved(library.layers.Add()([normed(shared), shared]), name="last")
    model = library.Model(image, x)
    model.save(file)
    with tf.GradientTape() as tape:
        tape.watch(pixels := tf.constant(normal(1, 12, 12, 3)))
        score = tf.reduce_mean(model(pixels)[:, 2:-2, 2:-2, 3])
    probe = open_probe(file, preprocess="raw")
    found = probe.pixel_gradient(pixels.numpy(), [Target(3, layer="last")])
    assert_close(found.scores, [score.numpy()], 1e-4)
    assert_close(found.at_pixels, tape.gradient(score, pixels).numpy(), 1e-4)
    assert conversion_failures() == []


def test_the_pixel_method_is_the_classic_recipe(records):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((None, None, 3)),
            layers.Conv2D(8, 3, activation="tanh"),
            layers.Conv2D(8, 3, activation="tanh"),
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
    got = probe.pixel_gradient(image, [Target(1, layer="inner/last")]).scores
    assert_close(got, [np.mean(maps[:, 2:-2, 2:-2, 1])], 1e-4)
    logits = large.layers[2](large.layers[1](maps))
    assert_close(probe.pixel_gradient(image, [Target(2)]).scores, logits[:, 2], 1e-4)
