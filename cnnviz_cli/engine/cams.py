"""Class activation maps from a layer's output A and the logit's gradient G there."""

import numpy as np

from cnnviz_cli.engine.question import Question
from cnnviz_cli.support.arrays import Floats

SPACE = (0, 1)


def weighted_sum(activation: Floats, weights: Floats) -> Floats:
    """Over channels; `weights` has one value per channel, or one per cell and channel."""
    total: Floats = (activation * weights).sum(axis=2)
    return total


def gradcam(question: Question) -> Floats:
    """Selvaraju et al., 2017: each channel weighs mean(G)."""
    return weighted_sum(question.activation, question.gradient.mean(SPACE))


def gradcam_plus_plus(question: Question) -> Floats:
    """Chattopadhay et al., 2018: each channel weighs Σ α relu(G), α = G² / (2G² + G³ ΣA).

    G² cancels wherever G > 0, the only cells that count, so there is no epsilon to swamp it.
    """
    positive = np.maximum(question.gradient, 0)
    shares = _divide(positive, 2 + positive * question.activation.sum(SPACE))
    return weighted_sum(question.activation, shares.sum(SPACE))


def hirescam(question: Question) -> Floats:
    """Draelos and Carin, 2020: each cell weighs its own G."""
    return weighted_sum(question.activation, question.gradient)


def layercam(question: Question) -> Floats:
    """Jiang et al., 2021: each cell weighs relu(G)."""
    return weighted_sum(question.activation, np.maximum(question.gradient, 0))


def xgradcam(question: Question) -> Floats:
    """Fu et al., 2020: each channel weighs Σ AG / ΣA."""
    activation = question.activation
    weights = _divide((activation * question.gradient).sum(SPACE), activation.sum(SPACE))
    return weighted_sum(activation, weights)


def _divide(top: Floats, bottom: Floats) -> Floats:
    quotient: Floats = np.divide(top, bottom, out=np.zeros_like(top), where=bottom != 0)
    return quotient
