"""Recognises a detector's outputs, by trying each known layout on what the model gives."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import permutations
from typing import NamedTuple

import numpy as np

from cnnviz_cli.images.fit import Framing, Rule
from cnnviz_cli.models.detectors import (
    FIRST_SCORE,
    MOST_LISTED_CLASSES,
    NO_SCORE,
    Axes,
    Detector,
    Layout,
)
from cnnviz_cli.models.heads import SUPPRESSES, Head
from cnnviz_cli.runtime.candidates import LARGEST_FRACTION, candidates
from cnnviz_cli.runtime.survey.graph import Graph
from cnnviz_cli.support.arrays import Floats, Size

LETTERBOX_GREY = 114
SCENES, SHAPES_IN_A_SCENE = 6, 4
ROUNDING = 1e-3
FEWEST_CANDIDATES, MOST_QUERIES = 8, 1000
# Probabilities: below the first a candidate is empty, and above the last it is a detection.
LOW, MODERATE, HIGH = 0.1, 0.3, 0.5
STRIDES = (8, 16, 32, 64)
BOXES_FOLLOWED, LEAST_VOTES = 3, 3  # in each scene; and in all
ROTATED = "gives rotated boxes, and cnnviz reads only upright ones."
UNDECODED = (
    "gives boxes that are not yet decoded from their anchors or grids. "
    "Export it with its decoding, and without non-maximum suppression."
)
NO_PROBABILITIES = (
    "gives boxes whose scores are not probabilities. Export it with its sigmoid or softmax."
)
UNCLEAR_FIELDS = (
    "gives boxes, but not plainly one probability for each class: a box may have an angle, or "
    "several outputs may hold its scores. Export it with only its boxes and their classes' scores."
)
UNCLEAR_LISTS = (
    "lists boxes, but which of its outputs hold their corners, scores and classes could not be "
    "told. Export it without non-maximum suppression."
)
Outputs = Mapping[str, Floats]


class Stated(NamedTuple):
    """What a detector's file says of its outputs."""

    task: str = ""  # detect, segment, pose or obb
    keypoint_fields: int = 0
    class_counts: tuple[int, ...] = ()  # of its lists of names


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


def read_detector(
    samples: Outputs, size: Size, stated: Stated, axes_of: Callable[[Head], Axes | None]
) -> Head | None:
    """Describes a detector.

    Args:
        samples: Each output for several pictures, one after another.
        size: The input's.
        stated: What the file says.
        axes_of: Tries on the model whether a reading has its x and y the right way round.
    """
    if stated.task == "obb":
        return None
    tables = {name: values for name, values in samples.items() if values.ndim == 3}
    for name, values in tables.items():
        extra = _stated_extra(stated, samples)
        for head in _one_output(name, values, size, extra):
            detector = head.detector
            assert detector
            is_sure = detector.layout != "queries" and not detector.strides
            if is_sure and not detector.corners:  # no library puts a centre's y first
                return head
            if is_sure:
                return head.with_axes(axes_of(head) or "xy")
            # Offsets that a sigmoid has squashed would have a row for each cell of a grid.
            is_named = head.units in stated.class_counts and not _strides(values[..., :4], size)
            is_named &= detector.layout == "queries"
            if is_named or axes_of(head) == "xy":
                return head
    found = _lists(samples, size) or _two_outputs(tables, size)
    return found and found.with_axes(axes_of(found))


def framing(head: Head, size: Size) -> Framing | None:
    """The framing that detectors with this layout are trained with, if it is not a stretch."""
    detector = head.detector
    assert detector
    is_dense = detector.layout in ("scores", "objectness", "undecided", "list")
    if not is_dense or detector.is_softmax:
        return None
    rule: Rule = "corner" if detector.strides else "contain"
    return Framing(rule, size, "opencv", rounds_down=True, fill=(LETTERBOX_GREY,))


