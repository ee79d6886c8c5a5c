"""The gradient at a layer whose slopes are the same for every picture and cell."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cnnviz_cli.support.arrays import Floats


@dataclass(frozen=True)
class Slopes:
    """Runs a LayerGradient job from a table of classes × channels."""

    table: Floats
    batches = False

    def run(self, inputs: Sequence[Floats]) -> list[Floats]:
        _, weights, maps = inputs
        (used,) = np.nonzero(weights[0])
        return [np.broadcast_to(weights[0, used] @ self.table[used], maps.shape)]
