"""Two models on the same pictures, for `--against`."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from cnnviz_cli.audit.maps import heatmap_of
from cnnviz_cli.audit.record import ClassChange, Comparison
from cnnviz_cli.datasets.classes import has_names
from cnnviz_cli.explain.explain import shift
from cnnviz_cli.images.geometry import within
from cnnviz_cli.models.targets import Target
from cnnviz_cli.render import exhibits
from cnnviz_cli.render.exhibits import Strip, Thumbnail
from cnnviz_cli.running.session import Session
from cnnviz_cli.store.scores import PictureCache
from cnnviz_cli.support.arrays import Floats, Mask
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.tasks.classes.evaluation import Scored, kind_of, score
from cnnviz_cli.tasks.statistics import SIGNIFICANCE, mcnemar

MAPPED, SHOWN = 48, 6
COMPARED_SIDE = 32


@dataclass(frozen=True)
class Rival:
    """The model given as `--against`.

    Attributes:
        session: The model, with the settings that it has borrowed.
        notices: Sentences that name those settings.
    """

    session: Session
    notices: tuple[str, ...] = ()

    def matched_to(self, first: Session) -> "MatchedRival":
        """Pair the two models' classes by name, or by position if either has no names."""
        mine, session, notices = first.model, self.session, list(self.notices)
        name = session.model.source.short_name
        if name == mine.source.short_name:
            name = f"{Path(session.model.name).absolute().parent.name}/{name}"
        if not has_names(session.model) and has_names(mine):
            named = session.with_choices(chosen_labels=mine.labels)
            if named.model.head.class_count == mine.head.class_count:
                session = named
                notices.append(f"{name} has no class names, so it borrows the first model's.")
        theirs, count = session.model, mine.head.class_count
        if theirs.head.class_count != count or kind_of(theirs) != kind_of(mine):
            raise CnnvizError(
                f"--against needs the same classes: {mine.name} has {count} ({mine.head.kind}), "
                f"and {theirs.name} has {theirs.head.class_count} ({theirs.head.kind})."
            )
        ids = mine.labels.wordnet_ids if theirs.labels.wordnet_ids else ()
        if mine.labels.names == theirs.labels.names or not has_names(mine):
            return MatchedRival(session, name, list(range(count)), notices)
        order = [theirs.labels.find(label) for label in ids or mine.labels.names]
        if None in order or len(set(order)) < count:
            lacking = mine.labels.names[order.index(None) if None in order else 0]
            raise CnnvizError(
                f"--against needs the same classes, and {theirs.name} has no '{lacking}'. "
                f"If only the names differ, give its names for {mine.name} too, with --labels."
            )
        return MatchedRival(session, name, [index or 0 for index in order], notices)


@dataclass(frozen=True)
class MatchedRival:
    session: Session
    name: str  # safe to publish, and different from the first model's
    order: list[int]  # its index of each of the first model's classes
    notices: list[str]

    def against(self, mine: Scored, cache: PictureCache, reuse: bool) -> "Contest":
        scores, _ = score(self.session, mine.images, cache, reuse)
        usable = set(scores.images)
        answered = np.array([image in usable for image in mine.images], bool)
        logits = np.zeros_like(mine.logits)
        logits[answered] = scores.values[:, self.order]
        return Contest(mine, self, logits, answered)


