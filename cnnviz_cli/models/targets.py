"""The target: the one number, made from a network's outputs, that is explained or drawn."""

from dataclasses import dataclass

import numpy as np

from cnnviz_cli.images.geometry import Box
from cnnviz_cli.models.heads import Head
from cnnviz_cli.support.arrays import Floats, sigmoid


@dataclass(frozen=True)
class Target:
    """A class's logit, or the mean of a layer's channel. `versus` subtracts another's."""

    index: int
    versus: int | None = None
    layer: str | None = None
    region: Box | None = None  # in fractions of the input, for a segmenter or a detector
    candidate: int | None = (
        None  # a detector's row; else its best box of the class, or in the region
    )

    def weights(self, count: int) -> Floats:
        """Returns `count` weights: 1 for this class or channel, −1 for `versus`, else 0."""
        weights = np.zeros(count, np.float32)
        weights[self.index] = 1
        if self.versus is not None:
            weights[self.versus] -= 1
        return weights

    def score(self, scores: Floats) -> Floats:
        """Returns the target's value for each row of logits or channel means."""
        score: Floats = scores @ self.weights(scores.shape[-1])
        return score

    def probability(self, head: Head, logits: Floats) -> Floats | None:
        """Returns the class's probability or, with `versus`, its share of the two classes'."""
        probabilities = head.probabilities(logits)
        if probabilities is None:
            return None
        if self.versus is None:
            return probabilities[..., self.index]
        return sigmoid(self.score(logits))
