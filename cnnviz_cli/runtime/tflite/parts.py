"""Builds a new .tflite file from some of another file's operations."""

from collections.abc import Sequence
from copy import copy
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

from cnnviz_cli.runtime.exported.network import Arrays
from cnnviz_cli.runtime.litert.writing import AlignedBuilder

DTYPES = {
    getattr(schema.TensorType, name.upper()): name
    for name in ("float32", "float16", "float64", "int8", "uint8", "int16", "int32", "int64")
}
NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}


def operation_name(code: Any) -> str:
    """Returns the name of the operation that an operator code stands for."""
    name = NAMES[max(code.builtinCode, code.deprecatedBuiltinCode)]
    return str(code.customCode.decode() if name == "CUSTOM" else name)


def indices(operator: Any) -> list[list[int]]:
    """Returns the indices of an operator's input tensors, and those of its outputs."""
    return [[] if some is None else list(some) for some in (operator.inputs, operator.outputs)]


def is_quantised(tensor: Any) -> bool:
    """Whether the tensor holds integers that stand for real numbers."""
    levels = tensor.quantization
    return bool(levels and levels.scale is not None and len(levels.scale)) and not DTYPES.get(
        tensor.type, ""
    ).startswith("float")


def values_of(model: Any, tensor: Any) -> NDArray[Any] | None:
    """Returns a constant tensor's values, or None for any other tensor."""
    data = model.buffers[tensor.buffer].data
    if data is None or not len(data):
        return None
    return np.frombuffer(data, DTYPES[tensor.type]).reshape(_shape(tensor))


def real_values(model: Any, tensor: Any) -> NDArray[Any] | None:
    """Returns a constant tensor's dequantised values, or None for any other tensor."""
    values = values_of(model, tensor)
    return (
        _dequantised(values, tensor.quantization)
        if values is not None and is_quantised(tensor)
        else values
    )


class Part:
    """A .tflite file that is being built.

    Its methods take a tensor's index in the whole network, and return its index in the part.
    `fixed` and `smooth` are as in `ExportedNetwork.build`.
    """

    def __init__(self, model: Any, fixed: Arrays, smooth: bool) -> None:
        self._whole, self._fixed, self._smooth = model, fixed, smooth
        self._graph, self._model = schema.SubGraphT(), schema.ModelT()
        self._graph.tensors, self._graph.operators = [], []
        self._model.version, self._model.operatorCodes = model.version, list(model.operatorCodes)
        self._model.buffers, self._model.subgraphs = [schema.BufferT()], [self._graph]
        for other in map(copy, model.subgraphs[1:]):  # the bodies of loops and branches
            other.tensors = [
                self._with_data(tensor, self._data(tensor)) for tensor in other.tensors
            ]
            self._model.subgraphs.append(other)
        self._own = {-1: -1}  # an input that is left out

    def given(self, index: int, like: NDArray[Any]) -> int:
        """Declares a tensor as an input with the shape of `like`."""
        tensor = self._graph.tensors[own := self._tensor(index)]
        tensor.shape, tensor.shapeSignature = list(like.shape), None
        return own

    def add(self, operator: Any, name: str) -> None:
        """Copies an operator, and its tensors, into the part."""
        inputs, outputs = (list(map(self._tensor, some)) for some in indices(operator))
        if self._smooth and name in ("QUANTIZE", "DEQUANTIZE"):
            self._append(schema.BuiltinOperator.CAST, inputs, outputs)
        else:
            operator = copy(operator)
            if self._smooth:
                self._restore_activation(operator)
            operator.inputs, operator.outputs, operator.intermediates = inputs, outputs, None
            self._graph.operators.append(operator)

    def real(self, index: int) -> int:
        """Returns the tensor as real numbers, adding a DEQUANTIZE if it needs one."""
        tensor = self._graph.tensors[own := self._tensor(index)]
        if not is_quantised(tensor):
            return own
        self._graph.tensors.append(_as_floats(tensor))
        self._append(schema.BuiltinOperator.DEQUANTIZE, [own], [len(self._graph.tensors) - 1])
        return len(self._graph.tensors) - 1

    def packed(self, inputs: Sequence[int], outputs: Sequence[int]) -> bytes:
        """Returns the finished file."""
        self._graph.inputs, self._graph.outputs = list(inputs), list(outputs)
        builder = AlignedBuilder()
        builder.Finish(self._model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def _restore_activation(self, operator: Any) -> None:
        """Puts back a fused ReLU that quantisation removed.

        A converter may drop a ReLU where the output's integers cannot go below zero anyway.
        """
        functions, options = schema.ActivationFunctionType, operator.builtinOptions
        if getattr(options, "fusedActivationFunction", None) != functions.NONE:
            return
        output = self._whole.subgraphs[0].tensors[operator.outputs[0]]
        if not is_quantised(output):
            return
        levels, integers = output.quantization, np.iinfo(DTYPES[output.type])
        if levels.zeroPoint[0] == integers.min:
            is_capped = abs(levels.scale[0] * (integers.max - integers.min) - 6) < 0.05
            operator.builtinOptions = options = copy(options)
            options.fusedActivationFunction = functions.RELU6 if is_capped else functions.RELU

    def _tensor(self, index: int) -> int:
        """Copies a tensor into the part, the first time that it is asked for."""
        if index not in self._own:
            tensor = self._whole.subgraphs[0].tensors[index]
            data = self._fixed.get(str(index), self._data(tensor))
            if self._smooth and is_quantised(tensor):
                if (levels := values_of(self._whole, tensor)) is not None:
                    data = _dequantised(levels, tensor.quantization)
                tensor = _as_floats(tensor)
            self._own[index] = len(self._graph.tensors)
            self._graph.tensors.append(self._with_data(tensor, data))
        return self._own[index]

    def _data(self, tensor: Any) -> Any:
        return self._whole.buffers[tensor.buffer].data

    def _with_data(self, tensor: Any, data: Any) -> Any:
        tensor = copy(tensor)
        tensor.buffer = 0
        if data is not None and np.size(data):
            tensor.buffer = len(self._model.buffers)
            self._model.buffers.append(schema.BufferT())
            self._model.buffers[-1].data = np.ravel(data).view(np.uint8)
        return tensor

    def _append(self, builtin: int, inputs: list[int], outputs: list[int]) -> None:
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = code.deprecatedBuiltinCode = builtin
        operator.opcodeIndex = len(self._model.operatorCodes)
        operator.inputs, operator.outputs = inputs, outputs
        self._model.operatorCodes.append(code)
        self._graph.operators.append(operator)


def _shape(tensor: Any) -> Sequence[int]:
    return () if tensor.shape is None else tuple(tensor.shape)


def _as_floats(tensor: Any) -> Any:
    tensor = copy(tensor)
    tensor.type, tensor.quantization = schema.TensorType.FLOAT32, None
    return tensor


def _dequantised(levels: NDArray[Any], how: Any) -> NDArray[Any]:
    shape = [-1 if axis == how.quantizedDimension else 1 for axis in range(levels.ndim)]
    return np.asarray(
        (levels - how.zeroPoint.reshape(shape)) * how.scale.reshape(shape), np.float32
    )
