"""Turns logits into named classes with probabilities."""

from dataclasses import dataclass
from typing import NotRequired, TypedDict

import numpy as np

from cnnviz_cli.images.geometry import Box
from cnnviz_cli.models.model import Model
from cnnviz_cli.support.arrays import Floats


class ClassRecord(TypedDict):
    """A class as it appears in a record."""

    index: int
    label: str
    probability: float | None
    logit: float
    box: NotRequired[list[float]]


@dataclass(frozen=True)
class Prediction:
    """A class, with the model's score for it."""

    index: int
    label: str
    probability: float | None  # None for a head of values
    logit: float
    box: Box | None = None  # a detection's, in pixels of the upright picture

    @classmethod
    def of_record(cls, record: ClassRecord) -> "Prediction":
        box = Box(*record["box"]) if "box" in record else None
        return cls(record["index"], record["label"], record["probability"], record["logit"], box)

    def __repr__(self) -> str:
        return f"Prediction({', '.join(f'{key}={value!r}' for key, value in self.record.items())})"

    @property
    def record(self) -> ClassRecord:
        record = ClassRecord(
            index=self.index, label=self.label, probability=self.probability, logit=self.logit
        )
        return record | {"box": list(self.box)} if self.box else record


def prediction(model: Model, logits: Floats, index: int) -> Prediction:
    """Returns one class's label and scores, rounded as records store them."""
    return _predictions(model, logits, [index])[0]


def best(model: Model, logits: Floats, count: int) -> list[Prediction]:
    """Returns the `count` classes with the highest logits, best first."""
    return _predictions(model, logits, top_indices(logits, count))


def top_indices(logits: Floats, count: int) -> list[int]:
    """Returns the indices of the `count` highest logits. Of equal ones, the earlier comes first."""
    # Sorting only the leaders is several times quicker for a thousand classes.
    last = min(count, len(logits)) - 1
    leaders = np.flatnonzero(~(-logits > np.partition(-logits, last)[last]))
    return list(leaders[np.argsort(-logits[leaders], kind="stable")][:count].tolist())


def _predictions(model: Model, logits: Floats, indices: list[int]) -> list[Prediction]:
    probabilities, names = model.head.probabilities(logits), model.labels.names
    if probabilities is not None and len(model.head.grid) == 2:
        probabilities = probabilities.round(9)  # a share of the pixels may be exactly 0
    return [
        Prediction(
            index,
            names[index],
            None if probabilities is None else float(f"{probabilities[index]:.6g}"),
            float(f"{logits[index]:.7g}"),
        )
        for index in indices
    ]
