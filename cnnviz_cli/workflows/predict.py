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

TOP = 5
FAINT = 0.01
MOST_STORED = 256


def predictions_record(model: Model, logits: Floats, top: int = TOP) -> list[ClassRecord]:
    return [one.record for one in best(model, logits, top)]


def further_predictions(model: Model, logits: Floats) -> list[ClassRecord]:
    """After the best few, all that a baseline needs in order to notice a change."""
    count = len(logits) if model.head.kind == "regression" else 0
    if (probabilities := model.head.probabilities(logits)) is not None:
        count = int((probabilities > FAINT).sum()) + 1  # the last bounds the rest
    return predictions_record(model, logits, min(count, MOST_STORED))[TOP:] if count > TOP else []


def predict_record(session: Session, photo: Photo, top: int, notices: list[str]) -> PredictRecord:
    (logits,) = session.probe.logits([photo.pixels])
    return {"predictions": predictions_record(session.model, logits, top), "notices": notices}


def predict(session: Session, images: Sequence[Found], top: int = TOP) -> Iterator[Record]:
    notices = session.announce()

    def work(image: Found) -> Outcome:
        return Outcome([predict_record(session, session.read(image.path), top, notices)])

    return session.each_image("predict", images, work)
