"""The default method and layer for a head that keeps places, in every format, against a tape."""

from pathlib import Path

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from keras import layers
from support import BOTH, DATA, STRIPES, copy, pixels

import cnnviz
from cnnviz_cli.explain.explain import Heatmap
from cnnviz_cli.images.geometry import Box, Placement
from cnnviz_cli.runtime.exported.gradient import RULES
from cnnviz_cli.support.arrays import Size

RELEASE = DATA / "release-0.2"
FLATTEN = RELEASE / "flatten.keras"  # maps of 23, 21, 10, 8 and 4 cells a side
# Max pooling ties on a flat picture, so finite differences and a tape give different slopes.
NOISE = np.random.default_rng(0).integers(0, 256, (96, 96, 3), np.uint8)
BATCH = np.float32(NOISE[None])


def taped(layer, index, averaged=False):
    """HiResCAM, or Grad-CAM if the gradient is averaged."""
    *body, head = keras.models.load_model(FLATTEN).layers
    values = tf.constant(BATCH)
    with tf.GradientTape() as tape:
        for part in body:
            values = part(values)
            if part.name == layer:
                tape.watch(maps := values)
        logit = (values @ head.kernel + head.bias)[0, index]
    gradient = tape.gradient(logit, maps).numpy()[0]
    weights = gradient.mean((0, 1)) if averaged else gradient
    heat = np.maximum((maps.numpy()[0] * weights).sum(2), 0)
    return heat / (heat.max() or 1)


def as_onnx(model):
    text = """<ir_version: 8, opset_import: ["" : 17]> m (float[1,3,96,96] x) => (float[1,3] y) {
        a = Conv<strides=[4,4]>(x, w0, w1)  c1 = Relu(a)  b = Conv(c1, w2, w3)  c2 = Relu(b)
        p2 = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c2)  c = Conv(p2, w4, w5)  c3 = Relu(c)
        p3 = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c3)  t = Transpose<perm=[0,2,3,1]>(p3)
        f = Flatten(t)  s = Gemm(f, w6, w7)  y = Softmax(s) }"""
    made = onnx.parser.parse_model(text)
    for number, weights in enumerate(model.get_weights()):
        weights = weights.transpose(3, 2, 0, 1) if weights.ndim == 4 else weights
        made.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"w{number}"))
    onnx.save(made, "m.onnx")
    return cnnviz.load("m.onnx", preprocess="unit")


def as_tflite(model):
    Path("m.tflite").write_bytes(tf.lite.TFLiteConverter.from_keras_model(model).convert())
    return cnnviz.load("m.tflite", preprocess="raw")


def as_module(model):
    torch = pytest.importorskip("torch")
    nn = torch.nn
    module = nn.Sequential(
        *(nn.Conv2d(3, 6, 5, 4), nn.ReLU(), nn.Conv2d(6, 6, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 6, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(96, 3)),
    )
    *body, kernel, bias = model.get_weights()
    kernel = kernel.reshape(4, 4, 6, 3).transpose(3, 2, 0, 1).reshape(3, -1)
    body = [weights.transpose(3, 2, 0, 1) if weights.ndim == 4 else weights for weights in body]
    for parameter, weights in zip(module.parameters(), [*body, kernel, bias], strict=True):
        parameter.data = torch.tensor(weights)
    return cnnviz.load(module, input_size=96, preprocess="unit", output="logits")


@pytest.mark.parametrize("opened", [cnnviz.load, as_onnx, as_tflite, as_module, "differences"])
def test_a_flatten_head_gets_hirescam_at_a_finer_layer(opened, request, monkeypatch):
    if opened == "differences":
        request.getfixturevalue("own_cache")
        monkeypatch.delitem(RULES, "Gemm")
        opened = as_onnx
    lens = opened(keras.models.load_model(FLATTEN))
    found = lens.gradcam(NOISE, [0, 1, 2])
    assert {(made.method, made.heatmap.shape) for made in found.maps} == {("hirescam", (21, 21))}
    for index, made in enumerate(found.maps):
        assert np.abs(made.heatmap - taped("c2", index)).mean() < 0.002
    textbook = lens.gradcam(NOISE, 1, method="gradcam")
    assert not textbook.empty
    np.testing.assert_allclose(textbook.heatmap, taped("p3", 1, averaged=True), atol=0.01)


def tower(side, *parts):
    return keras.Sequential([keras.Input((side, side, 3)), layers.Rescaling(1 / 255), *parts])


def conv(name, stride=2):
    return layers.Conv2D(4, 3, stride, "same", activation="relu", name=name)


@pytest.mark.parametrize(
    ("side", "pooling", "expected"),
    [
        (32, layers.GlobalMaxPooling2D, ("gradcam", "c")),
        (64, layers.Flatten, ("hirescam", "c")),  # 8×8 is enough
        (32, layers.Flatten, ("hirescam", "b")),  # the cells of a are only two pixels wide
        (8, layers.Flatten, ("hirescam", "b")),  # no map has 6×6, and that of c is 1×1
    ],
)
def test_the_default_by_head_and_size(side, pooling, expected):
    keras.utils.set_random_seed(0)  # with some weights, every ReLU of the last layer is shut
    model = tower(side, conv("a"), conv("b"), conv("c"), pooling(), layers.Dense(2, "softmax"))
    found = cnnviz.load(model).gradcam(BOTH)
    assert (found.method, found.layer) == expected


def test_check_takes_the_same_default(records):
    assert records("check", BOTH, "-m", FLATTEN, "--runtime", "tensorflow")[0]["layer"] == "c2"


def test_a_released_baseline_keeps_its_own_method_and_layer(cli):
    keras.models.load_model(FLATTEN).save("again.keras")  # the same weights, in other bytes
    with open("again.keras", "ab") as file:
        file.write(b" ")
    for model in (FLATTEN, "again.keras"):
        arguments = ["-m", model, "--runtime", "tensorflow", "--heatmap-tolerance", 0.01]
        assert cli("check", BOTH, *arguments, "--baseline", RELEASE / "baseline").code == 0


def test_a_baseline_keeps_its_fit_and_names_another_setting_once(cli, records):
    for name in "abc":
        keras.utils.save_img(f"{name}.png", pixels(BOTH)[: 60 + ord(name) % 9])
    copy(STRIPES, "model.keras")
    pictures = ["a.png", "b.png", "c.png", "-m", "model.keras"]
    records("gradcam", *pictures, "--fit", "crop", "-o", "baseline")
    check = ["check", *pictures, "--baseline", "baseline", "--heatmap-tolerance", 0.01]
    assert cli(*check).code == 0
    for flag, value, then in (("--fit", "pad", "crop"), ("--preprocess", "unit", "raw")):
        result = cli(*check, flag, value)
        assert result.refused(f"made with {flag} {then}")
        assert (result.err.count(flag), result.out) == (1, "")


@pytest.mark.parametrize("mirrored", [False, True])
def test_heat_is_not_drawn_as_a_streak_across_a_wide_margin(mirrored):
    # Two cells of 2 pixels, centred on pixels 1 and 3 of 8: a margin of 0.5 cells and one of 2.
    across = (-0.5, 0, 0.9375) if mirrored else (0.5, 0, 0.0625)
    heatmap, size = Heatmap(np.ones((1, 2)), Placement((*across, 0, 1, 0))), Size(8, 1)
    seen, expected = Placement.over(Box.around(size)), [1, 1, 1, 1, 0.75, 0.5, 0.25, 0]
    assert heatmap.drawn(size, seen)[0] == pytest.approx(expected[:: -1 if mirrored else 1])
    assert heatmap.on(size, seen).min() == 1
