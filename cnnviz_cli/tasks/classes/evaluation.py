"""The one pass of a model over all of the pictures, and what follows from its logits."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePath
from typing import TYPE_CHECKING

import numpy as np

from cnnviz_cli.audit.marks.search import LEAST_PICTURES
from cnnviz_cli.audit.record import Kind
from cnnviz_cli.datasets.classes import is_regression
from cnnviz_cli.datasets.dataset import Dataset
from cnnviz_cli.images.find import Found
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.models.layers import cam_layers
from cnnviz_cli.models.model import Model
from cnnviz_cli.models.predictions import prediction
from cnnviz_cli.running.session import input_settings
from cnnviz_cli.store.scores import Computed, PictureCache
from cnnviz_cli.support.arrays import Floats, Mask
from cnnviz_cli.support.digests import digest_of
from cnnviz_cli.support.errors import CnnvizError, ImageError
from cnnviz_cli.support.text import file_name_part, score_text
from cnnviz_cli.tasks.classes.measures import Answers

if TYPE_CHECKING:
    from cnnviz_cli.running.session import Session
    from cnnviz_cli.runtime.probe import Pass

ROWS_AT_ONCE = 512
MOST_WITH_FEATURES = 10_000  # in a larger set, the few that checks need are made later


def kind_of(model: Model) -> Kind:
    if is_regression(model):
        return "regression"
    return "multilabel" if model.head.kind == "multilabel" else "classes"


def takes_threshold(model: Model) -> bool:
    head = model.head
    return head.has_probabilities and (head.kind == "multilabel" or head.class_count == 2)


def require_auditable(model: Model, what: str, threshold: float | None = None) -> None:
    """Refuse a model that gives no single answer for a picture, or that has no threshold."""
    if model.head.detector:
        raise CnnvizError(f"{what} is for classifiers, and {model.name} is a detector.")
    if model.head.grid:
        raise CnnvizError(
            f"{what} needs one answer for each picture, and {model.name} gives one for "
            "every pixel. `cnnviz gradcam` and `check --masks` work on segmenters."
        )
    if threshold is not None and not takes_threshold(model):
        model.require_probabilities("--threshold")
        raise CnnvizError(
            f"--threshold is for two classes or independent sigmoids, and {model.name} picks one "
            f"of {model.head.class_count:,} classes."
        )


def answers_of(model: Model, logits: Floats, threshold: float | None = None) -> Answers:
    probabilities = None
    if model.head.has_probabilities:
        probabilities = np.empty(logits.shape, np.float32)
        for start in range(0, len(logits), ROWS_AT_ONCE):  # each is worked out in doubles
            rows = slice(start, start + ROWS_AT_ONCE)
            probabilities[rows] = model.head.probabilities(logits[rows])
    return Answers(logits, probabilities, kind_of(model) == "multilabel", threshold)


def score(
    session: "Session", images: Sequence[Found], cache: PictureCache, reuse: bool
) -> tuple[Computed, dict[Found, Floats]]:
    """Return the logits of each usable picture, and the features of those that were run now."""
    model, head = session.model, session.model.head
    settings = input_settings(session)
    key = digest_of(model.digest, head.name, head.kind, head.final_activation, settings)
    name = f"{file_name_part(PurePath(model.source.short_name).stem, 32)}.{key[:16]}"
    layers, features = cam_layers(model, None), dict[Found, Floats]()

    def logits(image: Found) -> Floats:
        pixels = session.read(image.path).pixels
        if len(images) > MOST_WITH_FEATURES:
            return np.asarray(session.probe.logits([pixels])[0], np.float32)
        forward = session.probe.forward(pixels, layers)
        features[image] = pooled_features(forward)
        return np.asarray(forward.logits, np.float32)

    scores = replace(cache, session=session).compute(name, images, logits, "scoring", reuse)
    return replace(scores, values=scores.values.reshape(-1, head.class_count)), features


def pooled_features(forward: "Pass") -> Floats:
    """The mean of each channel of the pass's maps or, for a model without any, its logits."""
    return np.concatenate([maps.mean((0, 1)) for maps in forward.maps] or [forward.logits])


