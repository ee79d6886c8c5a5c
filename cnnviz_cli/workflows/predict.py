"""`cnnviz predict`."""

from collections.abc import Iterator, Sequence

from cnnviz_cli.engine.predictions import best
from cnnviz_cli.images.find import Found
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.models.model import Model
from cnnviz_cli.output.records import ClassRecord, PredictRecord
from cnnviz_cli.output.stored import Record
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.workflows.session import Outcome, Session

FAINT_LOGIT = -4.6  # of a probability of 1%
MOST_STORED = 256


def predictions_record(model: Model, logits: Floats, top: int = 5) -> list[ClassRecord]:
    return [one.record for one in best(model, logits, top)]


def telling_predictions(model: Model, logits: Floats) -> list[ClassRecord]:
    """The best five, and any more that a baseline needs in order to notice a change."""
    head, count = model.head, 0
    if head.kind == "regression":
        count = min(head.class_count, MOST_STORED)
    elif head.kind == "multilabel":  # and one beyond, which bounds the rest
        count = min(int((logits > FAINT_LOGIT).sum()) + 1, MOST_STORED)
    return predictions_record(model, logits, max(count, 5))


def predict_record(session: Session, photo: Photo, top: int, notices: list[str]) -> PredictRecord:
    (logits,) = session.probe.logits([photo.pixels])
    return {"predictions": predictions_record(session.model, logits, top), "notices": notices}


def predict(session: Session, images: Sequence[Found], top: int = 5) -> Iterator[Record]:
    notices = session.announce()

    def work(image: Found) -> Outcome:
        return Outcome([predict_record(session, session.read(image.path), top, notices)])

    return session.each_image("predict", images, work)
