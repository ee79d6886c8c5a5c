"""Reads an ONNX graph as a list of operations, and builds smaller ONNX files from them.

ONNX's three forms of quantisation are rewritten as float operations with rounding between them. The
numbers stay the same, but each layer's output can then be read, and the rounding can be left out
for gradients.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper
from onnx.helper import make_node

from cnnviz_cli.models.source import Source
from cnnviz_cli.runtime.exported.network import Arrays, ExportedNetwork, Metadata, Op, Port
from cnnviz_cli.runtime.onnx.reading import attributes_of, damage, read_metadata, read_model
from cnnviz_cli.runtime.onnx.tape import OnnxTape
from cnnviz_cli.runtime.survey.graph import Window, by_operation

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


KINDS = by_operation(
    {
        "convolution": ("Conv", "ConvTranspose", "FusedConv"),
        "pooling": ("MaxPool", "AveragePool", "LpPool"),
        "reduce": ("GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "ReduceMax"),
        "product": ("Gemm", "FusedGemm", "MatMul", "FusedMatMul", "Einsum", "Attention"),
        "copy": ("Identity", "Cast", "Dropout", ROUND, ROUND_DYNAMIC),
        "reshape": ("Reshape", "Flatten", "Squeeze", "Unsqueeze"),
        "rearrange": ("Transpose", "Pad"),
        "concat": ("Concat",),
        "move": (
            *("Slice", "Split", "Gather", "GatherElements", "GatherND", "Tile", "Expand"),
            *("Resize", "Upsample", "SpaceToDepth", "DepthToSpace", "GridSample", "CenterCropPad"),
        ),
        "add": ("Add",),
        "multiply": ("Mul",),
        "power": ("Pow",),
        "relu": ("Relu",),
        "softmax": ("Softmax",),
        "log-softmax": ("LogSoftmax",),
        "sigmoid": ("Sigmoid",),
    }
)
LEAST_IR = 4  # before it, weights had to be listed among the inputs


class OnnxNetwork(ExportedNetwork):
    channel_axis = 1
    tape = OnnxTape

    def __init__(self, source: Source) -> None:
        with damage(source):
            self._model = read_model(source)
            graph = self._model.graph
            self._constants = {tensor.name: tensor for tensor in graph.initializer}
            self.inputs = [
                _port(value) for value in graph.input if value.name not in self._constants
            ]
            self.outputs = {value.name: value.name for value in graph.output}
            known = [*self._constants, *(port.name for port in self.inputs)]
            self.ops = list(map(_op, on_floats(_in_order(graph.node, known), self._constants)))
        for op in self.ops:
            if op.type == "Constant" and op.body.attribute[0].name == "value":
                self._constants[op.outputs[0]] = tensor = op.body.attribute[0].t
                tensor.name = op.outputs[0]
        self.ops = [op for op in self.ops if op.outputs[0] not in self._constants]
        self._makers = {name: op for op in self.ops for name in op.outputs}

    def build(
        self, ops: Sequence[Op], given: Arrays, wanted: Sequence[str], fixed: Arrays, smooth: bool
    ) -> bytes:
        model = helper.make_model(
            helper.make_graph([], "part", [], [ValueInfoProto(name=name) for name in wanted]),
            opset_imports=self._model.opset_import,
            functions=self._model.functions,
            ir_version=max(self._model.ir_version, LEAST_IR),
        )
        graph = model.graph
        for name, like in given.items():
            dtype = helper.np_dtype_to_tensor_dtype(like.dtype)
            shape = [None, *like.shape[1:]] if smooth and like.ndim else like.shape
            graph.input.append(helper.make_tensor_value_info(name, dtype, shape))
        for op in ops:
            graph.node.extend(self._smooth(op) if smooth else _exact(op))
        for name in dict.fromkeys(name for op in ops for name in op.inputs):
            if name in fixed:
                graph.initializer.append(numpy_helper.from_array(fixed[name], name))
            elif (tensor := self._constants.get(name)) is not None:
                if smooth and tensor.data_type == TensorProto.FLOAT16:
                    tensor = numpy_helper.from_array(self._array(name).astype(np.float32), name)
                graph.initializer.append(tensor)
        return bytes(model.SerializeToString())

    def window(self, op: Op, shapes: tuple[Sequence[int], Sequence[int]]) -> Window:
        settings = attributes_of(op.body)
        automatic = settings.get("auto_pad", b"").startswith(b"SAME") or "output_shape" in settings
        rank = len(shapes[0]) - 2
        window = Window(
            shapes,
            self.channel_axis,
            settings.get("kernel_shape") or self._kernel(op.inputs[1]),
            settings.get("strides", [1] * rank),
            settings.get("dilations"),
            None if automatic else settings.get("pads", [0] * rank)[:rank],
            transposed=op.type == "ConvTranspose",
        )
        if settings.get("auto_pad") == b"SAME_LOWER":
            window.before = [cells - cells // 2 for cells in window.padding]
        return window

    def metadata(self) -> Metadata:
        return read_metadata(self._model)

    def unbatch(self, batch: int) -> None:
        shapes = {op.inputs[1] for op in self.ops if op.type in ("Reshape", "Expand")}
        for name in shapes & self._constants.keys():
            shape = self._array(name).copy()
            if shape.size and shape[0] > 0 and shape[0] % batch == 0:
                shape[0] //= batch
                self._constants[name] = numpy_helper.from_array(shape, name)

    def _array(self, name: str) -> Any:
        return numpy_helper.to_array(self._constants[name])

    def _kernel(self, weights: str) -> Sequence[int]:
        """Returns a convolution's kernel size, from the shape of its weights."""
        while weights not in self._constants:  # they may be dequantised first
            weights = self._makers[weights].inputs[0]
        return list(self._constants[weights].dims[2:])

    def _smooth(self, op: Op) -> list[Any]:
        """Returns the nodes for an operation, with any rounding or half precision left out."""
        node = op.body
        if op.type == "Cast" and any(
            (attribute.name, attribute.i) == ("to", TensorProto.FLOAT16)
            for attribute in node.attribute
        ):
            return [helper.make_node("Cast", op.inputs, op.outputs, to=TensorProto.FLOAT)]
        if op.type not in (ROUND, ROUND_DYNAMIC):
            return [node]
        # Quantisers drop a ReLU if the lowest level is 0, since clipping does the same.
        maker, zero = self._makers.get(op.inputs[0]), op.inputs[-1]
        is_relu = (
            op.type == ROUND
            and maker
            and maker.kind in ("convolution", "product", "add")
            and zero in self._constants
            and (point := self._array(zero)).dtype.kind in "iu"
            and (point == np.iinfo(point.dtype).min).all()
        )
        return [helper.make_node("Relu" if is_relu else "Identity", op.inputs[:1], op.outputs)]


