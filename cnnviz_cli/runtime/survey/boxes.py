"""Recognises a detector's outputs, by trying each known layout on what the model gives."""

from collections.abc import Iterator, Mapping

import numpy as np

from cnnviz_cli.images.framing import Framing
from cnnviz_cli.models.detectors import MOST_LISTED_CLASSES, Detector, Layout
from cnnviz_cli.models.heads import Head
from cnnviz_cli.runtime.candidates import LARGEST_FRACTION
from cnnviz_cli.runtime.survey.graph import Graph
from cnnviz_cli.support.arrays import Floats, Size

LETTERBOX_GREY = 114
SCENES, SHAPES_IN_A_SCENE = 6, 4
ROUNDING = 1e-3
FEWEST_CANDIDATES = 8
# Of probabilities: a candidate has found nothing below the first, and something above the last.
QUIET, AUDIBLE, LOUD = 0.1, 0.3, 0.5


def may_list_boxes(graph: Graph) -> bool:
    """Whether some output has rows that are wide enough for a box."""
    shapes = (graph.shape(node) for node in graph.outputs.values() if node in graph.nodes)
    return any(len(shape) == 3 and shape[0] == 1 and min(shape[1:]) >= 1 for shape in shapes)


def scenes(size: Size, channels: int) -> Iterator[Floats]:
    """Yields pictures of coloured rectangles, from 0 to 1, in which a detector may find things."""
    rng = np.random.default_rng(0)
    for number in range(SCENES):
        scene = np.full((1, *size[::-1], channels), number % 3 * 0.45, np.float32)
        for _ in range(SHAPES_IN_A_SCENE):
            sides = rng.uniform(0.08, 0.35, 2) * size
            left, top = (rng.random(2) * (size - sides)).astype(int)
            right, bottom = (np.add((left, top), sides) + 1).astype(int)
            scene[:, top:bottom, left:right] = rng.integers(0, 2, channels)
        yield scene


def read_detector(samples: Mapping[str, Floats], size: Size) -> Head | None:
    """Describes a detector. `samples` has each output for several pictures, one after another."""
    for name, values in samples.items():
        if values.ndim == 3 and (head := _one_output(name, values, size)):
            return head
    return _lists(samples, size)


def letterbox(head: Head, size: Size) -> Framing | None:
    """The framing that detectors with this layout are trained with, if it is not a stretch."""
    if head.detector and head.detector.layout in ("scores", "objectness", "undecided", "list"):
        return Framing("contain", size, "opencv", rounds_down=True, fill=(LETTERBOX_GREY,))
    return None


def _one_output(name: str, values: Floats, size: Size) -> Head | None:
    if values.shape[2] == 6 and _is_list(values):
        detector = Detector("list", (name,), iou=None, most=values.shape[1], clips=True, unit=size)
        return Head.of_detector(name, detector, values.shape[1], MOST_LISTED_CLASSES)
    for fields_first in (False, True):
        table = values.swapaxes(1, 2) if fields_first else values
        _, count, fields = table.shape
        if fields < 5 or count < FEWEST_CANDIDATES or not _are_chances(table[..., 4:]):
            continue
        boxes = table[..., :4]
        unit = size if boxes[..., :2].max() > LARGEST_FRACTION else Size(1, 1)
        corners = bool((boxes[..., 2:] >= boxes[..., :2]).all())
        centres = (boxes[..., :2] + boxes[..., 2:]) / 2 if corners else boxes[..., :2]
        if (corners or boxes[..., 2:].min() >= 0) and _are_anchored(centres / unit):
            layout = _scoring(table[..., 4:], fields_first)
            detector = Detector(
                layout, (name,), clips=True, fields_first=fields_first, corners=corners, unit=unit
            )
            return Head.of_detector(name, detector, count, fields - 4 - (layout == "objectness"))
    return None


def _are_anchored(centres: Floats) -> bool:
    """Whether each candidate keeps to a place of its own, and together they span the picture.

    Offsets that are yet to be decoded do neither.
    """
    usual = centres.mean(axis=0)
    low, high = np.percentile(usual, (2, 98), axis=0)
    spans = ((low > -0.25) & (low < 0.35) & (high > 0.65) & (high < 1.25)).all()
    return bool(spans and (centres - usual).std() < usual.std(axis=0).min() / 2)


def _scoring(chances: Floats, fields_first: bool) -> Layout:
    """Says whether the first probability is objectness, where behaviour and shape agree on it.

    Classes that follow an objectness are trained only on objects. So they speak up wherever it
    does, and mostly where it does not as well.
    """
    if chances.shape[-1] == 1:
        return "scores"
    first, others = chances[..., 0], chances[..., 1:]
    company = (others.max(axis=-1) > AUDIBLE)[first > LOUD]
    if company.size and company.mean() < 0.1:
        return "scores"
    never_silent = np.median(others.sum(axis=-1)) > AUDIBLE
    is_led = np.median(first) < QUIET and (never_silent or (company.size and company.mean() > 0.9))
    if fields_first:
        return "undecided" if is_led else "scores"
    return "objectness" if is_led else "undecided"


def _is_list(values: Floats) -> bool:
    """Whether each row is a box's corners, its score and its class."""
    scores, classes = values[..., 4], values[..., 5]
    boxes = values[..., :4][scores > 0]
    has_corners = not boxes.size or (boxes[:, 2:] >= boxes[:, :2]).mean() > 0.9
    return bool(has_corners and _are_chances(scores) and _are_classes(classes) and _fall(scores))


def _lists(samples: Mapping[str, Floats], size: Size) -> Head | None:
    """Finds the boxes, classes and scores among four outputs, of which the last is their count."""
    boxes = [name for name, x in samples.items() if x.ndim == 3 and x.shape[2] == 4]
    if len(samples) != 4 or len(boxes) != 1:
        return None
    count = samples[boxes[0]].shape[1]
    rows = {name: x for name, x in samples.items() if x.shape[1:] == (count,)}
    scores = [n for n, x in rows.items() if _are_chances(x) and _fall(x) and not _are_classes(x)]
    classes = [name for name, x in rows.items() if _are_classes(x)]
    if len(scores) != 1 or len(classes) != 1:
        return None
    names = (*boxes, *classes, *scores)
    detector = Detector("lists", names, iou=None, most=count, background="left out", unit=size)
    return Head.of_detector(boxes[0], detector, count, MOST_LISTED_CLASSES)


def _are_chances(values: Floats) -> bool:
    return bool(values.min() >= -ROUNDING and values.max() <= 1 + ROUNDING)


def _are_classes(values: Floats) -> bool:
    """Whether all are whole numbers. Unused rows may hold −1."""
    in_range = values.min() >= -1 and values.max() < MOST_LISTED_CLASSES
    return bool(in_range and (values == values.round()).all())


def _fall(scores: Floats) -> bool:
    return bool((np.diff(scores) <= ROUNDING).all())
