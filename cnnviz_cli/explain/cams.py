"""Class activation maps from a layer's output A and the target's gradient G there.

Each is Σₖ wₖAₖ over the channels k. Sums and means without an index run over the cells.

The formulas take one image or a batch, with channels last. They use only what NumPy's arrays and
PyTorch's tensors have in common, so that a batch's maps can stay on the GPU.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from cnnviz_cli.explain.question import Cam, Question
from cnnviz_cli.support.arrays import Floats

Array = TypeVar("Array")
SPACE = {"axis": (-3, -2), "keepdims": True}
# What is left of a sum, as a share of its terms' sizes, when they cancel but for rounding.
CHANNELS_CANCEL, CELLS_CANCEL = 1e-5, 1e-3


def weighted_sum(activation: Array, weights: Any) -> Array:
    """Over channels; `weights` has one value per channel, or one per cell and channel."""
    terms = activation * weights
    total = terms.sum(-1)
    kept: Array = total * (abs(total) > CHANNELS_CANCEL * abs(terms).sum(-1))
    return kept


def _gradcam_weights(activation: Any, gradient: Any) -> Any:
    """Selvaraju et al., 2017, "Grad-CAM", equation 1: w = mean G."""
    return gradient.mean(**SPACE)


def _gradcam_plus_plus_weights(activation: Any, gradient: Any) -> Any:
    """Chattopadhay et al., 2018, "Grad-CAM++": w = Σ α relu(G), with α = G² / (2G² + G³ ΣA).

    As in the authors' code, α is scaled to sum to 1 over the cells where G > 0. There G² cancels,
    so no epsilon is needed, which would swamp small gradients.
    """
    positive = gradient.clip(min=0)
    alpha = _divide(gradient > 0, 2 + positive * activation.sum(**SPACE))
    return _divide((alpha * positive).sum(**SPACE), alpha.sum(**SPACE))


def _hirescam_weights(activation: Any, gradient: Any) -> Any:
    """Draelos and Carin, 2020, "Use HiResCAM instead of Grad-CAM": w = G, cell by cell."""
    return gradient


def _layercam_weights(activation: Any, gradient: Any) -> Any:
    """Jiang et al., 2021, "LayerCAM": w = relu(G), cell by cell."""
    return gradient.clip(min=0)


def _xgradcam_weights(activation: Any, gradient: Any) -> Any:
    """Fu et al., 2020, "Axiom-based Grad-CAM": w = Σ AG / ΣA."""
    return _divide((activation * gradient).sum(**SPACE), activation.sum(**SPACE))


def _divide(top: Any, bottom: Any) -> Any:
    """The quotient, or 0 where it would be a division by 0."""
    return top * (bottom != 0) / (bottom + (bottom == 0))


WEIGHTS: dict[str, Callable[[Any, Any], Any]] = {
    "gradcam": _gradcam_weights,
    "gradcam++": _gradcam_plus_plus_weights,
    "hirescam": _hirescam_weights,
    "layercam": _layercam_weights,
    "xgradcam": _xgradcam_weights,
}


def cam(method: str, activation: Any, gradient: Any) -> Cam:
    """The map of one of the methods in `WEIGHTS`."""
    weights = WEIGHTS[method](activation, gradient)
    cells = weighted_sum(activation, weights)
    if method != "gradcam":
        return Cam(cells)
    size, terms = (values.sum((-3, -2, -1)) for values in (abs(weights), abs(gradient)))
    return Cam(cells, size * (cells.shape[-2] * cells.shape[-1]) < CELLS_CANCEL * terms)


def _method(name: str) -> Callable[[Question], Floats]:
    def evidence(question: Question) -> Floats:
        found = question.subject.cams.get((name, question.target, question.branch))
        if found is None:
            gradient = question.cell_gradient if name == "hirescam" else question.gradient
            found = cam(name, question.activation, gradient)
        cells, cancels = found
        if cancels:
            layer = question.subject.forward.layers[question.branch]
            question.notices.append(
                f"The gradient at {layer.name} sums to zero, "
                "as before a softmax over places, so Grad-CAM finds nothing there. Try hirescam."
            )
        result: Floats = 0 * cells if cancels else cells
        return result

    return evidence


gradcam = _method("gradcam")
gradcam_plus_plus = _method("gradcam++")
hirescam = _method("hirescam")
layercam = _method("layercam")
xgradcam = _method("xgradcam")
