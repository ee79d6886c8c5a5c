"""ONNX files, against ONNX Runtime's own numbers, a tape, and pytorch-grad-cam."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper
from PIL import Image
from support import (
    BOTH,
    DATA,
    FORMS,
    HORIZONTAL,
    PATCHES,
    SAMPLES,
    VERTICAL,
    by_index,
    copy,
    imported_by,
    inside,
    pixels,
    taped_gradcam,
)

from cnnviz_cli.runtime.exported.gradient import RULES
from cnnviz_cli.runtime.opening import open_probe
from cnnviz_cli.support import extras

STRIPES = FORMS / "stripes.onnx"
WEIGHTS = {t.name: numpy_helper.to_array(t) for t in onnx.load(STRIPES).graph.initializer}
UNIT = ["-m", "m.onnx", "--preprocess", "unit"]
CLASSES = ["--class", 0, "--class", 1]
BODY = """c1 = Conv<pads=[1,1,1,1]>(x, w1, b1)  r1 = Relu(c1)
    p = AveragePool<kernel_shape=[4,4], strides=[4,4]>(r1)
    c2 = Conv<pads=[1,1,1,1]>(p, w2)  features = Relu(c2)"""
LOGITS = "g = GlobalAveragePool(features)  f = Flatten(g)  s = Gemm(f, w3)"
HEAD = f"{LOGITS}  y = Softmax(s)"


def saved(text, takes="float[1,3,96,96] x", gives="float[N,2] y", **constants):
    """In ONNX's own text format, with the striped model's weights at hand."""
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 17]> m ({takes}) => ({gives}) {{ {text} }}'
    )
    for name, value in (WEIGHTS | constants).items():
        value = np.asarray(value)
        value = value.astype("float32") if value.dtype == float else value
        model.graph.initializer.append(numpy_helper.from_array(value, name))
    onnx.save(model, "m.onnx")
    return model


def fed(path):
    return np.float32(pixels(path) / 255).transpose(2, 0, 1)[None]


def own_output(batch):
    session = onnxruntime.InferenceSession("m.onnx")
    return session.run(None, {session.get_inputs()[0].name: batch})[0][0]


def finds_both_patches(records, *options):
    found = records("gradcam", BOTH, *options, *CLASSES)
    return all(inside(record["peak"], PATCHES[n]) for n, record in enumerate(found))


RESHAPED = HEAD.replace("Flatten(g)", "Reshape(g, to)")
FORMS_OF_INPUT = {
    "free batch": (lambda: saved(f"{BODY} {HEAD}", "float[N,3,96,96] x"), UNIT),
    "batch of 4": (lambda: saved(f"{BODY} {RESHAPED}", "float[4,3,96,96] x", to=[4, 2]), UNIT),
    "measured batch": (
        lambda: saved(
            f"{BODY} n = Shape<end=1>(x)  to = Concat<axis=0>(n, rest) {RESHAPED}", rest=[-1]
        ),
        UNIT,
    ),
    "all free": (lambda: saved(f"{BODY} {HEAD}", "float[N,C,H,W] x"), [*UNIT, "--input-size", 96]),
    "channels last": (
        lambda: saved(f"x = Transpose<perm=[0,3,1,2]>(i) {BODY} {HEAD}", "float[N,96,96,3] i"),
        UNIT,
    ),
    "bytes": (
        lambda: saved(
            f"t = Transpose<perm=[0,3,1,2]>(i)  u = Cast<to=1>(t)  x = Div(u, white) {BODY} {HEAD}",
            "uint8[1,96,96,3] i",
            white=255.0,
        ),
        UNIT[:2],
    ),
    "scales itself": (
        lambda: saved(f"x = Div(i, white) {BODY} {HEAD}", "float[1,3,96,96] i", white=255.0),
        UNIT[:2],
    ),
    "half floats": (
        lambda: saved(
            f"{BODY} {HEAD}",
            "float16[1,3,96,96] x",
            "float16[1,2] y",
            **{name: value.astype("float16") for name, value in WEIGHTS.items()},
        ),
        UNIT,
    ),
    "log-softmax": (lambda: saved(f"{BODY} {LOGITS} y = LogSoftmax(s)"), UNIT),
    "softmax by hand": (
        lambda: saved(f"{BODY} {LOGITS} e = Exp(s) t = ReduceSum(e, one) y = Div(e, t)", one=[1]),
        UNIT,
    ),
}


@pytest.mark.parametrize("form", FORMS_OF_INPUT)
def test_each_form_of_input_and_head_gives_the_same_answers(records, form):
    make, options = FORMS_OF_INPUT[form]
    make()
    (record,) = records("predict", HORIZONTAL, *options)
    assert by_index(record) == pytest.approx(
        [0.95929, 0.04071], abs=2e-3 if "half" in form else 1e-4
    )
    assert finds_both_patches(records, *options)


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_quantised_models_give_their_own_numbers_and_a_map(cli, records, form):
    from onnxruntime import quantization

    class Pictures(quantization.CalibrationDataReader):
        waiting = iter([BOTH, HORIZONTAL, VERTICAL])

        def get_next(self):
            return (path := next(self.waiting, None)) and {"image": fed(path)}

    copy(STRIPES, "float.onnx")
    types = {"weight_type": quantization.QuantType.QUInt8}
    if form == "dynamic":
        quantization.quantize_dynamic("float.onnx", "m.onnx", **types)
    else:
        types["activation_type"] = quantization.QuantType.QUInt8
        how = quantization.QuantFormat[form]
        quantization.quantize_static("float.onnx", "m.onnx", Pictures(), how, **types)
    assert cli("predict", BOTH, "-m", "m.onnx").refused("--preprocess"), "clipping is no scaling"
    (record,) = records("predict", HORIZONTAL, *UNIT)
    assert by_index(record) == pytest.approx(own_output(fed(HORIZONTAL)), abs=1 / 255)
    assert finds_both_patches(records, *UNIT)


@pytest.mark.parametrize("by_differences", [False, True], ids=["backwards", "differences"])
@pytest.mark.parametrize("pooled", [True, False], ids=["pooled", "flattened"])
def test_gradients_match_a_tape_through_a_head_that_is_not_linear(
    cli, records, own_cache, monkeypatch, pooled, by_differences
):
    import tensorflow as tf

    if by_differences:
        monkeypatch.delitem(RULES, "Tanh")
    rng = np.random.default_rng(0)
    shapes = {"k": (6, 3, 8, 8), "j": (5, 6, 1, 1), "u": (5 if pooled else 720, 9), "v": (9, 3)}
    w = {name: np.float32(rng.normal(0, 0.3, shape)) for name, shape in shapes.items()}
    saved(
        "early = Conv<strides=[8,8]>(x, k)  t = Tanh(early)  late = Conv(t, j)"
        f" g = {'GlobalAveragePool' if pooled else 'Identity'}(late)  f = Reshape(g, to)"
        " h = MatMul(f, u)  a = Tanh(h)  s = MatMul(a, v)  y = Softmax(s)",
        gives="float[1,3] y",
        to=[1, -1],
        **w,
    )

    def early(batch):
        return tf.nn.conv2d(batch, w["k"].transpose(2, 3, 1, 0), 8, "VALID")

    def late(maps):
        return tf.tanh(maps) @ w["j"][:, :, 0, 0].T

    def head(maps):
        flat = tf.reduce_mean(maps, (1, 2)) if pooled else tf.transpose(maps, (0, 3, 1, 2))
        return tf.tanh(tf.reshape(flat, (1, -1)) @ w["u"]) @ w["v"]

    batch = fed(BOTH).transpose(0, 2, 3, 1)
    halves = {"early": (early, lambda m: head(late(m))), "late": (lambda b: late(early(b)), head)}
    for layer, (before, after) in halves.items():
        found = records(
            "gradcam", BOTH, *UNIT, "--method=gradcam", "--layer", layer, *CLASSES, "--class", 2
        )
        assert not all(record["empty"] for record in found)
        for index, record in enumerate(found):
            expected = taped_gradcam(before, after, batch, index)
            np.testing.assert_allclose(record["heatmap"], expected, atol=0.01)
    result = cli("gradcam", BOTH, *UNIT, "--method", "layercam")
    if by_differences and not pooled:
        assert result.refused("gradcam, hirescam, scorecam, occlusion")
    else:
        assert (result.code, "no gradient for Tanh" in result.err) == (0, by_differences)
    assert cli("filters", *UNIT, "--steps", 1).code == 2 * by_differences


@given(
    kernel=st.integers(1, 5),
    stride=st.integers(1, 3),
    dilation=st.integers(1, 2),
    pads=st.lists(st.integers(0, 2), min_size=4, max_size=4),
    flipped=st.booleans(),
)
@settings(max_examples=15)
def test_cells_lie_at_their_windows_centres(kernel, stride, dilation, pads, flipped):
    saved(
        f"i = Slice(x, start, end, axis, step)  c = Conv<pads={pads}, strides={[stride] * 2},"
        f" dilations={[dilation] * 2}>(i, k)  g = GlobalAveragePool(c)  y = Flatten(g)",
        "float[1,1,40,48] x",
        k=np.ones((2, 1, kernel, kernel)),
        **{"start": [-1 if flipped else 0], "end": [-99 if flipped else 99]},
        **{"axis": [3], "step": [-1 if flipped else 1]},
    )
    layer = open_probe("m.onnx", runtime="tensorflow").model.description.layer("c")
    x, y = layer.placement.points(layer.shape)[:, 1, 2] * (48, 40)
    middle = dilation * (kernel - 1) / 2 + 0.5
    across = 2 * stride - pads[1] + middle
    expected = (48 - across if flipped else across, stride - pads[0] + middle)
    assert (x, y) == pytest.approx(expected, abs=0.01)


def test_every_branch_is_in_the_default_map_and_one_alone_says_so(records):
    saved(
        f"{BODY} a = Conv(features, first)  b = Conv(r1, second)  ga = GlobalAveragePool(a)"
        " gb = GlobalAveragePool(b)  g = Concat<axis=1>(ga, gb)  f = Flatten(g)  s = Gemm(f, w3)"
        " y = Softmax(s)",
        first=np.eye(2)[0].reshape(1, 2, 1, 1),
        second=np.reshape([0.0, 0, 1, 1], (1, 4, 1, 1)),
    )
    assert finds_both_patches(records, *UNIT)
    (record,) = records("gradcam", BOTH, *UNIT, "--layer", "a", "--class", 0)
    assert inside(record["peak"], PATCHES[0])
    assert "around a" in record["notices"][0]


def test_bare_numbers_get_no_probability_and_one_sigmoid_is_two_classes(records):
    saved(f"{BODY} {LOGITS} y = Identity(s)")
    (record,) = records("predict", VERTICAL, *UNIT)
    assert by_index(record) == [None, None]
    assert by_index(record, "logit") == pytest.approx(own_output(fed(VERTICAL)), abs=1e-4)
    saved(f"{BODY} {LOGITS} y = Sigmoid(s)", gives="float[1,1] y", w3=WEIGHTS["w3"][:, 1:])
    (own,) = own_output(fed(VERTICAL))
    assert by_index(records("predict", VERTICAL, *UNIT)[0]) == pytest.approx(
        [1 - own, own], abs=1e-5
    )
    assert finds_both_patches(records, *UNIT)


def test_a_transformer_is_not_explained_at_its_patch_embedding(cli):
    blocks = " ".join(
        f"k{n} = Transpose<perm=[0,2,1]>(t{n})  q{n} = MatMul(t{n}, k{n})  a{n} = Softmax(q{n})"
        f" v{n} = MatMul(a{n}, t{n})  t{n + 1} = Add(t{n}, v{n})"
        for n in range(3)
    )
    saved(
        "e = Conv<strides=[16,16]>(x, k)  r = Reshape(e, to)  t0 = Transpose<perm=[0,2,1]>(r)"
        f" {blocks} y = ReduceMean<axes=[1], keepdims=0>(t3)",
        k=np.random.default_rng(0).normal(0, 0.05, (2, 3, 16, 16)),
        to=[1, 2, 36],
    )
    assert cli("gradcam", BOTH, *UNIT, "--method", "gradcam").refused(
        "These work: integrated-gradients, smoothgrad, occlusion"
    )


def test_a_flat_digit_classifier_is_explained_by_occlusion(records):
    kernel = np.zeros((12, 12, 2))
    kernel[9, 2, 0] = 5
    saved("s = MatMul(x, k)  y = Softmax(s)", "float[N,144] x", k=kernel.reshape(-1, 2))
    Image.new("L", (12, 12), "white").save("white.png")
    (record,) = records("gradcam", "white.png", *UNIT, "--method", "occlusion")
    assert inside(record["peak"], (0, 9, 2, 11))


def test_a_segmenter_gives_shares_and_is_explained_over_each_class(records):
    saved(
        f"{BODY} s = Conv(features, mix, bias)  y = Softmax<axis=1>(s)",
        gives="float[1,3,24,24] y",
        mix=np.reshape([[9.0, 0], [0, 9], [0, 0]], (3, 2, 1, 1)),
        bias=[0.0, 0, 1],
    )
    shares = np.bincount(own_output(fed(BOTH)).argmax(0).ravel()) / 24**2
    assert by_index(records("predict", BOTH, *UNIT)[0]) == pytest.approx(shares, abs=1e-4)
    assert finds_both_patches(records, *UNIT)


def with_external_weights(location="weights.bin"):
    Path("model").mkdir()
    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(onnx.load(STRIPES), "model/m.onnx", **options)
    model = onnx.load("model/m.onnx", load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location
    Path("model/m.onnx").write_bytes(model.SerializeToString())
    return ["predict", HORIZONTAL, "-m", "model/m.onnx", "--preprocess", "unit"]


def test_external_weights_are_read_and_a_change_to_them_is_seen(cli, records):
    command, weights = with_external_weights(), Path("model/weights.bin")
    assert by_index(records(*command)[0]) == pytest.approx([0.95929, 0.04071], abs=1e-4)
    content = weights.read_bytes()
    weights.write_bytes(content.replace(WEIGHTS["w3"].tobytes(), (-WEIGHTS["w3"]).tobytes()))
    assert by_index(records(*command)[0]) == pytest.approx([0.04071, 0.95929], abs=1e-4)
    weights.write_bytes(content[:-9])
    assert cli(*command).refused("weights.bin", "truncated")
    weights.unlink()
    assert cli(*command).refused("weights.bin", "missing")


@pytest.mark.parametrize("location", ["../weights.bin", "absolute", "link.bin"])
def test_weights_are_never_read_from_another_folder(cli, location):
    outside = Path("weights.bin").absolute()
    command = with_external_weights(str(outside) if location == "absolute" else location)
    Path("model/weights.bin").rename(outside)
    Path("model/link.bin").symlink_to(outside)
    assert cli(*command).refused("outside its own folder")


@pytest.mark.parametrize(
    ("text", "takes", "words"),
    [
        (f"{BODY} {HEAD}", "float[1,3,H,W] x", "--input-size"),
        (f"{BODY} {HEAD}", "float[1,4,96,96] x", "does not run"),
        (f"{BODY} {HEAD}", "float[1,3,96,96] x, float[1,2] facts", "2 inputs"),
        ("y = Softmax(x)", "float[1,5] x", "no image"),
        (f"{BODY} {LOGITS} y = Unheard(s)", "float[1,3,96,96] x", "Unheard"),
        (f"{BODY} {LOGITS} r = RandomUniformLike(s) y = Add(r, s)", "float[1,3,96,96] x", "pure"),
    ],
    ids=lambda value: value[-12:],
)
def test_what_cannot_be_explained_is_refused_by_name(cli, text, takes, words):
    saved(text, takes)
    assert cli("predict", BOTH, *UNIT).refused("m.onnx", words)


def test_without_the_extra_one_line_says_how_to_install_it(cli, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    result = cli("predict", BOTH, "-m", STRIPES)
    assert result.refused('pip install ".[onnx]"')
    assert len(result.err.splitlines()) == 1


def test_telemetry_is_off_before_the_runtime_loads_and_nothing_else_is_loaded(own_cache):
    watch = (
        "import os, sys; from cnnviz_cli.__main__ import main\n"
        "sys.addaudithook(lambda event, what: event == 'import' and what[0] == 'onnxruntime'"
        " and open('seen', 'a').write(os.environ['ORT_DISABLE_TELEMETRY']))\n"
        "main()"
    )
    command = ["gradcam", BOTH, "-m", STRIPES, "--preprocess", "unit"]
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "0"}
    subprocess.run([sys.executable, "-c", watch, *command], env=environment, check=True)
    assert Path("seen").read_text() == "1"
    modules, code = imported_by(*command)
    assert (code, modules & {"onnx", "onnxruntime", "tensorflow", "torch"}) == (0, {"onnxruntime"})


EXPORT = """
import sys, timm, torch
for n, name in enumerate(sys.argv[1:]):
    model = timm.create_model(f"hf_hub:{name}", pretrained=True).eval()
    free = {"dynamic_axes": {"x": {0: "batch"}}} if n else {}
    image = torch.zeros(1, 3, 224, 224)
    torch.onnx.export(model, image, f"{n}.onnx", input_names=["x"], dynamo=False, **free)
