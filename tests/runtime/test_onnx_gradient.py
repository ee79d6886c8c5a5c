"""The backward pass that is added to an ONNX file, against PyTorch's autograd."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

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
}


def exported(module, x, opset=17):
    torch.onnx.export(module.eval(), x, file := io.BytesIO(), opset_version=opset, dynamo=False)
    return file.getvalue()


def assert_as_autograd(module, file, shape=(1, 4, 8, 6)):
    from cnnviz_cli.runtime.onnx.gradient import gradient_file
    from cnnviz_cli.runtime.onnx.program import OnnxProgram

    sample, x = torch.randn(shape), torch.randn(shape, requires_grad=True)
    weights = torch.randn_like(output := module(x))
    (expected,) = torch.autograd.grad(output, x, weights)
    program = OnnxProgram(gradient_file(file, [sample.numpy()], 1), 1)
    (found,) = program.run([x.detach().numpy(), weights.numpy()])
    assert np.linalg.norm(found - expected.numpy()) < 0.005 * expected.norm()


@pytest.mark.parametrize("opset", [12, 20])
@pytest.mark.parametrize("name", MODULES)
def test_each_kind_of_operation(name, opset):
    torch.manual_seed(0)
    module = MODULES[name]()
    assert_as_autograd(module, exported(module, torch.randn(1, 4, 8, 6), opset))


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
    module = Function(torch.sin)
    with pytest.raises(NotImplementedError, match="Sin"):
        assert_as_autograd(module, exported(module, torch.randn(1, 4, 8, 6)))


def test_a_wrong_rule_is_caught_by_nudging(monkeypatch):
    from cnnviz_cli.runtime.onnx.gradient_rules import RULES

    monkeypatch.setitem(RULES, "Sigmoid", RULES["Identity"])
    with pytest.raises(NotImplementedError, match="disagrees"):
        assert_as_autograd(nn.SiLU(), exported(nn.SiLU(), torch.randn(1, 4, 8, 6)))
