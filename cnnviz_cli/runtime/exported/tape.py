"""An exported network as a list of steps, to which a backward pass adds its own.

Steps go by ONNX's names in either format, so that one table of gradient rules serves both.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cnnviz_cli.runtime.jobs import Gates, Program
from cnnviz_cli.support.arrays import Floats

Shape = Sequence[int]
HUGE = 1e30


@dataclass(frozen=True)
class Step:
    """One operation. An input that is left out has an empty name."""

    type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    body: Any  # what the format needs to write it
    settings: dict[str, Any] = field(default_factory=dict)  # under ONNX's names


class Kernel(NamedTuple):
    """A convolution's weights and geometry. For a transposed one, those of its reverse."""

    weights: Floats  # outputs × inputs of a group × each side
    strides: Shape
    dilations: Shape
    before: Shape | None = None  # the padding; by default, half of what the shapes imply
    rounds_up: bool = False  # that half


class Tape(ABC):
    """A float network for inputs of one shape, with all that does not depend on them computed.

    Args:
        file: The network.
        sample: Values for its inputs.
        load: Opens a file of this format.
    """

    channel_axis: int  # of its convolutions: 1 or -1

    def __init__(
        self, file: bytes, sample: Sequence[Floats], load: Callable[[bytes], Program]
    ) -> None:
        self.load = load
        self.gates: Gates = "true"
        self.steps: list[Step] = []
        self.constants: dict[str, NDArray[Any]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, np.dtype[Any]] = {}
        self.inputs, self.outputs = self._read(file)
        for name, values in (*self.constants.items(), *zip(self.inputs, sample, strict=True)):
            self.declare(name, values.shape, values.dtype)
        made = [name for step in self.steps for name in step.outputs if name]
        varying = self.downstream(self.inputs)
        found = load(self.file(self.inputs, made)).run(sample) if made else []
        for name, values in zip(made, found, strict=True):
            self.declare(name, values.shape, values.dtype)
            if name not in varying:
                self.constants[name] = values
        self.steps = [step for step in self.steps if step.outputs[0] in varying]

    @abstractmethod
    def _read(self, file: bytes) -> tuple[list[str], list[str]]:
        """Fills in the steps and the constants, and returns the inputs and the outputs."""

    @abstractmethod
    def _write(self, steps: Sequence[Step], given: Sequence[str], wanted: Sequence[str]) -> bytes:
        """Returns a file with these steps, inputs and outputs."""

    @abstractmethod
    def _body(self, kind: str, settings: dict[str, Any]) -> Any:
        """Returns the body of a new step. A sum or mean keeps its axes."""

    @abstractmethod
    def kernel(self, step: Step) -> Kernel:
        """Reads a convolution or a transposed one."""

    @abstractmethod
    def convolved(self, maps: str, kernel: Kernel, shape: Shape) -> str:
        """Adds a convolution with no padding, whose output has this shape."""

    @abstractmethod
    def transposed(self, values: str, order: Shape) -> str:
        """Adds a change in the order of the axes."""

    @abstractmethod
    def _sliced(self, values: str, start: Shape, shape: Shape) -> str: ...

    @abstractmethod
    def _padded(self, values: str, before: Shape, after: Shape, shape: Shape) -> str: ...

    @abstractmethod
    def scattered(self, values: str, places: str | NDArray[Any], count: int) -> str:
        """Adds each value at its place in a row of `count` zeros."""

    @abstractmethod
    def maxima(self, step: Step) -> str:
        """Returns where in its flattened input a max pooling finds each (first) maximum."""

    def declare(self, name: str, shape: Shape, dtype: Any = np.float32) -> str:
        self.shapes[name], self.dtypes[name] = tuple(map(int, shape)), np.dtype(dtype)
        return name

    def fresh(self, shape: Shape, dtype: Any = np.float32) -> str:
        """Names a new tensor."""
        return self.declare(f"<added {len(self.shapes)}>", shape, dtype)

    def named(self, value: Any) -> str:
        """Returns a name as it is, and names any other value as a constant."""
        if isinstance(value, str):
            return value
        array = np.asarray(value, np.float32 if np.asarray(value).dtype.kind == "f" else np.int64)
        self.constants[name := self.fresh(array.shape, array.dtype)] = array
        return name

    def add(
        self,
        kind: str,
        *inputs: Any,
        shape: Shape | None = None,
        dtype: Any = "f4",
        **settings: Any,
    ) -> str:
        """Adds a step, and returns its output. By default that has the inputs' common shape."""
        names = tuple(map(self.named, inputs))
        if shape is None:
            shape = np.broadcast_shapes(*(self.shapes[name] for name in names))
        output = self.fresh(shape, dtype)
        self.steps.append(Step(kind, names, (output,), self._body(kind, settings)))
        return output

    def again(self, step: Step, changes: dict[int, Any]) -> tuple[str, ...]:
        """Repeats a step with other inputs at some positions, and returns its outputs."""
        inputs = tuple(self.named(changes.get(n, name)) for n, name in enumerate(step.inputs))
        outputs = tuple(name and self.fresh(self.shapes[name]) for name in step.outputs)
        self.steps.append(replace(step, inputs=inputs, outputs=outputs))
        return outputs

    def alone(self, step: Step, position: int, output: str) -> Callable[[Floats], Floats]:
        """Returns a step as a function of one input. Its others must be constants."""
        program = self.load(self._write([step], [step.inputs[position]], [output]))
        return lambda values: program.run([np.ascontiguousarray(values, np.float32)])[0]

    def reshaped(self, values: str, shape: Shape) -> str:
        if self.shapes[values] == tuple(shape):
            return values
        return self.copied(values, shape)

    def copied(self, values: str, shape: Shape) -> str:
        sides = np.array(shape, int)
        return self.add("Reshape", values, sides, shape=shape, dtype=self.dtypes[values])

    def reduced(self, kind: str, values: str, axes: Collection[int]) -> str:
        """Adds a ReduceSum or a ReduceMean, which keeps those axes."""
        shape = [1 if axis in axes else side for axis, side in enumerate(self.shapes[values])]
        return self.add(kind, values, list(axes), shape=shape) if axes else values

    def product(self, left: Any, right: Any) -> str:
        """Adds a product of matrices."""
        left, right = self.named(left), self.named(right)
        a, b = self.shapes[left], self.shapes[right]
        shape = (*np.broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1])
        return self.add("MatMul", left, right, shape=shape)

    def reframed(self, values: str, start: Any, shape: Any) -> str:
        """Cuts out the box of this shape at `start`, with zeros where it lies outside."""
        own, start = np.array(self.shapes[values]), np.array(start)
        first, last = start.clip(min=0), np.minimum(start + shape, own)
        if (last - first != own).any():
            values = self._sliced(values, first.tolist(), (last - first).tolist())
        if (last - first != shape).any():
            margins = (first - start).tolist(), (start + shape - last).tolist()
            values = self._padded(values, *margins, shape)
        return values

    def is_positive(self, magnitude: str) -> str:
        """Returns 1 where a tensor that is never negative is above 0. It is quicker than `>`."""
        return self.add("Min", self.add("Mul", magnitude, HUGE), 1.0)

    def spatial_axes(self, name: str) -> list[int]:
        rank = len(self.shapes[name])
        return [axis for axis in range(1, rank) if axis != self.channel_axis % rank]

    def maker(self, name: str) -> Step | None:
        return next((step for step in self.steps if name in step.outputs), None)

    def downstream(self, names: Collection[str]) -> set[str]:
        """Returns these tensors and all whose values depend on theirs."""
        found = set(names)
        for step in self.steps:
            if found.intersection(step.inputs) and step.type not in ("Shape", "Size"):
                found.update(filter(None, step.outputs))
        return found

    def file(self, given: Sequence[str], wanted: Sequence[str]) -> bytes:
        """Returns a file that computes the `wanted` tensors from the `given` ones."""
        steps, missing = [], set(wanted)
        for step in reversed(self.steps):
            if missing.intersection(filter(None, step.outputs)):
                steps.append(step)
                missing.update(name for name in step.inputs if name not in given)
        return self._write(steps[::-1], given, wanted)
