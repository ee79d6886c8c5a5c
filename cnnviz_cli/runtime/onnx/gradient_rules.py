"""The gradient of each ONNX operation that detectors use, written in ONNX's own operations.

A rule takes the tape, a node, the gradient at its output and the position of one of its inputs. It
returns the gradient at that input, or raises NotImplementedError.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from cnnviz_cli.runtime.onnx.reading import attributes_of

STEP = 1e-3  # as a share of 1 + |x|, for the slope of a function of one value


class Tape:
    """Adds nodes to a graph of opset 18 or later.

    Args:
        graph: The graph, which is changed.
        shapes: The shape of each of its tensors.
    """

    def __init__(self, graph: Any, shapes: Mapping[str, Sequence[int]]) -> None:
        self._graph, self.shapes = graph, shapes

    def add(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """Adds a node, and returns its output. An input is a name, a float or a list of sizes."""
        names, output = list(map(self._named, inputs)), f"<backwards {len(self._graph.node)}>"
        self._graph.node.append(helper.make_node(kind, names, [output], **attributes))
        return output

    def again(self, node: Any, first: str, **changes: Any) -> str:
        """Repeats a node with another first input."""
        own = attributes_of(node) | changes
        return self.add(node.op_type, first, *node.input[1:], domain=node.domain, **own)

    def indices(self, node: Any) -> str:
        """Returns where in its flattened input a max pooling found each maximum."""
        self.again(node, node.input[0])
        self._graph.node[-1].output.append(name := f"<indices {len(self._graph.node)}>")
        return name

    def _named(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        array = np.array(value, np.float32 if isinstance(value, float) else np.int64)
        return self.add("Constant", value=numpy_helper.from_array(array))


Rule = Callable[[Tape, Any, str, int], str]
RULES: dict[str, Rule] = {}


def rule(*kinds: str, any_input: bool = False) -> Callable[[Rule], None]:
    """Enters a rule in the table. Unless `any_input`, it is for the first input alone."""

    def register(function: Rule) -> None:
        def checked(tape: Tape, node: Any, gradient: str, position: int) -> str:
            _require(any_input or position == 0, node)
            return function(tape, node, gradient, position)

        RULES.update(dict.fromkeys(kinds, checked))

    return register


def _require(condition: bool, node: Any) -> None:
    if not condition:
        raise NotImplementedError(f"no gradient for this form of {node.op_type}")


@rule("Identity", "Cast", "Dropout", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
def _reshape(tape: Tape, node: Any, gradient: str, position: int) -> str:
    return tape.add("Reshape", gradient, tape.shapes[node.input[0]])


@rule("Transpose")
def _transpose(tape: Tape, node: Any, gradient: str, position: int) -> str:
    back = {name: np.argsort(order).tolist() for name, order in attributes_of(node).items()}
    return tape.add("Transpose", gradient, **back)


@rule("Concat", any_input=True)
def _concat(tape: Tape, node: Any, gradient: str, position: int) -> str:
    axis = attributes_of(node)["axis"]
    edges = np.cumsum([0, *(tape.shapes[name][axis] for name in node.input)])
    return tape.add("Slice", gradient, [edges[position]], [edges[position + 1]], [axis])


@rule("Slice", "Gather", "Pad", "Expand", "Tile", "DepthToSpace", "SpaceToDepth")
def _move(tape: Tape, node: Any, gradient: str, position: int) -> str:
    """Moving the values' own numbers shows where each came from. Number 0 stands for padding."""
    shape = tape.shapes[node.input[0]]
    count = math.prod(shape)
    _require(count < 1 << 24, node)  # past that, floats skip whole numbers
    numbers = tape.add("Reshape", tape.add("Range", 1.0, count + 1.0, 1.0), shape)
    if node.op_type == "Pad":  # without its own constant, which would pass for a number
        moved = tape.add("Pad", numbers, node.input[1], "", *node.input[3:], **attributes_of(node))
    else:
        moved = tape.again(node, numbers)
    sources = tape.add("Cast", moved, to=TensorProto.INT64)
    summed = _scattered(tape, gradient, sources, count + 1)
    return tape.add("Reshape", tape.add("Slice", summed, [1], [count + 1]), shape)


