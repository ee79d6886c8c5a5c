"""From logits to named classes."""

from dataclasses import dataclass

import numpy as np

from cnnviz_cli.models.model import Model
from cnnviz_cli.support.arrays import Floats


@dataclass(frozen=True)
class Prediction:
    index: int
    label: str
    probability: float | None  # None for a regression output
    logit: float


def prediction(model: Model, logits: Floats, index: int) -> Prediction:
    probabilities = model.head.probabilities(logits)
    probability = None if probabilities is None else float(f"{probabilities[index]:.6g}")
    return Prediction(index, model.labels.names[index], probability, float(f"{logits[index]:.7g}"))


def best(model: Model, logits: Floats, count: int) -> list[Prediction]:
    return [prediction(model, logits, int(i)) for i in np.argsort(-logits, kind="stable")[:count]]
