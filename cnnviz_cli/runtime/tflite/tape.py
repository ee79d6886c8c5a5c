"""Reads and writes the steps of a backward pass as a .tflite file."""

import math
from collections.abc import Sequence
from copy import copy
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

from cnnviz_cli.runtime.exported.tape import Kernel, Shape, Step, Tape
from cnnviz_cli.runtime.litert.writing import AlignedBuilder
from cnnviz_cli.runtime.survey.graph import by_operation
from cnnviz_cli.runtime.tflite.parts import DTYPES, indices, operation_name, values_of

# LiteRT's operations under the names of their rules. A new step is the first of its row. Any other
# differs only in its spelling, as HARD_SWISH does from HardSwish.
OPERATIONS: dict[Any, tuple[str, ...]] = {
    "Conv": ("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D"),
    "ConvTranspose": ("TRANSPOSE_CONV",),
    "Gemm": ("FULLY_CONNECTED",),
    "MatMul": ("BATCH_MATMUL",),
    "MaxPool": ("MAX_POOL_2D",),
    "AveragePool": ("AVERAGE_POOL_2D",),
    "Resize": ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
    "ReduceMean": ("MEAN",),
    "ReduceSum": ("SUM",),
    "LpNormalization": ("L2_NORMALIZATION",),
    "Concat": ("CONCATENATION",),
    "Stack": ("PACK",),
    "Unsqueeze": ("EXPAND_DIMS",),
    "Expand": ("BROADCAST_TO",),
    "Slice": ("SLICE", "STRIDED_SLICE", "REVERSE_V2"),
    "Split": ("SPLIT", "SPLIT_V", "UNPACK"),
    "Gather": ("GATHER", "GATHER_ND", "SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"),
    "Pad": ("PAD", "PADV2", "MIRROR_PAD"),
    "Sum": ("ADD_N",),
    "Max": ("MAXIMUM",),
    "Min": ("MINIMUM",),
    "Where": ("SELECT_V2", "SELECT"),
    "Sigmoid": ("LOGISTIC",),
    "PRelu": ("PRELU",),
    "Clip": ("RELU_N1_TO_1", "RELU_0_TO_1"),
}
TYPES = by_operation(OPERATIONS)
FUSED = {code: name for name, code in vars(schema.ActivationFunctionType).items() if code}
# The options that rules read, under ONNX's names.
SETTINGS = {"axis": "axis", "beta": "beta", "adjX": "transA", "adjY": "transB"}
OPTIONS = {
    **dict.fromkeys(("MEAN", "SUM"), "ReducerOptions"),
    **{name: f"{name.title()}Options" for name in ("ADD", "SUB", "MUL", "DIV", "GATHER")},
    "ARG_MAX": "ArgMaxOptions",
    "BATCH_MATMUL": "BatchMatMulOptions",
    "CONV_2D": "Conv2DOptions",
    "CONV_3D": "Conv3DOptions",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2DOptions",
}
# Where each axis of the weights lies, for outputs, inputs and then the sides.
WEIGHT_AXES = {
    "CONV_2D": (0, 3, 1, 2),
    "DEPTHWISE_CONV_2D": (3, 0, 1, 2),
    "CONV_3D": (4, 3, 0, 1, 2),
    "TRANSPOSE_CONV": (3, 0, 1, 2),
}


class Body(NamedTuple):
    name: str  # LiteRT's own
    code: Any
    operator: Any


