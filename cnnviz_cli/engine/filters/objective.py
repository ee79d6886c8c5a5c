"""What a picture is optimised for: a filter's mean activation, or a class's logit."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cnnviz_cli.arrays import Floats, Size
from cnnviz_cli.runtime.probe import PixelGradient, Probe

BORDER = 2


@dataclass(frozen=True)
class Objective:
    probe: Probe
    size: Size
    layer: str | None  # None for classes
    gradient: PixelGradient

    @classmethod
    def of(cls, probe: Probe, size: Size, layer: str | None, soft: bool = False) -> "Objective":
        return cls(probe, size, layer, probe.pixel_gradient(size, layer, soft=soft))

    def weights(self, indices: Sequence[int]) -> Floats:
        """On the target's cells, one picture per filter or class."""
        if self.layer is None:
            return np.stack([self.probe.model.head.direction(index) for index in indices])
        weights = np.zeros((len(indices), *self.gradient.shape), np.float32)
        rows, columns = (_interior(length) for length in self.gradient.shape[:2])
        for picture, index in zip(weights, indices, strict=True):
            cells = picture[rows, columns, index]
            cells[:] = 1 / cells.size
        return weights


def totals(values: Floats, weights: Floats) -> list[float]:
    return [float(np.vdot(one, weight)) for one, weight in zip(values, weights, strict=True)]


def _interior(length: int) -> slice:
    """Without the border that padding disturbs, as far as the map can spare it."""
    border = min(BORDER, (length - 1) // 2)
    return slice(border, length - border)
