"""A network in any framework as a list of nodes, any part of which can be run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from cnnviz_cli.support.arrays import Floats, Size


class Window:
    """The sliding window of a convolution or pooling, in two or three dimensions.

    Each attribute but `channel_axis` has one value for each of the axes that it slides along.

    Args:
        shapes: The input's shape and the output's, with the batch axis.
        channel_axis: The axis of those shapes that holds the channels.
        kernel: The window's size, in cells.
        strides: Its steps.
        dilations: The spacing of its cells.
        before: The padding above and on the left. By default, the smaller half of the padding that
            the shapes imply.
        transposed: Whether it is a transposed convolution.
    """

    is_recurrent = False  # it takes a clip's frames in turn, as a ConvLSTM does

    def __init__(
        self,
        shapes: tuple[Sequence[int], Sequence[int]],
        channel_axis: int,
        kernel: Sequence[int],
        strides: Sequence[int],
        dilations: Sequence[int] | None = None,
        before: Sequence[int] | None = None,
        transposed: bool = False,
    ) -> None:
        self.channel_axis, self._transposed = channel_axis, transposed
        self.axes = [axis for axis in range(1, len(shapes[0])) if axis != channel_axis]
        self.input, self.output = ([shape[axis] for axis in self.axes] for shape in shapes)
        self.kernel, self.strides = list(kernel), list(strides)
        dilations = dilations or [1] * len(self.axes)
        self.span = [(side - 1) * gap + 1 for side, gap in zip(kernel, dilations, strict=True)]
        fine, coarse = (self.output, self.input) if transposed else (self.input, self.output)
        self.padding = [
            max((coarse[i] - 1) * strides[i] + self.span[i] - fine[i], 0) for i in range(len(fine))
        ]
        self.before = list(before or (cells // 2 for cells in self.padding))

    def centres(self) -> list[Floats]:
        """Returns, for each output row and column, the fractional input index at its middle."""
        centres = []
        for i in range(len(self.axes)):
            cells, first = np.arange(self.output[i]), (self.span[i] - 1) / 2 - self.before[i]
            step = self.strides[i]
            centres.append((cells - first) / step if self._transposed else first + cells * step)
        return centres


Kind = Literal[
    "convolution",
    "pooling",  # over a window
    "reduce",  # a mean or maximum along whole axes
    "product",  # of matrices
    "copy",  # perhaps to another type
    "reshape",
    "rearrange",  # as a transposition, a flip or padding, which lose nothing
    "concat",
    "stack",
    "move",  # any other that only moves values, as a crop or a resizing
    "add",
    "multiply",
    "power",
    "relu",
    "softmax",
    "log-softmax",
    "sigmoid",
    "other",
]
RESHAPES: tuple[Kind, ...] = ("copy", "reshape")


def by_operation(operations: Mapping[Kind, Iterable[str]]) -> dict[str, Kind]:
    """Inverts a table from kinds to a framework's operation names."""
    return {operation: kind for kind, names in operations.items() for operation in names}


@dataclass(frozen=True)
class Node:
    """A tensor that depends on the image's values, with the kind of operation that made it."""

    name: str
    kind: Kind
    sources: tuple[str, ...]  # only those that depend on the image too, each once
    holds: Literal["floats", "integers", "other"] = "floats"


def is_weighing(node: Node) -> bool:
    """Whether the node is a convolution or a matrix product."""
    return node.kind in ("convolution", "product")


class Graph(ABC):
    """A trace of a network's call on one image. Each runtime has a subclass."""

    input: str  # a batch of one image, channels last
    nodes: dict[str, Node]  # in the order of execution, the input first
    layers: dict[str, str]  # each layer's node
    outputs: dict[str, str]  # each output's node; not in `nodes` if it ignores the image

    @abstractmethod
    def shape(self, name: str) -> tuple[int, ...]:
        """Returns a node's shape in the model's own layout, with the batch axis."""

    @abstractmethod
    def part(self, given: list[str], wanted: list[str]) -> Callable[..., list[Floats]]:
        """Returns a function that computes the `wanted` nodes from values for the `given` ones."""

    @abstractmethod
    def window(self, name: str) -> Window | None:
        """Returns a convolution's or pooling's window, or None if it slides along one axis."""

    @property
    def size(self) -> Size:
        """The size of the input."""
        return Size(*self.shape(self.input)[-2:0:-1])

    def upstream(
        self, names: Iterable[str], stop: Callable[[Node], bool] = lambda node: False
    ) -> dict[str, Node]:
        """Returns these nodes and all that they are computed from.

        Args:
            names: The nodes to start at.
            stop: Marks nodes that are included, but whose own sources are not followed.
        """
        found, waiting = {}, list(names)
        while waiting:
            node = self.nodes.get(waiting.pop())
            if node and node.name not in found:
                found[node.name] = node
                waiting += [] if stop(node) else node.sources
        return found

    def before(self, name: str, kinds: Collection[Kind]) -> Node:
        """Steps back from a node along first sources, past any nodes of these kinds."""
        node = self.nodes[name]
        while node.kind in kinds:
            node = self.nodes[node.sources[0]]
        return node
