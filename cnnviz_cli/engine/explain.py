"""From a method's raw evidence to a heatmap."""

from dataclasses import dataclass
from pkgutil import resolve_name

import numpy as np

from cnnviz_cli.engine.methods import METHODS
from cnnviz_cli.engine.question import Question
from cnnviz_cli.images.geometry import Box, averaged, enlarge, peak, within
from cnnviz_cli.models.model import Model
from cnnviz_cli.support.arrays import Floats, Size
from cnnviz_cli.support.errors import CnnvizError, require_choice

# Positive values this far below the map's negative ones are rounding, not evidence.
ROUNDING = 1e-6
# A few extreme pixels would push the rest of a pixel-level map to the bottom of the scale.
PIXEL_CEILING_PERCENTILE = 99.5
LARGEST_SUMMARY = 32


@dataclass(frozen=True)
class Heatmap:
    values: Floats  # 0–1
    view: tuple[float, float, float, float] = (0, 0, 1, 1)  # the part of the input that it covers
    is_fine: bool = False  # a value per pixel

    @property
    def empty(self) -> bool:
        return not self.values.any()

    @property
    def summary(self) -> Floats:
        """At most 32 cells a side."""
        size = within(Size(*self.values.shape[::-1]), LARGEST_SUMMARY)
        return normalised(averaged(self.values, size))

    def on(self, size: Size, seen: Box) -> Floats:
        """Enlarged onto a picture, of which the model was shown `seen`."""
        return enlarge(self.values, seen.part(self.view), size)

    def peak(self, size: Size, seen: Box) -> tuple[int, int] | None:
        cells = self.summary if self.is_fine else self.values
        return None if self.empty else peak(cells, seen.part(self.view), size)


def check_method(model: Model, name: str) -> None:
    if METHODS[require_choice("--method", name, METHODS)].needs_relu and not model.head.has_relu:
        raise CnnvizError(
            f"--method {name} changes how ReLUs pass gradients, and {model.name} has no ReLU. "
            "integrated-gradients gives a pixel-level map on any model."
        )


def explain(question: Question, method: str = "gradcam") -> Heatmap:
    model = question.subject.probe.model
    check_method(model, method)
    cells = METHODS[method].cells
    values = normalised(resolve_name(f"cnnviz_cli.engine.{METHODS[method].function}")(question))
    if cells == "layer":
        return Heatmap(values, model.description.stem.view)
    if cells == "pixels" and (ceiling := np.percentile(values, PIXEL_CEILING_PERCENTILE)):
        values = np.minimum(values / ceiling, 1)
    return Heatmap(values, is_fine=cells == "pixels")


def normalised(evidence: Floats) -> Floats:
    """Clipped at zero and divided by its maximum; all zero where nothing is positive."""
    highest = evidence.max()
    if highest <= ROUNDING * np.abs(evidence).max():
        return np.zeros(evidence.shape, np.float32)
    values: Floats = (np.maximum(evidence, 0) / highest).astype(np.float32)
    return values
