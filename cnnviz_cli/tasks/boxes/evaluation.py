"""Scores a detector by COCO's average precision."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Self, get_args

import numpy as np
import scipy  # which loads each part when it is first used

from cnnviz_cli.datasets.boxes import read_objects
from cnnviz_cli.datasets.dataset import Dataset, Problem
from cnnviz_cli.datasets.objects import Objects
from cnnviz_cli.explain.explain import default_method
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.images.geometry import Box, Placement, overlap
from cnnviz_cli.models.labels import PLACEHOLDER
from cnnviz_cli.models.layers import cam_layers
from cnnviz_cli.models.model import Model
from cnnviz_cli.models.targets import Target
from cnnviz_cli.options.review import ReviewOptions
from cnnviz_cli.render import exhibits
from cnnviz_cli.render.exhibits import Exhibit, Grid, Thumbnail
from cnnviz_cli.running.session import input_settings
from cnnviz_cli.store.records import Record
from cnnviz_cli.support.arrays import Floats, Mask, Size
from cnnviz_cli.support.errors import ImageError
from cnnviz_cli.support.files import digest_of
from cnnviz_cli.support.text import capital, counted, joined_by_and
from cnnviz_cli.tasks.boxes.precision import (
    AREAS,
    CLASS,
    SAME_PLACE,
    SCORE,
    BoxMistake,
    Matches,
    MissReason,
    MistakeKind,
    Ranking,
    box_mistakes,
    match,
    mean_precision,
    why_missed,
)
from cnnviz_cli.tasks.boxes.task import Boxes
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

FAINTEST = 0.001  # the score down to which papers count boxes
PERMUTATIONS = 400
LEAST_PRECISION, LEAST_IN_LOST_CLASS = 0.1, 5
KINDS = get_args(MistakeKind)
KIND_WORDS = {
    "missed": "missed",
    "background": "on the background",
    "wrong_class": "of the wrong class",
    "badly_placed": "badly placed",
    "doubled": "doubled",
}
MISS_WORDS = {
    "too_many": "the picture already has the {most} boxes that the model gives at most",
    "low_score": "the score is too low",
    "other_class": "only another class has a box",
    "suppressed": "a neighbour's box would suppress its own",
    "no_candidate": "there is no box, however faint",
}


def _boxes_in(output: Outputs, min_score: float = 0) -> Floats:
    boxes = output[1 : int(output[0, 2]) + 1]
    return boxes[boxes[:, SCORE] >= min_score]


class BoxEvaluation(Evaluation):
    """An output's first row has the picture's width and height and the number of boxes.

    The boxes follow, down to `FAINTEST`, as `precision` takes them. Zeros fill the rest.
    """

    kind = "boxes"
    measure = Measure("map", "average precision", ".3f")
    limits = ("min_map",)
    truth_advice = "YOLO's or VOC's labels beside them, or COCO's JSON or a table as --truth"
    mistakes_title = "The clearest mistakes"
    needs_same_classes = lists_pictures = False
    has_label_files = True
    sample_scale = 0.25

    @classmethod
    def read_truth(
        cls, images: Sequence[InputFile] | Dataset, model: Model, options: ReviewOptions
    ) -> Dataset:
        dataset = read_objects(images, model, options)
        if model.transform and dataset.source:
            notice = "The labels are taken to fit the pictures as --transform leaves them."
            return replace(dataset, notices=[*dataset.notices, notice])
        return dataset

    @classmethod
    def output(cls, session: "Session", photo: Photo, forward: "Pass") -> Outputs:
        model = session.model
        found = Boxes(model).table(forward.raw, photo, min(FAINTEST, model.min_score))
        rows = np.zeros((model.detector.most + 1, 6))
        rows[0, :3], rows[1 : len(found) + 1] = (*photo.size, len(found)), found
        return rows

    @classmethod
    def store_name(cls, session: "Session") -> str:
        model = session.model
        settings = {**input_settings(session), "min_score": min(FAINTEST, model.min_score)}
        reading = model.detector.layout, model.detector.axes
        return f"boxes.{digest_of(model.digest, reading, settings)[:16]}"

    def usable(self) -> tuple[Self, list[Problem]]:
        """Also puts the labels in pixels, now that each picture's size is known."""
        truths, rows, problems = {}, [], []
        for row, (image, output) in enumerate(zip(self.images, self.outputs, strict=True)):
            size = Size(int(output[0, 0]), int(output[0, 1]))
            objects = self.dataset.truths.get(image, Objects.of([], size))
            try:
                truths[image] = objects.on(size, image.path)
                rows.append(row)
            except ImageError as error:
                problems.append(Problem("unknown label", image, str(error)))
        # Pictures stand in the labels' order, which breaks ties of score as COCO's code does.
        places = {image: place for place, image in enumerate(self.dataset.truths)}
        rows.sort(key=lambda row: places.get(self.images[row], 0))
        dataset = replace(self.dataset, truths={**self.dataset.truths, **truths})
        return replace(self.subset(rows), dataset=dataset), problems

    def aligned(self, outputs: Outputs) -> Outputs:
        if self.order is None:
            return outputs
        ours = np.full(self.session.model.head.class_count, -1)
        for index, theirs in enumerate(self.order):
            if theirs is not None:
                ours[theirs] = index
        outputs = outputs.copy()
        outputs[:, 1:, CLASS] = ours[outputs[:, 1:, CLASS].astype(int)]
        return outputs

    @property
    def min_score(self) -> float:
        return self.session.model.min_score

    @cached_property
    def truths(self) -> list[Objects]:
        return [self.dataset.truths[image] for image in self.images]

    @cached_property
    def faint(self) -> list[Floats]:
        return list(map(_boxes_in, self.outputs))

    @cached_property
    def boxes(self) -> list[Floats]:
        """Those that reach --min-score."""
        return [_boxes_in(output, self.min_score) for output in self.outputs]

    @cached_property
    def matches(self) -> list[Matches]:
        """Of the faint boxes too, which cannot change how the stronger ones are matched."""
        return list(map(match, self.faint, self.truths))

    @cached_property
    def ranking(self) -> Ranking:
        return Ranking(self.faint, self.truths, self.matches)

    @cached_property
    def figure(self) -> float | None:
        return mean_precision(self.ranking.precisions(self.min_score)) if self.images else None

    def merits_of(self, outputs: Outputs, rows: Sequence[int]) -> Floats:
        """The share of a picture's objects that are found. With none, whether it has no box."""

        def merit(output: Outputs, row: int) -> float:
            matches = match(_boxes_in(output, self.min_score), self.truths[row])
            hits, heeded = matches.objects[:, 0, 0] >= 0, ~matches.ignored[:, 0, 0]
            count = self._object_counts[row]
            return float((hits & heeded).sum() / count if count else not heeded.any())

        return np.array(list(map(merit, outputs, rows)))

    @property
    def merit_name(self) -> str:
        return "the share of objects that are found"

    def weights(self, rows: Sequence[int]) -> Floats:
        counts = self._object_counts[list(rows)]
        return np.asarray(counts / max(counts.sum(), 1))

    def balanced(self, count: int, together: int = 1) -> list[int]:
        return [row for row in self.shuffled if self._object_counts[row]][:count]

    @cached_property
    def _object_counts(self) -> Floats:
        return np.array([matches.counted[:, 0].sum() for matches in self.matches], float)

    @property
    def baseline(self) -> tuple[float, str]:
        return 0, "finding nothing"

    @property
    def absent_classes(self) -> list[int]:
        """Gaps in the numbering are no classes."""
        detector, present = self.session.model.detector, set(self.ranking.classes)
        return [
            index
            for index, name in enumerate(self.names)
            if index not in present and name not in ("N/A", "???")
            if not (index == 0 and detector.background == "first")
            if not (detector.is_list and PLACEHOLDER.fullmatch(name))
        ]

    def rereadings(self, rows: Sequence[int]) -> Iterator[Rereading]:
        """With the classes in the order that fits the labels best, and with x and y swapped."""
        yield from self._renumbered(rows)
        if self.weights(rows) @ self.merits[list(rows)] > 0.5:
            return
        detector, size = self.session.model.detector, self.session.model.description.input_size
        advice = "Check the order of the labels' numbers."
        if detector.corners:
            advice = f"Give --output {'xy' if detector.axes == 'yx' else 'yx'}-boxes."
        places = [self.photo(row).seen for row in rows]
        for aspect in {1, size.width / size.height}:  # of boxes in fractions, and in pixels
            swap = np.array([[0, 1 / aspect, 0], [aspect, 0, 0], [0, 0, 1]])
            outputs = self.outputs[list(rows)].copy()
            for output, seen in zip(outputs, places, strict=True):
                matrix = seen.matrix @ swap @ np.linalg.inv(seen.matrix)
                output[1:, :4] = Placement(tuple(matrix[:2].ravel())).boxes(output[1:, :4])
            yield Rereading(outputs, "The boxes seem to have x and y swapped", advice)

    def _renumbered(self, rows: Sequence[int]) -> Iterator[Rereading]:
        count = len(self.names)
        shared = np.zeros((count, count))
        for boxes, truth in ((self.boxes[row], self.truths[row]) for row in rows):
            found, true = np.nonzero(overlap(boxes[:, None, :4], truth.boxes) >= SAME_PLACE)
            np.add.at(shared, (boxes[found, CLASS].astype(int), truth.classes[true]), 1)
        _, new = scipy.optimize.linear_sum_assignment(shared + np.eye(count) / 2, maximize=True)
        if not (moved := shared[range(count), new] * (new != range(count))).any():
            return
        outputs, called = self.outputs[list(rows)].copy(), int(moved.argmax())
        outputs[:, 1:, CLASS] = new[outputs[:, 1:, CLASS].astype(int)]
        yield Rereading(
            outputs,
            f"The classes may be numbered otherwise than in the labels: {self.names[new[called]]} "
            f"({new[called]}) is mostly called {self.names[called]} ({called})",
            "Give the model's own classes, in their order and with any gaps, as --labels.",
            [[int(new[index]), int(index)] for index in np.flatnonzero(moved)],
        )

    def summary(self) -> Record:
        """The fields that docs/detectors.md gives."""
        ranking, least = self.ranking, self.min_score
        precisions = ranking.precisions(least)
        kinds = Counter(mistake.kind for own in self._mistakes for mistake in own)
        reasons = Counter(
            self._why_missed(row, mistake)
            for row, own in enumerate(self._mistakes)
            for mistake in own
            if mistake.kind == "missed"
        )
        return {
            "objects": int(self._object_counts.sum()),
            "min_score": least,
            "map": self.figure,
            "map_50": mean_precision(precisions[:, 0]),
            "map_75": mean_precision(precisions[:, 5]),
            "map_of_all_boxes": mean_precision(ranking.precisions(0)),
            "map_by_size": {
                size: mean_precision(ranking.precisions(least, size)) for size in list(AREAS)[1:]
            },
            "classes": self._classes(dict(zip(ranking.classes, precisions.tolist(), strict=True))),
            "mistake_kinds": {kind: kinds[kind] for kind in KINDS},
            "mistake_count": kinds.total(),
            "miss_reasons": {reason: reasons[reason] for reason in get_args(MissReason)},
        }

    def _why_missed(self, row: int, mistake: BoxMistake) -> MissReason:
        truth, detector = self.truths[row], self.session.model.detector
        box, label = truth.boxes[mistake.object], int(truth.classes[mistake.object])
        return why_missed(box, label, self.faint[row], self.min_score, detector)

    def _miss_words(self, reason: str) -> str:
        return MISS_WORDS[reason].format(most=self.session.model.detector.most)

    def _classes(self, precisions: dict[int, list[float]]) -> list[Record]:
        """A row for each class that has an object or a box."""
        objects, boxes, hits = Counter[int](), Counter[int](), Counter[int]()
        for found, truth, matches in zip(self.boxes, self.truths, self.matches, strict=True):
            heeded, classes = ~matches.ignored[: len(found), 0, 0], found[:, CLASS].astype(int)
            objects.update(truth.classes[matches.counted[:, 0]].tolist())
            boxes.update(classes[heeded].tolist())
            hits.update(classes[heeded & (matches.objects[: len(found), 0, 0] >= 0)].tolist())
        return [
            {
                "index": index,
                "label": self.names[index],
                "count": objects[index],
                "predicted": boxes[index],
                "recall": share(hits[index], objects[index]),
                "precision": share(hits[index], boxes[index]) if self.has_truth else None,
                "map": float(np.mean(precisions[index])) if index in precisions else None,
                "map_50": precisions[index][0] if index in precisions else None,
            }
            for index in sorted(objects | boxes)
        ]

    @property
    def _map_50(self) -> float | None:
        return mean_precision(self.ranking.precisions(self.min_score)[:, 0])

    def figure_text(self) -> str:
        if self.figure is None:
            return "No object is labelled in these pictures."
        objects = counted(int(self._object_counts.sum()), "object")
        return (
            f"Average precision is {self.figure:.3f}, and {self._map_50:.3f} at an overlap of 0.5, "
            f"for {objects} in {counted(len(self.images), 'picture')}."
        )

    def remarks(self, record: Record) -> Iterator[Remark]:
        text, kinds = self.figure_text(), record["mistake_kinds"]
        if self.figure is None:
            yield Remark("problem", "the labels", text)
            return
        works = record["map_50"] >= LEAST_PRECISION
        yield Remark("note" if works else "problem", "average precision", text)
        counts = ", ".join(f"{kinds[kind]:,} {words}" for kind, words in KIND_WORDS.items())
        text = f"At --min-score {self.min_score:g}, the mistakes are: {counts}."
        yield Remark("note", "the mistakes", text, "mistakes")
        reasons = Counter[str](record["miss_reasons"]).most_common()
        if whys := [f"{n:,} where {self._miss_words(why)}" for why, n in reasons if n]:
            yield Remark("note", "the misses", f"Missed: {'; '.join(whys)}.", "mistakes")
        most = self.session.model.detector.most
        if surplus := int((self._object_counts - most).clip(0).sum()):
            text = (
                f"The model gives at most {most} boxes, and some pictures have more objects, so "
                f"{surplus:,} of them could never be found. Export it with a higher limit."
            )
            yield Remark("caution", "the limit on boxes", text, "mistakes")
        large = [row for row in record["classes"] if row["count"] >= LEAST_IN_LOST_CLASS]
        if works and (lost := [row["label"] for row in large if not row["recall"]]):
            text = f"No object of {joined_by_and(lost[:10])} is found."
            yield Remark("caution", "the weakest class", text)

    def gate(self, option: str, least: float, left_out: Sequence[Problem]) -> Verdict:
        verdict, summary = super().gate(option, least, left_out), self.summary()
        more = {key: summary[key] for key in ("map_50", "objects", "mistake_kinds")}
        return replace(verdict, fields=verdict.fields | more)

    @cached_property
    def _mistakes(self) -> list[list[BoxMistake]]:
        if not self.has_truth:
            return [[] for _ in self.images]
        return list(map(box_mistakes, self.boxes, self.truths, self.matches))

    def mistakes(self, most: int) -> list[Mistake]:
        """The kinds take turns, each with its surest boxes or its largest missed objects first."""

        def plainness(pair: tuple[int, BoxMistake]) -> float:
            row, mistake = pair
            if mistake.detection is not None:
                return float(self.boxes[row][mistake.detection, SCORE])
            truth = self.truths[row]
            return float(truth.areas[mistake.object] / np.prod(truth.size or 1))

        pairs = [(row, mistake) for row, own in enumerate(self._mistakes) for mistake in own]
        turns, ranked = Counter[str](), []
        for row, mistake in sorted(pairs, key=plainness, reverse=True):
            turns[mistake.kind] += 1
            ranked.append((turns[mistake.kind], KINDS.index(mistake.kind), row, mistake))
        return [self._mistake(*entry[2:]) for entry in sorted(ranked)[:most]]

    def _mistake(self, row: int, mistake: BoxMistake) -> Mistake:
        """Its map is of the wrong box or, for a miss, of the best candidate where the object is."""
        truth, fields = self.truths[row], Record(kind=mistake.kind, truth=None, predicted=None)
        if mistake.object is not None:
            index, box = int(truth.classes[mistake.object]), truth.boxes[mistake.object].tolist()
            edges = np.round(box, 2).tolist()
            fields["truth"] = {"index": index, "label": self.names[index], "box": edges}
        if mistake.kind == "missed":
            fields["reason"], what = self._why_missed(row, mistake), "The best candidate there"
            text = f"{self.names[index]}, missed: {self._miss_words(fields['reason'])}"
        if mistake.detection is not None:
            *box, score, label = self.boxes[row][mistake.detection].tolist()
            index, name = int(label), self.names[int(label)]
            fields["predicted"] = {"index": index, "label": name, "probability": score, "box": box}
            text, what = f"{name} {score:.1%}, {KIND_WORDS[mistake.kind]}", "The model's box"
        if mistake.kind == "wrong_class":
            text += f": it is labelled {fields['truth']['label']}"
        return Mistake(row, text, Target(index), f"{what}, and its evidence", fields, Box(*box))

    def most_drawn(self, wanted: int) -> int:
        """Without gradients, a box's map takes a thousand passes."""
        model = self.session.model
        is_slow = default_method(model, cam_layers(model, None)) == "drise"
        return min(wanted, len(KINDS)) if is_slow else wanted

    def main_class(self, row: int) -> int:
        classes = [*self.truths[row].classes, *self.faint[row][:1, CLASS], 0]
        return int(classes[0])

    def mistake_picture(self, mistake: Mistake, photo: Photo) -> Thumbnail:
        label, found = mistake.fields["truth"], mistake.fields["predicted"]
        picture = exhibits.boxed(photo.picture, Box(*(label or found)["box"]))
        what = "The label" if label else "The model's box"
        return Thumbnail(picture, f"{what} in {self.caption(mistake.row)}")

    def answer_text(self, output: Outputs) -> str:
        return counted(len(_boxes_in(output, self.min_score)), "box", "boxes")

    def truth_text(self, image: InputFile) -> str:
        return ""

    def cells(self, row: int) -> dict[str, str | int]:
        kinds = Counter(mistake.kind for mistake in self._mistakes[row])
        # A check is called `background` too.
        counts = {f"on_{k}" if k == "background" else k: kinds[k] for k in KINDS}
        counts = {"objects": len(self.truths[row].boxes), "boxes": len(self.boxes[row]), **counts}
        return {key: n if self.has_truth or key == "boxes" else "" for key, n in counts.items()}

    def tables(self, record: Record) -> list[Exhibit]:
        classes = sorted(
            record["classes"], key=lambda row: (row["map"] is None, row["map"], -row["predicted"])
        )
        if record["map"] is None:
            counts = [(row["label"], row["predicted"]) for row in classes]
            return [Grid("Boxes", ["Class", "Boxes"], counts)]
        overall = [
            ("Overlaps from 0.5 to 0.95", record["map"]),
            ("An overlap of 0.5", record["map_50"]),
            ("An overlap of 0.75", record["map_75"]),
            *((f"{size.capitalize()} objects", ap) for size, ap in record["map_by_size"].items()),
            ("With the faint boxes too, as in papers", record["map_of_all_boxes"]),
        ]
        kinds = [(KIND_WORDS[kind].capitalize(), n) for kind, n in record["mistake_kinds"].items()]
        reasons = record["miss_reasons"].items()
        misses = [(capital(self._miss_words(why)), count) for why, count in reasons if count]
        keys = ("label", "count", "predicted", "map", "map_50", "recall", "precision")
        note = f"Of the boxes that score {self.min_score:g} or more."
        return [
            Grid("Average precision", ["", "AP"], overall, note),
            Grid("Kinds of mistakes", ["Kind", "Count"], kinds),
            *[Grid("Why objects were missed", ["Reason", "Objects"], misses)] * bool(misses),
            Grid(
                "By class, the weakest first",
                ["Class", "Objects", "Boxes", "AP", "AP at 0.5", "Recall", "Precision"],
                [[row[key] for key in keys] for row in classes],
            ),
        ]

    def p_value(self, other: Self) -> float:
        """Average precision is no mean over pictures, so it is computed again for each swap."""
        sides = [side.subset(self.shuffled) for side in (self, other)]
        boxes = [found for side in sides for found in side.boxes]
        truths = sides[0].truths * 2
        ranking = Ranking(boxes, truths, list(map(match, boxes, truths)))
        pairs = zip(sides[0].boxes, sides[1].boxes, strict=True)
        differing = np.flatnonzero([not np.array_equal(*pair) for pair in pairs])

        def gap(swapped: Mask) -> float:
            ours = np.ones(len(self.shuffled))
            ours[differing[swapped]] = 0
            first, second = (
                mean_precision(ranking.precisions(0, weights=np.append(own, 1 - own))) or 0
                for own in (ours, 1 - ours)
            )
            return first - second

        return permutation_test(gap, len(differing), PERMUTATIONS)

    def comparison_fields(self, other: Self) -> Record:
        return {"map_50": other._map_50}
