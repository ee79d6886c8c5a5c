"""The heatmaps that an audit makes."""

from dataclasses import dataclass, replace

import numpy as np

from cnnviz_cli.explain.cams import hirescam
from cnnviz_cli.explain.explain import Heatmap, default_method, explain, usable_methods
from cnnviz_cli.explain.question import Question, Subject
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.models.layers import cam_layers
from cnnviz_cli.models.targets import Target
from cnnviz_cli.running.session import Session
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.errors import NotFiniteError

FEW_CLASSES = 10  # so few that what they all share can outweigh what tells them apart
HOT, MOST_HOT_CELLS = 0.5, 8
NO_MAP = Heatmap(np.zeros((1, 1), np.float32))


def heatmap_of(session: Session, photo: Photo, target: Target) -> Heatmap:
    """The map of `gradcam`'s default method. It is empty if the gradient is not finite."""
    layers = cam_layers(session.model, None)
    question = Question(Subject(session.probe, photo.pixels, layers), target)
    try:
        return explain(question, default_method(session.model, layers))
    except NotFiniteError:
        return NO_MAP


def maps_cheaply(session: Session) -> bool:
    """Without gradients a map takes a hundred passes, too many for a whole sample."""
    return "hirescam" in usable_methods(session.model, cam_layers(session.model, None))


@dataclass(frozen=True)
class HotCell:
    features: Floats
    evidence: float
    centre: tuple[float, float]  # on the picture
    side: float


def evidence_for(session: Session, photo: Photo, index: int) -> tuple[Heatmap, list[HotCell]]:
    """A class's HiResCAM and its hottest cells. Unlike Grad-CAM, it stays true behind Flatten."""
    if not maps_cheaply(session):
        return NO_MAP, []
    layers = cam_layers(session.model, None)
    subject, rival = Subject(session.probe, photo.pixels, layers), None
    logits = subject.forward.logits
    if session.model.head.kind != "multilabel" and len(logits) <= FEW_CLASSES:
        rival = int(np.where(np.arange(len(logits)) == index, -np.inf, logits).argmax())
    question = Question(subject, Target(index, rival))
    try:
        heatmap = explain(question, "hirescam")
    except NotFiniteError:
        return NO_MAP, []
    branches = [replace(question, branch=number) for number in range(len(layers))]
    chosen = max(branches, key=lambda branch: np.maximum(hirescam(branch), 0).sum())
    evidence, placement = hirescam(chosen), chosen.placement.inside(photo.seen)
    hottest = np.argsort(-evidence, axis=None)[:MOST_HOT_CELLS]
    hottest = hottest[evidence.flat[hottest] > HOT * max(evidence.max(), 0)]
    # Each branch has its own stretch of the features, so that their cells can be compared.
    widths = [layer.channels for layer in layers]
    padding = sum(widths[: chosen.branch]), sum(widths[chosen.branch + 1 :])
    points, cells = placement.points(evidence.shape), []
    for row, column in zip(*np.unravel_index(hottest, evidence.shape), strict=True):
        parts = chosen.activation[row, column] * chosen.gradient[row, column]
        cells.append(
            HotCell(
                np.pad(np.maximum(parts, 0).astype(np.float32), padding),
                float(evidence[row, column]),
                (float(points[0, row, column]), float(points[1, row, column])),
                float(placement.cell_size(evidence.shape).max()),
            )
        )
    return heatmap, cells
