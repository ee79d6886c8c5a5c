"""The base of every task. By itself it reads an output that has one score for each class."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from cnnviz_cli.images.fit import Photo
from cnnviz_cli.images.geometry import Box, Placement
from cnnviz_cli.models.heads import Head
from cnnviz_cli.models.model import Model
from cnnviz_cli.models.predictions import Prediction, best, prediction, top_indices
from cnnviz_cli.models.targets import Target
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.errors import CnnvizError, ImageError

if TYPE_CHECKING:
    from cnnviz_cli.tasks.evaluation import Evaluation


def on_input(region: Sequence[float] | None, photo: Photo) -> Box | None:
    """From pixels of the upright picture to fractions of the model's input."""
    if region is None:
        return None
    box = Box(*region)
    if not overlaps(box, Box.around(photo.size)):
        raise ImageError(f"--region lies outside the picture, which is {photo.size}.")
    back = Placement.of_matrix(np.linalg.inv(photo.seen.matrix))
    box = Box(*np.clip(box, 0, [*photo.size, *photo.size]).tolist())
    return Placement.over(box).inside(back).view


def overlaps(box: Box, other: Box) -> bool:
    return bool((np.minimum(box.ends, other.ends) > np.maximum(box.starts, other.starts)).all())


TOP = 5
FAINT, MOST_STORED = 0.01, 256  # a baseline keeps the classes above this probability


class Focus(Protocol):
    """The part of the raw output that a target is about, such as some pixels or one box."""

    @property
    def notice(self) -> str | None:
        """What the user should know about it."""

    @property
    def box(self) -> Box | None:
        """The box that is drawn on its map, in fractions of the input."""

    @property
    def is_blank(self) -> bool:
        """Whether the picture has no such part, so that no method need run."""

    def weights(self, class_weights: Floats) -> Floats:
        """Spreads a batch of weights on the classes over the raw output."""

    def scores(self, raw: Floats) -> Floats:
        """Each class's score there, for a batch. It is the sum that `weights` differentiates."""

    def logits(self, raw: Floats) -> Floats:
        """Each class's logit there, for a batch of altered copies of the picture."""


@dataclass(frozen=True)
class Selection:
    """What the user asked to have explained."""

    classes: Sequence[int] = ()
    top: int | None = None
    versus: int | None = None
    region: Box | None = None  # in fractions of the model's input
    boxes: Sequence[int] = ()  # a detector's, by their ranks from 1
    one_each: bool = False  # exactly one target for each choice, as a figure's columns need


class Task:
    """Decodes one kind of raw output, which has the shape `head.shape` for each picture."""

    has_rivals = False  # its classes exclude one another
    count_varies = False  # a picture may have fewer targets than there are choices
    score_suffix = ""  # follows a class's probability in a caption
    answer_field = "predictions"  # the one of `fields` that lists the model's answers
    own_methods: tuple[str, ...] = ()  # explanation methods made for this task, the best first
    provides: frozenset[str] = frozenset()  # what it adds to the things that a method can need
    withholds: frozenset[str] = frozenset()  # what methods may not use, though the model has it

    def __init__(self, model: Model) -> None:
        self.model, self.head = model, model.head

    @staticmethod
    def fits(head: Head) -> bool:
        """Whether this is the task for the head."""
        return True

    @staticmethod
    def settings(model: Model) -> dict[str, Any]:
        """The options that shape this task's answers, as records store them."""
        return {}

    @property
    def is_per_picture(self) -> bool:
        """Whether the raw output is one score for each class, for the picture as a whole."""
        return not self.head.grid

    @property
    def notices(self) -> list[str]:
        """What every result depends on."""
        return []

    @property
    def evaluation(self) -> type["Evaluation"]:
        """The class that scores this task against a truth. Only `audit` and `check` import it."""
        from cnnviz_cli.datasets.classes import is_regression
        from cnnviz_cli.tasks.classes.evaluation import ClassEvaluation
        from cnnviz_cli.tasks.values import ValueEvaluation

        return ValueEvaluation if is_regression(self.model) else ClassEvaluation

    def logits(self, raw: Floats) -> Floats:
        """One logit for each class and picture, from a batch of raw outputs."""
        return raw

    def focus(self, raw: Floats | None, target: Target | None) -> Focus | None:
        """The part of one picture's raw output that the target is about, or None for all of it.

        Without a picture and a target, it is the part that stands for a class in general.
        """
        return None

    def fields(self, raw: Floats, photo: Photo, top: int = TOP) -> dict[str, Any]:
        """The answer for one picture, as fields of a record."""
        predictions = best(self.model, self.logits(raw[None])[0], top)
        return {"predictions": [predicted.record for predicted in predictions]}

    def stored_count(self, logits: Floats) -> int:
        """How many of the best classes a baseline needs, in order to notice any change."""
        probabilities = self.head.probabilities(logits)
        if probabilities is None:
            return 0
        return min(int((probabilities > FAINT).sum()) + 1, MOST_STORED)  # the last bounds the rest

    def gives(self, logits: Floats, index: int) -> bool:
        """Whether the class is the model's answer for a picture, or one of its answers."""
        return bool(self.head.predicted(logits)[index])

    def choices(self, selection: Selection) -> list[str]:
        """A word for each target that a picture can have, for the names of its files.

        A rank names the file, and not the class that holds it, so that a rerun replaces its result.
        """
        if selection.classes:
            return [f"{index}-{self.model.labels.names[index]}" for index in selection.classes]
        others = self.head.class_count - (selection.versus is not None)
        return [f"top{rank}" for rank in range(1, min(selection.top or 1, others) + 1)]

    def require(self, selection: Selection) -> None:
        """Refuses what cannot be explained for this kind of output."""
        if selection.boxes:
            raise CnnvizError(f"--box is for detectors, and {self.model.name} gives no boxes.")
        if selection.region and self.model.description.rank == 3:
            raise CnnvizError(
                f"--region is for pictures, and {self.model.name} takes stacks of them."
            )
        if selection.region and not self.head.grid:
            raise CnnvizError(
                f"--region is for segmenters and detectors, and {self.model.name} scores the "
                "picture as a whole."
            )

    def targets(self, raw: Floats, selection: Selection) -> list[Target]:
        """What to explain in one picture, in the order of `choices`."""
        classes = selection.classes
        if not classes:  # those that lead, in the region if there is one
            there = (
                self.focus(raw, Target(0, region=selection.region)) if selection.region else None
            )
            logits = (there or self).logits(raw[None])[0]
            ranked = top_indices(logits, (selection.top or 1) + 1)
            classes = [index for index in ranked if index != selection.versus][: selection.top or 1]
        return [Target(index, selection.versus, region=selection.region) for index in classes]

    def found_again(
        self, raw: Floats, asked: Target, record: dict[str, Any], photo: Photo
    ) -> Target:
        """The target in today's output that a stored map's record is about."""
        return asked

    def prediction(self, raw: Floats, target: Target) -> Prediction:
        """The target's class, with the model's score for it."""
        return prediction(self.model, self.logits(raw[None])[0], target.index)

    def target_fields(self, raw: Floats, target: Target, photo: Photo) -> dict[str, Any]:
        """What a map's record says of its target, besides the class."""
        return {}
