"""`check --baseline`: repeats stored results with today's model, and says what has changed."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from cnnviz_cli.explain.explain import LARGEST_SUMMARY, Heatmap, explain, shift
from cnnviz_cli.explain.methods import METHODS
from cnnviz_cli.explain.question import Question, Subject
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.images.geometry import Placement, within
from cnnviz_cli.models.description import LayerInfo
from cnnviz_cli.models.layers import cam_layers
from cnnviz_cli.models.model import Model
from cnnviz_cli.models.predictions import Prediction, best, prediction
from cnnviz_cli.models.targets import Target
from cnnviz_cli.render.heatmaps import Explanation
from cnnviz_cli.running.session import Session, input_settings
from cnnviz_cli.store.records import Record
from cnnviz_cli.store.results import BaselineIndex
from cnnviz_cli.support.arrays import Floats, Size
from cnnviz_cli.support.errors import CnnvizError, require_choice
from cnnviz_cli.support.extras import release
from cnnviz_cli.support.files import digest_of, file_digest
from cnnviz_cli.tasks.task import on_input

ROUNDING = 1e-5
LABELS_REMEDY = "Put the labels right, or renew the baseline."


class Relabelling:
    """Checks that the classes still have the names that a stored result was made with."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self._names, self._unnamed = names, _unnamed(enumerate(names))
        # Adding classes at the end is no relabelling, so any prefix of the names may match.
        self._starts_with = cache(
            lambda digest: any(digest_of(names[:n]) == digest for n in range(len(names), 0, -1))
        )

    def since(self, result: Record) -> str | None:
        """Returns a sentence if the names differ. Unnamed classes match any names."""
        then = {
            entry["index"]: entry["label"] for entry in [result["class"], *result["predictions"]]
        }
        if self._unnamed or _unnamed(then.items()):
            return None
        for index, old in then.items():
            if index < len(self._names) and self._names[index] != old:
                return (
                    f"The labels changed: class {index} was {old} in the baseline "
                    f"and is now {self._names[index]}. {LABELS_REMEDY}"
                )
        # A record names only its likeliest classes; the digest covers the rest.
        if self._starts_with(result["settings"]["labels"]):
            return None
        return f"The labels of other classes changed since the baseline. {LABELS_REMEDY}"


def _unnamed(names: Iterable[tuple[int, str]]) -> bool:
    """Whether all of the names are placeholders such as `class 3`."""
    return all(re.fullmatch(f"(class|output) {index}", name) for index, name in names)


def score_changes(result: Record, model: Model, logits: Floats, tolerance: float) -> Iterator[str]:
    """Yields a sentence for each class whose score has moved by more than the tolerance.

    Args:
        result: The stored result, which lists only the likeliest classes.
        model: The model that is being checked.
        logits: Its logits for the same picture.
        tolerance: How far a probability may move. A value may move by this share of itself.
    """
    stored = [
        Prediction(**x) for x in (*result["predictions"], *result.get("further_predictions", ()))
    ]
    known = {entry.index: entry for entry in [*stored, Prediction(**result["class"])]}
    if gone := [entry.label for entry in known.values() if entry.index >= len(logits)]:
        yield f"The model no longer has the class {gone[0]}."
    old = [entry for entry in known.values() if entry.index < len(logits)]
    new = [prediction(model, logits, entry.index) for entry in old]
    allowed = f"--probability-tolerance allows {tolerance:g}"
    for what, entry, then, now, scale in _measures(model, old, new):
        if abs(now - then) > tolerance * scale + ROUNDING:
            yield f"The {what} of {entry.label} moved from {then:.3f} to {now:.3f}; {allowed}."
    # A class that was not stored had at most the probability of the last one that was.
    if (bound := stored[-1].probability) is None:
        return
    for risen in best(model, logits, len(known) + 1):
        if risen.index not in known and (risen.probability or 0) > bound + tolerance + ROUNDING:
            yield (
                f"The probability of {risen.label} moved from at most {bound:.3f} "
                f"to {risen.probability:.3f}; {allowed}."
            )


