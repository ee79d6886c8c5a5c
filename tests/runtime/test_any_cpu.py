"""Models run, and run quickly, whether or not the CPU suits oneDNN."""

import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BOTH, STRIPES, conversion_failures, run_process

from cnnviz_cli.models.layers import cam_layers
from cnnviz_cli.models.targets import Target
from cnnviz_cli.runtime.keras import startup
from cnnviz_cli.runtime.keras.convolutions import portable_convolutions
from cnnviz_cli.runtime.opening import open_probe

HAS_ONEDNN = os.environ.get("TF_ENABLE_ONEDNN_OPTS") != "0"


def without(*names):
    return {name: value for name, value in os.environ.items() if name not in names}


def convolution_matrix(shape, kernel, strides, dilation, before, cells):
    """A grouped convolution written out as output cells × input cells, by its definition."""
    matrix = np.zeros((*cells, kernel.shape[3], *shape))
    inputs, outputs = kernel.shape[2:]
    per_group = outputs // (shape[2] // inputs)
    for y, x, v, u, i, o in np.ndindex(*cells, *kernel.shape):
        row = y * strides[0] + v * dilation - before[0]
        column = x * strides[1] + u * dilation - before[1]
        if 0 <= row < shape[0] and 0 <= column < shape[1]:
            matrix[y, x, o, row, column, o // per_group * inputs + i] = kernel[v, u, i, o]
    return matrix


@settings(max_examples=40)
@given(
    sides=st.tuples(st.integers(1, 3), st.integers(1, 4)),
    strides=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    dilation=st.integers(1, 2),
    groups=st.sampled_from([1, 2, 4]),
    padding=st.sampled_from(["SAME", "VALID", (2, 1)]),
)
def test_any_convolution_and_its_gradient(sides, strides, dilation, groups, padding):
    rng, shape = np.random.default_rng(0), (8, 9, 4)
    maps, kernel = rng.random((1, *shape), "f"), rng.random((*sides, 4 // groups, 8), "f")
    before = padding if isinstance(padding, tuple) else (0, 0)
    given = padding if isinstance(padding, str) else [(0, 0), (0, 0), (2, 0), (1, 3)]

    @tf.function(input_signature=[tf.TensorSpec((None, 4, 8, 9))], autograph=False)
    def run(first):
        with portable_convolutions:
            output = tf.nn.conv2d(first, kernel, strides, given, "NCHW", dilation)
            output = tf.transpose(output, (0, 2, 3, 1))
            weights = tf.constant(rng.random((1, *output.shape[1:]), "f"))
            return output, weights, tf.gradients(output, first, weights)[0]

    output, weights, gradient = run(maps.transpose(0, 3, 1, 2))
    cells = output.shape[1:3]
    if padding == "SAME":
        before = [
            max((cells[i] - 1) * strides[i] + (sides[i] - 1) * dilation + 1 - shape[i], 0) // 2
            for i in (0, 1)
        ]
    matrix = convolution_matrix(shape, kernel, strides, dilation, before, cells)
    np.testing.assert_allclose(output[0], np.tensordot(matrix, maps[0], 3), atol=1e-4)
    expected = np.tensordot(weights[0], matrix, 3).transpose(2, 0, 1)
    np.testing.assert_allclose(gradient[0], expected, atol=1e-4)


@pytest.mark.parametrize("runtime", ["auto", "tensorflow"])
@pytest.mark.parametrize(
    ("sides", "strides"), [((2, 2, 2), (2, 2, 2)), ((3, 3, 3), (2, 2, 2)), ((2, 2, 1), (2, 2, 1))]
)
def test_a_volume_s_tied_maxima_give_the_first_their_gradient(own_cache, runtime, sides, strides):
    kinds, shape = keras.layers, (4, 6, 8)
    steps = [
        kinds.Conv3D(1, 1, kernel_initializer="ones", name="same"),
        kinds.MaxPool3D(sides, strides, "same"),
        kinds.Flatten(),
        kinds.Dense(2, kernel_initializer="ones"),
    ]
    keras.Sequential([keras.Input((*shape, 1)), *steps]).save("m.keras")
    volume, expected = np.random.default_rng(0).integers(0, 3, shape), np.zeros(shape)
    for cell in np.ndindex(*np.floor_divide(shape, strides)):
        corner = np.multiply(cell, strides)
        window = volume[tuple(map(slice, corner, corner + sides))]
        expected[tuple(corner + np.unravel_index(window.argmax(), window.shape))] += 1
    probe = open_probe("m.keras", runtime=runtime, output="logits", preprocess="raw")
    probe.backend.compiles_at_once = True
    forward = probe.forward(np.float32(volume[..., None]), cam_layers(probe.model, "same"))
    (gradient,) = probe.layer_gradients(forward, Target(1))
    np.testing.assert_allclose(gradient[..., 0], expected, atol=1e-6)
    assert not conversion_failures()


def awkward_model(library, layout):
    """Grouped, dilated, depthwise and transposed convolutions with both kinds of pooling."""
    kinds, options = library.layers, {"data_format": layout}
    biased = {"bias_initializer": "ones", **options}
    is_first = layout == "channels_first"
    return library.Sequential(
        [
            library.Input((3, 24, 28) if is_first else (24, 28, 3)),
            kinds.Rescaling(1 / 255),
            kinds.Conv2D(4, 3, activation="tanh", name="early", **biased),
            kinds.BatchNormalization(axis=1 if is_first else 3),
            kinds.Conv2D(6, 3, 2, "same", groups=2, activation="relu", **biased),
            kinds.DepthwiseConv2D(3, padding="same", **biased),
            kinds.MaxPooling2D(2, 1, **options),
            kinds.Conv2D(6, 3, padding="same", dilation_rate=2, groups=6, **biased),
            kinds.Conv2DTranspose(4, 3, 2, **biased),
            kinds.AveragePooling2D(2, **options),
            kinds.GlobalAveragePooling2D(**options),
            kinds.Dense(3),
        ]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "path", "runtime"),
    [
        (keras, "m.keras", "auto"),
        (tf_keras, "m.h5", "tensorflow"),
        (tf_keras, "saved", "tensorflow"),
    ],
)
def test_channels_first_gives_what_channels_last_does(library, path, runtime):
    """The reference is the channels-last twin, and central differences for its gradient."""
    library.utils.set_random_seed(0)
    twin, model = (awkward_model(library, f"channels_{end}") for end in ("last", "first"))
    model.set_weights(twin.get_weights())
    model.save(path)
    rng = np.random.default_rng(0)
    image, step = np.float32(rng.uniform(0, 255, (24, 28, 3))), rng.choice([-1, 1], (24, 28, 3))
    here, above, below = np.asarray(twin(np.float32([image, image + step / 4, image - step / 4])))
    probe = open_probe(path, runtime=runtime, output="logits")
    forward = probe.forward(image, cam_layers(probe.model, "early"))
    np.testing.assert_allclose(forward.logits, here, atol=1e-4)
    (at_layer,) = probe.layer_gradients(forward, Target(1))
    assert at_layer.shape == (22, 26, 4)
    at_pixels = probe.pixel_gradient([image, image], [Target(1)] * 2).at_pixels[1]
    assert np.sum(at_pixels * step) == pytest.approx(2 * (above - below)[1], rel=0.1)
    twin.save(f"last-{path}")
    last = open_probe(f"last-{path}", runtime=runtime, output="logits")
    np.testing.assert_allclose(
        last.pixel_gradient([image], [Target(1)]).at_pixels[0], at_pixels, atol=1e-7, rtol=1e-2
    )
    guided = probe.pixel_gradient([image], [Target(1)], "guided").at_pixels
    assert guided.any()


@pytest.mark.slow
@pytest.mark.hardware
@pytest.mark.skipif(not HAS_ONEDNN, reason="this run is without oneDNN already")
def test_all_of_that_holds_without_onednn():
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "gradient or channels_first"]
    environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": "0"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.slow
def test_onednn_s_reference_convolution_is_never_run():
    """The ceiling makes any x86 CPU act as one without AVX-512, and oneDNN logs what it runs."""
    environment = without("TF_ENABLE_ONEDNN_OPTS")
    environment |= {"ONEDNN_MAX_CPU_ISA": "AVX2", "ONEDNN_VERBOSE": "1"}
    arguments = ["gradcam", BOTH, "-m", STRIPES, "--runtime", "tensorflow", "--debug"]
    result = run_process(*arguments, env=environment)
    assert result.code == 0
    assert "convolution,ref" not in result.out + result.err


@pytest.mark.parametrize(("has_avx512", "is_slow"), [(True, False), (False, True)])
def test_onednn_is_avoided_only_without_avx512(monkeypatch, has_avx512, is_slow):
    monkeypatch.delenv("ONEDNN_MAX_CPU_ISA", raising=False)
    monkeypatch.setattr(startup.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(startup, "__cpu_features__", {"AVX512BW": has_avx512})
    assert startup._onednn_is_slow() == is_slow
