"""The one pass of a detector over all of the pictures, and what follows from its boxes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePath

import numpy as np

from cnnviz_cli.datasets.dataset import Dataset, Problem
from cnnviz_cli.datasets.objects import Objects
from cnnviz_cli.images.find import Found
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.running.session import Session, input_settings
from cnnviz_cli.store.scores import PictureCache
from cnnviz_cli.support.arrays import Floats, Size
from cnnviz_cli.support.digests import digest_of
from cnnviz_cli.support.errors import ImageError
from cnnviz_cli.support.text import file_name_part
from cnnviz_cli.tasks.boxes.precision import (
    SCORE,
    BoxMistake,
    Matches,
    Ranking,
    box_mistakes,
    match,
    mean_precision,
)
from cnnviz_cli.tasks.boxes.task import Boxes
from cnnviz_cli.tasks.classes.evaluation import Scored

FAINTEST = 0.001  # the score down to which papers count boxes


def detections_in(session: Session, photo: Photo, min_score: float) -> Floats:
    """Returns the boxes in a photo, as engine/audit/precision.py takes them."""
    model = session.model
    layers = list(map(model.description.layer, model.head.default_layers))
    return Boxes(model).table(session.probe.forward(photo.pixels, layers).raw, photo, min_score)


@dataclass(frozen=True)
class Detected:
    """The pictures that a detector was run on. Each list has an entry for each picture.

    Attributes:
        faint: Its boxes, down to `FAINTEST`.
        truths: Its objects in pixels, which are none if the data set has no truth.
    """

    session: Session
    dataset: Dataset
    images: list[Found]
    digests: list[str]
    faint: list[Floats]
    truths: list[Objects]

    @property
    def min_score(self) -> float:
        return self.session.model.min_score

    @cached_property
    def boxes(self) -> list[Floats]:
        """Those that reach --min-score."""
        return [found[found[:, SCORE] >= self.min_score] for found in self.faint]

    @cached_property
    def matches(self) -> list[Matches]:
        """Of the faint boxes too, which cannot change how the stronger ones are matched."""
        return list(map(match, self.faint, self.truths))

    @cached_property
    def ranking(self) -> Ranking:
        return Ranking(self.faint, self.truths, self.matches)

    @cached_property
    def map(self) -> float | None:
        """COCO's average precision, over the classes and the thresholds."""
        return mean_precision(self.ranking.precisions(self.min_score))

    @cached_property
    def mistakes(self) -> list[list[BoxMistake]]:
        if not self.dataset.source:
            return [[] for _ in self.images]
        return list(map(box_mistakes, self.boxes, self.truths, self.matches))

    @cached_property
    def scored(self) -> Scored:
        """The same pictures without truth or answers, for the checks that need only pictures."""
        logits = np.zeros((len(self.images), 1), np.float32)
        return Scored(self.session, Dataset(self.images), self.images, self.digests, logits)


def stored_boxes(
    session: Session, images: Sequence[Found], cache: PictureCache, reuse: bool
) -> tuple[dict[Found, tuple[str, Size, Floats]], list[Problem]]:
    """Returns each usable picture's digest, size and faint boxes, and a problem for each other."""
    model = session.model
    least, most = min(FAINTEST, model.min_score), model.detector.most
    settings = {**input_settings(session), "min_score": least}
    key = digest_of(model.digest, model.detector.layout, settings)
    name = f"{file_name_part(PurePath(model.source.short_name).stem, 32)}.boxes.{key[:16]}"

    def padded(image: Found) -> Floats:
        """The first row has the picture's width and height, and the number of boxes."""
        photo, rows = session.read(image.path), np.zeros((most + 1, 6))
        found = detections_in(session, photo, least)
        rows[0, :3], rows[1 : len(found) + 1] = (*photo.size, len(found)), found
        return rows

    done = replace(cache, session=session).compute(name, images, padded, "scoring", reuse)
    unpacked = {
        image: (digest, Size(int(rows[0, 0]), int(rows[0, 1])), rows[1 : int(rows[0, 2]) + 1])
        for image, digest, rows in zip(done.images, done.digests, done.values, strict=True)
    }
    return unpacked, done.problems


def detect(
    session: Session,
    dataset: Dataset,
    objects: Mapping[Found, Objects],
    images: Sequence[Found],
    cache: PictureCache,
    reuse: bool,
) -> tuple[Detected, list[Problem]]:
    """Runs the detector on those of the `images` that have usable labels, and names the others."""
    wanted = set(images)
    listed = [image for image in objects if image in wanted] if dataset.source else images
    listed = list(dict.fromkeys([*listed, *(image for image in images if image.error)]))
    stored, problems = stored_boxes(session, listed, cache, reuse)
    problems += [problem for problem in dataset.problems if problem.image in wanted]
    found = Detected(session, dataset, [], [], [], [])
    for image, (digest, size, boxes) in stored.items():
        try:
            truth = objects.get(image, Objects.of([], size)).on(size, image.path)
        except ImageError as error:
            problems.append(Problem("unknown label", image, str(error)))
            continue
        found.images.append(image)
        found.digests.append(digest)
        found.faint.append(boxes)
        found.truths.append(truth)
    return found, problems
