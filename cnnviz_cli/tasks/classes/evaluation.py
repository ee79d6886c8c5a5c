"""Scores a classifier, which gives one class or several labels, by its accuracy."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from cnnviz_cli.datasets.dataset import Problem
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.models.model import Model
from cnnviz_cli.models.predictions import prediction
from cnnviz_cli.models.targets import Target
from cnnviz_cli.store.records import Record
from cnnviz_cli.support.arrays import Floats, Mask
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.text import counted, numbers_text
from cnnviz_cli.tasks.classes import measures, remarks
from cnnviz_cli.tasks.classes.measures import Answers, WrongAnswer
from cnnviz_cli.tasks.evaluation import (
    MISTAKES_DRAWN,
    Evaluation,
    Measure,
    Mistake,
    Outputs,
    Remark,
    Verdict,
)
from cnnviz_cli.tasks.statistics import SIGNIFICANCE, mcnemar, p_text, wilson_interval

if TYPE_CHECKING:
    from cnnviz_cli.running.session import Session

ROWS_AT_ONCE, CLASSES_NAMED = 512, 10


def takes_threshold(model: Model) -> bool:
    head = model.head
    return head.has_probabilities and (head.kind == "multilabel" or head.class_count == 2)


def answers_of(model: Model, logits: Floats, threshold: float | None = None) -> Answers:
    probabilities = None
    if model.head.has_probabilities:
        probabilities = np.empty(logits.shape, np.float32)
        for start in range(0, len(logits), ROWS_AT_ONCE):  # each is worked out in doubles
            rows = slice(start, start + ROWS_AT_ONCE)
            probabilities[rows] = model.head.probabilities(logits[rows])
    return Answers(logits, probabilities, model.head.kind == "multilabel", threshold)


class ClassEvaluation(Evaluation):
    """Its outputs are logits, and its masks are pictures × classes."""

    measure = Measure("accuracy", "accuracy", ".1%")
    limits = ("min_accuracy", "min_recall")
    truth_advice = "class folders or --truth"
    mistakes_title = "The surest mistakes"

    @property
    def kind(self) -> str:  # type: ignore[override]
        return "multilabel" if self.answers.multilabel else "classes"

    @classmethod
    def require_threshold(cls, model: Model) -> None:
        model.require_probabilities("--threshold")
        if not takes_threshold(model):
            raise CnnvizError(
                f"--threshold is for two classes or independent sigmoids, and {model.name} picks "
                f"one of {model.head.class_count:,} classes."
            )

    def run(self, photos: Sequence[Photo], session: "Session | None" = None) -> Outputs:
        return self.aligned((session or self.session).probe.logits(x.pixels for x in photos))

    def logits_for(self, images: Iterable[Floats]) -> Floats:
        """The logits of edited inputs, as images × classes."""
        return self.aligned(self.session.probe.logits(images))

    @cached_property
    def answers(self) -> Answers:
        return self.answers_to(self.outputs)

    def answers_to(self, logits: Floats) -> Answers:
        return answers_of(self.session.model, logits, self.threshold)

    @cached_property
    def truth(self) -> Mask:
        """The true classes or, with no truth, the model's own answers."""
        if not self.has_truth:
            return self.answers.predicted
        return self._mask(self.dataset.truths[image].classes for image in self.images)

    @cached_property
    def known(self) -> Mask:
        """False where the truth is uncertain about a label."""
        truths = self.dataset.truths
        return ~self._mask(truths[i].uncertain if i in truths else () for i in self.images)

    @cached_property
    def right(self) -> Mask:
        return self.answers.right(self.truth, self.known) & self.answered

    def right_with(self, logits: Floats, rows: Sequence[int]) -> Mask:
        """Whether other logits for these rows would be right."""
        return self.answers_to(logits).right(self.truth[list(rows)], self.known[list(rows)])

    def merits_of(self, outputs: Outputs, rows: Sequence[int]) -> Floats:
        return self.right_with(outputs, rows).astype(float)

    @property
    def merit_name(self) -> str:
        return "mean recall" if self.has_truth else "agreement with its own answers"

    def weights(self, rows: Sequence[int]) -> Floats:
        """Every class counts alike, so that a rare one cannot hide."""
        return measures.class_weights(self.truth[list(rows)])

    def balanced(self, count: int, together: int = 1) -> list[int]:
        """Each class gives `together` pictures in its turn, so that none is alone in a sample."""
        ranks, seen, turns = dict[bytes, int](), Counter[bytes](), {}
        for row in self.shuffled:
            key = np.flatnonzero(self.truth[row]).tobytes()
            turns[row] = seen[key] // together, ranks.setdefault(key, len(ranks))
            seen[key] += 1
        chosen = sorted(turns, key=turns.__getitem__)[:count]
        return [chosen[at] for at in np.random.default_rng(0).permutation(len(chosen))]

    def class_name(self, row: int) -> str:
        return self._names_of(self.truth[row])

    @property
    def baseline(self) -> tuple[float, str] | None:
        answer, hits = measures.commonest_answer(self.truth, self.known)
        if hits == len(self.images):
            return None
        return hits / len(self.images), f"always answering {self._names_of(answer)}"

    @property
    def chance(self) -> float:
        return 1 / len(self.names)

    @property
    def absent_classes(self) -> list[int]:
        return list(np.flatnonzero(~self.truth.any(0)).tolist())

    def summary(self) -> Record:
        answers, truth, known, count = self.answers, self.truth, self.known, len(self.images)
        rows = measures.class_measures(answers, truth if self.has_truth else None, known)
        classes = [{"index": i, "label": self.names[i], **row} for i, row in enumerate(rows)]
        if not self.has_truth:
            return {"classes": classes}
        has_threshold = takes_threshold(self.session.model)
        return {
            "accuracy": self.figure,
            "interval": list(wilson_interval(int(self.right.sum()), count)),
            "commonest_accuracy": measures.commonest_answer(truth, known)[1] / count,
            "measures": measures.overall_measures(answers, truth, known),
            "calibration": measures.calibration_of(answers, truth, known),
            "thresholds": measures.at_thresholds(answers, truth, known) if has_threshold else [],
            "mistake_count": count - int(self.right.sum()),
            "classes": classes,
            "confusions": measures.confusions(answers, truth),
        }

    def remarks(self, record: Record) -> Iterator[Remark]:
        return remarks.remarks(record)

    def gate(self, option: str, least: float, left_out: Sequence[Problem]) -> Verdict:
        """What could not be judged counts as wrong, so that it cannot help a model pass."""
        gate = self._recall_gate if option == "min_recall" else self._accuracy_gate
        return gate(least, left_out)

    def _accuracy_gate(self, least: float, left_out: Sequence[Problem]) -> Verdict:
        right, judged = int(self.right.sum()), len(self.images)
        count = judged + len(left_out)
        passed_over = [problem.image for problem in left_out if problem.cause == "passed over"]
        summary = f"Accuracy is {right / count:.1%} ({right:,} of {count:,})"
        if left_out:
            summary += f", with {len(left_out):,} that could not be used counted as wrong"
        if passed_over:
            files = counted(len(passed_over), "file")
            summary += f" ({files} passed over, as {passed_over[0].relative})"
        failures = [f"{summary}, below --min-accuracy {least:g}."] if right / count < least else []
        if self.baseline and right <= (hits := round(self.baseline[0] * judged)):
            failures.append(
                f"The model is no better than {self.baseline[1]}, which is right for "
                f"{hits:,} of {judged:,}, against its {right:,}."
            )
        fields = {"accuracy": right / count, "images": count, "passed_over": passed_over}
        drawn = self.mistakes(MISTAKES_DRAWN) if failures else []
        return Verdict("accuracy", f"{summary}.", failures, fields, drawn)

    def _recall_gate(self, least: float, left_out: Sequence[Problem]) -> Verdict:
        hits, counts = (self.truth & self.answers.predicted).sum(0), self.truth.sum(0)
        for problem in left_out:
            if truth := self.dataset.truths.get(problem.image):
                counts[list(truth.classes)] += 1
        recalls = {i: float(hits[i] / counts[i]) for i in np.flatnonzero(counts).tolist()}

        def text(i: int) -> str:
            return f"{recalls[i]:.1%} for {self.names[i]} ({hits[i]:,} of {counts[i]:,})"

        ranked = sorted(recalls, key=recalls.__getitem__)
        low = [index for index in ranked if recalls[index] < least]
        failures = [
            f"Recall is {text(index)}, below --min-recall {least:g}."
            for index in low[:CLASSES_NAMED]
        ]
        if more := len(low[CLASSES_NAMED:]):
            failures.append(f"So is the recall of {more:,} more.")
        if not ranked:
            failures.append("No picture has a label, so no recall was tested.")
        summary = f"The lowest recall is {text(ranked[0])}." if ranked else failures[0]
        wrong = [answer for answer in self._wrong if answer.truth in low][:MISTAKES_DRAWN]
        rows = [{"index": i, "label": self.names[i], "recall": recalls[i]} for i in ranked]
        drawn = list(map(self._mistake, wrong))
        return Verdict("recall", summary, failures, {"classes": rows}, drawn)

    def mistakes(self, most: int) -> list[Mistake]:
        return list(map(self._mistake, self._wrong[:most]))

    @cached_property
    def _wrong(self) -> list[WrongAnswer]:
        return measures.wrong_answers(self.answers, self.truth, self.known)

    def _mistake(self, answer: WrongAnswer) -> Mistake:
        row, true, wrong, names = answer.picture, answer.truth, answer.predicted, self.names
        logits, index = self.outputs[row], next(i for i in (wrong, true) if i is not None)
        fields = {
            key: None if i is None else prediction(self.session.model, logits, i).record
            for key, i in (("truth", true), ("predicted", wrong))
        }
        if self.answers.multilabel or true is None:
            faults = [(v, i) for v, i in (("Added", wrong), ("Missed", true)) if i is not None]
            text = ". ".join(f"{verb} {self.class_text(logits, i)}" for verb, i in faults)
            return Mistake(row, text, Target(index), f"Evidence for {names[index]}", fields)
        text = f"{self.class_text(logits, index)}, but labelled {names[true]}"
        why = f"Why {names[index]} rather than {names[true]}"
        return Mistake(row, text, Target(index, true), why, fields)

    def main_class(self, row: int) -> int:
        return int(np.lexsort((self.outputs[row], self.truth[row]))[-1])

    def answer_text(self, output: Outputs) -> str:
        return self.class_text(output, int(self.answers_to(output[None]).top[0]))

    def cells(self, row: int) -> dict[str, str | int]:
        predicted, chances = np.flatnonzero(self.answers.predicted[row]), self.answers.probabilities
        return {
            "prediction": ";".join(self.names[index] for index in predicted),
            "probability": "" if chances is None else numbers_text(chances[row, predicted]),
            "correct": int(self.right[row]) if self.has_truth else "",
        }

    def tables(self, record: Record) -> None:
        return None

    def picture_lists(self) -> dict[str, list[int]]:
        """Each cell of the page's tables has its mistakes first, and the surest first."""
        answers, truth, cells = self.answers, self.truth, defaultdict(list)
        scores = self.outputs if answers.probabilities is None else answers.probabilities
        for row in np.lexsort((-scores.max(1), self.right)).tolist():
            predicted = answers.predicted[row] & self.known[row]
            if not self.has_truth:
                keys = [f"called-{index}" for index in np.flatnonzero(predicted)]
            elif answers.multilabel:
                kinds = {
                    "missed": ~predicted & truth[row],
                    "added": predicted & ~truth[row],
                    "found": predicted & truth[row],
                }
                keys = [f"{kind}-{i}" for kind, some in kinds.items() for i in np.flatnonzero(some)]
            else:
                true, top = truth[row].argmax(), answers.top[row]
                keys = [f"{true}-{top}"] if true == top else [f"{true}-{top}", f"missed-{true}"]
            for key in keys:
                cells[key].append(row)
        return cells

    def changes(self, other: Self) -> dict[str, list[int]]:
        """With no truth, the rows that the two models answer differently."""
        return super().changes(other) or {"differ": np.flatnonzero(self._differs(other)).tolist()}

    def comparison_fields(self, other: Self) -> Record:
        fields = {"disagreements": int(self._differs(other).sum())}
        return {**fields, "worse_classes": self._worse_classes(other)} if self.has_truth else fields

    def regressions(self, other: Self, has_limit: bool) -> list[str]:
        return [
            f"{change['label']} is worse beyond chance: {counted(change['broken'], 'picture')} "
            f"broken and {change['fixed']:,} fixed ({p_text(change['p_value'])})."
            for change in self._worse_classes(other)[:CLASSES_NAMED]
        ]

    def _differs(self, other: Self) -> Mask:
        differs = (other.answers.predicted != self.answers.predicted).any(1)
        return np.asarray(differs | ~other.answered)

    def _worse_classes(self, other: Self) -> list[Record]:
        """Classes whose recall has fallen beyond chance, with Bonferroni's correction."""
        distinct, present = np.array(self.shuffled), np.flatnonzero(self.truth.any(0)).tolist()
        changes = []
        for index in present:
            rows = distinct[self.truth[distinct, index]]
            ours, theirs = (
                x.answers.predicted[rows, index] & x.answered[rows] for x in (self, other)
            )
            fixed, broken = int((ours & ~theirs).sum()), int((theirs & ~ours).sum())
            p_value = min(1.0, mcnemar(ours, theirs) * len(present))
            if broken > fixed and p_value < SIGNIFICANCE:
                counts = {"fixed": fixed, "broken": broken, "p_value": p_value}
                changes.append({"index": index, "label": self.names[index], **counts})
        return sorted(changes, key=lambda change: change["p_value"])

    def _names_of(self, classes: Mask) -> str:
        return " and ".join(self.names[index] for index in np.flatnonzero(classes)) or "no label"

    def _mask(self, indices: Iterable[Sequence[int]]) -> Mask:
        mask = np.zeros(self.outputs.shape, bool)
        for row, some in zip(mask, indices, strict=True):
            row[list(some)] = True
        return mask