def why_unread(samples: Outputs, size: Size, stated: Stated) -> str | None:
    """Says why outputs that look like a detector's cannot be read, after the model's name."""
    if stated.task == "obb":
        return ROTATED
    shapes = [values.shape[1:] for values in samples.values()]
    rows = [shape[0] for shape in shapes if len(shape) == 2 and shape[1] == 4]
    if any((count,) in shapes for count in rows):
        return UNCLEAR_LISTS
    tables = [_by_rows(values) for values in samples.values() if values.ndim == 3]
    tables = [table for table in tables if table.shape[1] >= FEWEST_CANDIDATES]
    boxes = [table for table in tables if table.shape[2] == 4]
    others = [t for t in tables if boxes and t is not boxes[0] and t.shape[1] == boxes[0].shape[1]]
    if not (wide := boxes if others else [table for table in tables if table.shape[2] > 4]):
        return None
    has_chances = any(map(_are_chances, others or [wide[0][..., 4]]))
    is_placed = _anchored(Detector("scores", ()), wide[0][..., :4], size)
    if is_placed or (others and _are_chances(wide[0])):
        return UNCLEAR_FIELDS if has_chances else NO_PROBABILITIES
    return UNDECODED if others or (has_chances and not _are_chances(wide[0])) else None


def varies_in_length(graph: Graph) -> str | None:
    """The cause, if an output has a row for each object that was found, and no batch axis."""
    shapes = (graph.shape(node) for node in graph.outputs.values() if node in graph.nodes)
    is_listed = any(len(shape) == 2 and shape[0] != 1 and 4 <= shape[1] <= 7 for shape in shapes)
    return SUPPRESSES if is_listed else None


