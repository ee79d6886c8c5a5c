"""Where in a photo a filter or a class responds most."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cnnviz_cli.explain.explain import explain
from cnnviz_cli.explain.question import Question, Subject
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.images.geometry import Box, peak
from cnnviz_cli.models.description import LayerInfo
from cnnviz_cli.models.targets import Target
from cnnviz_cli.runtime.probe import Probe
from cnnviz_cli.support.arrays import Floats, Size

# Of the input's side. Early filters see a few pixels, too few to recognise anything by.
SMALLEST_CROP = 1 / 8
CLASS_CROP = 1 / 2
FIELD_WEIGHT = 0.9
FIELD_FILTERS = 8


@dataclass(frozen=True)
class Response:
    activation: float
    box: tuple[int, int, int, int]  # in pixels of the upright photo


def filter_responses(
    probe: Probe, photo: Photo, layer: LayerInfo, indices: Sequence[int], field: float
) -> list[Response]:
    """Each filter's strongest cell, boxed by `field` pixels of the model's input."""
    (maps,) = probe.activations(photo.pixels, [layer])
    assert layer.placement
    seen = layer.placement.inside(photo.seen)
    # Zero padding makes the outermost cells fire on the frame itself, in every photo alike.
    inner = np.full(maps.shape, -np.inf, np.float32)
    edge = 1 if min(maps.shape[:2]) > 4 else 0
    rows, columns = (slice(edge, length - edge) for length in maps.shape[:2])
    inner[rows, columns] = maps[rows, columns]
    return [
        Response(
            float(inner[..., i].max()), _box(photo, peak(inner[..., i], seen, photo.size), field)
        )
        for i in indices
    ]


def class_responses(
    probe: Probe, photo: Photo, layers: Sequence[LayerInfo], indices: Sequence[int]
) -> list[Response]:
    """Each class's logit, boxed around its Grad-CAM peak."""
    subject = Subject(probe, photo.pixels, layers)
    middle = (photo.size.width // 2, photo.size.height // 2)
    centres = [
        explain(Question(subject, Target(i))).peak(photo.size, photo.seen) or middle
        for i in indices
    ]
    return [
        Response(
            float(subject.forward.logits[i]), _box(photo, centre, CLASS_CROP * max(subject.size))
        )
        for i, centre in zip(indices, centres, strict=True)
    ]


def receptive_field(probe: Probe, layer: LayerInfo, indices: Sequence[int], size: Size) -> float:
    """The side, in pixels, of the square that holds nine tenths of a central cell's gradient."""
    description = probe.model.description
    noise = np.random.default_rng(0).uniform(0, 255, (*size[::-1], description.channels))
    targets = [Target(index, layer=layer.name) for index in indices[:FIELD_FILTERS]]
    found = probe.pixel_gradient([noise] * len(targets), targets, "soft", centre_only=True)
    energy = np.square(found.at_pixels, dtype=np.float64).sum(axis=(0, 3))
    side = max(_width(energy.sum(axis=0)), _width(energy.sum(axis=1))) if energy.any() else 0
    return max(side, SMALLEST_CROP * max(description.input_size))


def _width(profile: Floats) -> int:
    tail = (1 - FIELD_WEIGHT) / 4  # at each end of each axis
    start, end = np.searchsorted(np.cumsum(profile) / profile.sum(), [tail, 1 - tail])
    return int(end - start + 1)


def _box(photo: Photo, centre: tuple[int, int], side: float) -> tuple[int, int, int, int]:
    """A square of the model's input, moved inside the photo rather than cut."""
    width, height = np.minimum(side * photo.seen.cell_size(photo.pixels.shape), photo.size)
    left = min(max(centre[0] - width / 2, 0), photo.size.width - width)
    top = min(max(centre[1] - height / 2, 0), photo.size.height - height)
    return Box(left, top, left + width, top + height).pixels_within(photo.size)
