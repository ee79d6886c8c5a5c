"""The backward pass that is added to an ONNX file, against PyTorch's autograd."""

import io
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cnnviz
from cnnviz_cli.models.targets import Target
from cnnviz_cli.runtime.exported.backward import Backward, checked
from cnnviz_cli.runtime.exported.gradient import RULES

torch = pytest.importorskip("torch")
onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
nn, functional = torch.nn, torch.nn.functional

pytestmark = pytest.mark.filterwarnings("ignore")  # PyTorch's exporter has a lot to say


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def attention(x):
    queries, keys = x.flatten(2).chunk(2, 1)
    return keys @ (queries.transpose(1, 2) @ keys).softmax(1)


def twice(x):
    return functional.interpolate(x, scale_factor=2.0)


MODULES = {
    "SiLU": nn.SiLU,
    "other activations": lambda: nn.Sequential(nn.LeakyReLU(0.1), nn.Hardswish(), nn.Mish()),
    "hard gates": lambda: Function(
        lambda x: functional.hardswish(4 * x) * functional.hardsigmoid(3 * x)
    ),
    "norm and ReLU": lambda: nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(), nn.Tanh()),
    "max pooling": lambda: nn.MaxPool2d(5, 1, 2),
    "average pooling": lambda: nn.AvgPool2d(3, 2, 1),
    "transposed": lambda: nn.ConvTranspose2d(4, 2, 3, 2, 1, 1),
    "upsampling": lambda: Function(lambda x: torch.cat([twice(x), twice(x * x)], 1)),
    "focus": lambda: Function(
        lambda x: x[..., 1::2, ::2] - functional.pad(x, (0, 0, 0, -4))[..., :3]
    ),
    "padding with a constant": lambda: nn.ConstantPad2d((1, 0, 2, 1), 3.0),
    "padding below zero": lambda: nn.ConstantPad2d(1, -1e4),
    "reflection": lambda: nn.ReflectionPad2d(2),
    "squeeze": lambda: Function(lambda x: x / (2 + x.mean((2, 3))[..., None, None].sigmoid())),
    "half a split": lambda: Function(lambda x: x.split([1, 3], 1)[1].permute(0, 2, 3, 1).exp()),
    "bilinear": lambda: nn.Upsample((13, 9), mode="bilinear", align_corners=True),
    "norms": lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.Tanh(), nn.LayerNorm(6)),
    "dense": lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 5)),
    "maxima": lambda: Function(lambda x: x.amax(1, True) * x.amax((2, 3))[..., None, None]),
    "attention": lambda: Function(attention),
    "ReLU6": lambda: Function(lambda x: functional.relu6(4 * x) + x.clamp(-1, 0.5)),
    "pooling that leaves padding out": lambda: nn.AvgPool2d(3, 2, 1, True, False),
    "bicubic": lambda: nn.Upsample((5, 11), mode="bicubic"),
    "choices": lambda: Function(lambda x: torch.where(x > 0.2, x.sin(), x.maximum(x[:, :1] ** 3))),
    "unit length": lambda: Function(lambda x: functional.normalize(x).log_softmax(1)),
    "generalised mean": lambda: Function(lambda x: (x.abs() + 0.1).pow(3).mean(2).pow(1 / 3).log()),
    "shuffles": lambda: nn.Sequential(nn.PixelShuffle(2), Function(lambda x: x.flip(2)[0, 0])),
    "patches": lambda: nn.Conv2d(4, 5, 4, 4),
    "one side": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 2, 5, 3, 2), nn.MaxPool1d(2)),
}
VOLUMES = {
    "convolution": lambda: nn.Conv3d(4, 6, (3, 1, 2), (2, 2, 1), (1, 0, 1), (1, 1, 2), 2),
    "transposed": lambda: nn.ConvTranspose3d(4, 2, 3, (1, 2, 2), 1, (0, 1, 0)),
    "max pooling": lambda: nn.MaxPool3d((1, 3, 3), (1, 2, 2), (0, 1, 1)),
    "average pooling": lambda: nn.AvgPool3d(3, 2, 1),
    "trilinear": lambda: nn.Upsample((7, 11, 3), mode="trilinear"),
    "nearest": lambda: nn.Upsample(scale_factor=2.0),
    "norms": lambda: nn.Sequential(nn.BatchNorm3d(4), nn.ReLU(), nn.InstanceNorm3d(4, affine=True)),
    "global pooling": lambda: nn.AdaptiveAvgPool3d(1),
}


def exported(module, x, opset=17):
    torch.onnx.export(module.eval(), x, file := io.BytesIO(), opset_version=opset, dynamo=False)
    return file.getvalue()