def axes_by_shifting(
    head: Head, run: Callable[[Floats], Outputs], size: Size, channels: int, whites: Sequence[float]
) -> Axes | None:
    """Moves each scene across and then down, and sees which of the best boxes' numbers follow.

    Args:
        head: A reading of the outputs that takes x to come first.
        run: Gives the model's outputs for a picture.
        size: The input's.
        channels: The input's.
        whites: The values of white to try, since the model's scaling is not known yet.
    """
    detector = head.detector
    assert detector
    # Whole cells of the coarsest grid, so that a box moves and keeps its score.
    step = 32 * max(min(size) // 200, 1) if min(size) > 64 else 16

    def best(picture: Floats, count: int) -> tuple[Floats, Floats]:
        outputs = run(picture)
        (table,) = candidates(head, [np.asarray(outputs[x], np.float32) for x in detector.outputs])
        scores = table[:, FIRST_SCORE:].max(axis=1)
        rows = [row for row in np.argsort(-scores)[:count] if scores[row] > NO_SCORE + 1]
        return table[rows, :4], scores[rows]

    votes = Counter[Axes]()
    for white in whites:
        for scene in scenes(size, channels):
            boxes, scores = best(white * scene, BOXES_FOLLOWED)
            for axis in (0, 1):
                moved, now = best(white * np.roll(scene, step, 2 - axis), 4 * BOXES_FOLLOWED)
                along = np.tile(np.eye(2)[axis], 2) * step / size[axis]
                ways: dict[Axes | None, Floats] = {None: 0 * along, "xy": along, "yx": along[::-1]}
                for box, score in zip(boxes, scores, strict=True):
                    gaps = (moved - box)[np.abs(now - score) < 0.5]
                    fits = [
                        way
                        for way, gap in ways.items()
                        if (np.abs(gaps - gap).max(axis=1) < 0.45 * along.max()).any()
                    ]
                    votes.update(filter(None, fits) if len(fits) == 1 else ())
            for way, count in votes.items():
                if count >= LEAST_VOTES + 4 * (votes.total() - count):
                    return way
    return None


def _stated_extra(stated: Stated, samples: Outputs) -> int:
    """How many numbers follow a box's classes: its keypoints, or the weights of its mask."""
    maps = [values.shape[1:] for values in samples.values() if values.ndim == 4]
    if stated.task == "segment" and len(maps) == 1:
        return int(maps[0][0] if maps[0][1] == maps[0][2] else min(maps[0][::2]))
    return stated.keypoint_fields


def _one_output(name: str, values: Floats, size: Size, extra: int) -> Iterator[Head]:
    """Yields the readings that the numbers allow."""
    if values.shape[2] == 6 + extra and _is_list(values):
        most = values.shape[1]
        detector = Detector("list", (name,), None, most=most, clips=True, corners=True, unit=size)
        yield Head.of_detector(name, detector, most, MOST_LISTED_CLASSES)
    for table in (values, values.swapaxes(1, 2))[: 1 + (values.shape[1] != values.shape[2])]:
        _, count, fields = table.shape
        if fields - extra < 5 or count < FEWEST_CANDIDATES:
            continue
        # Without a word from the file, the classes end where the probabilities do.
        ends = (n for n in range(4, fields) if not _are_chances(table[..., n]))
        end = fields - extra if extra else next(ends, fields)
        boxes, chances = table[..., :4], table[..., 4:end]
        is_angle = not extra and end == fields - 1
        if end == 4 or is_angle or not _are_chances(chances):
            continue
        layout = _scoring(chances, fields_first=table is not values)
        classes = end - 4 - (layout == "objectness")
        detector = Detector(layout, (name,), clips=True, extra=fields - end)
        if placed := _anchored(detector, boxes, size):
            yield Head.of_detector(name, placed, count, classes)
            continue
        if (strides := _strides(boxes, size)) and end > 5:
            gridded = replace(detector, layout="objectness", strides=strides, unit=size)
            yield Head.of_detector(name, gridded, count, end - 5)
        are_fractions = np.abs(boxes - 0.5).max() < 1 and boxes[..., 2:].min() >= 0
        if table is values and count <= MOST_QUERIES and are_fractions:
            detector = replace(detector, layout="queries", iou=None, most=count)
            yield Head.of_detector(name, detector, count, end - 4)


def _two_outputs(tables: Outputs, size: Size) -> Head | None:
    """Finds every candidate's box in one output, and its classes' probabilities in another."""
    heads = []
    for (boxes_name, boxes), (name, chances) in permutations(tables.items(), 2):
        boxes = _by_rows(boxes)
        count = boxes.shape[1]
        chances = chances if chances.shape[1] == count else chances.swapaxes(1, 2)
        if boxes.shape[2] != 4 or chances.shape[1] != count or not _are_chances(chances):
            continue
        detector, classes = Detector("scores", (boxes_name, name), clips=True), chances.shape[2]
        if count < FEWEST_CANDIDATES or not (placed := _anchored(detector, boxes, size)):
            continue
        # A softmax has a class for the background, which most candidates get.
        if np.allclose(chances.sum(axis=-1), 1, atol=0.02):
            first, *_, last = np.median(chances, axis=(0, 1)).tolist() * 2
            if classes < 2 or max(first, last) < HIGH:
                continue
            placed = replace(placed, is_softmax=True, best_class_only=False)
            placed = (
                replace(placed, background="first") if first > last else replace(placed, extra=1)
            )
        heads.append(Head.of_detector(name, placed, count, classes - placed.extra))
    return heads[0] if len(heads) == 1 else None


def _by_rows(values: Floats) -> Floats:
    """Puts the longer axis first, where the candidates usually outnumber their fields."""
    return values if values.shape[1] >= values.shape[2] else values.swapaxes(1, 2)


def _anchored(detector: Detector, boxes: Floats, size: Size) -> Detector | None:
    """Adds the boxes' form, if each keeps to a place of its own and together they span the picture.

    Offsets that are yet to be decoded do neither.
    """
    unit = size if boxes[..., :2].max() > LARGEST_FRACTION else Size(1, 1)
    corners = bool((boxes[..., 2:] >= boxes[..., :2]).all())
    centres = ((boxes[..., :2] + boxes[..., 2:]) / 2 if corners else boxes[..., :2]) / unit
    usual = centres.mean(axis=0)
    low, high = np.percentile(usual, (2, 98), axis=0)
    spans = ((low > -0.25) & (low < 0.35) & (high > 0.65) & (high < 1.25)).all()
    keeps_place = (centres - usual).std() < usual.std(axis=0).min() / 2
    if spans and keeps_place and (corners or boxes[..., 2:].min() >= 0):
        return replace(detector, corners=corners, unit=unit)
    return None


def _strides(boxes: Floats, size: Size) -> tuple[int, ...]:
    """The grids that have a cell for each box, if the boxes may be offsets as YOLOX's are."""
    if abs(boxes[..., :2].mean()) > 1 or np.abs(boxes[..., 2:]).max() > 10:
        return ()
    runs = (STRIDES[start:end] for end in range(len(STRIDES) + 1) for start in range(end))
    for run in runs:
        if boxes.shape[1] == sum(size.width * size.height / s**2 for s in run):
            return run
    return ()


def _scoring(chances: Floats, fields_first: bool) -> Layout:
    """Says whether the first probability is objectness, where behaviour and shape agree on it.

    Class scores that follow an objectness are trained only on objects. So one of them is high
    wherever the objectness is, and mostly where it is not as well.
    """
    if chances.shape[-1] == 1:
        return "scores"
    first, others = chances[..., 0], chances[..., 1:]
    also_scored = (others.max(axis=-1) > MODERATE)[first > HIGH]
    if also_scored.size and also_scored.mean() < 0.1:
        return "scores"
    always_scores = np.median(others.sum(axis=-1)) > MODERATE
    is_led = np.median(first) < LOW and (
        always_scores or (also_scored.size and also_scored.mean() > 0.9)
    )
    if fields_first:
        return "undecided" if is_led else "scores"
    return "objectness" if is_led else "undecided"


def _is_list(values: Floats) -> bool:
    """Whether each row is a box's corners, its score and its class."""
    scores, classes = values[..., 4], values[..., 5]
    has_corners = _are_corners(values[..., :4][scores > 0])
    return bool(has_corners and _are_chances(scores) and _are_classes(classes) and _fall(scores))


def _lists(samples: Outputs, size: Size) -> Head | None:
    """Finds the boxes, classes, scores and any count among the outputs of a model that picks.

    A box may have its score as a fifth number.
    """
    boxes = [name for name, x in samples.items() if x.ndim == 3 and x.shape[2] in (4, 5)]
    if len(boxes) != 1:
        return None
    edges = samples[boxes[0]]
    count = edges.shape[1]
    rows = {name: x for name, x in samples.items() if x.shape[1:] in ((count,), (count, 1))}
    # Where nothing was found, the scores are zeros too, and only the classes' type tells them.
    classes = [name for name, x in rows.items() if x.dtype.kind in "iu"]
    classes = classes or [name for name, x in rows.items() if _are_classes(x)]
    rows |= {boxes[0]: edges[..., 4]} if edges.shape[2] == 5 else {}
    scores = [name for name, x in rows.items() if name not in classes and _are_chances(x)]
    if len(scores) != 1 or len(classes) != 1 or not _are_classes(rows[classes[0]]):
        return None
    if not _are_corners(edges[..., :4][rows[scores[0]].reshape(-1, count) > 0]):
        return None
    counts = [
        name
        for name, x in samples.items()
        if name not in rows and x.size == len(edges) and _are_classes(x) and x.max() <= count
    ]
    names = (*boxes, *classes, *scores, *counts[: len(counts) == 1])
    detector = Detector(
        "lists", names, None, most=count, background="left out", corners=True, unit=size
    )
    return Head.of_detector(boxes[0], detector, count, MOST_LISTED_CLASSES)


def _are_corners(boxes: Floats) -> bool:
    return bool(not boxes.size or (boxes[:, 2:] >= boxes[:, :2]).mean() > 0.9)


def _are_chances(values: Floats) -> bool:
    return bool(values.min() >= -ROUNDING and values.max() <= 1 + ROUNDING)


def _are_classes(values: Floats) -> bool:
    """Whether all are whole numbers. Unused rows may hold −1."""
    in_range = values.min() >= -1 and values.max() < MOST_LISTED_CLASSES
    return bool(in_range and (values == values.round()).all())


def _fall(scores: Floats) -> bool:
    return bool((np.diff(scores) <= ROUNDING).all())
