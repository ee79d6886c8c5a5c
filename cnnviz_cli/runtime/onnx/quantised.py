"""Rewrites ONNX's three forms of quantisation as operations on floats, with rounding between them.

The numbers stay the same. But each layer's output can then be read, and the rounding can be left
out to measure a slope.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from onnx import TensorProto
from onnx.helper import make_node

ROUND, ROUND_DYNAMIC = "Round to levels", "Round to the tensor's own levels"
# How many quantised operands come before the output's scale and zero point.
OPERANDS = {
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"), 2),
    **dict.fromkeys(("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax"), 1),
    **dict.fromkeys(("QLinearGlobalAveragePool", "QLinearAveragePool"), 1),
}
PASSING = (
    *("MaxPool", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Identity"),
    *("Pad", "Resize", "Slice", "Split", "Gather"),
)


def on_floats(nodes: Iterable[Any], constants: Mapping[str, Any]) -> Iterator[Any]:
    """Yields the nodes, with each quantised operation replaced by a float one and a rounding."""
    fixed = set(constants)
    levels: dict[str, list[str]] = {}  # the scale and zero point of each tensor that is now real
    for node in nodes:
        kind, inputs, out = node.op_type, list(node.input), node.output[0]
        if fixed.issuperset(filter(None, inputs)):
            fixed.update(node.output)
            yield node
        elif kind == "QuantizeLinear":
            levels[out] = inputs[1:]
            yield _as(node, ROUND, inputs)
        elif kind == "DequantizeLinear" and inputs[0] in levels:
            yield make_node("Identity", inputs[:1], [out], node.name)
        elif kind == "DynamicQuantizeLinear":
            yield make_node(ROUND_DYNAMIC, inputs, [out], node.name)
            yield make_node("Constant", [], [node.output[1]], value_float=1.0)
            levels[out] = []
        elif kind in ("ConvInteger", "MatMulInteger") and levels.get(inputs[0]) == []:
            yield from _from_integers(node, levels)
        elif kind in (*OPERANDS, "QGemm", "QLinearConcat"):
            yield from _from_linear(node, levels, constants)
        elif kind in PASSING and inputs[0] in levels:
            levels |= dict.fromkeys(node.output, levels[inputs[0]])
            if kind == "Pad" and any(inputs[2:3]):
                yield make_node("DequantizeLinear", [inputs[2], *levels[out]], [f"{out}:fill"])
                inputs[2] = f"{out}:fill"
            yield _as(node, kind, inputs)
        else:
            yield node


def rounding(node: Any) -> list[Any]:
    """Returns the QuantizeLinear and DequantizeLinear nodes that a rounding stands for."""
    given, *levels = node.input
    held = f"{node.output[0]}:held"
    if node.op_type == ROUND:
        first = _as(node, "QuantizeLinear", node.input, [held])
    else:
        levels = [f"{held} scale", f"{held} zero"]
        first = make_node("DynamicQuantizeLinear", [given], [held, *levels])
    second = make_node("DequantizeLinear", [held, *levels], node.output)
    second.attribute.extend(attribute for attribute in node.attribute if attribute.name == "axis")
    return [first, second]


def _from_integers(node: Any, levels: dict[str, list[str]]) -> Iterator[Any]:
    """Rewrites ConvInteger or MatMulInteger, which dynamic quantisation uses."""
    given, weights, _, zero = [*node.input, "", ""][:4]
    if weights not in levels:
        stem = f"{node.output[0]}:weights"
        yield make_node("Cast", [weights], [weights := stem], to=TensorProto.FLOAT)
        if zero:
            yield make_node("Cast", [zero], [f"{stem} zero"], to=TensorProto.FLOAT)
            yield make_node("Sub", [stem, f"{stem} zero"], [weights := f"{stem} centred"])
    yield _as(node, node.op_type.removesuffix("Integer"), [given, weights])


def _from_linear(
    node: Any, levels: dict[str, list[str]], constants: Mapping[str, Any]
) -> Iterator[Any]:
    """Rewrites a QLinear operation: dequantise its operands, compute, and round the result."""
    kind, inputs, out = node.op_type, [*node.input, "", "", ""], node.output[0]
    if kind == "QLinearConcat":
        own, operands, bias = inputs[:2], inputs[2:-3], ""
    elif kind == "QGemm":
        own, operands, bias = inputs[7:9], inputs[:6], inputs[6]
    else:
        count = 3 * OPERANDS[kind]
        own, operands, bias = inputs[count : count + 2], inputs[:count], inputs[count + 2]
    transposed = any(attribute.name == "transB" and attribute.i for attribute in node.attribute)
    real = operands[::3]
    for n, name in enumerate(real):
        if name not in levels:
            real[n], scale = f"{out}:operand {n}", constants.get(operands[3 * n + 1])
            axis = 0 if kind == "QLinearConv" or transposed else -1
            per_channel = scale is not None and math.prod(scale.dims) > 1  # from opset 13 only
            yield make_node(
                "DequantizeLinear",
                operands[3 * n : 3 * n + 3],
                [real[n]],
                axis=axis if per_channel else None,
            )
    if bias:
        real.append(f"{out}:bias")
        yield make_node("Cast", [bias], [f"{out}:sum"], to=TensorProto.FLOAT)
        yield make_node("Mul", [operands[1], operands[4]], [f"{out}:unit"])
        yield make_node("Mul", [f"{out}:sum", f"{out}:unit"], [real[-1]])
    plain = kind.removeprefix("QLinear").removeprefix("Q")
    yield _as(node, plain, real, [f"{out}:exact" if own[0] else out])
    if own[0]:
        levels[out] = own
        yield make_node(ROUND, [f"{out}:exact", *own], [out])


def _as(node: Any, kind: str, inputs: Iterable[str], outputs: Iterable[str] = ()) -> Any:
    """Copies a node with its attributes, as an operation of another type."""
    made = make_node(kind, list(inputs), list(outputs) or node.output, node.name)
    made.attribute.extend(
        attribute
        for attribute in node.attribute
        if attribute.name != "opset" and (attribute.name, attribute.i) != ("channels_last", 0)
    )
    return made
