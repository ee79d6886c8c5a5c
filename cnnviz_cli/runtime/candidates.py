"""Turns a detector's own outputs into its table of candidates, in any framework."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from cnnviz_cli.models.detectors import ANY_CLASS, NO_SCORE, Detector
from cnnviz_cli.models.heads import ROUNDING, TINY, Head
from cnnviz_cli.support.arrays import Floats, Size

# A list's boxes are in pixels if a number passes this, and else in fractions.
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
    if detector.is_list:
        return library.concatenate(_listed(head, outputs, library), -1)[:, rows]
    outputs = [by_candidate(head, output, library)[:, rows] for output in outputs]
    if detector.layout == "offsets":
        edges = _from_anchors(detector, outputs[0], rows)
    else:
        edges = _edges(detector, outputs[0], rows, library)
    scores = class_scores(head, outputs[-1], library)
    own = 0 * scores[..., :1] + ANY_CLASS
    if detector.best_class_only:
        own = _floats(library.argmax(_chances(head, outputs[-1]), -1)[..., None], library)
    return library.concatenate([*edges, own, scores], -1)


def by_candidate(head: Head, output: Any, library: Any = np) -> Any:
    """Returns a batch of an output with its candidates before their fields."""
    is_turned = output.shape[1] not in (None, head.grid[0])
    return library.swapaxes(output, 1, 2) if is_turned else output


def class_scores(head: Head, fields: Any, library: Any = np) -> Any:
    """Returns each class's log-odds, from rows of the detector's last output."""
    assert head.detector
    # Some runtimes' sigmoids round to 0, and the candidate must not then look absent.
    scores = library.clip(_log_odds(_chances(head, fields), library), NO_SCORE + 1, -NO_SCORE)
    if head.detector.background != "first":
        return scores
    return library.concatenate([0 * scores[..., :1] + NO_SCORE, scores[..., 1:]], -1)


def _chances(head: Head, fields: Any) -> Any:
    assert head.detector
    chances = fields[..., -head.units - head.detector.extra : -head.detector.extra or None]
    return chances * fields[..., 4:5] if head.detector.layout == "objectness" else chances


def _edges(detector: Detector, fields: Any, rows: slice | list[int], library: Any) -> list[Any]:
    """Returns the left, top, right and bottom, in fractions, from the first four fields."""
    x, y, z, w = _x_first(detector, fields)
    if detector.strides:  # as in Ge et al., 2021, "YOLOX"
        cells = _cells(detector.strides, detector.unit)[:, rows]
        across, down, stride = (_beside(fields, values, library) for values in cells)
        x, y = (x + across) * stride, (y + down) * stride
        z, w = library.exp(z) * stride, library.exp(w) * stride
    x, y, z, w = (field / detector.unit[n % 2] for n, field in enumerate((x, y, z, w)))
    return [x, y, z, w] if detector.corners else [x - z / 2, y - w / 2, x + z / 2, y + w / 2]


def _x_first(detector: Detector, fields: Any) -> list[Any]:
    return [fields[..., n : n + 1] for n in ((1, 0, 3, 2) if detector.axes == "yx" else range(4))]


@cache
def _cells(strides: tuple[int, ...], size: Size) -> Floats:
    """Each candidate's column, row and stride, as 3 × candidates × 1."""
    grids = (np.indices((size.height // s, size.width // s))[::-1].reshape(2, -1) for s in strides)
    parts = [[*grid, np.full(grid.shape[1], s)] for grid, s in zip(grids, strides, strict=True)]
    return np.concatenate(parts, 1, dtype=np.float32)[..., None]


def _beside(tensor: Any, values: Any, library: Any) -> Any:
    """Returns constants in a tensor's library and, for PyTorch, on its device."""
    return tensor.new_tensor(values) if hasattr(tensor, "new_tensor") else _floats(values, library)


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


def _listed(head: Head, outputs: Sequence[Any], library: Any) -> list[Any]:
    """Returns the table's columns for boxes that the model has picked itself."""
    detector, boxes = head.detector, outputs[0]
    assert detector
    if detector.layout == "list":
        chances, classes = boxes[..., 4:5], boxes[..., 5:6]
    else:  # a score may be the last of its box's numbers
        classes, chances = (x if len(x.shape) == 3 else x[..., None] for x in outputs[1:3])
        chances = chances[..., -1:]
    # Noise may give no box at all, so the survey cannot tell pixels from fractions.
    in_pixels = _floats(library.max(boxes[..., :4]) > LARGEST_FRACTION, library)
    edges = [
        field / (1 + in_pixels * (detector.unit[side % 2] - 1))
        for side, field in enumerate(_x_first(detector, boxes))
    ]
    is_own = _floats(classes == _beside(boxes, np.arange(head.units), library), library)
    for count in outputs[3:]:  # the rows after that many are no boxes
        ranks = _beside(boxes, np.arange(detector.most)[:, None], library)
        is_own = is_own * _floats(ranks < library.reshape(count, (-1, 1, 1)), library)
    return [*edges, classes, is_own * _log_odds(chances, library) + (1 - is_own) * NO_SCORE]


def _log_odds(chances: Any, library: Any) -> Any:
    chances = library.clip(chances, 0.0, 1.0)  # some runtimes' sigmoids overshoot
    return library.log(chances + TINY) - library.log(1 - chances + ROUNDING)


def _floats(values: Any, library: Any) -> Any:
    return library.asarray(values, dtype=library.float32)
