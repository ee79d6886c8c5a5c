"""Class activation maps from a layer's output A and the target's gradient G there.

Each is Σₖ wₖAₖ over the channels k. Sums and means without an index run over the cells.

The formulas take a batch, as images × cells × channels, so the cells may have any layout. They use
only what NumPy's arrays and PyTorch's tensors have in common, so that maps can stay on the GPU.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from cnnviz_cli.explain.question import Cam, Question, Subject
from cnnviz_cli.images.fit import Levels
from cnnviz_cli.models.description import LayerInfo
from cnnviz_cli.models.targets import Target
from cnnviz_cli.runtime.jobs import OpenPass
from cnnviz_cli.runtime.probe import Pass, Probe
from cnnviz_cli.support.arrays import Floats

Array = TypeVar("Array")
CELLS = {"axis": 1, "keepdims": True}
# A sum below this share of its terms' absolute values is only rounding error, and counts as 0.
CHANNELS_CANCEL, CELLS_CANCEL = 1e-5, 1e-3


def weighted_sum(activation: Array, weights: Any) -> Array:
    """Sums over channels. `weights` has one value per channel, or one per cell and channel."""
    terms = activation * weights
    total = terms.sum(-1)
    kept: Array = total * (abs(total) > CHANNELS_CANCEL * abs(terms).sum(-1))
    return kept


def _gradcam_weights(activation: Any, gradient: Any) -> Any:
    """Selvaraju et al., 2017, "Grad-CAM", equation 1: w = mean G."""
    return gradient.mean(**CELLS)


def _gradcam_plus_plus_weights(activation: Any, gradient: Any) -> Any:
    """Chattopadhay et al., 2018, "Grad-CAM++": w = Σ α relu(G), with α = G² / (2G² + G³ ΣA).

    As in the authors' code, α is scaled to sum to 1 over the cells where G > 0. There G² cancels,
    so no epsilon is needed, which would swamp small gradients.
    """
    positive = gradient.clip(min=0)
    alpha = _divide(gradient > 0, 2 + positive * activation.sum(**CELLS))
    return _divide((alpha * positive).sum(**CELLS), alpha.sum(**CELLS))


def _hirescam_weights(activation: Any, gradient: Any) -> Any:
    """Draelos and Carin, 2020, "Use HiResCAM instead of Grad-CAM": w = G, cell by cell."""
    return gradient


def _layercam_weights(activation: Any, gradient: Any) -> Any:
    """Jiang et al., 2021, "LayerCAM": w = relu(G), cell by cell."""
    return gradient.clip(min=0)


def _xgradcam_weights(activation: Any, gradient: Any) -> Any:
    """Fu et al., 2020, "Axiom-based Grad-CAM": w = Σ AG / ΣA."""
    return _divide((activation * gradient).sum(**CELLS), activation.sum(**CELLS))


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
    """The maps of a batch, by one of the methods in `WEIGHTS`. The channels come last."""
    count, *grid, channels = activation.shape
    activation, gradient = (x.reshape(count, -1, channels) for x in (activation, gradient))
    weights = WEIGHTS[method](activation, gradient)
    cells = weighted_sum(activation, weights).reshape(count, *grid)
    if method != "gradcam":
        return Cam(cells)
    size, terms = (values.sum((1, 2)) for values in (abs(weights), abs(gradient)))
    return Cam(cells, size * activation.shape[1] < CELLS_CANCEL * terms)


def _method(name: str) -> Callable[[Question], Floats]:
    """Returns the explanation method of this name. It reuses a map that a batch has made."""

    def evidence(question: Question) -> Floats:
        found = question.subject.cams.get((name, question.target, question.branch))
        if found is None:
            gradient = question.cell_gradient if name == "hirescam" else question.gradient
            cells, cancels = cam(name, question.activation[None], gradient[None])
            found = Cam(cells[0], np.any(cancels))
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


# Given a picture's number in the batch and its logits, gives the targets to explain.
Choose = Callable[[int, Floats], Sequence[Target]]


def subjects_with_cams(
    probe: Probe,
    images: Sequence[Levels],
    layers: Sequence[LayerInfo],
    methods: Sequence[str],
    choose: Choose,
) -> list[Subject | None]:
    """Makes a batch's class activation maps in one pass, leaving the layers on the device.

    Each image gets a Subject that holds only its logits and these methods' maps, or None if the
    model gives NaN or infinity for it.
    """

    def use(rows: range, opened: OpenPass) -> list[Subject | None]:
        logits = opened.logits
        is_finite = np.asarray(np.isfinite(logits).all(axis=1))
        targets = [choose(row, own) for row, own in zip(rows, np.nan_to_num(logits), strict=True)]
        subjects = [
            Subject(probe, images[row], layers, Pass(images[row], tuple(layers), [], own, own))
            for row, own in zip(rows, logits, strict=True)
        ]
        for subject, own in zip(subjects, targets, strict=True):
            subject.targets = own
        for turn in range(max(map(len, targets))):
            # A picture with fewer targets repeats its last.
            now = [own[min(turn, len(own) - 1)] for own in targets]
            weights = np.array([target.weights(logits.shape[1]) for target in now])
            for branch, pair in enumerate(opened.maps_and_gradients(weights)):
                for method in methods:
                    cells, cancels = map(opened.fetch, cam(method, *pair))
                    is_finite &= np.isfinite(cells).reshape(len(now), -1).all(axis=1)
                    flags = np.broadcast_to(cancels, len(now))
                    for subject, target, *found in zip(subjects, now, cells, flags, strict=True):
                        subject.cams[method, target, branch] = Cam(*found)
        return [subject if ok else None for subject, ok in zip(subjects, is_finite, strict=True)]

    return probe.in_batches(images, layers, use)
