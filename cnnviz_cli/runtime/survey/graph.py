"""The common form of a network in any framework: a list of nodes, any part of which can be run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from cnnviz_cli.runtime.survey.windows import Window
from cnnviz_cli.support.arrays import Floats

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
        """Returns a convolution's or pooling's window, or None if it is not two-dimensional."""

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