@dataclass(frozen=True)
class Scored:
    """The pictures that a model was run on. Each array has a row for each picture."""

    session: "Session"
    dataset: Dataset
    images: list[Found]
    digests: list[str]
    logits: Floats
    threshold: float | None = None
    features: Mapping[Found, Floats] = field(default_factory=dict)  # those that scoring has left

    @property
    def kind(self) -> Kind:
        return kind_of(self.session.model)

    @property
    def names(self) -> tuple[str, ...]:
        return self.session.model.labels.names

    @cached_property
    def answers(self) -> Answers:
        return self.answers_to(self.logits)

    @cached_property
    def truth(self) -> Mask | None:
        """Pictures × classes. None for a regression, or with no truth."""
        if not self.dataset.source or self.kind == "regression":
            return None
        return self._mask(self.dataset.truths[image].classes for image in self.images)

    @cached_property
    def known(self) -> Mask:
        """Pictures × classes. False where the truth is uncertain about a label."""
        truths = self.dataset.truths
        return ~self._mask(truths[i].uncertain if i in truths else () for i in self.images)

    @cached_property
    def values(self) -> Floats | None:
        """A regression's true values, as pictures × outputs."""
        if not self.dataset.source or self.kind != "regression":
            return None
        return np.array([self.dataset.truths[image].values for image in self.images])

    @property
    def groups(self) -> Mask:
        """The truth or, with none, the model's own answers."""
        return self.answers.predicted if self.truth is None else self.truth

    @cached_property
    def right(self) -> Mask:
        """Whether each picture's answer is that of `groups`."""
        return self.answers.right(self.groups, self.known)

    @cached_property
    def members(self) -> Mask:
        """Pictures × classes: the pictures that show what the model takes for each class."""
        return np.where(self.follows_truth, self.groups, self.answers.predicted)

    @cached_property
    def follows_truth(self) -> Mask:
        """For each class, False if the model gives it far more readily to others' pictures.

        That happens when a mark has changed sides, or the labels are in the wrong order.
        """
        predicted, truth = self.answers.predicted, self.truth
        if truth is None:
            return np.zeros(predicted.shape[1], bool)
        own, others = (
            (predicted & rows).sum(0) / np.maximum(rows.sum(0), 1) for rows in (truth, ~truth)
        )
        too_few = np.minimum(truth.sum(0), predicted.sum(0)) < LEAST_PICTURES
        return np.asarray((2 * own >= others) | too_few)

    @cached_property
    def shuffled(self) -> list[int]:
        """One row for each distinct file, in an order that neither names nor shards change."""
        first = {digest: row for row, digest in reversed(list(enumerate(self.digests)))}
        return [first[digest] for digest in sorted(first)]

    def balanced(self, count: int, together: int = 1) -> list[int]:
        """Up to `count` rows of `shuffled` in random order, with the classes as even as can be.

        Each class gives `together` pictures in its turn, so that with many classes none is alone.
        """
        if self.kind == "regression":
            return self.shuffled[:count]
        ranks, seen, turns = dict[bytes, int](), Counter[bytes](), {}
        for row in self.shuffled:
            key = np.flatnonzero(self.groups[row]).tobytes()
            turns[row] = seen[key] // together, ranks.setdefault(key, len(ranks))
            seen[key] += 1
        chosen = sorted(turns, key=turns.__getitem__)[:count]
        return [chosen[at] for at in np.random.default_rng(0).permutation(len(chosen))]

    def subset(self, rows: Sequence[int]) -> "Scored":
        images, digests = [self.images[row] for row in rows], [self.digests[row] for row in rows]
        return replace(self, images=images, digests=digests, logits=self.logits[list(rows)])

    def answers_to(self, logits: Floats) -> Answers:
        return answers_of(self.session.model, logits, self.threshold)

    def right_with(self, logits: Floats, rows: Sequence[int]) -> Mask:
        """Whether other logits for these rows would be right."""
        return self.answers_to(logits).right(self.groups[list(rows)], self.known[list(rows)])

    def photo(self, row: int, session: "Session | None" = None) -> Photo:
        """Read a picture again, with the pixels that this model, or another, is shown."""
        image = self.images[row]
        try:
            return (session or self.session).read(image.path)
        except ImageError as error:
            raise CnnvizError(
                f"{image.given} changed during the run: {error} Run again."
            ) from error

    def caption(self, row: int) -> str:
        """A picture's name for the page, without the folder searched if more than that is left."""
        image = self.images[row]
        return image.relative if "/" in image.relative else image.public_name

    def answer_text(self, logits: Floats) -> str:
        """The answer for one picture's logits, such as "cat 97.0%"."""
        index = int(self.answers_to(logits[None]).top[0])
        top = prediction(self.session.model, logits, index)
        return f"{top.label} {score_text(top.probability, top.logit)}"

    def _mask(self, indices: Iterable[Sequence[int]]) -> Mask:
        mask = np.zeros(self.logits.shape, bool)
        for row, some in zip(mask, indices, strict=True):
            row[list(some)] = True
        return mask