def _measures(
    model: Model, old: Sequence[Prediction], new: Sequence[Prediction]
) -> Iterator[tuple[str, Prediction, float, float, float]]:
    """Yields each comparison: its name, the class, both numbers, and the tolerance's scale."""
    head, lacks_probabilities = model.head, False
    for then, now in zip(old, new, strict=True):
        if then.probability is not None and now.probability is not None:
            yield "probability", now, then.probability, now.probability, 1
            continue
        lacks_probabilities = True
        if not head.has_probabilities:
            peers = [then] if head.kind == "regression" else [old[0], then]
            yield "value", now, then.logit, now.logit, max(abs(entry.logit) for entry in peers)
    if lacks_probabilities and head.kind != "regression":
        # Unscaled scores are most often logits, where a small change can move a probability far.
        as_logits = head if head.has_probabilities else head.read_as("logits")
        sides = (as_logits.probabilities(np.array([x.logit for x in xs])) for xs in (old, new))
        for entry, *shares in zip(new, *map(np.asarray, sides), strict=True):
            yield "probability, from the scores as logits,", entry, shares[0], shares[1], 1


# If one of these settings differs, the model sees another picture, so nothing can be compared.
MUST_MATCH = ("fit", "loader", "crop", "inputs", "frames")
# These may differ, since an export of the same model can need other values.
SCALING = ("preprocess", "mean", "std", "input_size", "range")
REMEDY = "Check it with the same, or renew the baseline."


def require_comparable(then: Record, now: Record) -> None:
    """Stops the run if the baseline's pictures were read in another way."""
    then = {"loader": now["loader"], **then}  # 0.1 stored none
    differences = list(_differences(then, now, MUST_MATCH))
    if ("transform" in then) != ("transform" in now):  # an edited transform is still compared
        differences.append("with --transform" if "transform" in then else "without --transform")
    if differences:
        raise CnnvizError(f"The baseline was made {' and '.join(differences)}. {REMEDY}")


def other_scaling(then: Record, now: Record) -> str | None:
    """Returns a sentence that names the scaling settings that differ, or None."""
    differences = " and ".join(_differences(then, now, SCALING))
    return f"The baseline was made {differences}." if differences else None


def _differences(then: Record, now: Record, names: tuple[str, ...]) -> Iterator[str]:
    for name in names:
        old, new = then.get(name), now.get(name)
        if name == "inputs" and old != new:
            yield "with other --input values"
        elif old != new:
            flag = f"--{name.replace('_', '-')}"
            here = f"this run has {_text(new, name)}" if new else "this run has none"
            yield f"with {flag} {_text(old, name)} ({here})" if old else f"without {flag}"


def _text(value: Any, name: str) -> str:
    if name == "frames":
        return ":".join("" if number is None else str(number) for number in value)
    if isinstance(value, list):
        return ("x" if name == "input_size" else ",").join(f"{number:g}" for number in value)
    return "as the model's config says" if value == "config" else str(value)


# These methods had another formula in cnnviz 0.1, whose results have no `transform`.
REVISED = ("gradcam++", "scorecam", "guided")


def _is_outdated(result: Record, model: Model) -> bool:
    """Whether an earlier cnnviz made this map in a way that today's cannot repeat."""
    if "transform" not in result:
        return result["method"] in REVISED
    # Until 0.4.0, a .tflite detector's gradient was only estimated. That map is near enough to
    # compare another model with, but must not fail the same one.
    was_estimated = result["method"] == "odam" and result["model"].lower().endswith(".tflite")
    is_early = was_estimated and release(result["settings"]["version"]) <= (0, 4, 0)
    return is_early and result["model_digest"] == model.digest


@dataclass
class BaselineComparison:
    """How one image's results compare with the baseline's."""

    obstacles: list[str]  # why results could not be compared; these may name a path
    changes: list[str]
    pairs: list[tuple[Explanation, Explanation]]  # before and after, of those that failed
    notices: list[str]
    photo: Photo | None = None  # as the model was shown it for those pairs


