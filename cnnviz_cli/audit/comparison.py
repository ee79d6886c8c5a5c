"""Two models on the same pictures, for `--against`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cnnviz_cli.audit.checks import preprocessing
from cnnviz_cli.audit.context import Context, Finding
from cnnviz_cli.datasets.classes import has_names
from cnnviz_cli.running.session import Session
from cnnviz_cli.store.records import Record
from cnnviz_cli.store.scores import PictureCache
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.text import capital, counted
from cnnviz_cli.tasks.evaluation import Evaluation, Remark
from cnnviz_cli.tasks.statistics import SIGNIFICANCE, p_text

ROUNDING = 1e-9
FEWEST_PICTURES = 6  # with fewer, no paired test can reach `SIGNIFICANCE`
WORSE, UNCOMPARED = "worse", "uncompared"  # the topics of remarks, which the verdict words itself
OWN_SETTINGS = "Give it its own settings with --against-config."


class Pipeline(NamedTuple):
    """One way to feed the other model, with the sentence that tells the user of it."""

    session: Session
    notice: str
    threshold: float | None = None  # its own, from --against-config


@dataclass(frozen=True)
class OtherModel:
    """The model given as `--against`.

    Attributes:
        pipelines: Its own, the first model's, or both. Of both, it keeps the one that suits it.
        name: Safe to publish, and different from the first model's.
        order: Its index of each of the first model's classes.
        stands_alone: The user gave all of its settings, so it takes none of the first model's.
    """

    pipelines: Sequence[Pipeline]
    name: str = ""
    order: Sequence[int | None] = ()
    stands_alone: bool = False

    def matched_to(self, first: Session) -> "OtherModel":
        """Pairs the two models' classes by name, or by position if either has no names."""
        ours, session = first.model, self.pipelines[0].session
        name, count, told = session.model.source.short_name, ours.head.class_count, ""
        if name == ours.source.short_name:
            name = f"{Path(session.model.name).absolute().parent.name}/{name}"
        if has_names(ours) and not has_names(session.model):
            named = session.with_choices(chosen_labels=ours.labels)
            if named.model.head.class_count == count:
                session, told = named, f" {name} has no class names, so it takes the first model's."
        theirs, evaluation = session.model, first.probe.task.evaluation
        by_name = has_names(ours) and has_names(theirs) and ours.labels.names != theirs.labels.names
        if (
            session.probe.task.evaluation is not evaluation
            or (ours.head.kind == "multilabel") != (theirs.head.kind == "multilabel")
            or (theirs.head.class_count != count and (evaluation.needs_same_classes or not by_name))
        ):
            raise CnnvizError(
                f"--against needs the same classes: {ours.name} has {count} ({ours.head.kind}), "
                f"and {theirs.name} has {theirs.head.class_count} ({theirs.head.kind})."
            )
        order: list[int | None] = [*range(count)]
        if by_name:
            ids = ours.labels.wordnet_ids if theirs.labels.wordnet_ids else ()
            order = [theirs.labels.find(label) for label in ids or ours.labels.names]
        if evaluation.needs_same_classes and len(set(order) - {None}) < count:
            raise _lacks(first, name, order.index(None) if None in order else 0)
        # Its outputs are put in the first model's order, so it takes that model's names too.
        labels = ours.labels if theirs.head.class_count == count else theirs.chosen_labels
        choices = {"chosen_labels": labels, "min_score": ours.min_score}
        pipelines = [
            Pipeline(own.with_choices(**choices), f"{name} {notice}{told}", threshold)
            for own, notice, threshold in self.pipelines
        ]
        for pipeline in pipelines:
            if pipeline.threshold is not None:
                evaluation.require_threshold(pipeline.session.model)
        return OtherModel(pipelines, name, order, self.stands_alone)

    def compared_with(self, ours: Evaluation, cache: PictureCache, reuse: bool) -> "Comparison":
        for row in ours.summary()["classes"] if None in self.order else ():
            if row["count"] and self.order[row["index"]] is None:
                raise _lacks(ours.session, self.name, row["index"])
        comparisons = []
        for session, notice, own in self.pipelines[: None if ours.has_truth else 1]:
            theirs = self._scored(ours, session, cache, reuse)
            thresholds = [in_order(own, self.order, session)]
            if not self.stands_alone:
                thresholds = [ours.threshold, None][: None if ours.has_truth else 1]
            for threshold in dict.fromkeys(thresholds):
                told = "" if threshold == ours.threshold else f" Its threshold is {own or 0.5:g}."
                other = replace(theirs, threshold=threshold)
                comparisons.append(Comparison(ours, other, self.name, notice + told))
        # The other model gets its best chance, so that feeding it wrongly helps no model to pass.
        best = max(comparisons, key=lambda one: (one.theirs.answered.any(), round(one.loss, 9)))
        ours.session.say_once(best.notice)
        return best

    def _scored(
        self, ours: Evaluation, session: Session, cache: PictureCache, reuse: bool
    ) -> Evaluation:
        scored, _ = ours.score(session, ours.dataset, ours.images, cache, reuse)
        usable = set(scored.images)
        answered = np.array([image in usable for image in ours.images], bool)
        unanswered = np.flatnonzero(~answered).tolist()
        theirs = replace(ours, session=session, order=self.order, unanswered=unanswered)
        outputs = np.zeros_like(ours.outputs)
        if usable:
            outputs = np.zeros((len(answered), *scored.outputs.shape[1:]), scored.outputs.dtype)
            outputs[answered] = theirs.aligned(scored.outputs)
        return replace(theirs, outputs=outputs, features={})