"""


@pytest.mark.skipif(not find_spec("timm"), reason="needs the torch extra")
@pytest.mark.slow
def test_hub_models_match_the_reference_after_export():
    from cnnviz_cli.explain.explain import explain
    from cnnviz_cli.explain.question import Question, Subject
    from cnnviz_cli.models.layers import cam_layers
    from cnnviz_cli.models.targets import Target

    cases = [c for c in json.loads((DATA / "hub.json").read_text()) if "vit" not in c["model"]]
    names = sorted({case["model"] for case in cases})
    assert len(names) == 2
    subprocess.run([sys.executable, "-c", EXPORT, *names], check=True)
    probes = [open_probe(f"{n}.onnx", preprocess="imagenet", output="logits") for n in (0, 1)]
    for case in cases:
        probe = probes[names.index(case["model"])]
        with Image.open(SAMPLES / case["image"]) as picture:
            shown = np.float32(picture.convert("RGB").resize((224, 224), Image.Resampling.BICUBIC))
        subject = Subject(probe, shown, cam_layers(probe.model, None))
        logits = subject.forward.logits
        assert logits.argmax() == case["top"]
        assert logits[case["class"]] == pytest.approx(case["logit"], abs=0.01)
        heatmap = explain(Question(subject, Target(case["class"])), "gradcam")
        np.testing.assert_allclose(heatmap.values, case["gradcam"], atol=0.01)


@pytest.mark.parametrize(
    "pooling",
    [
        "cubed = Pow(features, three)  m = GlobalAveragePool(cubed)  n = Add(m, tiny)"
        "  g = Pow(n, third)",
        "half = AveragePool<kernel_shape=[12,12], strides=[12,12]>(features)"
        "  a = GlobalMaxPool(half)  b = GlobalAveragePool(features)  g = Add(a, b)",
    ],
)
def test_a_generalised_mean_or_a_pyramid_is_explained_at_the_map_that_it_pools(records, pooling):
    saved(f"{BODY} {pooling}  f = Flatten(g)  y = Gemm(f, w3)", three=3.0, third=1 / 3, tiny=0.1)
    assert [one["name"] for one in records("layers", *UNIT) if one["default"]] == ["features"]
    assert finds_both_patches(records, *UNIT)


def test_a_channels_first_file_sees_a_photo_as_torchvision_resizes_it(records):
    saved(f"{BODY} {LOGITS}  y = Identity(s)")
    Image.open(SAMPLES / "coffee.png").resize((96, 96), Image.Resampling.BILINEAR).save("small.png")
    (record,) = records("predict", SAMPLES / "coffee.png", *UNIT)
    assert by_index(record, "logit") == pytest.approx(own_output(fed("small.png")), rel=1e-4)
