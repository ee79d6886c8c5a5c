"""Small random shifts, scalings and rotations, which a real feature survives and noise does not."""

import math

import numpy as np

from cnnviz_cli.support.arrays import Floats, Size

SHIFT_SHARE = 1 / 7
ZOOM = 0.1
DEGREES = 10


class Warp:
    """A bilinear resampling about the centre, mirrored at the edges."""

    def __init__(self, size: Size, shift: tuple[float, float], zoom: float, degrees: float) -> None:
        width, height = size
        x = np.arange(width, dtype=np.float32) - (width - 1) / 2
        y = np.arange(height, dtype=np.float32)[:, None] - (height - 1) / 2
        cos, sin = math.cos(math.radians(degrees)) / zoom, math.sin(math.radians(degrees)) / zoom
        left, across = _neighbours(cos * x - sin * y + ((width - 1) / 2 - shift[0]), width)
        top, down = _neighbours(sin * x + cos * y + ((height - 1) / 2 - shift[1]), height)
        corner = top * width + left
        self._sources = np.stack([corner, corner + 1, corner + width, corner + width + 1])
        self._shares = np.stack(
            [(1 - down) * (1 - across), (1 - down) * across, down * (1 - across), down * across]
        )

    @classmethod
    def random(cls, size: Size, rng: np.random.Generator) -> "Warp":
        x, y, zoom, turn = map(float, rng.uniform(-1, 1, 4))
        reach = SHIFT_SHARE * max(size)
        return cls(size, (x * reach, y * reach), 1 + ZOOM * zoom, DEGREES * turn)

    def apply(self, pixels: Floats) -> Floats:
        planes = [
            (plane.ravel().take(self._sources) * self._shares).sum(axis=0)
            for plane in np.moveaxis(pixels, 2, 0)
        ]
        return np.stack(planes, axis=1).reshape(pixels.shape)

    def pull_back(self, gradient: Floats) -> Floats:
        planes = [
            np.bincount(self._sources.ravel(), (plane.ravel() * self._shares).ravel(), plane.size)
            for plane in np.moveaxis(gradient, 2, 0)
        ]
        return np.stack(planes, axis=1, dtype=np.float32).reshape(gradient.shape)


def _neighbours(position: Floats, length: int) -> tuple[np.typing.NDArray[np.intp], Floats]:
    """The pixel before each position, and how far it is towards the next."""
    last = length - 1
    mirrored = np.clip(last - np.abs(last - np.abs(position.ravel())), 0, last)
    before = np.minimum(np.floor(mirrored), last - 1)
    return before.astype(np.intp), mirrored - before