@dataclass(frozen=True)
class Comparison:
    """Both models' results. Where the other gave no answer, such as NaN, that is its mistake.

    Attributes:
        before: The other model's findings by check, if the experiments were run on it.
        cured: The checks that found a shortcut in the other model, and none in the first.
        fair: The comparison on pictures in which those shortcuts are of no use.
    """

    ours: Evaluation
    theirs: Evaluation
    name: str
    notice: str
    before: Mapping[str, Finding] = field(default_factory=dict)
    cured: Sequence[str] = ()
    fair: "Comparison | None" = None
    _tried: dict[str, Finding] = field(default_factory=dict)  # which outlasts `replace`

    @cached_property
    def loss(self) -> float:
        """How much worse the first model's figure is."""
        if not self.theirs.answered.any():
            return 0
        return self.ours.measure.loss(self.theirs.figure or 0, self.ours.figure or 0)

    @property
    def is_ahead(self) -> bool:
        """Whether the first model beats the other beyond chance, and the commonest answer too."""
        ours = self.ours
        is_trivial = ours.baseline and ours.measure.loss(ours.baseline[0], ours.figure or 0) >= 0
        return self.loss < 0 and self.record["p_value"] < SIGNIFICANCE and not is_trivial

    @cached_property
    def changes(self) -> dict[str, list[int]]:
        return self.ours.changes(self.theirs)

    @cached_property
    def record(self) -> Record:
        ours, theirs = self.ours, self.theirs
        record = {
            "model": theirs.session.model.name,
            **dict.fromkeys(["accuracy", "fixed", "broken"]),
            "unanswered": len(theirs.unanswered),
        }
        if ours.has_truth and theirs.answered.any():
            record |= {key: len(rows) for key, rows in self.changes.items()}
            record |= {ours.measure.key: theirs.figure, "p_value": ours.p_value(theirs)}
        if self.before:
            record["checks"] = [finding.entry(name) for name, finding in self.before.items()]
        if fair := self.fair:
            record["without_shortcut"] = {
                "cured": list(self.cured),
                "images": len(fair.ours.images),
                "accuracy": fair.ours.figure,
                "other_accuracy": fair.theirs.figure,
                "p_value": fair.record["p_value"],
            }
        return record | ours.comparison_fields(theirs)

    @property
    def whole_summary(self) -> str:
        """With both figures, where the other model has a shortcut that the first lacks."""
        if not self.fair:
            return self.summary
        return (
            f"{self.name} has a shortcut that this model lacks ({', '.join(self.cured)}), so they "
            f"are compared on {len(self.fair.ours.images):,} pictures where it is of no use. "
            f"{self.fair.summary} On the plain pictures: {self.summary}"
        )

    @property
    def summary(self) -> str:
        record, measure, name = self.record, self.ours.measure, self.name
        outcome = "within chance"
        if record["p_value"] < SIGNIFICANCE:
            outcome = f"{'worse' if self.loss > 0 else 'better'} beyond chance"
        ours, theirs = (measure.text(side.figure or 0) for side in (self.ours, self.theirs))
        fixed, broken = counted(record["fixed"], "picture"), f"{record['broken']:,}"
        changes = f"is better on {fixed} and worse on {broken}"
        if measure.key == "accuracy":
            changes = f"fixes {fixed} and breaks {broken}"
        text = (
            f"{capital(measure.name)} is {ours}. Against {name} ({theirs}) it {changes}: "
            f"{outcome} ({p_text(record['p_value'])})."
        )
        if (copies := len(self.ours.images) - len(self.ours.shuffled)) and self.loss:
            text += f" The test leaves out {counted(copies, 'repeated file')}."
        if count := record["unanswered"]:
            text += f" {name} gave no usable answer for {counted(count, 'picture')}."
        return text

    def failures(self, max_drop: float | None = None) -> list[str]:
        """A sentence for each way in which the first model is worse."""
        if "p_value" not in self.record:
            return []
        ours, theirs, measure = self.ours, self.theirs, self.ours.measure
        is_worse, judged = self.loss > ROUNDING, self.fair or self
        # Only a model that has learnt something else is excused a loss on the plain pictures.
        if self.fair and self.fair.loss <= ROUNDING and not self.fair.is_ahead:
            judged = self
        is_sure = judged.loss > ROUNDING and judged.record["p_value"] < SIGNIFICANCE
        failures = [self.whole_summary] if is_sure else []
        failures += judged.ours.regressions(judged.theirs, max_drop is not None)
        change = (
            f"{capital(measure.name)} {'rose' if measure.is_error else 'fell'} from "
            f"{measure.text(theirs.figure or 0)} to {measure.text(ours.figure or 0)}"
        )
        if max_drop is not None and self.loss > max_drop + ROUNDING:
            failures.append(f"{change}, by more than --max-drop {max_drop:g}.")
        elif max_drop is None and is_worse and len(ours.shuffled) < FEWEST_PICTURES:
            failures.append(
                f"{change}, and it takes {FEWEST_PICTURES} different pictures to tell that from "
                "chance. Add pictures, or set a limit with --max-drop."
            )
        return failures

    @cached_property
    def obstacle(self) -> str | None:
        """Why doing as well as the other model would mean nothing, if that is so."""
        theirs, measure = self.theirs, self.ours.measure
        if not theirs.answered.any():
            return f"{self.name} gave no usable answer for any picture, so nothing was compared."
        if not theirs.has_truth:
            return None
        figure, baseline = theirs.figure or 0, theirs.baseline
        if baseline and measure.loss(baseline[0], figure) > -ROUNDING:
            return (
                f"There is no comparison: {self.name} ({measure.name} {measure.text(figure)}) does "
                f"no better than {baseline[1]}, so it may be fed wrongly. {OWN_SETTINGS}"
            )
        if (finding := self.input_finding) and finding.status == "problem":
            return f"There is no comparison with {self.name}. {finding.summary} {OWN_SETTINGS}"
        return None

    @property
    def input_finding(self) -> Finding | None:
        """What the check `input` says of the other model, if it applies."""
        theirs = self.theirs
        if not (self._tried or theirs.measure.is_error) and theirs.session.takes == "photos":
            usable = theirs.subset(np.flatnonzero(theirs.answered).tolist())
            self._tried["input"] = preprocessing.run(Context(usable, PictureCache(theirs.session)))
        return self._tried.get("input")

    def remarks(self) -> Iterator[Remark]:
        failures = self.failures()
        for failure in failures[:4]:
            yield Remark("problem", WORSE, failure, "against")
        if not failures and self.obstacle:
            yield Remark("problem", UNCOMPARED, self.obstacle, "against")
        elif "p_value" in self.record and self.whole_summary not in failures:
            yield Remark("note", "the comparison", self.whole_summary, "against")
        elif "differ" in self.changes:
            count = counted(len(self.changes["differ"]), "picture")
            text = f"{self.name} answers differently on {count}."
            yield Remark("note", "the comparison", text, "against")


def in_order(
    threshold: float | None, order: Sequence[int | None], session: Session
) -> float | None:
    """A threshold is for the second of two classes, so it turns over if their order does."""
    is_turned = list(order) == [1, 0] and session.model.head.kind != "multilabel"
    return 1 - threshold if threshold is not None and is_turned else threshold


def _lacks(first: Session, name: str, index: int) -> CnnvizError:
    return CnnvizError(
        f"--against needs the same classes, and {name} has no '{first.model.labels.names[index]}'. "
        f"If only the names differ, give its names for {first.model.name} too, with --labels."
    )
