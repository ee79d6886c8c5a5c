"""The programs that a Probe asks for, and the contract of whatever runs them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from cnnviz_cli.arrays import Floats, Size
from cnnviz_cli.errors import CnnvizError


@dataclass(frozen=True)
class Scores:
    """Stage 0: inputs → the head's units."""

    head: str

    def __str__(self) -> str:
        return "the class scores"


@dataclass(frozen=True)
class Activations:
    """Stage 0: inputs → each layer's output."""

    layers: tuple[str, ...]

    def __str__(self) -> str:
        which = self.layers[0] if len(self.layers) == 1 else f"{len(self.layers)} layers"
        return f"the activations of {which}"


@dataclass(frozen=True)
class LayerGradient:
    """Stage 0: one input → the head's units, the layer's output, and the state at that layer.

    Stage 1: weights on the units, and that state → the gradient at the layer. Each further class
    costs stage 1 alone.
    """

    head: str
    layer: str

    def __str__(self) -> str:
        return f"the scores and gradient at {self.layer}"


@dataclass(frozen=True)
class InputGradient:
    """Stage 0: inputs and weights on a target → the target, its drive, the inputs' gradient."""

    size: Size
    head: str | None = None  # the target is this head's units,
    layer: str | None = None  # or this layer's output
    guided: bool = False  # each ReLU passes back positive gradients only
    # For drawing: start behind the layer's activation, favour the cells that fire, and let a
    # nearly open ReLU pass some gradient.
    soft: bool = False

    def __str__(self) -> str:
        kind = "guided " if self.guided else "soft " if self.soft else ""
        return f"the {kind}gradient of {self.layer or self.head} at {self.size} pixels"


Job = Scores | Activations | LayerGradient | InputGradient
# Makes a lifelike input of a given shape, to check a new conversion with.
Sampler = Callable[[tuple[int, ...]], Floats]


class UnsupportedSizeError(CnnvizError):
    """The network does not work on inputs of the job's size."""


class Program(Protocol):
    @property
    def input_shapes(self) -> Sequence[tuple[int, ...]]:
        """Of stage 0, for one image."""

    @property
    def batches(self) -> bool:
        """Whether it takes several images at once."""

    def run(self, stage: int, inputs: Sequence[Floats], wanted: int | None = None) -> list[Floats]:
        """The stage's outputs, or the first `wanted` of them. Safe from any thread."""
