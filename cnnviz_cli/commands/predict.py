"""`cnnviz predict`."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from cnnviz_cli.images.find import Found
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.models.layers import cam_layers
from cnnviz_cli.models.model import Model
from cnnviz_cli.models.predictions import best
from cnnviz_cli.running.parallel import Waiting
from cnnviz_cli.running.session import Outcome, Session
from cnnviz_cli.runtime.jobs import OpenPass
from cnnviz_cli.store.records import ClassRecord, Record
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.tasks.task import TOP


def predictions_record(model: Model, logits: Floats, top: int = TOP) -> list[ClassRecord]:
    return [said.record for said in best(model, logits, top)]


def predict_record(
    session: Session, photo: Photo, top: int, notices: list[str], raw: Floats | None = None
) -> Record:
    """The record of one photo. The model is run unless a batch has given its `raw` output."""
    if raw is None:
        raw = session.probe.forward(photo.pixels, cam_layers(session.model, None)).raw
    return {**session.probe.task.fields(raw, photo, top), "notices": notices}


def batch_logits(session: Session, photos: list[Photo]) -> list[Floats | None]:
    """The logits of each photo, or None where they are not finite."""

    def use(rows: range, opened: OpenPass) -> list[Floats | None]:
        return [logits if np.isfinite(logits).all() else None for logits in opened.logits]

    return session.probe.in_batches([photo.levels for photo in photos], [], use)


def predict(session: Session, images: Sequence[Found], top: int = TOP) -> Iterator[Record]:
    """Yields a record for each image."""
    notices = session.announce()

    def work(image: Found) -> Waiting[Photo, Floats, Outcome]:
        photo = session.read(image.path)
        return Waiting(
            photo, lambda logits: Outcome([predict_record(session, photo, top, notices, logits)])
        )

    return session.each_image("predict", images, work, batch=partial(batch_logits, session))
