"""Turns a detector's own outputs into its table of candidates, in any framework."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from cnnviz_cli.models.detectors import ANY_CLASS, NO_SCORE, Detector
from cnnviz_cli.models.heads import ROUNDING, TINY, Head
from cnnviz_cli.support.arrays import Floats

# A detector's boxes are taken as pixels if a coordinate exceeds this, and else as fractions.
LARGEST_FRACTION = 2.0


def candidates(
    head: Head, outputs: Sequence[Any], library: Any = np, rows: slice | list[int] = slice(None)
) -> Any:
    """Returns a batch of tables, as models/detectors.py describes them.

    Args:
        head: The detector's head.
        outputs: A batch of each output that `head.detector` names.
        library: A module with NumPy's function names for this type of tensor.
        rows: The candidates that are wanted.
    """
    detector = head.detector
    assert detector
    if detector.layout == "table":
        return outputs[0][:, rows]
    if detector.fields_first:
        outputs = [library.swapaxes(outputs[0], 1, 2)]
    outputs = [output[:, rows] for output in outputs]
    if detector.is_list:
        return library.concatenate(_listed(detector, head.units, outputs, library), -1)
    if detector.layout == "offsets":
        edges, chances = _from_anchors(detector, outputs[0], rows), outputs[1][..., -head.units :]
    else:
        edges, chances = _edges(detector, outputs[0]), outputs[0][..., -head.units :]
    if detector.layout == "objectness":
        chances = chances * outputs[0][..., 4:5]
    own = 0 * chances[..., :1] + ANY_CLASS
    if detector.best_class_only:
        own = _floats(library.argmax(chances, -1)[..., None], library)
    # Some runtimes' sigmoids round to 0, and the candidate must not then look absent.
    scores = library.clip(_log_odds(chances, library), NO_SCORE + 1, -NO_SCORE)
    return library.concatenate([*edges, own, scores], -1)


def _edges(detector: Detector, fields: Any) -> list[Any]:
    """Returns the left, top, right and bottom, in fractions, from the first four fields."""
    x, y, z, w = (fields[..., n : n + 1] / detector.unit[n % 2] for n in range(4))
    return [x, y, z, w] if detector.corners else [x - z / 2, y - w / 2, x + z / 2, y + w / 2]


def _from_anchors(detector: Detector, offsets: Any, rows: slice | list[int]) -> list[Any]:
    """Decodes boxes as in Liu et al., 2016, "SSD". Only .tflite files need it, so it is NumPy's."""
    anchors = _as_array(detector.anchors)[rows]
    offsets = offsets[..., :4] / np.array(detector.offset_scales, np.float32)
    centres = anchors[:, :2] + offsets[..., :2] * anchors[:, 2:]
    halves = anchors[:, 2:] * np.exp(offsets[..., 2:]) / 2
    return [(centres - halves)[..., ::-1], (centres + halves)[..., ::-1]]


@cache
def _as_array(anchors: tuple[float, ...]) -> Floats:
    return np.array(anchors, np.float32).reshape(-1, 4)


def _listed(detector: Detector, count: int, outputs: Sequence[Any], library: Any) -> list[Any]:
    """Returns the table's columns for boxes that the model has picked itself."""
    if detector.layout == "list":
        boxes, chances, classes = outputs[0][..., :4], outputs[0][..., 4:5], outputs[0][..., 5:6]
        order = (0, 1, 2, 3)
    else:
        boxes, classes, chances = outputs[0], outputs[1][..., None], outputs[2][..., None]
        order = (1, 0, 3, 2)
    # Noise may give no box at all, so the survey cannot tell pixels from fractions.
    in_pixels = _floats(library.max(boxes) > LARGEST_FRACTION, library)
    edges = [
        boxes[..., field : field + 1] / (1 + in_pixels * (detector.unit[side % 2] - 1))
        for side, field in enumerate(order)
    ]
    is_own = _floats(classes == _floats(library.arange(count), library), library)
    return [*edges, classes, is_own * _log_odds(chances, library) + (1 - is_own) * NO_SCORE]


def _log_odds(chances: Any, library: Any) -> Any:
    chances = library.clip(chances, 0.0, 1.0)  # some runtimes' sigmoids overshoot
    return library.log(chances + TINY) - library.log(1 - chances + ROUNDING)


def _floats(values: Any, library: Any) -> Any:
    return library.asarray(values, dtype=library.float32)
