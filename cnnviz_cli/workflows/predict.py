"""`cnnviz predict`."""

from collections.abc import Iterator, Sequence

from cnnviz_cli.images.find import Found
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.models.layers import cam_layers
from cnnviz_cli.models.model import Model
from cnnviz_cli.models.predictions import best
from cnnviz_cli.output.records import ClassRecord
from cnnviz_cli.output.stored import Record
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.tasks.task import TOP
from cnnviz_cli.workflows.session import Outcome, Session


def predictions_record(model: Model, logits: Floats, top: int = TOP) -> list[ClassRecord]:
    return [said.record for said in best(model, logits, top)]


def predict_record(session: Session, photo: Photo, top: int, notices: list[str]) -> Record:
    forward = session.probe.forward(photo.pixels, cam_layers(session.model, None))
    return {**session.probe.task.fields(forward.raw, photo, top), "notices": notices}


def predict(session: Session, images: Sequence[Found], top: int = TOP) -> Iterator[Record]:
    notices = session.announce()

    def work(image: Found) -> Outcome:
        return Outcome([predict_record(session, session.read(image.path), top, notices)])

    return session.each_image("predict", images, work)
