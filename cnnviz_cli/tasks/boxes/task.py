"""A detector, which scores each class for many candidate boxes. Each box is explained by itself."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from cnnviz_cli.images.fit import Photo
from cnnviz_cli.images.geometry import Box, overlap
from cnnviz_cli.models.detectors import FIRST_SCORE, NO_SCORE
from cnnviz_cli.models.heads import Head
from cnnviz_cli.models.model import Model
from cnnviz_cli.models.predictions import Prediction, prediction
from cnnviz_cli.models.targets import Target
from cnnviz_cli.support.arrays import Floats, sigmoid
from cnnviz_cli.support.errors import CnnvizError, ImageError
from cnnviz_cli.support.text import counted
from cnnviz_cli.tasks.boxes.candidates import (
    SAME_PLACE,
    Candidate,
    Fate,
    best_in,
    fate,
    log_odds,
    picked,
    stands_for,
)
from cnnviz_cli.tasks.task import TOP, Selection, Task, on_input, overlaps

if TYPE_CHECKING:
    from cnnviz_cli.tasks.evaluation import Evaluation

NO_BOX = -1  # a target's candidate, where the picture has none to explain
SUREST = 1 - 1e-7  # keeps log-odds finite


@dataclass(frozen=True)
class OneBox:
    """One candidate. With no `row`, the picture has no box to explain."""

    shape: tuple[int, ...]  # of the raw output
    row: int | None
    box: Box | None
    notice: str | None = None

    @property
    def is_blank(self) -> bool:
        return self.row is None

    def weights(self, class_weights: Floats) -> Floats:
        weights = np.zeros((len(class_weights), *self.shape), np.float32)
        weights[:, self.row, FIRST_SCORE:] = class_weights
        return weights

    def scores(self, raw: Floats) -> Floats:
        return _best_scores(raw) if self.row is None else raw[:, self.row, FIRST_SCORE:]

    def logits(self, raw: Floats) -> Floats:
        """Another candidate may take over in an altered picture, so the box is followed by place.

        Its probability is the highest product of a candidate's own and its overlap with the box.
        """
        shared = overlap(raw[..., :4], np.array(self.box))
        near = shared.any(axis=0)
        products = sigmoid(raw[:, near, FIRST_SCORE:]) * shared[:, near, None]
        chances = products.max(axis=1, initial=0).clip(np.exp(NO_SCORE), SUREST)
        return np.asarray(np.log(chances) - np.log1p(-chances), np.float32)


class Boxes(Task):
    """For the picture as a whole, a class's probability is that of its best candidate."""

    count_varies = True
    answer_field = "detections"
    own_methods = ("odam", "drise")
    provides = frozenset({"boxes"})
    # Methods with gradients at the pixels alter the picture, and the box may then be another's.
    withholds = frozenset({"pixel gradient"})

    @staticmethod
    def settings(model: Model) -> dict[str, Any]:
        return {"min_score": model.min_score, "iou": model.chosen_iou}

    @staticmethod
    def fits(head: Head) -> bool:
        return head.detector is not None

    @property
    def evaluation(self) -> type["Evaluation"]:
        from cnnviz_cli.tasks.boxes.evaluation import BoxEvaluation

        return BoxEvaluation

    def logits(self, raw: Floats) -> Floats:
        return _best_scores(raw)

    def gives(self, logits: Floats, index: int) -> bool:
        least = max(self.model.min_score, self.model.detector.least_score)
        return bool(logits[index] >= log_odds(least))

    def table(self, raw: Floats, photo: Photo, min_score: float) -> Floats:
        """The picture's boxes, best first, as rows of edges in pixels, score and class."""
        rows, labels = np.array(picked(raw, self.model.detector, min_score), int).reshape(-1, 2).T
        scores = sigmoid(raw[rows, FIRST_SCORE + labels].astype(float))
        scores = np.array([float(f"{score:.6g}") for score in scores])  # as in records
        return np.column_stack([self._on_picture(raw[rows, :4], photo), scores, labels])

    def fields(self, raw: Floats, photo: Photo, top: int = TOP) -> dict[str, Any]:
        found = [self._detection(raw, box, photo).record for box in self._picked(raw)]
        return {**super().fields(raw, photo, top), "detections": found}

    def choices(self, selection: Selection) -> list[str]:
        if selection.boxes:
            return [f"box{number}" for number in selection.boxes]
        if selection.region or selection.one_each:
            return super().choices(selection)
        if not selection.classes:
            return [f"box{number}" for number in range(1, (selection.top or TOP) + 1)]
        names = "-".join(self.model.labels.names[index] for index in selection.classes[:2])
        indices = "+".join(map(str, selection.classes))
        return [f"box{n}_of_{indices}-{names}" for n in range(1, self.model.detector.most + 1)]

    def require(self, selection: Selection) -> None:
        if selection.boxes and (selection.classes or selection.top or selection.region):
            raise CnnvizError("--box chooses the boxes. Leave out --class, --top and --region.")
        if selection.region and selection.top:
            raise CnnvizError("--region explains the one best candidate there. Leave out --top.")
        if selection.versus is not None and self.model.detector.is_list:
            raise CnnvizError(
                f"--versus needs two classes' scores, and {self.model.name} gives a box only one."
            )

    def targets(self, raw: Floats, selection: Selection) -> list[Target]:
        """A picture with no box to explain has one target, whose map is empty."""
        labels: list[int | None] = [*selection.classes] or [None]
        kept = self._picked(raw)

        def target(found: Candidate | None, label: int | None = None) -> Target:
            row, index = found or (NO_BOX, label)
            if index is None:
                index = int(_best_scores(raw[None]).argmax())
            return Target(index, selection.versus, region=selection.region, candidate=row)

        if selection.region:
            return [target(best_in(raw, selection.region, label), label) for label in labels]
        if selection.boxes:
            if max(selection.boxes) > len(kept) and not selection.one_each:
                raise ImageError(
                    f"it has {counted(len(kept), 'box', 'boxes')} at --min-score "
                    f"{self.model.min_score:g}, so there is no --box {max(selection.boxes)}."
                )
            return [target(kept[n - 1] if n <= len(kept) else None) for n in selection.boxes]
        kept = [box for box in kept if box.label != selection.versus]
        if selection.one_each:
            firsts = (next((b for b in kept if label in (None, b.label)), None) for label in labels)
            return list(map(target, firsts, labels))
        if selection.classes:
            kept = [box for box in kept if box.label in selection.classes]
        return list(map(target, kept[: len(self.choices(selection))])) or [target(None, labels[0])]

    def focus(self, raw: Floats | None, target: Target | None) -> OneBox:
        if raw is None or target is None:
            raise CnnvizError(
                f"{self.model.name} is a detector, so a class has a score only in a box. "
                "Leave out --class, and name a layer."
            )
        if target.candidate is None:
            asked = Selection([target.index], region=target.region, one_each=True)
            (target,) = self.targets(raw, asked)
        told = self._fate(raw, target)
        notice = told.sentence if told else None
        if target.candidate in (None, NO_BOX):
            notice = notice or (
                f"No such box reaches --min-score {self.model.min_score:g}, so there is nothing to "
                "explain. --region with --class shows why an object was missed."
            )
            return OneBox(raw.shape, None, None, notice)
        return OneBox(raw.shape, target.candidate, Box(*raw[target.candidate, :4].tolist()), notice)

    def found_again(
        self, raw: Floats, asked: Target, record: dict[str, Any], photo: Photo
    ) -> Target:
        if asked.region or not record.get("detection"):
            return asked
        # Records cut a box off at the picture's edge, so one in the padding is left with no area.
        then, wider = record["detection"]["box"], np.array([-1, -1, 1, 1])
        rows = [box.row for box in self._picked(raw) if box.label == asked.index]
        shared = overlap(self._on_picture(raw[rows, :4], photo) + wider, then + wider)
        if shared.max(initial=0) > SAME_PLACE:
            return replace(asked, candidate=rows[shared.argmax()])
        if overlaps(Box(*then), Box.around(photo.size)):
            return replace(asked, region=on_input(then, photo))
        return replace(asked, candidate=NO_BOX)

    def prediction(self, raw: Floats, target: Target) -> Prediction:
        return prediction(self.model, self.focus(raw, target).scores(raw[None])[0], target.index)

    def target_fields(self, raw: Floats, target: Target, photo: Photo) -> dict[str, Any]:
        fields: dict[str, Any] = {"detection": None}
        if target.candidate is not None and target.candidate != NO_BOX:
            candidate = Candidate(target.candidate, target.index)
            fields["detection"] = self._detection(raw, candidate, photo).record
            if candidate in (kept := self._picked(raw)):
                fields["box_number"] = kept.index(candidate) + 1
        if told := self._fate(raw, target):
            fields["reason"] = told.reason
        return fields

    def _picked(self, raw: Floats) -> list[Candidate]:
        return picked(raw, self.model.detector, self.model.min_score)

    def _fate(self, raw: Floats, target: Target) -> Fate | None:
        if not target.region:
            return None
        if target.candidate is not None and target.candidate != NO_BOX:
            candidate = Candidate(target.candidate, target.index)
            return fate(self.model, raw, candidate, self._picked(raw))
        if self.model.detector.is_list:
            return Fate(
                "no_candidate",
                f"{self.model.name} lists no box there, and it does not show those that it drops. "
                "Export it without its suppression to see why.",
            )
        return Fate("no_candidate", "The model has no candidate box there, of any class.")

    def _detection(self, raw: Floats, candidate: Candidate, photo: Photo) -> Prediction:
        """The candidate's class and score, with its box in pixels of the upright picture."""
        row = raw[candidate.row]
        predicted = prediction(self.model, row[FIRST_SCORE:], candidate.label)
        return replace(predicted, box=Box(*self._on_picture(row[None, :4], photo)[0].tolist()))

    def _on_picture(self, boxes: Floats, photo: Photo) -> Floats:
        """Moves boxes from fractions of the input to pixels of the upright picture."""
        edges = photo.seen.boxes(boxes)
        if self.model.detector.clips:
            edges = edges.clip(0, [*photo.size, *photo.size])
        return np.asarray(edges.round(2) + 0)


def _best_scores(raw: Floats) -> Floats:
    """Each class's highest log-odds among the candidates that stand for it, for a batch."""
    return np.asarray(raw[..., FIRST_SCORE:].max(axis=1, initial=NO_SCORE, where=stands_for(raw)))
