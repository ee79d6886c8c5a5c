"""A segmenter, which scores each class at every cell of a grid.

A class is explained by its mean logit over some cells, as in Vinogradova et al., 2020, "Towards
Interpretable Semantic Segmentation via Gradient-weighted Class Activation Mapping".
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from cnnviz_cli.images.geometry import Box
from cnnviz_cli.models.heads import Head
from cnnviz_cli.models.model import Model
from cnnviz_cli.models.predictions import prediction
from cnnviz_cli.models.targets import Target
from cnnviz_cli.support.arrays import Floats, Mask
from cnnviz_cli.support.errors import ImageError
from cnnviz_cli.tasks.task import Task, overlaps

if TYPE_CHECKING:
    from cnnviz_cli.tasks.evaluation import Evaluation

NO_SHARE = 1e-12  # keeps the logarithm finite


@dataclass(frozen=True)
class Cells:
    """Some cells of the grid, over which each class's logit is averaged."""

    mask: Mask
    notice: str | None = None
    box, is_blank = None, False

    def weights(self, class_weights: Floats) -> Floats:
        return np.moveaxis(np.multiply.outer(class_weights, self._shares), 1, -1).astype(np.float32)

    def scores(self, raw: Floats) -> Floats:
        return np.tensordot(np.moveaxis(raw, -1, 1), self._shares, self.mask.ndim).astype(
            np.float32
        )

    logits = scores

    @property
    def _shares(self) -> Floats:
        return np.asarray(self.mask / max(self.mask.sum(), 1))


class Segmentation(Task):
    """A class's probability is its share of the pixels."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.has_rivals = self.head.kind == "softmax"
        self.score_suffix = " of pixels" if self.head.has_probabilities else ""

    @staticmethod
    def fits(head: Head) -> bool:
        return len(head.grid) > 1

    @property
    def evaluation(self) -> type["Evaluation"]:
        from cnnviz_cli.tasks.masks.evaluation import MaskEvaluation

        return MaskEvaluation

    @property
    def notices(self) -> list[str]:
        if not self.head.has_probabilities:
            return []
        return [
            "This is a segmenter, so a class's probability is its share of the pixels that "
            "the model is shown."
        ]

    def logits(self, raw: Floats) -> Floats:
        """The logits whose probabilities are those shares. Bare values give their means."""
        if not self.head.has_probabilities:
            return self.focus(None, None).scores(raw)
        shares = self.head.predicted(raw).mean(axis=tuple(range(1, raw.ndim - 1)))
        rest = 1 if self.head.kind == "softmax" else 1 - shares + NO_SHARE
        odds: Floats = np.log((shares + NO_SHARE) / rest)
        if self.head.kind == "binary":
            odds[:, 0] = -odds[:, 1]
        return odds

    def focus(self, raw: Floats | None, target: Target | None) -> Cells:
        """The cells in the target's region, or else those that are predicted as its class."""
        if target and target.region:
            return Cells(self._cells_in(target.region))
        if raw is None or target is None or not self.head.has_probabilities:
            return Cells(np.ones(self.head.grid, bool))
        if (mask := self.head.predicted(raw)[..., target.index]).any():
            return Cells(mask)
        return Cells(
            mask,
            f"No pixel is predicted as {self.model.labels.names[target.index]}, so there is "
            "nothing to explain. --region shows what speaks for it in a part of the picture.",
        )

    def gives(self, logits: Floats, index: int) -> bool:
        """It is enough that some pixel has the class."""
        return bool(prediction(self.model, logits, index).probability) or super().gives(
            logits, index
        )

    def _cells_in(self, region: Box) -> Mask:
        """Those whose centres the region holds or, if it is too small for any, the nearest."""
        assert self.head.placement
        if not overlaps(region, self.head.placement.view):
            raise ImageError(
                "--region lies outside the part of the picture that the model segments."
            )
        points = self.head.placement.points(self.head.grid).T
        distance = np.maximum(region.starts - points, points - region.ends).clip(0).sum(axis=-1).T
        cells: Mask = distance <= distance.min() + 1e-6
        return cells
