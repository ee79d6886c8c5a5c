"""The programs that a Probe asks for, and the contract of whatever runs them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from cnnviz_cli.support.arrays import Floats, Size
from cnnviz_cli.support.errors import CnnvizError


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
    """Stage 0: inputs and weights on the head's units → the units, and the inputs' gradient."""

    head: str
    guided: bool = False  # each ReLU passes back positive gradients only

    def __str__(self) -> str:
        return f"the {'guided ' if self.guided else ''}gradient of {self.head} at the pixels"


@dataclass(frozen=True)
class Ascent:
    """Many gradients of one weighted target, each with only the work that depends on the picture.

    Stage 0: weights on the target → the state, which is the backward pass up to its first gate.
    Stage 1: inputs and that state → the inputs' gradient and, if soft, the target and its drive.
    Stage 2, unless soft: inputs → the target.
    """

    size: Size
    head: str | None = None  # the target is this head's units,
    layer: str | None = None  # or this layer's output without its border
    # Climb the drive behind the layer's activation, favour the cells that fire, and let a nearly
    # open ReLU pass some gradient.
    soft: bool = False

    def __str__(self) -> str:
        kind = "soft " if self.soft else ""
        return f"the {kind}ascent of {self.layer or self.head} at {self.size} pixels"


Job = Scores | Activations | LayerGradient | InputGradient | Ascent
# Makes a lifelike input of a given shape, to check a new conversion with.
Sampler = Callable[[tuple[int, ...]], Floats]


class UnsupportedSizeError(CnnvizError):
    """The network does not work on inputs of the job's size."""

    def __init__(self, size: Size, reason: str) -> None:
        super().__init__(f"The model does not work at {size}: {reason}. Leave out --size.")


class Program(Protocol):
    @property
    def input_shapes(self) -> Sequence[tuple[int, ...]]:
        """Of stage 0, for one image."""

    @property
    def batches(self) -> bool:
        """Whether it takes several images at once."""

    def run(self, stage: int, inputs: Sequence[Floats], wanted: int | None = None) -> list[Floats]:
        """The stage's outputs, or the first `wanted` of them. Safe from any thread."""
