"""A network's call on one image, as a plain list of nodes, of which any part can be run."""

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
    return {operation: kind for kind, names in operations.items() for operation in names}


@dataclass(frozen=True)
class Node:
    """A tensor that depends on the image's values, and what made it."""

    name: str
    kind: Kind
    sources: tuple[str, ...]  # only those that depend on the image too, each once
    holds: Literal["floats", "integers", "other"] = "floats"


class Graph(ABC):
    input: str  # a batch of one image, channels last
    nodes: dict[str, Node]  # in the order of execution, the input first
    layers: dict[str, str]  # each layer's node
    outputs: dict[str, str]  # each output's node, or a name that is none if it ignores the image

    @abstractmethod
    def shape(self, name: str) -> tuple[int, ...]:
        """In the model's own layout, with the batch."""

    @abstractmethod
    def part(self, given: list[str], wanted: list[str]) -> Callable[..., list[Floats]]:
        """A function from values for some nodes to those of others."""

    @abstractmethod
    def window(self, name: str) -> Window | None:
        """Of a convolution or a pooling; None unless it slides over rows and columns."""

    def upstream(
        self, names: Iterable[str], stop: Callable[[Node], bool] = lambda node: False
    ) -> dict[str, Node]:
        """These nodes and all that they are computed from, no further back than `stop`."""
        found, waiting = {}, list(names)
        while waiting:
            node = self.nodes.get(waiting.pop())
            if node and node.name not in found:
                found[node.name] = node
                waiting += [] if stop(node) else node.sources
        return found

    def before(self, name: str, kinds: Collection[Kind]) -> Node:
        """Back along the first source, past any nodes of these kinds."""
        node = self.nodes[name]
        while node.kind in kinds:
            node = self.nodes[node.sources[0]]
        return node