def _exact(op: Op) -> list[Any]:
    """Returns the nodes for an operation, with its rounding kept."""
    return rounding(op.body) if op.type in (ROUND, ROUND_DYNAMIC) else [op.body]


def _op(node: Any) -> Op:
    outputs = tuple(filter(None, node.output))
    name = (node.name or outputs[0]).lstrip("/")
    kind = KINDS.get(node.op_type, "other")
    return Op(name, node.op_type, kind, tuple(_read_by(node)), outputs, node)


def _read_by(node: Any) -> Iterator[str]:
    """Yields the tensors that a node reads, including those read inside an If or a Loop."""
    yield from filter(None, node.input)
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        yield from (name for inner in graph.node for name in _read_by(inner) if name not in own)


def _in_order(nodes: Iterable[Any], given: Iterable[str]) -> Iterator[Any]:
    """Yields the nodes in an order that can be run.

    Converters to half precision leave their casts at the end of the list, out of order.
    """
    known, waiting = set(given), list(nodes)
    while waiting:
        later = []
        for node in waiting:
            if known.issuperset(_read_by(node)):
                known.update(node.output)
                yield node
            else:
                later.append(node)
        if len(later) == len(waiting):
            raise ValueError(f"nothing gives the input of its {later[0].op_type}")
        waiting = later


def _port(declared: Any) -> Port:
    tensor = declared.type.tensor_type
    shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type).name if tensor.elem_type else "object"
    return Port(declared.name, shape if tensor.HasField("shape") else (None,) * 4, dtype)
