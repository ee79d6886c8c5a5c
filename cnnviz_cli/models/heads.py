"""A network's outputs, called heads: what their numbers mean, and which one to explain."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from cnnviz_cli.images.geometry import Placement
from cnnviz_cli.models.detectors import FIRST_SCORE, Axes, Detector
from cnnviz_cli.support.arrays import Floats, Mask
from cnnviz_cli.support.choices import Output
from cnnviz_cli.support.errors import CnnvizError

# What the scores mean. The last three have no probabilities: a regression is known by its saved
# loss, features come from a backbone's pooling, and "values" means that nothing is known.
HeadKind = Literal["softmax", "binary", "multilabel", "regression", "features", "values"]
# The model's last operation. "probabilities" have no single activation, as in a mean of sigmoids.
FinalActivation = Literal["softmax", "log-softmax", "sigmoid", "probabilities", "bare"]
# They keep the logarithm finite at a probability of 0, and at one that has rounded to 1.
TINY, ROUNDING = 1e-30, 3e-7
SUPPRESSES = (
    "is a detector that suppresses its own boxes in a way that cnnviz cannot follow. "
    "Export it without non-maximum suppression, or with a fixed number of boxes."
)


@dataclass(frozen=True)
class Head:
    """One output of a network, with what the survey measured about it."""

    name: str
    kind: HeadKind
    units: int
    final_activation: FinalActivation = "bare"
    trained_as_classifier: bool = False
    last_layers: tuple[str, ...] = ()  # the last map of each branch that leads here
    keeps_places: bool = False  # it weighs each position differently, as Flatten and Dense do
    default_layers: tuple[str, ...] = ()  # the last maps or, with `keeps_places`, finer ones
    bypassed: bool = False  # some path from the image gets here without passing those layers
    attends_later: bool = False  # blocks of attention come after those layers
    has_relu: bool = False
    attending: str | None = None  # a layer that holds the tokens which all attention works on
    # A segmenter scores every cell of a grid. These three describe it, as in a LayerInfo.
    grid: tuple[int, ...] = ()
    channel_axis: int = 3
    placement: Placement | None = None
    detector: Detector | None = None  # then the grid is the number of its candidates

    @classmethod
    def of_detector(cls, name: str, detector: Detector, candidates: int, classes: int) -> "Head":
        """Returns the head of a detector, whose classes each have a probability of their own."""
        return cls(
            name, "multilabel", classes, "probabilities", grid=(candidates,), detector=detector
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one image's raw output."""
        return (*self.grid, self.class_count + (FIRST_SCORE if self.detector else 0))

    @property
    def class_count(self) -> int:
        return 2 if self.kind == "binary" else self.units

    @property
    def has_probabilities(self) -> bool:
        return self.kind in ("softmax", "binary", "multilabel")

    @property
    def has_logits(self) -> bool:
        """Whether the model itself computes logits, as its output or just before it."""
        return self.has_probabilities and self.final_activation != "probabilities"

    def probabilities(self, logits: Floats) -> Floats | None:
        """Applies the softmax or the sigmoid to logits. Returns None for a head of values."""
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
        """Marks the predicted classes: the top one, or for multi-label heads all above 50%."""
        if self.kind == "multilabel":
            return logits > 0
        chosen: Mask = logits.argmax(axis=-1)[..., None] == np.arange(self.class_count)
        return chosen

    def read_as(self, output: Output) -> "Head":
        """Returns a copy that is read as `--output` says, unless the model contradicts that."""
        if self.detector or output.endswith("boxes"):
            return self._with_layout(output)
        if output == "values":
            return replace(self, kind="regression")
        activation = self.final_activation
        if output == "probabilities":
            if activation == "log-softmax":
                raise CnnvizError(f"'{self.name}' gives logarithms. Leave out --output {output}.")
            if activation != "bare" and self.has_probabilities:
                return self
            return replace(
                self,
                kind=kind_of(self.units, activation == "softmax"),
                final_activation="probabilities" if activation == "bare" else activation,
            )
        if activation != "bare" and (activation, output) != ("log-softmax", "logits"):
            raise CnnvizError(
                f"'{self.name}' ends in {activation}, so --output {output} would "
                "apply that twice. Leave that out."
            )
        return replace(self, kind=kind_of(self.units, output == "logits"))

    def with_axes(self, axes: Axes | None) -> "Head":
        assert self.detector
        return replace(self, detector=replace(self.detector, axes=axes))

    def _with_layout(self, output: Output) -> "Head":
        detector = self.detector
        if detector and detector.corners and output in ("xy-boxes", "yx-boxes"):
            return self.with_axes("xy" if output == "xy-boxes" else "yx")
        if not detector or detector.layout not in ("scores", "objectness", "undecided"):
            raise CnnvizError(f"--output {output} does not fit '{self.name}'. Leave it out.")
        fields = self.units + (detector.layout == "objectness")
        if output == "boxes":
            return replace(self, units=fields, detector=replace(detector, layout="scores"))
        if output != "objectness-boxes" or fields == 1:
            raise CnnvizError(f"'{self.name}' holds boxes, so --output {output} does not fit it.")
        return replace(self, units=fields - 1, detector=replace(detector, layout="objectness"))


def kind_of(units: int, exclusive: bool) -> HeadKind:
    """Returns the kind of a classifier. `exclusive` means that only one class can be right."""
    return "binary" if units == 1 else "softmax" if exclusive else "multilabel"


def only_classifier(heads: Sequence[Head]) -> Head | None:
    """Picks the classifier among a model's heads, or returns None if that is ambiguous.

    Sigmoids beside another output are ambiguous, since they may be a box's coordinates.
    """
    answers = [head for head in heads if head.kind != "features"] or list(heads)
    answers = [head for head in answers if not head.grid] or answers
    possible = [head for head in answers if head.kind != "regression"] or answers
    if sum(head.has_probabilities for head in possible) == 1:
        sure = [head for head in possible if head.kind == "softmax" or head.trained_as_classifier]
        possible = sure or possible
    return possible[0] if len(possible) == 1 else None
