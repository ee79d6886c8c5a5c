"""Pictures of red and green squares, for the tests of detectors. It needs no PyTorch."""

import numpy as np
import pytest
from PIL import Image

SIDE, NAMES = 96, ("red", "green")
COLOURS, BACKDROP = ((230, 30, 30), (30, 200, 30)), 114
# Two red squares and a green one, on a wide picture: class, left, top, right, bottom.
SQUARES = ((0, 20, 24, 56, 60), (0, 120, 50, 184, 114), (1, 70, 76, 104, 110))
WIDE = (192, 128)


def drawn(squares, size, seed=0):
    rng = np.random.default_rng(seed)
    pixels = rng.normal(BACKDROP, 6, (*size[::-1], 3))
    for label, left, top, right, bottom in squares:
        pixels[top:bottom, left:right] = COLOURS[label]
    return pixels.clip(0, 255).astype(np.uint8)


def scene(path, squares=SQUARES, size=WIDE, seed=0):
    Image.fromarray(drawn(squares, size, seed)).save(path)
    return path


def random_squares(rng, side=SIDE):
    """Up to four, each in its own quarter of the picture."""
    squares, half = [], side // 2
    for quarter in rng.permutation(4)[: rng.integers(1, 4)]:
        width = int(rng.integers(side // 7, side // 2.6))
        left, top = rng.integers(0, half - width, 2) + np.multiply(divmod(quarter, 2), half)
        squares.append(
            (int(rng.integers(2)), int(left), int(top), int(left + width), int(top + width))
        )
    return squares


def assert_boxes(detections, expected):
    assert [found["index"] for found in detections] == [label for _, label, _, _ in expected]
    for found, (_, _, score, edges) in zip(detections, expected, strict=True):
        assert found["probability"] == pytest.approx(score, abs=2e-3)
        assert found["box"] == pytest.approx(edges, abs=0.1)
