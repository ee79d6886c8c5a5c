"""The computations that a Probe asks a runtime for. Each array's first axis is the batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from cnnviz_cli.models.heads import Head
from cnnviz_cli.support.arrays import Floats, Size
from cnnviz_cli.support.errors import CnnvizError, ImageError

# How a ReLU passes a gradient back: exactly, only if positive (guided backpropagation), or through
# a smooth gate that is partly open for inputs just below zero.
Gates = Literal["true", "guided", "soft"]


@dataclass(frozen=True)
class Forward:
    """Inputs → each layer's output, then the logits if there is a head."""

    head: Head | None
    layers: tuple[str, ...]

    def __str__(self) -> str:
        maps = f"{len(self.layers)} layers" if len(self.layers) > 2 else " and ".join(self.layers)
        return " and ".join(filter(None, ["the scores" if self.head else "", maps]))


@dataclass(frozen=True)
class LayerGradient:
    """Inputs, weights on the logits and each layer's output → the gradient at each layer.

    The layers are held at the values given, so only what goes around them is computed again.
    """

    head: Head
    layers: tuple[str, ...]
    per_cell: bool = False  # ask for the "cell gradient", where the runtime has no full gradient

    def __str__(self) -> str:
        return f"the gradient at {' and '.join(self.layers)}"


@dataclass(frozen=True)
class PixelGradient:
    """Inputs and weights on the scores → the inputs' gradient, the scores, and the scores before
    any activation, which are what soft gates differentiate.
    """

    of: Head | str  # the logits, or each channel's mean in a layer without its border
    size: Size
    gates: Gates = "true"
    centre_only: bool = False  # of a layer, just the middle cell

    def __str__(self) -> str:
        name = self.of if isinstance(self.of, str) else self.of.name
        return f"the {self.gates} gradient of {name} at {self.size} pixels"


@dataclass(frozen=True)
class AttentionGradient:
    """Inputs and weights on the logits → blocks × queries × keys: the mean over a block's heads of
    attention × its gradient.

    With `held`, softmaxes, the divisors of norms and the gates of activations count as constants.
    It then also gives each token's sum of input × gradient over all of the norms, and its length
    at each, as norms × tokens.
    """

    head: Head
    held: bool = False

    def __str__(self) -> str:
        return f"the {'held ' * self.held}gradient at the attention"


Job = Forward | LayerGradient | PixelGradient | AttentionGradient
# Turns 0–255 pixels into the network's input.
Preprocessing = Callable[[Floats], Floats]


class UnsupportedSizeError(CnnvizError):
    """The network does not work on inputs of the job's size."""

    def __init__(self, size: Size, reason: str) -> None:
        super().__init__(f"The model does not work at {size}: {reason}. Leave out --size.")


class OutOfMemoryError(ImageError):
    """The device has no room for this batch."""


class OpenPass(Protocol):
    """A batch's forward pass, while the device still holds what a backward pass needs."""

    @property
    def logits(self) -> Floats:
        """Images × classes."""

    def maps_and_gradients(self, weights: Floats) -> list[tuple[Any, Any]]:
        """Each layer's output and the gradient there of Σ weights × logits, on the device."""

    def fetch(self, values: Any) -> Floats:
        """Bring an array from the device."""


class Program(Protocol):
    @property
    def batches(self) -> bool:
        """Whether it takes several images at once."""

    def run(self, inputs: Sequence[Floats]) -> list[Floats]:
        """Safe from any thread."""