def assert_as_autograd(module, file, shape=(1, 4, 8, 6)):
    from cnnviz_cli.runtime.onnx.program import OnnxProgram
    from cnnviz_cli.runtime.onnx.tape import OnnxTape

    sample, x = torch.randn(shape), torch.randn(shape, requires_grad=True)
    weights = torch.randn_like(output := module(x))
    (expected,) = torch.autograd.grad(output, x, weights)
    load = partial(OnnxProgram, threads=1)
    files = checked(OnnxTape(file, [sample.numpy()], load), 1, [[sample.numpy()]])
    backward = Backward(load(files.forwards), load(files.backwards), files.kept)
    (found,) = backward([x.detach().numpy()])[1]([weights.numpy()])
    assert np.linalg.norm(found - expected.numpy()) < 0.005 * expected.norm()


@pytest.mark.parametrize("opset", [12, 20])
@pytest.mark.parametrize("name", MODULES)
def test_each_kind_of_operation(name, opset):
    torch.manual_seed(0)
    module = MODULES[name]()
    assert_as_autograd(module, exported(module, torch.randn(1, 4, 8, 6), opset))


@pytest.mark.parametrize("name", VOLUMES)
def test_three_spatial_axes(name):
    torch.manual_seed(0)
    module, shape = VOLUMES[name](), (1, 4, 5, 8, 6)
    assert_as_autograd(module, exported(module, torch.randn(shape)), shape)


@settings(max_examples=25)
@given(*[st.integers(1, 3)] * 2, st.integers(0, 2), st.integers(1, 2), st.sampled_from([1, 2, 4]))
def test_convolutions_of_any_geometry(side, stride, padding, dilation, groups):
    torch.manual_seed(0)
    module = nn.Conv2d(4, 8, (side, 2), (stride, 2), (padding, 1), dilation, groups)
    assert_as_autograd(module, exported(module, torch.randn(1, 4, 8, 6)))


@pytest.mark.parametrize(("mode", "margins"), [("UPPER", (0, 1, 0, 1)), ("LOWER", (1, 0, 1, 0))])
def test_automatic_padding(mode, margins):
    torch.manual_seed(0)
    convolution = nn.Conv2d(4, 2, 3, 2)
    model = onnx.load_from_string(exported(convolution, torch.randn(1, 4, 8, 6)))
    (node,) = model.graph.node
    node.attribute.remove(next(x for x in node.attribute if x.name == "pads"))
    node.attribute.append(onnx.helper.make_attribute("auto_pad", f"SAME_{mode}"))
    assert_as_autograd(nn.Sequential(nn.ZeroPad2d(margins), convolution), model.SerializeToString())


def test_an_operation_without_a_rule_is_named():
    module = Function(torch.atan)
    with pytest.raises(NotImplementedError, match="Atan"):
        assert_as_autograd(module, exported(module, torch.randn(1, 4, 8, 6)))


def test_a_wrong_rule_is_caught_by_finite_differences(monkeypatch):
    monkeypatch.setitem(RULES, "Sigmoid", RULES["Identity"])
    with pytest.raises(NotImplementedError, match="disagrees"):
        assert_as_autograd(nn.SiLU(), exported(nn.SiLU(), torch.randn(1, 4, 8, 6)))


def classifier(*ending):
    torch.manual_seed(0)
    body = [nn.Conv2d(3, 6, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 6, 3, padding=1)]
    pooled = [nn.ReLU6(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*body, *pooled, *ending).eval()


def probes(module, **options):
    """The live module, which autograd differentiates, and its export."""
    Path("m.onnx").write_bytes(exported(module, torch.randn(1, 3, 32, 32)))
    options |= {"preprocess": "imagenet", "input_size": 32}
    return [cnnviz.load(model, **options).session.probe for model in (module, "m.onnx")]


def assert_same_gradient(found, expected):
    assert expected.at_pixels.any()
    atol = 1e-3 * np.abs(expected.at_pixels).max()
    np.testing.assert_allclose(found.at_pixels, expected.at_pixels, atol=atol)
    np.testing.assert_allclose(found.outputs, expected.outputs, atol=1e-4)
    assert found.preactivations == pytest.approx(expected.preactivations, abs=1e-4)


@pytest.mark.parametrize("gates", ["true", "guided", "soft"])
def test_each_kind_of_gate_at_the_pixels_and_at_another_size(gates):
    live, file = probes(classifier(nn.Linear(6, 3), nn.Softmax(1)))
    for side, layers in (32, [None, None]), (44, ["4", "4/Clip"]):
        image = np.random.default_rng(0).uniform(0, 255, (side, side, 3))
        expected, found = (
            probe.pixel_gradient([image], [Target(1, layer=layer)], gates)
            for probe, layer in zip((live, file), layers, strict=True)
        )
        assert_same_gradient(found, expected)


@pytest.mark.parametrize("units", [1, 3])
def test_a_head_that_computes_no_logits(units):
    squash = nn.Softmax(1) if units > 1 else nn.Sigmoid()
    mean = Function(lambda x: (squash(9 * x) + squash(4 * x)) / 2)
    image = np.random.default_rng(0).uniform(0, 255, (32, 32, 3))
    both = probes(classifier(nn.Linear(6, units), mean), output="probabilities")
    for index in range(max(units, 2)):
        expected, found = (probe.pixel_gradient([image], [Target(index)]) for probe in both)
        assert_same_gradient(found, expected)