class Baseline:
    """A folder of `gradcam` results that a model is checked against.

    Args:
        session: The model that is being checked, with its settings.
        folder: The folder that `gradcam -o` wrote.
        probability: How far a probability may move.
        heatmap: The share of a map's heat that may move.
    """

    def __init__(self, session: Session, folder: Path, probability: float, heatmap: float) -> None:
        self._session, self._folder = session, folder
        self._probability_tolerance, self._heatmap_tolerance = probability, heatmap
        self._index = BaselineIndex(folder, session.model, session.notify)
        self._relabelling = Relabelling(session.model.labels.names)

    def gone_from(self, folder: str) -> list[Path]:
        """Lists the baseline's pictures that the folder no longer holds."""
        return self._index.gone_from(folder)

    def compare(self, image: InputFile, photo: Photo, subject: Subject) -> BaselineComparison:
        """Repeats each of the image's stored results, with its own method, layer and fit."""
        results, found = self._index.results_for(image), BaselineComparison([], [], [], [])
        if not results:
            where = f"Write one with `cnnviz gradcam … -o {self._folder}`."
            found.obstacles.append(f"The baseline has no result for this image. {where}")
        photos = {self._session.fit: photo}
        subjects = {(self._session.fit, subject.forward.layers): subject}
        for result in results:
            session = self._session_for(result["settings"])
            if session.fit not in photos:
                photos[session.fit] = session.read(image.path)
            try:
                key = session.fit, self._layers_of(result)
                if _is_outdated(result, session.model):
                    found.notices.append(self._pass_over(result, image))
                    result = {**result, "heatmap": None}
                if key not in subjects:
                    subjects[key] = Subject(session.probe, photos[session.fit].pixels, key[1])
                before, after = self._then_and_now(result, photos[session.fit], subjects[key])
            except CnnvizError as error:
                found.obstacles.append(f"The baseline's result cannot be repeated: {error}")
                continue
            changes = self._changes(result, before, after, subjects[key])
            if scaling := other_scaling(result["settings"], input_settings(session)):
                if changes and result["model_digest"] == session.model.digest:
                    raise CnnvizError(f"{scaling} The model itself is the same. {REMEDY}")
                found.notices.append(scaling)
            if changes:
                found.changes.extend(changes)
                found.pairs.append((before, after))
                found.photo = photos[session.fit]
        return found

    def _session_for(self, settings: Record) -> Session:
        """Returns this run's session, with the baseline's fit unless the user chose one."""
        session = self._session
        if settings["fit"] != session.fit and not (session.chosen_fit or session.model.chosen_crop):
            has_framing = session.model.description.config.framing is not None
            if settings["fit"] != "config" or has_framing:
                session = replace(session, chosen_fit=settings["fit"])
        require_comparable(settings, input_settings(session))
        return session

    def _layers_of(self, result: Record) -> tuple[LayerInfo, ...]:
        """Returns the layers of today's model that correspond to a stored result's."""
        model = self._session.model
        method = METHODS[require_choice("method", result["method"], METHODS)]
        if "map" not in method.needs:
            return cam_layers(model, None)
        # Keras numbers unnamed layers afresh in each training run, so the default is found again.
        if not result["settings"]["automatic_layer"] or result["model_digest"] == model.digest:
            return cam_layers(model, result["layer"])
        last = cam_layers(model, None, last=True)
        if "transform" not in result:  # 0.1 took only the last branch
            same = [layer for layer in last if layer.name == result["layer"]]
            return tuple(same or sorted(last, key=model.description.layers.index)[-1:])
        has_last_shape = any(_summary_shape(layer) == np.shape(result["heatmap"]) for layer in last)
        return last if has_last_shape or method.cells != "layer" else cam_layers(model, None)

    def _pass_over(self, result: Record, image: InputFile) -> str:
        """Returns a notice for a map with an outdated formula. Raises if anything has changed."""
        revised = f"its {result['method']} map has the formula of an earlier cnnviz"
        then = (result["model_digest"], result["source"]["digest"])
        if then != (self._session.model.digest, file_digest(image.path)):
            raise CnnvizError(f"{revised}. Renew it with the model that it was made with.")
        return f"The baseline holds, as nothing has changed, but {revised}. Renew it."

    def _then_and_now(
        self, result: Record, photo: Photo, subject: Subject
    ) -> tuple[Explanation, Explanation]:
        """Returns the stored explanation, and the same one computed by today's model."""
        model, method = self._session.model, result["method"]
        index = model.labels.resolve(f"index:{result['class']['index']}")
        rival = result.get("versus")
        versus = model.labels.resolve(f"index:{rival['index']}") if rival else None
        asked = Target(index, versus, region=on_input(result.get("region"), photo))
        target = subject.probe.task.found_again(subject.forward.raw, asked, result, photo)
        settings = {
            "integrate_from": "black",
            **result["settings"],
        }  # 0.1 always started from black
        question = Question(
            subject, target, settings["scorecam_channels"], settings["integrate_from"]
        )
        now = explain(question, method)
        # The new map is rounded as the stored one was, so that equal maps compare equal.
        then = now = Heatmap(now.summary.round(4), now.placement, box=now.box)
        if result["heatmap"]:
            cells = np.array(result["heatmap"], np.float32)
            then = Heatmap(cells, _stored_placement(result, photo, now))
        predicted = subject.probe.task.prediction(subject.forward.raw, target)
        return (
            Explanation(Prediction(**result["class"]), f"baseline, {method}", then),
            Explanation(predicted, f"now, {method}", now),
        )

    def _changes(
        self, result: Record, before: Explanation, after: Explanation, subject: Subject
    ) -> list[str]:
        """Returns a sentence for each change of labels, top class, scores or heatmap."""
        changes = list(filter(None, [self._relabelling.since(result)]))
        old_top, (top,) = (
            result["predictions"][0],
            best(self._session.model, subject.forward.logits, 1),
        )
        if "detection" in result:  # `class` is about one box, and `predictions` about the picture
            then, now = before.prediction, after.prediction
            if abs((then.probability or 0) - (now.probability or 0)) > self._probability_tolerance:
                changes.append(
                    f"The score of a box of {now.label} moved from {then.probability:.3f} to "
                    f"{now.probability:.3f}; --probability-tolerance allows "
                    f"{self._probability_tolerance:g}."
                )
            result = {**result, "class": old_top}
        elif old_top["index"] != top.index:
            changes.append(
                f"The top class changed from {old_top['label']} ({old_top['index']}) "
                f"to {top.label} ({top.index})."
            )
        changes += score_changes(
            result, self._session.model, subject.forward.logits, self._probability_tolerance
        )
        moved_share = shift(*_on_one_grid(before.heatmap, after.heatmap, subject))
        if moved_share > self._heatmap_tolerance:
            changes.append(
                f"{moved_share:.0%} of the {result['method']} heatmap "
                f"for {after.prediction.label} moved; "
                f"--heatmap-tolerance allows {self._heatmap_tolerance:.0%}."
            )
        return changes


