"""Scores a segmenter by each class's intersection over union, at the masks' own size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
import scipy  # which loads each part when it is first used
from numpy.typing import NDArray
from PIL import Image

from cnnviz_cli.datasets.classes import Classes
from cnnviz_cli.datasets.dataset import Dataset, Problem
from cnnviz_cli.datasets.masks import NO_CLASS, VOID, read_masks
from cnnviz_cli.images.dicom import stored_size
from cnnviz_cli.images.find import InputFile, distinct
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.images.geometry import Box, Placement, enlarge
from cnnviz_cli.images.masks import has_shape
from cnnviz_cli.models.model import Model
from cnnviz_cli.models.targets import Target
from cnnviz_cli.options.review import ReviewOptions
from cnnviz_cli.render import exhibits
from cnnviz_cli.render.exhibits import Exhibit, Grid, Thumbnail
from cnnviz_cli.store.records import Record
from cnnviz_cli.support.arrays import Floats, Mask, Size
from cnnviz_cli.support.errors import CnnvizError, ImageError
from cnnviz_cli.support.text import counted, joined_by_and
from cnnviz_cli.tasks.classes.measures import share
from cnnviz_cli.tasks.evaluation import (
    Evaluation,
    Measure,
    Mistake,
    Outputs,
    Remark,
    Rereading,
    Verdict,
)
from cnnviz_cli.tasks.statistics import permutation_test

if TYPE_CHECKING:
    from cnnviz_cli.running.session import Session
    from cnnviz_cli.runtime.probe import Pass

SHARED, TRUE, PREDICTED = range(
    3
)  # the rows of a table of pixel counts, which has a column a class
HEADER_BYTES = {2: 16 * 8, 3: 26 * 8}  # by rank
PERMUTATIONS, MOST_REORDERED, MOST_NAMED = 4000, 24, 4
LOST, WEAK = 0.1, 0.5  # of a class's IoU
TINTS = {"missed": (0, 114, 255), "added": (255, 140, 0), "right": (255, 255, 255)}
Classed = NDArray[np.int16]  # layers × rows × columns of classes


class Answer(NamedTuple):
    """The classes that a model gives the cells of its grid.

    Attributes:
        cells: One layer or, where the classes are independent, one for each, with NO_CLASS off it.
        size: The picture's.
        placement: Where the grid lies, in fractions of the picture.
    """

    cells: Classed
    size: Size
    placement: Placement

    def packed(self, class_count: int) -> Outputs:
        """As bytes, with as few bits to a cell as will do, since a whole set is kept in memory."""
        is_layered = len(self.cells) > 1
        bits = 1 if is_layered else (class_count - 1).bit_length()
        numbers = self.cells >= 0 if is_layered else self.cells
        planes = np.packbits([numbers >> bit & 1 for bit in range(bits)])
        # A negative number of bits marks a volume's longer header.
        header = [
            bits if len(self.size) == 2 else -bits,
            *self.cells.shape,
            *self.size,
            *self.placement.affine,
            *self.placement.view,
        ]
        return np.concatenate([np.array(header, "<f8").view(np.uint8), planes])

    @classmethod
    def of(cls, output: Outputs) -> "Answer":
        """Unpacks an output. One of zeros, as a model that failed has, covers nothing."""
        signed = int(output[:8].view("<f8")[0])
        if not signed:
            return cls(np.zeros((1, 1, 1), np.int16), Size(0, 0), Placement(view=Box(0, 0, 0, 0)))
        bits, rank = abs(signed), 2 if signed > 0 else 3
        header = output[8 : HEADER_BYTES[rank]].view("<f8")
        sides, affine, view = (x.tolist() for x in np.split(header, [2 * rank + 1, -2 * rank]))
        shape, size = list(map(int, sides[: rank + 1])), Size(*map(int, sides[rank + 1 :]))
        planes = np.unpackbits(output[HEADER_BYTES[rank] :], count=bits * int(np.prod(shape)))
        cells = np.tensordot(1 << np.arange(bits), planes.reshape(bits, *shape), 1)
        if len(cells) > 1:
            cells = np.where(cells.T, np.arange(len(cells)), NO_CLASS).T
        return cls(cells.astype(np.int16), size, Placement(tuple(affine), Box(*view)))

    def on(self, shape: tuple[int, ...]) -> Classed:
        """Each pixel of a mask takes the cell that its centre lies in, or VOID if there is none."""
        if not any(self.size):
            return np.full((1, *shape), VOID, np.int16)
        matrix, view, rank = self.placement.matrix, self.placement.view, len(shape)
        own_axes = np.abs(matrix[:rank, :rank]).argmax(axis=1)
        cells = self.cells.T.transpose(*own_axes, rank).T
        for along, (own, low, high) in enumerate(
            zip(own_axes, view.starts, view.ends, strict=True)
        ):
            axis, start, length = rank - along, matrix[along, rank], matrix[along, own]
            centres, count = (np.arange(shape[axis - 1]) + 0.5) / shape[axis - 1], cells.shape[axis]
            places = np.floor((centres - start) / length * count + 1e-6).astype(int)
            cells = cells.take(places.clip(0, count - 1), axis)
            np.moveaxis(cells, axis, 0)[(centres < low) | (centres > high)] = VOID
        return cells


def pixel_counts(predicted: Classed, truth: NDArray[np.int16], class_count: int) -> Floats:
    """For each class, the pixels that both sides give it, that the truth does, and the model."""
    parts = truth[(predicted == truth).any(axis=0)], truth, predicted[:, truth != VOID]
    return np.array([np.bincount(x[x >= 0], minlength=class_count) for x in parts], float)


def ious(counts: Floats) -> Floats:
    """Each class's intersection over union. It is NaN for one that neither side has."""
    with np.errstate(invalid="ignore"):
        return np.asarray(counts[SHARED] / (counts[TRUE] + counts[PREDICTED] - counts[SHARED]))