@rule("Resize")
def _resize(tape: Tape, node: Any, gradient: str, position: int) -> str:
    """Resizing the rows of an identity matrix gives the weights that mix a side's values."""
    before, after = (tape.shapes[name] for name in (node.input[0], node.output[0]))
    _require(before[:-2] == after[:-2], node)
    own = {name: value for name, value in attributes_of(node).items() if name != "axes"}

    def weights(old: int, new: int) -> str:
        identity = tape.add("EyeLike", tape.add("ConstantOfShape", [old, old]))
        return tape.add("Resize", identity, "", "", [new, old], **own)

    down, across = map(weights, before[-2:], after[-2:])
    return tape.add("MatMul", tape.add("Transpose", down), tape.add("MatMul", gradient, across))


@rule("MaxPool")
def _max_pool(tape: Tape, node: Any, gradient: str, position: int) -> str:
    shape = tape.shapes[node.input[0]]
    summed = _scattered(tape, gradient, tape.indices(node), math.prod(shape))
    return tape.add("Reshape", summed, shape)


def _scattered(tape: Tape, values: str, places: str, count: int) -> str:
    flat = (tape.add("Reshape", tensor, [-1]) for tensor in (places, values))
    return tape.add("ScatterElements", tape.add("ConstantOfShape", [count]), *flat, reduction="add")


@rule("Relu")
def _relu(tape: Tape, node: Any, gradient: str, position: int) -> str:
    return tape.add("Mul", gradient, tape.add("Sign", node.output[0]))


@rule("Sigmoid")
def _sigmoid(tape: Tape, node: Any, gradient: str, position: int) -> str:
    """As 1 / (eˣ + 2 + e⁻ˣ), which is not 0 where the sigmoid has rounded to 0 or 1."""
    power = tape.add("Exp", node.input[0])
    return tape.add("Div", gradient, tape.add("Sum", power, tape.add("Reciprocal", power), 2.0))


@rule("Sqrt")
def _root(tape: Tape, node: Any, gradient: str, position: int) -> str:
    return tape.add("Div", gradient, tape.add("Mul", node.output[0], 2.0))


@rule(
    *("LeakyRelu", "PRelu", "Elu", "Clip", "HardSigmoid", "HardSwish", "Mish", "Gelu", "Erf"),
    *("Softplus", "Tanh", "Exp", "Pow", "Neg", "BatchNormalization", "QuickGelu"),
)
def _of_one_value(tape: Tape, node: Any, gradient: str, position: int) -> str:
    """Each value is changed by itself, so one central difference gives all of the slopes."""
    step = tape.add("Mul", tape.add("Add", tape.add("Abs", node.input[0]), 1.0), STEP)
    ends = (tape.again(node, tape.add(kind, node.input[0], step)) for kind in ("Add", "Sub"))
    slope = tape.add("Div", tape.add("Sub", *ends), tape.add("Add", step, step))
    return tape.add("Mul", gradient, slope)


@rule("Add", "Sub", "Mul", "Div", "MatMul", any_input=True)
def _of_two(tape: Tape, node: Any, gradient: str, position: int) -> str:
    own, other = node.input[position], node.input[1 - position]
    match node.op_type, position:
        case ("Mul", _) | ("Div", 0):
            gradient = tape.add(node.op_type, gradient, other)
        case "Sub", 1:
            gradient = tape.add("Neg", gradient)
        case "Div", 1:
            slope = tape.add("Neg", tape.add("Div", node.output[0], own))
            gradient = tape.add("Mul", gradient, slope)
        case "MatMul", _:
            rank = len(tape.shapes[other])
            turned = tape.add("Transpose", other, perm=[*range(rank - 2), rank - 1, rank - 2])
            gradient = tape.add("MatMul", *[gradient, turned][:: -1 if position else 1])
    # Sum over the axes along which this input was broadcast.
    shape, rank = list(tape.shapes[own]), len(tape.shapes[node.output[0]])
    if shape == list(tape.shapes[node.output[0]]):
        return gradient
    axes = [axis for axis, side in enumerate([1] * (rank - len(shape)) + shape) if side == 1]
    return tape.add("Reshape", tape.add("ReduceSum", gradient, axes, noop_with_empty_axes=1), shape)