def _stored_placement(result: Record, photo: Photo, now: Heatmap) -> Placement:
    """Recovers where a stored map lay on the input. A retrained model's may lie elsewhere."""
    if "transform" not in result:
        return now.placement
    shape, seen = (
        np.shape(result["heatmap"]),
        photo.seen.rescaled(photo.size, Size.typed(result["size"])),
    )
    if shape == now.values.shape and np.allclose(result["transform"], now.transform(seen), 0, 0.01):
        return now.placement
    rank = len(shape)
    centres, to_cells = np.eye(rank + 1), np.diag([*shape[::-1], 1.0])
    centres[:rank] = result["transform"]
    centres[:rank, rank] += 0.5
    to_cells[:rank, rank] = -0.5
    return Placement.of_matrix(np.linalg.solve(seen.matrix, centres @ to_cells))


def _summary_shape(layer: LayerInfo) -> tuple[int, ...]:
    """The shape in which a map at this layer is stored."""
    return within(Size(*layer.grid[::-1]), LARGEST_SUMMARY[layer.rank])[::-1]


def _on_one_grid(before: Heatmap, after: Heatmap, subject: Subject) -> list[Floats]:
    """Returns both maps' values, enlarged to the input's size if their grids differ."""
    if (before.values.shape, before.placement) == (after.values.shape, after.placement):
        return [before.values, after.values]
    return [subject.on_input(heatmap.values, heatmap.placement) for heatmap in (before, after)]
