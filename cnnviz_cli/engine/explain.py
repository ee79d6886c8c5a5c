"""From a method's raw evidence to a heatmap."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pkgutil import resolve_name

import numpy as np

from cnnviz_cli.engine.branches import summed
from cnnviz_cli.engine.methods import METHODS, Need
from cnnviz_cli.engine.question import Question
from cnnviz_cli.images.geometry import Placement, averaged, enlarge, peak, within
from cnnviz_cli.models.description import LayerInfo
from cnnviz_cli.models.layers import is_bypassed, joined_name, stops_short
from cnnviz_cli.models.model import Model
from cnnviz_cli.support.arrays import Floats, Size
from cnnviz_cli.support.errors import CnnvizError, require_choice

# Positive values this far below the map's negative ones are rounding, not evidence.
ROUNDING = 1e-6
# A few extreme pixels would push the rest of a pixel-level map to the bottom of the scale.
PIXEL_CEILING_PERCENTILE = 99.5
LARGEST_SUMMARY = 32
LACKS: dict[Need, str] = {
    "map": "feature map with a place on the picture",
    "relu": "ReLU",
    "channel gradient": "gradients",
    "cell gradient": "gradients",
    "layer gradient": "gradient for each cell of this layer",
    "pixel gradient": "gradients at the pixels",
    "attention": "attention among all of a picture's tokens",
}


@dataclass(frozen=True)
class Heatmap:
    """In its methods, `seen` is where the model's input lies on a picture of `size`."""

    values: Floats  # 0–1
    placement: Placement = Placement()  # noqa: RUF009 - in fractions of the model's input
    is_fine: bool = False  # a value per pixel
    notices: tuple[str, ...] = ()
    strength: float = 1  # the method's own value where the map is 1

    @property
    def empty(self) -> bool:
        return not self.values.any()

    @cached_property
    def summary(self) -> Floats:
        """At most 32 cells a side, with the same placement."""
        size = within(Size(*self.values.shape[::-1]), LARGEST_SUMMARY)
        return normalised(averaged(self.values, size))

    def on(self, size: Size, seen: Placement) -> Floats:
        return enlarge(self.values, self.placement.inside(seen), size)

    def peak(self, size: Size, seen: Placement) -> tuple[int, int] | None:
        cells = self.summary if self.is_fine else self.values
        return None if self.empty else peak(cells, self.placement.inside(seen), size)

    def transform(self, seen: Placement) -> Floats:
        """From the summary's (column, row, 1) to the picture, whose first pixel is at (0, 0)."""
        centres: Floats = self.placement.inside(seen).centres(self.summary.shape) - [0, 0, 0.5]
        return centres


def usable_methods(model: Model, layers: Sequence[LayerInfo]) -> list[str]:
    """In the table's order."""
    return [name for name in METHODS if not _lack(model, layers, name)]


def default_method(
    model: Model, layers: Sequence[LayerInfo], layer_chosen: bool = False, fall_back: bool = True
) -> str:
    """The most faithful of the quick methods; see docs/methods.md.

    Where Grad-CAM cannot run, a command with no --method falls back on the first that can.
    """
    usable = usable_methods(model, layers)
    if "rollout" in usable and not layer_chosen:
        return "rollout"
    if "hirescam" in usable and model.head.keeps_places:
        return "hirescam"
    return usable[0] if fall_back else "gradcam"


def check_method(model: Model, layers: Sequence[LayerInfo], name: str) -> None:
    if lack := _lack(model, layers, require_choice("--method", name, METHODS)):
        raise CnnvizError(
            f"{model.name} has no {lack}, which --method {name} needs. "
            f"These work: {', '.join(usable_methods(model, layers))}."
        )


def _lack(model: Model, layers: Sequence[LayerInfo], method: str) -> str | None:
    has = {*model.description.calls, *["map"] * bool(layers), *["relu"] * model.head.has_relu}
    has |= {"attention"} if model.head.attending else set()
    if "layer gradient" in has or ("channel gradient" in has and all(t.averaged for t in layers)):
        has |= {"channel gradient", "cell gradient", "layer gradient"}
    return next((LACKS.get(need, need) for need in METHODS[method].needs if need not in has), None)


def explain(question: Question, method: str | None = None) -> Heatmap:
    model, layers = question.subject.probe.model, question.subject.forward.layers
    method = method or default_method(model, layers)
    check_method(model, layers, method)
    question, cells = replace(question, notices=[]), METHODS[method].cells
    function = resolve_name(f"cnnviz_cli.engine.{METHODS[method].function}")
    evidence, placement = (
        summed(function, question) if cells == "layer" else (function(question), Placement())
    )
    if cells == "tokens" and model.head.attending:
        placement = model.description.layer(model.head.attending).placement or placement
    values = normalised(evidence)
    strength = float(evidence.max()) if values.any() else 0
    if cells == "pixels" and (ceiling := np.percentile(values, PIXEL_CEILING_PERCENTILE)):
        values, strength = np.minimum(values / ceiling, 1), strength * float(ceiling)
    if (focus := question.subject.probe.focus) and focus.notice:
        question.notices.append(focus.notice)
    if "map" in METHODS[method].needs:
        question.notices.extend(_layer_notices(model, layers))
    return Heatmap(values, placement, cells == "pixels", tuple(question.notices), strength)


def _layer_notices(model: Model, layers: Sequence[LayerInfo]) -> Iterator[str]:
    if is_bypassed(model, layers):
        yield (
            f"The picture also reaches the head around {joined_name(layers)}, and the map leaves "
            "that evidence out. --method occlusion takes it in."
        )
    if stops_short(model, layers):
        yield (
            f"The layers after {joined_name(layers)} mix or shuffle places, so the map is from "
            "before them. Check it with --method occlusion."
        )


def normalised(evidence: Floats) -> Floats:
    """Clipped at zero and divided by its maximum; all zero where nothing is positive."""
    highest = evidence.max()
    if highest <= ROUNDING * np.abs(evidence).max():
        return np.zeros(evidence.shape, np.float32)
    values: Floats = (np.maximum(evidence, 0) / highest).astype(np.float32)
    return values