@rule("Gemm")
def _dense(tape: Tape, node: Any, gradient: str, position: int) -> str:
    own = attributes_of(node)
    _require(not own.get("transA"), node)
    turned = {"transB": 1 - own.get("transB", 0), "alpha": own.get("alpha", 1.0)}
    return tape.add("Gemm", gradient, node.input[1], **turned)


@rule("InstanceNormalization", "LayerNormalization")
def _normalisation(tape: Tape, node: Any, gradient: str, position: int) -> str:
    """With z the standardised input and h the scaled gradient, (h − mean h − z mean hz) / σ."""
    own, (values, scale, *_), rank = (
        attributes_of(node),
        node.input,
        len(tape.shapes[node.input[0]]),
    )
    first = own.get("axis", -1) % rank
    if node.op_type == "InstanceNormalization":
        first, scale = 2, tape.add("Reshape", scale, [-1, *[1] * (rank - 2)])

    def mean(tensor: str) -> str:
        return tape.add("ReduceMean", tensor, list(range(first, rank)))

    centred = tape.add("Sub", values, mean(values))
    variance = mean(tape.add("Mul", centred, centred))
    deviation = tape.add("Sqrt", tape.add("Add", variance, own.get("epsilon", 1e-5)))
    z, h = tape.add("Div", centred, deviation), tape.add("Mul", gradient, scale)
    shared = tape.add("Add", mean(h), tape.add("Mul", z, mean(tape.add("Mul", h, z))))
    return tape.add("Div", tape.add("Sub", h, shared), deviation)


@rule("Softmax")
def _softmax(tape: Tape, node: Any, gradient: str, position: int) -> str:
    axis, shares = attributes_of(node).get("axis", -1), node.output[0]
    mean = tape.add("ReduceSum", tape.add("Mul", gradient, shares), [axis])
    return tape.add("Mul", shares, tape.add("Sub", gradient, mean))


@rule("GlobalAveragePool", "ReduceMean", "ReduceSum", "GlobalMaxPool", "ReduceMax")
def _reduce(tape: Tape, node: Any, gradient: str, position: int) -> str:
    before, after = (tape.shapes[name] for name in (node.input[0], node.output[0]))
    kept = node.output[0]
    if not attributes_of(node).get("keepdims", 1):
        kept = tape.again(node, node.input[0], keepdims=1)
        gradient = tape.add("Reshape", gradient, tape.add("Shape", kept))
    if "Max" in node.op_type:
        wins = tape.add("Cast", tape.add("Equal", node.input[0], kept), to=TensorProto.FLOAT)
        return tape.add("Mul", gradient, wins)
    share = 1.0 if node.op_type == "ReduceSum" else math.prod(after) / math.prod(before)
    return tape.add("Expand", tape.add("Mul", gradient, share), before)


@rule("ConvTranspose")
def _transposed_convolution(tape: Tape, node: Any, gradient: str, position: int) -> str:
    own = {name: value for name, value in attributes_of(node).items() if name != "output_padding"}
    return tape.add("Conv", gradient, node.input[1], **own)


@rule("Conv", "AveragePool")
def _convolution(tape: Tape, node: Any, gradient: str, position: int) -> str:
    own, before, after = (
        attributes_of(node),
        tape.shapes[node.input[0]],
        tape.shapes[node.output[0]],
    )
    pads, strides = own.get("pads", [0] * 4), own.get("strides", [1, 1])
    if node.op_type == "Conv":
        kernel, sides, groups = node.input[1], tape.shapes[node.input[1]][2:], own.get("group", 1)
    else:
        _require(own.get("count_include_pad") or not any(pads), node)
        sides, groups = own["kernel_shape"], before[1]
        kernel = tape.add("Expand", 1 / math.prod(sides), [groups, 1, *sides])
    dilations = own.get("dilations", [1, 1])
    reach = np.subtract(after[2:], 1) * strides + np.subtract(sides, 1) * dilations + 1
    start = np.array(pads[:2])
    if (automatic := own.get("auto_pad", b"")).startswith(b"SAME"):
        start = ((reach - before[2:]).clip(min=0) + (automatic == b"SAME_LOWER")) // 2
    spread = tape.add(
        "ConvTranspose", gradient, kernel, strides=strides, dilations=dilations, group=groups
    )
    # Negative margins cut the padding off, and positive ones cover cells that no window reached.
    return tape.add("Pad", spread, [0, 0, *-start, 0, 0, *(start + before[2:] - reach)])
