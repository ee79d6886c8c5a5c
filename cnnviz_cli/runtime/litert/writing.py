"""Writing a LiteRT file one operation at a time."""

from collections.abc import Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

ALIGNMENT = 16
OPTIONS = {
    "ADD": "AddOptions",
    "CONV_2D": "Conv2DOptions",
    "FULLY_CONNECTED": "FullyConnectedOptions",
    "MAX_POOL_2D": "Pool2DOptions",
    "MEAN": "ReducerOptions",
    "MUL": "MulOptions",
}


class ProgramWriter:
    """Builds a program with one float input, for one image. Tensors are known by their numbers.

    Args:
        shape: The shape of the input.
    """

    def __init__(self, shape: Sequence[int]) -> None:
        self._tensors: list[Any] = []
        self._operators: list[Any] = []
        self._codes: list[int] = []
        self._constants: list[NDArray[Any]] = []
        self.input = self._tensor(shape)

    def operation(
        self, kind: str, inputs: Sequence[int | NDArray[Any]], shape: Sequence[int], **options: Any
    ) -> int:
        """Add an operation, and return its output.

        Args:
            kind: Its name in LiteRT's schema, such as CONV_2D.
            inputs: Tensors, or constants of float32 or int32.
            shape: That of its output, without the batch.
            options: Its options as the schema names them. `padding` is SAME or VALID.
        """
        code = getattr(schema.BuiltinOperator, kind)
        if code not in self._codes:
            self._codes.append(code)
        operator = schema.OperatorT(self._codes.index(code))
        operator.inputs = [x if isinstance(x, int) else self._constant(x) for x in inputs]
        operator.outputs = [output := self._tensor((1, *shape))]
        if kind in OPTIONS:
            if "padding" in options:
                options["padding"] = getattr(schema.Padding, options["padding"])
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, OPTIONS[kind])
            operator.builtinOptions = getattr(schema, f"{OPTIONS[kind]}T")(**options)
        self._operators.append(operator)
        return output

    def finish(self, outputs: Sequence[int]) -> bytes:
        """Return the file of a program that gives these tensors."""
        graph = schema.SubGraphT(self._tensors, [self.input], list(outputs), self._operators)
        codes = [schema.OperatorCodeT(code, builtinCode=code) for code in self._codes]
        buffers = [schema.BufferT(), *(schema.BufferT(data) for data in self._constants)]
        return packed(schema.ModelT(3, codes, [graph], buffers=buffers))

    def _tensor(self, shape: Sequence[int], kind: str = "FLOAT32", buffer: int = 0) -> int:
        number, code = len(self._tensors), getattr(schema.TensorType, kind)
        self._tensors.append(schema.TensorT(list(shape), code, buffer, f"tensor_{number}"))
        return number

    def _constant(self, values: NDArray[Any]) -> int:
        self._constants.append(np.ascontiguousarray(values).reshape(-1).view(np.uint8))
        return self._tensor(values.shape, values.dtype.name.upper(), len(self._constants))


def packed(model: Any) -> bytes:
    """Returns a model of the schema as a file. The model loses its buffers, to save memory."""
    sizes = (len(buffer.data) for buffer in model.buffers if buffer.data is not None)
    builder = AlignedBuilder(sum(sizes) + (1 << 20))
    builder.Finish(model.Pack(builder), b"TFL3")
    model.buffers = None
    return bytes(memoryview(builder.Bytes)[builder.Head() :])


class AlignedBuilder(flatbuffers.Builder):  # type: ignore[misc]
    """Aligns the weights, which the schema requires but its generated Python code does not do."""

    def CreateNumpyVector(self, values: NDArray[Any]) -> Any:
        self.Prep(ALIGNMENT, values.nbytes)
        return super().CreateNumpyVector(values)
