"""A converted program, open for editing.

By now the converter has folded each batch norm, bias and activation into its convolution, so one
rule fits all the ways in which a model can spell a layer.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.tools import flatbuffer_utils

from cnnviz_cli.support.arrays import Floats

Shape = tuple[int, ...]
MOST_JOINED = 5  # XNNPACK leaves a wider concatenation to LiteRT, which cuts the program in two


class LiteGraph:
    """Tensors go by their index. Each method that computes appends to the program."""

    def __init__(self, flatbuffer: bytes) -> None:
        self._model = flatbuffer_utils.convert_bytearray_to_object(flatbuffer)
        self._graph = self._model.subgraphs[0]

    def replace(self, kind: str, rule: Callable[["LiteGraph", Any], int | None]) -> None:
        """`rule` computes an operation's output anew and returns it, or declines with None."""
        operations, self._graph.operators = self._graph.operators, []
        for operation in operations:
            code = self._model.operatorCodes[operation.opcodeIndex].builtinCode
            if code == getattr(schema.BuiltinOperator, kind) and rule(self, operation) is not None:
                self._graph.operators[-1].outputs = operation.outputs
            else:
                self._graph.operators.append(operation)

    def flatbuffer(self) -> bytes:
        used = {tensor for operation in self._graph.operators for tensor in operation.inputs}
        kept = {self._graph.tensors[tensor].buffer for tensor in {*used, *self._graph.outputs}}
        for tensor in self._graph.tensors:
            if tensor.buffer not in kept:
                self._model.buffers[tensor.buffer].data = None
        return bytes(flatbuffer_utils.convert_object_to_bytearray(self._model))

    def shape(self, tensor: int) -> Shape:
        return tuple(map(int, self._graph.tensors[tensor].shape))

    def value(self, tensor: int) -> Floats | None:
        """Of a float32 constant."""
        found = self._graph.tensors[tensor]
        data = self._model.buffers[found.buffer].data
        if tensor < 0 or data is None or found.type != schema.TensorType.FLOAT32:
            return None
        return np.frombuffer(data, np.float32).reshape(found.shape)

    def convolve(self, maps: int, kernel: Floats, padding: int) -> int:
        """At stride 1. The kernel is outputs × 1 × width × inputs."""
        outputs, _, width, _ = kernel.shape
        batch, rows, columns, _ = self.shape(maps)
        columns -= (width - 1) * (padding == schema.Padding.VALID)
        inputs = [maps, self._constant(kernel), self._constant(np.zeros(outputs))]
        options = schema.Conv2DOptionsT()
        options.padding, options.strideW, options.strideH = padding, 1, 1
        return self._append("CONV_2D", inputs, (batch, rows, columns, outputs), options)

    def mix_rows(self, maps: int, taps: Floats, stride: int) -> int:
        """A weighted sum of neighbouring rows, the same for every channel."""
        batch, rows, *rest = self.shape(maps)
        options = schema.DepthwiseConv2DOptionsT()
        options.strideH, options.strideW = stride, 1
        shape = (batch, (rows - len(taps)) // stride + 1, *rest)
        return self._mix(maps, taps[:, None], 0, shape, options)

    def mix_parts(self, joined: int, taps: Floats, bias: Floats, activation: int) -> int:
        """A weighted sum of the maps that `side_by_side` joined."""
        batch, rows, columns, channels = self.shape(joined)
        options = schema.DepthwiseConv2DOptionsT()
        options.strideH, options.strideW, options.dilationWFactor = 1, 1, columns // len(taps)
        options.fusedActivationFunction = activation
        shape = (batch, rows, columns // len(taps), channels)
        return self._mix(joined, taps[None], bias, shape, options)

    def _mix(self, maps: int, taps: Floats, bias: Any, shape: Shape, options: Any) -> int:
        kernel = np.broadcast_to(taps[..., None], (1, *taps.shape, shape[3]))
        inputs = [maps, self._constant(kernel), self._constant(np.broadcast_to(bias, shape[3]))]
        options.padding, options.depthMultiplier = schema.Padding.VALID, 1
        return self._append("DEPTHWISE_CONV_2D", inputs, shape, options)

    def side_by_side(self, parts: Sequence[int]) -> int:
        if len(parts) > MOST_JOINED:
            extra = len(parts) - MOST_JOINED + 1
            return self.side_by_side([self.side_by_side(parts[:extra]), *parts[extra:]])
        batch, rows, _, channels = self.shape(parts[0])
        options = schema.ConcatenationOptionsT()
        options.axis = 2
        columns = sum(self.shape(part)[2] for part in parts)
        return self._append("CONCATENATION", parts, (batch, rows, columns, channels), options)

    def pad_rows(self, maps: int, above: int, below: int) -> int:
        if above == below == 0:
            return maps
        batch, rows, *rest = self.shape(maps)
        padding = self._indices([(0, 0), (above, below), (0, 0), (0, 0)])
        return self._append("PAD", [maps, padding], (batch, above + rows + below, *rest))

    def crop(self, maps: int, shape: Shape) -> int:
        if shape == self.shape(maps):
            return maps
        return self._append("SLICE", [maps, self._indices([0] * 4), self._indices(shape)], shape)

    def reshape(self, maps: int, shape: Shape) -> int:
        return self._append("RESHAPE", [maps, self._indices(shape)], shape)

    def _append(self, kind: str, inputs: Sequence[int], shape: Shape, options: Any = None) -> int:
        code, codes = getattr(schema.BuiltinOperator, kind), self._model.operatorCodes
        if code not in [known.builtinCode for known in codes]:
            codes.append(schema.OperatorCodeT())
            codes[-1].builtinCode = codes[-1].deprecatedBuiltinCode = code
        operation = schema.OperatorT()
        operation.opcodeIndex = [known.builtinCode for known in codes].index(code)
        operation.inputs, operation.outputs = list(inputs), [self._tensor(shape)]
        if options is not None:
            name = type(options).__name__.removesuffix("T")
            operation.builtinOptions = options
            operation.builtinOptionsType = getattr(schema.BuiltinOptions, name)
        self._graph.operators.append(operation)
        return int(operation.outputs[0])

    def _indices(self, values: Any) -> int:
        return self._constant(values, "int32")

    def _constant(self, values: Any, dtype: str = "float32") -> int:
        array = np.ascontiguousarray(values, dtype)
        self._model.buffers.append(schema.BufferT())
        self._model.buffers[-1].data = array.ravel().view(np.uint8)
        return self._tensor(array.shape, dtype, len(self._model.buffers) - 1)

    def _tensor(self, shape: Shape, dtype: str = "float32", buffer: int = 0) -> int:
        tensor = schema.TensorT()
        tensor.shape, tensor.buffer, tensor.hasRank = list(shape), buffer, True
        tensor.type = getattr(schema.TensorType, dtype.upper())
        self._graph.tensors.append(tensor)
        return len(self._graph.tensors) - 1