@dataclass(frozen=True)
class Contest:
    """Both models' answers. Where the rival gave none, such as NaN, that is its own mistake."""

    mine: Scored
    rival: MatchedRival
    logits: Floats  # the rival's, in the first model's order of classes
    answered: Mask

    @cached_property
    def predicted(self) -> Mask:
        answers = self._theirs.answers
        return np.asarray(answers.predicted & self.answered[:, None])

    @cached_property
    def right(self) -> Mask:
        """Where the rival is right or, with no truth, agrees with the first model."""
        agrees = (self.predicted == self.mine.groups) | ~self.mine.known
        return np.asarray(agrees.all(1) & self.answered)

    @cached_property
    def differ(self) -> Mask:
        return np.asarray((self.predicted != self.mine.answers.predicted).any(1) | ~self.answered)

    @property
    def groups(self) -> dict[str, list[int]]:
        """The rows that were fixed and broken or, with no truth, that differ."""
        if self.mine.kind == "regression":
            return {}
        if self.mine.truth is None:
            return {"differ": np.flatnonzero(self.differ).tolist()}
        return {
            "fixed": np.flatnonzero(self.mine.right & ~self.right).tolist(),
            "broken": np.flatnonzero(self.right & ~self.mine.right).tolist(),
        }

    @cached_property
    def record(self) -> Comparison:
        mine = self.mine
        record: Comparison = {
            "model": self.rival.session.model.name,
            "accuracy": None,
            "fixed": None,
            "broken": None,
            "unanswered": int((~self.answered).sum()),
        }
        if mine.values is not None and self.answered.any():
            ours, theirs = (np.abs(v - mine.values).mean(1) for v in (mine.logits, self.logits))
            closer = (ours < theirs) | ~self.answered
            further = (ours > theirs) & self.answered
            return {
                **record,
                "mean_absolute_error": float(theirs[self.answered].mean()),
                "closer": int(closer.sum()),
                "further": int(further.sum()),
                "p_value": mcnemar(closer, further),
            }
        if mine.kind == "regression":
            return record
        if mine.truth is None:
            return {**record, "disagreements": int(self.differ.sum())}
        return {
            **record,
            "disagreements": int(self.differ.sum()),
            "accuracy": float(self.right.mean()),
            "fixed": len(self.groups["fixed"]),
            "broken": len(self.groups["broken"]),
            "p_value": mcnemar(mine.right, self.right),
            "worse_classes": self._worse_classes(mine.truth),
        }

    def answer_text(self, row: int) -> str:
        return self._theirs.answer_text(self.logits[row]) if self.answered[row] else "no answer"

    def moved_evidence(self) -> list[Strip]:
        """Both models' maps for a picture's own class, where they differ most."""
        mine, rival = self.mine, self.rival
        usable = [row for row in mine.shuffled if self.answered[row]]
        changed = [row for row in usable if self.differ[row]][: MAPPED * 2 // 3]
        rows = list(dict.fromkeys(itertools.chain(changed, usable)))[:MAPPED]

        def work(row: int) -> tuple[float, Strip]:
            index = int(np.lexsort((mine.logits[row], mine.groups[row]))[-1])
            sides = [
                (mine, index, mine.session.model.source.short_name),
                (self._theirs, rival.order[index], rival.name),
            ]
            figures, heats = [], []
            for scored, own_index, name in sides:
                session = mine.session if scored is mine else rival.session
                photo = mine.photo(row, session)
                heatmap = heatmap_of(session, photo, Target(own_index))
                small = within(photo.size, COMPARED_SIDE)
                heats.append(heatmap.on(small, photo.seen.rescaled(photo.size, small)))
                answer = scored.answer_text(scored.logits[row])
                figures.append(Thumbnail(exhibits.mapped(photo, heatmap), f"{name}: {answer}"))
            # An empty map has moved nowhere that could be shown.
            moved = shift(*heats) if all(heat.any() for heat in heats) else 0
            title = f"Evidence for {mine.names[index]}: {moved:.0%} moved"
            return moved, Strip(title, figures, mine.caption(row))

        strips = mine.session.map("comparing", work, rows, len(rows))
        most = sorted(strips, key=lambda pair: -pair[0])[:SHOWN]
        return [strip for moved, strip in most if moved > 0.005]

    @cached_property
    def _theirs(self) -> Scored:
        """The rival's logits, under its own kind of head and the first model's names."""
        mine = self.mine
        session = self.rival.session.with_choices(chosen_labels=mine.session.model.labels)
        return Scored(session, mine.dataset, mine.images, mine.digests, self.logits, mine.threshold)

    def _worse_classes(self, truth: Mask) -> list[ClassChange]:
        """Classes whose recall has fallen beyond chance, with Bonferroni's correction."""
        present, changes = np.flatnonzero(truth.any(0)).tolist(), list[ClassChange]()
        for index in present:
            rows = truth[:, index]
            ours, theirs = self.mine.answers.predicted[rows, index], self.predicted[rows, index]
            fixed, broken = int((ours & ~theirs).sum()), int((theirs & ~ours).sum())
            p_value = min(1.0, mcnemar(ours, theirs) * len(present))
            if broken > fixed and p_value < SIGNIFICANCE:
                label = self.mine.names[index]
                changes.append(
                    ClassChange(
                        index=index, label=label, fixed=fixed, broken=broken, p_value=p_value
                    )
                )
        return sorted(changes, key=lambda change: change["p_value"])
