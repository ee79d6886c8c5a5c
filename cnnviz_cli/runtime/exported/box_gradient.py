"""The gradient of one box's score, from a detector whose file has been given a backward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from cnnviz_cli.models.description import LayerInfo
from cnnviz_cli.models.detectors import FIRST_SCORE
from cnnviz_cli.models.heads import Head
from cnnviz_cli.runtime.candidates import by_candidate, class_scores
from cnnviz_cli.runtime.jobs import Program
from cnnviz_cli.support.arrays import Floats

# In doubles, and downwards, since a probability of 1 has no room to rise.
STEP = -1e-9


@dataclass(frozen=True)
class BoxGradient:
    """Runs a LayerGradient job for one candidate."""

    head: Head
    layers: Sequence[LayerInfo]
    forwards: Program  # from the layers, and what goes around them, to the outputs
    backwards: Program  # from those and weights on the last, to each layer's gradient
    around: Callable[[Floats], list[Floats]]
    batches = False

    def run(self, inputs: Sequence[Floats]) -> list[Floats]:
        image, (weights,), *maps = inputs
        axes = [layer.channel_axis for layer in self.layers]
        given = [np.moveaxis(values, 3, axis) for values, axis in zip(maps, axes, strict=True)]
        given = [*map(np.ascontiguousarray, given), *self.around(image)]
        output = self.forwards.run(given)[-1]
        gradients = self.backwards.run([*given, self._at_output(output, weights)])
        return [np.moveaxis(g, axis, 3) for g, axis in zip(gradients, axes, strict=True)]

    def _at_output(self, output: Floats, weights: Floats) -> Floats:
        """Turns weights on one row of the table of candidates into weights on the output."""
        row = int(np.abs(weights).sum(axis=1).argmax())
        fields = by_candidate(self.head, output)[0, row].astype(float).clip(min=1e-8)
        # A batch of the row alone: as it is, and then with each field nudged in turn.
        rows = fields * (1 + STEP * np.eye(len(fields) + 1, len(fields), -1))
        scores = class_scores(self.head, rows) @ weights[row, FIRST_SCORE:]
        spread = np.zeros_like(output)
        by_candidate(self.head, spread)[0, row] = (scores[1:] - scores[0]) / (STEP * fields)
        return spread
