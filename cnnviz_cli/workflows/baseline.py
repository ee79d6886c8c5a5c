"""Computes a baseline's results again, and says what has changed."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cnnviz_cli.engine.comparison import shift
from cnnviz_cli.engine.explain import Heatmap, explain
from cnnviz_cli.engine.predictions import Prediction, best, prediction
from cnnviz_cli.engine.question import Question, Subject
from cnnviz_cli.images.find import Found
from cnnviz_cli.images.geometry import Box, enlarge
from cnnviz_cli.models.layers import cam_layer
from cnnviz_cli.output.explanations import Explanation
from cnnviz_cli.output.stored import Record
from cnnviz_cli.support.arrays import Floats, Size
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.workflows.in_force import InForce
from cnnviz_cli.workflows.relabelling import Relabelling
from cnnviz_cli.workflows.session import Session


@dataclass(frozen=True)
class Comparison:
    obstacles: list[str]  # why results could not be compared; these may name a path
    changes: list[str]
    pairs: list[tuple[Explanation, Explanation]]  # before and after, of those that failed


class Baseline:
    def __init__(self, session: Session, folder: Path, probability: float, heatmap: float) -> None:
        self._session, self._folder = session, folder
        self._probability_tolerance, self._heatmap_tolerance = probability, heatmap
        self._in_force = InForce(folder, session.model, session.notify)
        self._relabelling = Relabelling(session.model.labels.names)

    def gone_from(self, folder: str) -> list[Path]:
        return self._in_force.gone_from(folder)

    def compare(self, image: Found, subject: Subject) -> Comparison:
        results = self._in_force.results_for(image)
        if not results:
            where = f"Write one with `cnnviz gradcam … -o {self._folder}`."
            return Comparison([f"The baseline has no result for this image. {where}"], [], [])
        subjects = {(subject.layer, subject.scorecam_channels): subject}
        obstacles, changes, pairs = [], [], []
        for result in results:
            try:
                before, after = self._then_and_now(result, subjects, subject)
            except CnnvizError as error:
                obstacles.append(f"The baseline's result cannot be repeated: {error}")
                continue
            if found := self._changes(result, before, after, subject):
                changes += found
                pairs.append((before, after))
        return Comparison(list(dict.fromkeys(obstacles)), list(dict.fromkeys(changes)), pairs)

    def _then_and_now(
        self, result: Record, subjects: dict[tuple[str, int], Subject], current: Subject
    ) -> tuple[Explanation, Explanation]:
        session, settings, method = self._session, result["settings"], result["method"]
        model = session.model
        if settings["fit"] != session.fit:
            raise CnnvizError(f"it was made with --fit {settings['fit']}, so give that here too.")
        # Keras numbers unnamed layers afresh in each training run.
        layer = cam_layer(model, None if settings["automatic_layer"] else result["layer"]).name
        index = model.labels.resolve(f"index:{result['class']['index']}")
        # A subject keeps Score-CAM's passes, which hold for one number of channels only.
        key = (layer, settings["scorecam_channels"])
        if key not in subjects:
            subjects[key] = Subject(session.probe, current.pixels, *key)
        subject = subjects[key]
        now = explain(Question(subject, index), method)
        then = Heatmap(np.array(result["heatmap"], np.float32), now.view)
        return (
            Explanation(Prediction(**result["class"]), f"baseline, {method}", then),
            Explanation(
                prediction(model, subject.through.logits, index),
                f"now, {method}",
                Heatmap(now.summary, now.view),
            ),
        )

    def _changes(
        self, result: Record, before: Explanation, after: Explanation, subject: Subject
    ) -> list[str]:
        changes = list(filter(None, [self._relabelling.since(result)]))
        old_top, (top,) = (
            result["predictions"][0],
            best(self._session.model, subject.through.logits, 1),
        )
        if old_top["index"] != top.index:
            changes.append(
                f"The top class changed from {old_top['label']} ({old_top['index']}) "
                f"to {top.label} ({top.index})."
            )
        old_top_now = self._session.model.head.class_count > old_top["index"] and prediction(
            self._session.model, subject.through.logits, old_top["index"]
        )
        for old, new in (
            (Prediction(**old_top), old_top_now),
            (before.prediction, after.prediction),
        ):
            if new and (moved := self._score_change(old, new)):
                changes.append(moved)
        moved_share = shift(*_on_one_grid(before.heatmap, after.heatmap))
        if moved_share > self._heatmap_tolerance:
            changes.append(
                f"{moved_share:.0%} of the {result['method']} heatmap "
                f"for {after.prediction.label} moved; "
                f"--heatmap-tolerance allows {self._heatmap_tolerance:.0%}."
            )
        return changes

    def _score_change(self, old: Prediction, new: Prediction) -> str | None:
        """A regression has no probability, so its value is held to the same share of itself."""
        if old.probability is None or new.probability is None:
            what, then, now, scale = "value", old.logit, new.logit, abs(old.logit)
        else:
            what, then, now, scale = "probability", old.probability, new.probability, 1
        if abs(now - then) <= self._probability_tolerance * scale:
            return None
        return (
            f"The {what} of {new.label} moved from {then:.3f} to {now:.3f}; "
            f"--probability-tolerance allows {self._probability_tolerance:g}."
        )


def _on_one_grid(before: Heatmap, after: Heatmap) -> tuple[Floats, Floats]:
    """A retrained model's map may have another resolution. Rounded as the stored one was."""
    size = Size(*np.maximum(before.values.shape, after.values.shape)[::-1].tolist())
    return (
        enlarge(before.values, Box.around(size), size),
        enlarge(after.values.astype(float).round(4), Box.around(size), size),
    )
