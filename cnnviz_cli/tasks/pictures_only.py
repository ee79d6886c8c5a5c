"""Stands in for a model's results in an audit whose checks need no model."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np

from cnnviz_cli.datasets.dataset import Dataset, Problem
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.render.exhibits import Exhibit, Grid
from cnnviz_cli.store.records import Record
from cnnviz_cli.store.scores import PictureCache
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.tasks.evaluation import Evaluation, Measure, Mistake, Outputs, Remark

if TYPE_CHECKING:
    from cnnviz_cli.running.session import Session


class PicturesOnly(Evaluation):
    """Its outputs are empty, and no picture counts as right."""

    kind, truth_advice, sample_scale = "pictures", "class folders or --truth", 0
    measure = Measure("accuracy", "accuracy", ".1%")
    figure = None

    @classmethod
    def score(
        cls,
        session: "Session",
        dataset: Dataset,
        images: Sequence[InputFile],
        cache: PictureCache,
        reuse: bool = False,
    ) -> tuple[Self, list[Problem]]:
        done = cache.thumbnails(images)
        outputs = np.empty((len(done.images), 0))
        return cls(session, dataset, done.images, done.digests, outputs), done.problems

    @property
    def names(self) -> tuple[str, ...]:
        return self.dataset.labels.names if self.dataset.labels else ()

    def merits_of(self, outputs: Outputs, rows: Sequence[int]) -> Floats:
        return np.zeros(len(rows))

    def summary(self) -> Record:
        truths = (self.dataset.truths.get(image) for image in self.images)
        counts = Counter(int(i) for truth in truths for i in set(getattr(truth, "classes", ())))
        blank = {"recall": None, "precision": None}
        rows = [
            {"index": i, "label": x, "count": counts[i], **blank} for i, x in enumerate(self.names)
        ]
        return {"classes": rows}

    def remarks(self, record: Record) -> Iterator[Remark]:
        text = (
            "No model was loaded. For accuracies, choose a check of the model too, such as input."
        )
        yield Remark("note", "the model", text)

    def mistakes(self, most: int) -> list[Mistake]:
        return []

    def cells(self, row: int) -> dict[str, str | int]:
        return {}

    def tables(self, record: Record) -> list[Exhibit]:
        rows = [(row["label"], row["count"]) for row in record["classes"]]
        return [Grid("By class", ["Class", "Pictures"], rows)]
