"""Class activation maps from a layer's output A and the target's gradient G there.

Each is Σₖ wₖAₖ over the channels k. Sums and means without an index run over the cells.
"""

import numpy as np

from cnnviz_cli.engine.question import Question
from cnnviz_cli.support.arrays import Floats

SPACE = (0, 1)
# What is left of a sum, as a share of its terms' sizes, when they cancel but for rounding.
CHANNELS_CANCEL, CELLS_CANCEL = 1e-5, 1e-3


def weighted_sum(activation: Floats, weights: Floats) -> Floats:
    """Over channels; `weights` has one value per channel, or one per cell and channel."""
    terms = activation * weights
    total: Floats = terms.sum(axis=2)
    return np.where(np.abs(total) > CHANNELS_CANCEL * np.abs(terms).sum(axis=2), total, 0)


def gradcam(question: Question) -> Floats:
    """Selvaraju et al., 2017, "Grad-CAM", equation 1: w = mean G."""
    gradient = question.gradient
    weights = gradient.mean(SPACE)
    if np.abs(weights).sum() < CELLS_CANCEL * np.abs(gradient).mean(SPACE).sum():
        layer = question.subject.forward.layers[question.branch]
        question.notices.append(
            f"The gradient at {layer.name} sums to zero, "
            "as before a softmax over places, so Grad-CAM finds nothing there. Try hirescam."
        )
        weights = 0 * weights
    return weighted_sum(question.activation, weights)


def gradcam_plus_plus(question: Question) -> Floats:
    """Chattopadhay et al., 2018, "Grad-CAM++": w = Σ α relu(G), with α = G² / (2G² + G³ ΣA).

    As in the authors' code, α is scaled to sum to 1 over the cells where G > 0. There G² cancels,
    so no epsilon is needed, which would swamp small gradients.
    """
    positive = np.maximum(question.gradient, 0)
    alpha = _divide(np.sign(positive), 2 + positive * question.activation.sum(SPACE))
    weights = _divide((alpha * positive).sum(SPACE), alpha.sum(SPACE))
    return weighted_sum(question.activation, weights)


def hirescam(question: Question) -> Floats:
    """Draelos and Carin, 2020, "Use HiResCAM instead of Grad-CAM": w = G, cell by cell."""
    return weighted_sum(question.activation, question.cell_gradient)


def layercam(question: Question) -> Floats:
    """Jiang et al., 2021, "LayerCAM": w = relu(G), cell by cell."""
    return weighted_sum(question.activation, np.maximum(question.gradient, 0))


def xgradcam(question: Question) -> Floats:
    """Fu et al., 2020, "Axiom-based Grad-CAM": w = Σ AG / ΣA."""
    activation = question.activation
    weights = _divide((activation * question.gradient).sum(SPACE), activation.sum(SPACE))
    return weighted_sum(activation, weights)


def _divide(top: Floats, bottom: Floats) -> Floats:
    quotient: Floats = np.divide(top, bottom, out=np.zeros_like(top), where=bottom != 0)
    return quotient