def mean_iou(counts: Floats) -> float:
    """Where neither side has any class, they agree."""
    return float(np.nanmean(ious(counts))) if counts.any() else 1


@dataclass(frozen=True)
class MaskEvaluation(Evaluation):
    """An output is a packed `Answer`.

    Attributes:
        tallies: The pixel counts of each picture and output, which all subsets share.
    """

    kind = "masks"
    measure = Measure("mean_iou", "mean IoU", ".3f")
    limits = ("min_iou",)
    truth_advice = "a folder of masks as --truth"
    lists_pictures, has_label_files = False, True
    sample_scale = 0.25

    tallies: dict[tuple[InputFile, int], Floats] = field(default_factory=dict)

    @classmethod
    def read_truth(
        cls, images: Sequence[InputFile] | Dataset, model: Model, options: ReviewOptions
    ) -> Dataset:
        model.require_probabilities("Judging a segmenter")
        if isinstance(images, Dataset) or options.truth_column or options.path_column:
            raise CnnvizError(f"A segmenter takes its pictures as paths, and {cls.truth_advice}.")
        if not options.table:
            return Dataset(distinct(images))
        dataset = read_masks(images, options.table, Classes.of(model), model.description.takes)
        notice = "The masks are taken to fit the pictures as --transform leaves them."
        is_moved = model.transform and model.description.rank == 2  # a volume is followed back
        return replace(dataset, notices=[*dataset.notices, notice]) if is_moved else dataset

    @classmethod
    def output(cls, session: "Session", photo: Photo, forward: "Pass") -> Outputs:
        head = session.model.head
        assert head.placement
        cells = forward.raw.argmax(axis=-1)[None]
        if head.kind == "multilabel":
            cells = np.moveaxis(np.where(forward.raw > 0, range(head.units), NO_CLASS), -1, 0)
        placement = head.placement.inside(photo.seen).rescaled(photo.size, photo.size.unit)
        return Answer(cells.astype(np.int16), photo.size, placement).packed(head.class_count)

    @classmethod
    def store_name(cls, session: "Session") -> str:
        return f"masks.{super().store_name(session)}"

    def usable(self) -> tuple[Self, list[Problem]]:
        """Leaves out the pictures whose masks have another shape, and counts the others' pixels."""

        def fault(row: int) -> Problem | None:
            image, size = self.images[row], Answer.of(self.outputs[row]).size
            own = self.dataset.truths[image].size
            # A scan with oblong pixels is shown stretched, but its mask may be on the stored grid.
            if not has_shape(own, size) and (len(own) > 2 or own != stored_size(image.path)):
                return Problem("unknown label", image, f"it is {size}, but its mask is {own}.")
            self._counts_of(self.outputs[row], row)
            return None

        if not self.has_truth:
            return self, []
        rows = range(len(self.images))
        faults = list(self.session.map("comparing with the masks", fault, rows, len(rows)))
        return self.subset([row for row in rows if not faults[row]]), list(filter(None, faults))

    def aligned(self, outputs: Outputs) -> Outputs:
        if self.order is None:
            return outputs
        return self._renumbered(outputs, np.argsort(np.array(self.order)))

    def _renumbered(self, outputs: Outputs, new: NDArray[np.intp]) -> Outputs:
        def renumbered(answer: Answer) -> Answer:
            cells = answer.cells[np.argsort(new)] if len(answer.cells) > 1 else answer.cells
            return answer._replace(cells=np.where(cells < 0, cells, new[cells]))

        return np.stack([renumbered(Answer.of(x)).packed(len(self.names)) for x in outputs])

    def _both(self, output: Outputs, row: int) -> tuple[Classed, NDArray[np.int16]]:
        """The predicted and the true classes of each pixel of a picture's mask."""
        image = self.images[row]
        try:
            truth = self.dataset.truths[image].read()
        except ImageError as error:
            raise CnnvizError(f"The mask of {image.given} changed during the run.") from error
        predicted = Answer.of(output).on(truth.shape)
        if (unseen := predicted == VOID).any():  # what an edit has cut off keeps its first answer
            predicted = np.where(unseen, Answer.of(self.outputs[row]).on(truth.shape), predicted)
        return predicted, truth

    def _counts_of(self, output: Outputs, row: int) -> Floats:
        key = self.images[row], hash(output.tobytes())
        if key not in self.tallies:
            self.tallies[key] = pixel_counts(*self._both(output, row), len(self.names))
        return self.tallies[key]

    @cached_property
    def counts(self) -> Floats:
        """The table of pixel counts for each picture."""
        tables = list(map(self._counts_of, self.outputs, range(len(self.images))))
        return np.reshape(tables, (-1, 3, len(self.names)))

    @cached_property
    def total(self) -> Floats:
        return np.asarray(self.counts.sum(axis=0))

    @cached_property
    def figure(self) -> float | None:
        return mean_iou(self.total) if self.has_truth and self.total.any() else None

    def merits_of(self, outputs: Outputs, rows: Sequence[int]) -> Floats:
        return np.array([mean_iou(counts) for counts in map(self._counts_of, outputs, rows)])

    @property
    def merit_name(self) -> str:
        return "the mean IoU of a picture"

    @property
    def baseline(self) -> tuple[float, str] | None:
        true = self.total[TRUE]
        if np.count_nonzero(true) < 2:
            return super().baseline
        figure = float(true.max() / true.sum() / np.count_nonzero(true))
        return figure, f"calling every pixel {self.names[int(true.argmax())]}"

    @property
    def absent_classes(self) -> list[int]:
        return np.flatnonzero(self.total[TRUE] == 0).tolist() if self.has_truth else []

    def rereadings(self, rows: Sequence[int]) -> Iterator[Rereading]:
        """The classes in the order that agrees best with the masks."""
        count = len(self.names)
        shared = np.zeros((count, count))
        for row in rows[:MOST_REORDERED]:
            predicted, truth = np.broadcast_arrays(*self._both(self.outputs[row], row))
            both = (predicted >= 0) & (truth >= 0)
            pairs = predicted[both].astype(int) * count + truth[both]
            shared += np.bincount(pairs, minlength=count**2).reshape(count, count)
        unions = np.maximum(shared.sum(0) + shared.sum(1, keepdims=True) - shared, 1)
        _, new = scipy.optimize.linear_sum_assignment(shared / unions, maximize=True)
        if (moved := shared[range(count), new] * (new != range(count))).any():
            called = int(moved.argmax())
            yield Rereading(
                self._renumbered(self.outputs[list(rows)], new),
                "The classes may be numbered otherwise than in the masks: "
                f"{self.names[new[called]]} is mostly called {self.names[called]}",
                "Check --labels, or name the masks' values in a classes.csv among them.",
                [[int(new[index]), int(index)] for index in np.flatnonzero(moved)],
            )

    def summary(self) -> Record:
        """The fields that docs/segmenters.md gives."""
        if not self.has_truth:
            return {"mean_iou": None}
        shared, true, predicted = self.total.astype(int).tolist()
        classes = [
            {
                "index": index,
                "label": label,
                "count": int(np.count_nonzero(self.counts[:, TRUE, index])),
                "pixels": true[index],
                "predicted_pixels": predicted[index],
                "iou": share(shared[index], true[index] + predicted[index] - shared[index]),
                "dice": share(2 * shared[index], true[index] + predicted[index]),
                "recall": share(shared[index], true[index]),
                "precision": share(shared[index], predicted[index]),
            }
            for index, label in enumerate(self.names)
        ]
        return {"mean_iou": self.figure, "classes": classes}

    def figure_text(self) -> str:
        if self.figure is None:
            return "Neither the masks nor the model mark anything."
        each = ious(self.total)
        weakest = np.argsort(each, kind="stable")[: min(MOST_NAMED, (~np.isnan(each)).sum())]
        named = joined_by_and([f"{each[index]:.3f} for {self.names[index]}" for index in weakest])
        which = "The lowest are" if len(self.names) > MOST_NAMED else "It is"
        return f"{super().figure_text()} {which} {named}."

    @property
    def _uselessness(self) -> str | None:
        """A large background can carry the mean by itself."""
        figure, doing = self.baseline or (0, "")
        if (self.figure or 0) > figure + 1e-9:
            return None
        return f"The model does no better than {doing}, which has a mean IoU of {figure:.3f}."

    def remarks(self, record: Record) -> Iterator[Remark]:
        useless = self._uselessness
        text = f"{self.figure_text()} {useless or ''}".strip()
        yield Remark("problem" if useless else "note", self.measure.name, text)
        weak = [row for row in record["classes"] if row["count"] and row["iou"] < WEAK]
        if weak and not useless:
            row = min(weak, key=lambda row: row["iou"])
            text = f"The model finds {row['recall']:.0%} of the pixels of {row['label']}"
            if row["precision"] is not None:
                text += f", and {row['precision']:.0%} of those that it calls so are right"
            yield Remark(
                "problem" if row["iou"] < LOST else "caution", "the weakest class", f"{text}."
            )
        views = (np.clip(Answer.of(output).placement.view, 0, 1) for output in self.outputs)
        if (unseen := 1 - np.mean([np.prod(Box(*view).sides) for view in views])) > 0.01:
            text = (
                f"The model gives no answer for {unseen:.0%} of a picture, at its edges, and that "
                "part counts as missed. If a crop is the cause, give --fit stretch or pad."
            )
            yield Remark("caution", "the crop", text)

    def gate(self, option: str, least: float, left_out: Sequence[Problem]) -> Verdict:
        verdict = super().gate(option, least, left_out)
        useless = self._uselessness if least else None
        failures = verdict.failures or ([useless] if useless else [])
        return replace(verdict, failures=failures, fields=verdict.fields | self.summary())

    def mistakes(self, most: int) -> list[Mistake]:
        rows = np.argsort(self.merits, kind="stable")[:most].tolist()
        return [self._mistake(row) for row in rows if self.merits[row] < 1]

    def _mistake(self, row: int) -> Mistake:
        """Its map is of the weakest class, at the largest patch that was missed or added."""
        index = self.main_class(row)
        name, (shared, true, predicted) = self.names[index], self.counts[row, :, index].tolist()
        iou = float(ious(self.counts[row])[index])
        counts = {"missed": int(true - shared), "added": int(predicted - shared)}
        kind = max(counts, key=counts.__getitem__)
        patches, _ = scipy.ndimage.label(self._parts(row, index)[kind])
        largest = int(np.bincount(patches.ravel())[1:].argmax())
        spans = scipy.ndimage.find_objects(patches)[largest][::-1]
        region = Box(*(span.start for span in spans), *(span.stop for span in spans))
        fields = {"index": index, "label": name, "iou": iou, "mean_iou": float(self.merits[row])}
        return Mistake(
            row,
            f"{name} has an IoU of {iou:.2f}: {counted(counts['missed'], 'pixel')} missed, "
            f"{counts['added']:,} added",
            Target(index),
            f"Evidence for {name} at the largest patch that was {kind}",
            fields | counts,
            region.rescaled(Size(*patches.shape[::-1]), Answer.of(self.outputs[row]).size),
        )

    def _parts(self, row: int, index: int) -> dict[str, Mask]:
        predicted, truth = self._both(self.outputs[row], row)
        given, true = (predicted == index).any(axis=0) & (truth != VOID), truth == index
        return {"missed": true & ~given, "added": given & ~true, "right": true & given}

    def main_class(self, row: int) -> int:
        """The weakest one but for the background, whose mistakes are those of the others."""
        if not self.has_truth:
            return int(np.argsort(self._shares(self.outputs[row]))[-2])
        each = np.nan_to_num(ious(self.counts[row]), nan=2)
        if self.session.model.head.kind != "multilabel":
            commonest = 0 if len(each) == 2 else self.total[TRUE].argmax()
            each[commonest] = 1 - 1e-12 if each[commonest] < 1 else 1.5
        return int(each.argmin())

    def mistake_picture(self, mistake: Mistake, photo: Photo) -> Thumbnail:
        parts, shown, name = self._parts(mistake.row, mistake.target.index), photo.picture, ""
        if photo.stack:  # the slice with the most errors
            axis = photo.stack.planes[0]
            errors = np.moveaxis(parts["missed"] | parts["added"], axis, 0).sum(axis=(1, 2))
            cut = photo.stack.cut(axis, int(errors.argmax()), exhibits.LARGE)
            on_cut = Placement.over(Box.around(photo.size)).inside(cut.from_stack)
            shown, name, size = cut.picture, f", {cut.title}", Size(*cut.picture.size, 1)
            parts = {
                kind: enlarge(x.astype("f4"), on_cut, size)[0] > 0.5 for kind, x in parts.items()
            }
        picture = exhibits.scaled(shown.convert("L")).convert("RGB")
        for kind, part in parts.items():
            opacity = Image.fromarray(part * np.uint8(70 if kind == "right" else 200))
            picture.paste(TINTS[kind], mask=opacity.resize(picture.size, Image.Resampling.BOX))
        caption = (
            f"{self.caption(mistake.row)}{name}: missed in blue, added in orange, right in white"
        )
        return Thumbnail(exhibits.thumbnail(picture, exhibits.LARGE), caption)

    def _shares(self, output: Outputs) -> Floats:
        cells = Answer.of(output).cells
        return np.asarray(np.bincount(cells[cells >= 0], minlength=len(self.names)) / cells[0].size)

    def answer_text(self, output: Outputs) -> str:
        shares = self._shares(output)
        largest = np.argsort(-shares, kind="stable")[:3]
        return (
            ", ".join(f"{self.names[i]} {shares[i]:.0%}" for i in largest if shares[i]) or "nothing"
        )

    def cells(self, row: int) -> dict[str, str | int]:
        merit = f"{self.merits[row]:.4f}" if self.has_truth else ""
        return {**super().cells(row), "mean_iou": merit}

    def tables(self, record: Record) -> list[Exhibit]:
        classes = [row for row in record["classes"] if row["iou"] is not None]
        keys = ("label", "count", "iou", "dice", "recall", "precision")
        grid = Grid(
            "By class, the weakest first",
            ["Class", "Pictures", "IoU", "Dice", "Recall", "Precision"],
            [[row[key] for key in keys] for row in sorted(classes, key=lambda row: row["iou"])],
            "Over all of the pixels of the masks.",
        )
        return [grid] if classes else []

    def p_value(self, other: Self) -> float:
        """The figure is no mean over pictures, so it is computed again for each swap."""
        ours, theirs = self.counts[self.shuffled], other.counts[self.shuffled]
        gaps = (theirs - ours)[(theirs != ours).any(axis=(1, 2))]
        first, second = ours.sum(axis=0), theirs.sum(axis=0)

        def gap(swapped: Mask) -> float:
            moved = gaps[swapped].sum(axis=0)
            return mean_iou(first + moved) - mean_iou(second - moved)

        return permutation_test(gap, len(gaps), PERMUTATIONS)
