"""A network's outputs: what their numbers mean, and which one to explain."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from cnnviz_cli.images.geometry import Placement
from cnnviz_cli.support.arrays import Floats, Mask
from cnnviz_cli.support.choices import Output
from cnnviz_cli.support.errors import CnnvizError

# What the scores mean. The last three have no probabilities: a regression says so in its saved
# loss, features end in a backbone's pooling, and of values nothing is known.
HeadKind = Literal["softmax", "binary", "multilabel", "regression", "features", "values"]
# How the model's own output is made. "probabilities" come from no single squashing, as in a mean.
FinalActivation = Literal["softmax", "log-softmax", "sigmoid", "probabilities", "bare"]
# They keep the logarithm finite at a probability of 0, and at one that has rounded to 1.
TINY, ROUNDING = 1e-30, 3e-7
DETECTION = "is a detection model. cnnviz explains classifiers and segmenters, not lists of boxes."


@dataclass(frozen=True)
class Head:
    name: str
    kind: HeadKind
    units: int
    final_activation: FinalActivation = "bare"
    trained_as_classifier: bool = False
    last_layers: tuple[str, ...] = ()  # the last map of each branch that leads here
    keeps_places: bool = False  # it weighs each cell differently, as Flatten and Dense do
    default_layers: tuple[str, ...] = ()  # the last ones or, if it keeps places, finer ones
    bypassed: bool = False  # the image also gets here through no map at all
    attends_later: bool = False  # blocks of attention come after those layers
    has_relu: bool = False
    attending: str | None = None  # a layer with the tokens that all attention on the way is among
    # A segmenter scores every cell of a grid. The rest is as for a LayerInfo.
    grid: tuple[int, ...] = ()
    channel_axis: int = 3
    placement: Placement | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one image's logits."""
        return (*self.grid, self.class_count)

    @property
    def class_count(self) -> int:
        return 2 if self.kind == "binary" else self.units

    @property
    def has_probabilities(self) -> bool:
        return self.kind in ("softmax", "binary", "multilabel")

    @property
    def has_logits(self) -> bool:
        """Whether the model itself computes them, as its output or just before."""
        return self.has_probabilities and self.final_activation != "probabilities"

    def probabilities(self, logits: Floats) -> Floats | None:
        if not self.has_probabilities:
            return None
        exact = logits.astype(np.float64)
        if self.kind == "softmax":
            exact -= exact.max(axis=-1, keepdims=True)
            total = np.log(np.exp(exact).sum(axis=-1, keepdims=True))
        else:
            total = np.logaddexp(0, exact)
        probabilities: Floats = np.exp(exact - total)
        return probabilities

    def predicted(self, logits: Floats) -> Mask:
        """Whether each class is the answer, or one of them."""
        if self.kind == "multilabel":
            return logits > 0
        chosen: Mask = logits.argmax(axis=-1)[..., None] == np.arange(self.class_count)
        return chosen

    def read_as(self, output: Output) -> "Head":
        """With the meaning that the user gave its numbers."""
        if output == "values":
            return replace(self, kind="regression")
        if output == "probabilities":
            if self.final_activation == "log-softmax":
                raise CnnvizError(f"'{self.name}' gives logarithms. Leave out --output {output}.")
            if self.final_activation != "bare" and self.has_probabilities:
                return self
            final_activation = (
                "probabilities" if self.final_activation == "bare" else self.final_activation
            )
            return replace(
                self,
                kind=kind_of(self.units, self.final_activation == "softmax"),
                final_activation=final_activation,
            )
        if self.final_activation != "bare" and (self.final_activation, output) != (
            "log-softmax",
            "logits",
        ):
            raise CnnvizError(
                f"'{self.name}' ends in {self.final_activation}, so --output {output} would "
                "apply that twice. Leave that out."
            )
        return replace(self, kind=kind_of(self.units, output == "logits"))


def kind_of(units: int, exclusive: bool) -> HeadKind:
    return "binary" if units == 1 else "softmax" if exclusive else "multilabel"


def only_classifier(heads: Sequence[Head]) -> Head | None:
    """None where another output is as likely to be the one: sigmoids may as well be a box."""
    answers = [head for head in heads if head.kind != "features"] or list(heads)
    answers = [head for head in answers if not head.grid] or answers
    possible = [head for head in answers if head.kind != "regression"] or answers
    if sum(head.has_probabilities for head in possible) == 1:
        sure = [head for head in possible if head.kind == "softmax" or head.trained_as_classifier]
        possible = sure or possible
    return possible[0] if len(possible) == 1 else None
