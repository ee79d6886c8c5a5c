"""What a picture is optimised for: a filter's mean activation, or a class's logit."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cnnviz_cli.runtime.probe import Landscape, Probe
from cnnviz_cli.support.arrays import Floats, Size


@dataclass(frozen=True)
class Objective:
    probe: Probe
    size: Size
    layer: str | None  # None for classes
    landscape: Landscape

    @classmethod
    def of(cls, probe: Probe, size: Size, layer: str | None, soft: bool = False) -> "Objective":
        return cls(probe, size, layer, probe.landscape(size, layer, soft=soft))

    def weights(self, indices: Sequence[int]) -> Floats:
        """On the target's cells, one picture per filter or class."""
        if self.layer is None:
            return np.stack([self.probe.model.head.direction(index) for index in indices])
        weights = np.zeros((len(indices), *self.landscape.shape), np.float32)
        rows, columns, _ = self.landscape.shape
        for picture, index in zip(weights, indices, strict=True):
            picture[..., index] = 1 / (rows * columns)
        return weights


def totals(values: Floats, weights: Floats) -> list[float]:
    return [float(np.vdot(one, weight)) for one, weight in zip(values, weights, strict=True)]
