"""What an audit asks of a model: answers and maps, perhaps under other names or settings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from cnnviz_cli.engine.audit.measures import Answers
from cnnviz_cli.engine.cams import hirescam
from cnnviz_cli.engine.explain import Heatmap, default_method, explain, usable_methods
from cnnviz_cli.engine.question import Question, Subject
from cnnviz_cli.images.find import Found
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.models.labels import Labels
from cnnviz_cli.models.layers import cam_layers
from cnnviz_cli.models.targets import Target
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.errors import CnnvizError, ImageError, NotFiniteError
from cnnviz_cli.workflows.session import Session

Kind = Literal["classes", "multilabel", "regression"]
FEW_CLASSES = 10  # so few that what they all share can outweigh what tells them apart
HOT, MOST_HOT_CELLS = 0.5, 8
ROWS_AT_ONCE = 512
NO_MAP = Heatmap(np.zeros((1, 1), np.float32))


def kind_of(session: Session) -> Kind:
    """Several bare values are taken for class scores, unless the truth says otherwise."""
    head = session.model.head
    if head.kind == "regression" or head.class_count == 1:
        return "regression"
    return "multilabel" if head.kind == "multilabel" else "classes"


def refuse_segmenters(session: Session, what: str) -> None:
    if session.model.head.grid:
        raise CnnvizError(
            f"{what} needs one answer for each picture, and {session.model.name} gives one for "
            "every pixel. `cnnviz gradcam` and `check --masks` work on segmenters."
        )


def has_names(session: Session) -> bool:
    return bool(session.model.chosen_labels or session.model.labels.wordnet_ids)


def with_names(session: Session, names: Sequence[str]) -> Session | None:
    """None unless there is one for each class."""
    named = session.with_choices(chosen_labels=Labels(tuple(names)))
    fits = named.model.head.class_count == len(names) and kind_of(named) != "regression"
    return named if fits else None


def answers_of(session: Session, logits: Floats) -> Answers:
    head, probabilities = session.model.head, None
    if head.has_probabilities:
        probabilities = np.empty(logits.shape, np.float32)
        for start in range(0, len(logits), ROWS_AT_ONCE):  # each is worked out in doubles
            rows = slice(start, start + ROWS_AT_ONCE)
            probabilities[rows] = head.probabilities(logits[rows])
    return Answers(logits, probabilities, kind_of(session) == "multilabel")


def read_again(session: Session, image: Found) -> Photo:
    try:
        return session.read(image.path)
    except ImageError as error:
        raise CnnvizError(f"{image.given} changed during the audit: {error} Run again.") from error


def heatmap_of(session: Session, photo: Photo, target: Target) -> Heatmap:
    """By `gradcam`'s default method. Empty if the gradient is not finite."""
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
    """By HiResCAM, which is Grad-CAM behind average pooling, and stays true behind Flatten."""
    if not maps_cheaply(session):
        return NO_MAP, []
    layers = cam_layers(session.model, None)
    subject, rival = Subject(session.probe, photo.pixels, layers), None
    logits = subject.forward.logits
    if kind_of(session) == "classes" and len(logits) <= FEW_CLASSES:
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
