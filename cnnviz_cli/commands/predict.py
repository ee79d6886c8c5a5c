"""`cnnviz predict`: the model's answer for each picture."""

from collections.abc import Sequence

import numpy as np

from cnnviz_cli.images.fit import Photo
from cnnviz_cli.models.layers import cam_layers
from cnnviz_cli.models.model import Model
from cnnviz_cli.models.predictions import best
from cnnviz_cli.options.looking import PredictOptions
from cnnviz_cli.running.runner import Batch, Input, PictureCommand
from cnnviz_cli.running.session import Session
from cnnviz_cli.runtime.jobs import OpenPass
from cnnviz_cli.store.records import ClassRecord, Record
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.tasks.task import TOP


class Predictor(PictureCommand[Record]):
    """Makes one record of each picture, and no files."""

    name, takes_videos = "predict", True
    options: PredictOptions

    def __init__(self, session: Session, options: PredictOptions) -> None:
        super().__init__(session, options)
        self._notices = session.announce()

    @property
    def batch(self) -> Batch:
        return self._logits

    def compute(self, image: Input, batched: Floats | None = None) -> Record:
        probe, raw = self.session.probe, batched
        if raw is None:
            raw = probe.forward(image.photo.pixels, cam_layers(probe.model, None)).raw
        photo = image.photo
        answer = probe.task.fields(raw, photo, self.options.top)
        return {**answer, **photo.fields(), "notices": [*self._notices, *photo.notices]}

    def records(self, computed: Record) -> Sequence[Record]:
        return [computed]

    def _logits(self, pairs: list[tuple["Predictor", Photo]]) -> list[Floats | None]:
        """Returns each photo's logits, or None where they are not finite."""

        def use(rows: range, opened: OpenPass) -> list[Floats | None]:
            return [logits if np.isfinite(logits).all() else None for logits in opened.logits]

        return self.session.probe.in_batches([photo.levels for _, photo in pairs], [], use)


def predictions_record(model: Model, logits: Floats, top: int = TOP) -> list[ClassRecord]:
    """Returns the likeliest classes as records store them."""
    return [prediction.record for prediction in best(model, logits, top)]
