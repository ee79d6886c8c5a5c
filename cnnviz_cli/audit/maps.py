"""The heatmaps that an audit makes."""

from cnnviz_cli.explain.concepts import Evidence, evidence_in, target_in
from cnnviz_cli.explain.explain import Heatmap, default_method, explain, usable_methods
from cnnviz_cli.explain.question import Question, Subject
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.models.layers import cam_layers
from cnnviz_cli.models.targets import Target
from cnnviz_cli.running.session import Session
from cnnviz_cli.support.errors import NotFiniteError

NO_MAP = Heatmap.blank()


def heatmap_of(session: Session, photo: Photo, target: Target) -> Heatmap:
    """The map of `gradcam`'s default method. It is empty if the gradient is not finite."""
    layers = cam_layers(session.model, None)
    question = Question(Subject(session.probe, photo.pixels, layers), target)
    try:
        return explain(question, default_method(session.model, layers))
    except NotFiniteError:
        return Heatmap.blank(len(photo.size))


def maps_cheaply(session: Session) -> bool:
    """Without gradients a map takes a hundred passes, too many for a whole sample."""
    return "hirescam" in usable_methods(session.model, cam_layers(session.model, None))


def evidence_for(session: Session, photo: Photo, index: int) -> tuple[Heatmap, Evidence | None]:
    """A class's HiResCAM, and what its concepts are made of. It stays true behind Flatten."""
    if not maps_cheaply(session):
        return NO_MAP, None
    subject = Subject(session.probe, photo.pixels, cam_layers(session.model, None))
    question = Question(subject, target_in(subject, index))
    try:
        return explain(question, "hirescam"), evidence_in(question, photo)
    except NotFiniteError:
        return NO_MAP, None