class TfliteTape(Tape):
    """Each tensor of the file is named by its index, and a fused activation is a step by itself."""

    channel_axis = -1

    def _read(self, file: bytes) -> tuple[list[str], list[str]]:
        model = schema.ModelT.InitFromPackedBuf(file)
        graph = model.subgraphs[0]
        for index, tensor in enumerate(graph.tensors):
            shape = () if tensor.shape is None else tensor.shape
            self.declare(str(index), shape, DTYPES.get(tensor.type, "bool"))
            if (values := values_of(model, tensor)) is not None:
                self.constants[str(index)] = values
        for operator in graph.operators:
            code, options = model.operatorCodes[operator.opcodeIndex], operator.builtinOptions
            name = operation_name(code)
            inputs, outputs = (
                tuple(str(n) if n >= 0 else "" for n in some) for some in indices(operator)
            )
            if not outputs or name in ("WHILE", "IF"):
                raise NotImplementedError(f"no gradient for {name}")
            settings = {SETTINGS[x]: getattr(options, x) for x in SETTINGS if hasattr(options, x)}
            if name == "FULLY_CONNECTED":
                settings["transB"] = True
            elif name == "TRANSPOSE":
                settings["perm"] = self.constants[inputs[1]]
            activation = FUSED.get(getattr(options, "fusedActivationFunction", 0))
            made = (self.fresh(self.shapes[outputs[0]]),) if activation else outputs
            self.steps.append(Step(_type(name), inputs, made, Body(name, code, operator), settings))
            if activation:
                options.fusedActivationFunction = 0
                self.steps.append(
                    Step(_type(activation), made, outputs, self._body(activation, {}))
                )
        return list(map(str, graph.inputs)), list(map(str, graph.outputs))

    def _write(self, steps: Sequence[Step], given: Sequence[str], wanted: Sequence[str]) -> bytes:
        used = (name for step in steps for name in (*step.inputs, *step.outputs) if name)
        numbers = {name: n for n, name in enumerate(dict.fromkeys([*given, *used]))}
        tensors, operators, buffers = [], [], [schema.BufferT()]
        for name in numbers:
            dtype, buffer = self.dtypes[name], 0
            if name in self.constants:
                buffer, values = len(buffers), np.ascontiguousarray(self.constants[name])
                buffers.append(schema.BufferT(values.reshape(-1).view(np.uint8)))
            kind = getattr(schema.TensorType, dtype.name.upper())
            tensors.append(schema.TensorT(list(self.shapes[name]), kind, buffer, name))
        codes = {step.body.name: step.body.code for step in steps}
        for step in steps:
            operators.append(operator := copy(step.body.operator))
            operator.opcodeIndex = list(codes).index(step.body.name)
            operator.inputs = [numbers.get(name, -1) for name in step.inputs]
            operator.outputs = [numbers[name] for name in step.outputs]
        ends = ([numbers[name] for name in names] for names in (given, wanted))
        graph, builder = schema.SubGraphT(tensors, *ends, operators), AlignedBuilder()
        model = schema.ModelT(3, list(codes.values()), [graph], buffers=buffers)
        builder.Finish(model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def named(self, value: Any) -> str:
        name = super().named(value)
        if name is not value and self.dtypes[name] == np.int64:  # few kernels take those
            self.constants[name] = self.constants[name].astype(np.int32)
            self.declare(name, self.shapes[name], np.int32)
        return name

    def _body(self, kind: str, settings: dict[str, Any]) -> Body:
        name = OPERATIONS.get(kind, (kind.upper(),))[0]
        builtin, operator = getattr(schema.BuiltinOperator, name), schema.OperatorT()
        if name in OPTIONS:
            settings = {"keepDims": True} if OPTIONS[name] == "ReducerOptions" else settings
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, OPTIONS[name])
            operator.builtinOptions = getattr(schema, f"{OPTIONS[name]}T")(**settings)
        # BROADCAST_TO has no first version.
        code = schema.OperatorCodeT(min(builtin, 127), None, 1 + (kind == "Expand"), builtin)
        return Body(name, code, operator)

    def kernel(self, step: Step) -> Kernel:
        options = step.body.operator.builtinOptions
        weights = self.constants[step.inputs[1]].transpose(WEIGHT_AXES[step.body.name])
        sides = "DHW"[5 - weights.ndim :]
        return Kernel(
            weights,
            [getattr(options, f"stride{side}") for side in sides],
            [getattr(options, f"dilation{side}Factor", 1) for side in sides],
        )

    def convolved(self, maps: str, kernel: Kernel, shape: Shape) -> str:
        weights, channels = kernel.weights, self.shapes[maps][-1]
        name, sides = f"CONV_{weights.ndim - 2}D", "DHW"[5 - weights.ndim :]
        options: dict[str, Any] = {"padding": schema.Padding.VALID}
        for side, stride, gap in zip(sides, kernel.strides, kernel.dilations, strict=True):
            options |= {f"stride{side}": stride, f"dilation{side}Factor": gap}
        if weights.shape[1] == 1 < channels:
            name, options["depthMultiplier"] = "DEPTHWISE_CONV_2D", len(weights) // channels
        own = weights.transpose(np.argsort(WEIGHT_AXES[name]))
        return self.add(name, maps, own, np.zeros(len(weights)), shape=shape, **options)

    def transposed(self, values: str, order: Shape) -> str:
        shape = [self.shapes[values][axis] for axis in order]
        return self.add("Transpose", values, order, shape=shape)

    def _sliced(self, values: str, start: Shape, shape: Shape) -> str:
        return self.add("Slice", values, start, shape, shape=shape)

    def _padded(self, values: str, before: Shape, after: Shape, shape: Shape) -> str:
        return self.add("Pad", values, np.transpose([before, after]), shape=shape)

    def scattered(self, values: str, places: str | NDArray[Any], count: int) -> str:
        size = [math.prod(self.shapes[values])]
        flat = (self.reshaped(self.named(tensor), size) for tensor in (values, places))
        return self.add("UNSORTED_SEGMENT_SUM", *flat, [count], shape=[count])

    def maxima(self, step: Step) -> str:
        """Gathers each window's cells. Where one reaches the padding, it repeats the edge."""
        options, (maps,) = step.body.operator.builtinOptions, step.inputs
        (batch, *fine, channels), coarse = self.shapes[maps], self.shapes[step.outputs[0]][1:3]
        kernel = (options.filterHeight, options.filterWidth)
        along = []
        for n, stride in enumerate((options.strideH, options.strideW)):
            before = max((coarse[n] - 1) * stride + kernel[n] - fine[n], 0) // 2
            starts = np.arange(coarse[n])[:, None] * stride - before
            along.append((starts + np.arange(kernel[n])).clip(0, fine[n] - 1))
        rows = along[0] + fine[0] * np.arange(batch)[:, None, None]
        cells = (rows[:, :, None, :, None] * fine[1] + along[1][:, None]).reshape(
            -1, np.prod(kernel)
        )
        flat, shape = (
            self.reshaped(maps, (batch * math.prod(fine), channels)),
            (len(cells), channels),
        )
        windows = self.add("Gather", flat, cells, shape=(*cells.shape, channels))
        # LiteRT is quick at ARG_MAX only along the last axis.
        windows, whole = self.transposed(windows, [0, 2, 1]), schema.TensorType.INT32
        best = self.add("ARG_MAX", windows, [2], shape=shape, dtype="i4", outputType=whole)
        best = self.add("Add", best, np.arange(0, cells.size, cells.shape[1])[:, None], dtype="i4")
        best = self.add("Gather", cells.ravel() * channels, best, shape=shape, dtype="i4")
        return self.add("Add", best, np.arange(channels), dtype="i4")


def _type(name: str) -> str:
    return TYPES.get(name) or name.title().replace("_", "")
