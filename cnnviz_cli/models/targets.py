"""What is explained or drawn: one number, made of the network's outputs."""

from dataclasses import dataclass

import numpy as np

from cnnviz_cli.images.geometry import Box
from cnnviz_cli.models.heads import Head
from cnnviz_cli.support.arrays import Floats


@dataclass(frozen=True)
class Target:
    """A class's logit or, with a layer, a channel's mean; perhaps less another's."""

    index: int
    versus: int | None = None
    layer: str | None = None
    region: Box | None = None  # of a segmenter's input, in fractions; else the class's own pixels

    def weights(self, count: int) -> Floats:
        """On the `count` classes or channels."""
        weights = np.zeros(count, np.float32)
        weights[self.index] = 1
        if self.versus is not None:
            weights[self.versus] -= 1
        return weights

    def score(self, scores: Floats) -> Floats:
        """For each row of logits or channel means."""
        score: Floats = scores @ self.weights(scores.shape[-1])
        return score

    def probability(self, head: Head, logits: Floats) -> Floats | None:
        """The class's or, against another, its share of the two."""
        probabilities = head.probabilities(logits)
        if probabilities is None:
            return None
        if self.versus is None:
            return probabilities[..., self.index]
        share: Floats = np.exp(-np.logaddexp(0, -self.score(logits)))
        return share
