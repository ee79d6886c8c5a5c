"""Chooses and runs an explanation method, and makes and compares heatmaps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pkgutil import resolve_name

import numpy as np

from cnnviz_cli.explain.methods import METHODS, Need
from cnnviz_cli.explain.question import Question, summed
from cnnviz_cli.images.geometry import Box, Placement, averaged, enlarge, peak, within
from cnnviz_cli.models.description import LayerInfo
from cnnviz_cli.models.layers import is_bypassed, joined_name, stops_short
from cnnviz_cli.models.model import Model
from cnnviz_cli.support.arrays import Floats, Size
from cnnviz_cli.support.errors import CnnvizError, require_choice
from cnnviz_cli.tasks.table import task_of

# Positive values this far below the map's negative ones are rounding, not evidence.
ROUNDING = 1e-6
# A few extreme pixels would push the rest of a pixel-level map to the bottom of the scale.
PIXEL_CEILING_PERCENTILE = 99.5
LARGEST_SUMMARY = {2: 32, 3: 16}  # cells a side, by rank
PEAK_CELLS = 32  # a side, to which a fine map is averaged to find its peak
LACKS: dict[Need, str] = {
    "map": "feature map with a place on the picture",
    "plane": "single picture as its input",
    "relu": "ReLU",
    "boxes": "boxes",
    "channel gradient": "gradients",
    "cell gradient": "gradients",
    "box gradient": "gradients",
    "layer gradient": "gradient for each cell of this layer",
    "pixel gradient": "gradients at the pixels",
    "held gradient": "backward pass in PyTorch",
    "attention": "attention among all of a picture's tokens",
}


@dataclass(frozen=True)
class Heatmap:
    """A map from 0 to 1, and where it lies on the model's input.

    In its methods, `size` is a picture's size and `seen` is where the input lies on that picture.
    """

    values: Floats  # 0–1
    placement: Placement = Placement()  # noqa: RUF009 - in fractions of the model's input
    is_fine: bool = False  # a value per pixel
    notices: tuple[str, ...] = ()
    strength: float = 1  # the method's own value where the map is 1
    box: Box | None = None  # the detection that it explains, in fractions of the input

    @classmethod
    def blank(cls, rank: int = 2) -> "Heatmap":
        return cls(np.zeros([1] * rank, np.float32), Placement.whole(rank))

    @property
    def empty(self) -> bool:
        return not self.values.any()

    @cached_property
    def summary(self) -> Floats:
        """The map as records store it: averaged down to at most 32 cells a side, or 16 in 3-D."""
        return self._averaged(LARGEST_SUMMARY[self.values.ndim])

    def _averaged(self, longest: int) -> Floats:
        return normalised(averaged(self.values, within(Size(*self.values.shape[::-1]), longest)))

    def on(self, size: Size, seen: Placement) -> Floats:
        """Enlarges the map to a value for each pixel of the picture."""
        return enlarge(self.values, self.placement.inside(seen), size)

    def drawn(self, size: Size, seen: Placement) -> Floats:
        """As `on`, but for pictures: the heat fades across a wide margin outside the cells."""
        return enlarge(self.values, self.placement.inside(seen), size, fade=True)

    def peak(self, size: Size, seen: Placement) -> tuple[int, ...] | None:
        """Returns the x, y and any z of the hottest point, or None for an empty map."""
        cells = self._averaged(PEAK_CELLS) if self.is_fine else self.values
        return None if self.empty else peak(cells, self.placement.inside(seen), size)

    def frame_weights(self, count: int) -> Floats:
        """The share of the heat in each of the `count` frames of a clip model's input."""
        size = Size(*self.values.shape[:0:-1], count)
        heat = self.on(size, Placement.over(Box.around(size))).sum(axis=(1, 2))
        return np.asarray(heat / (heat.sum() or 1))

    def transform(self, seen: Placement) -> Floats:
        """Returns the 2×3 matrix from the summary's (column, row, 1) to the picture's pixels."""
        centres = self.placement.inside(seen).centres(self.summary.shape)
        centres[:, -1] -= 0.5
        return centres


def usable_methods(model: Model, layers: Sequence[LayerInfo]) -> list[str]:
    """Lists the methods that can run on this model at these layers, in the table's order."""
    return [name for name in METHODS if not _lack(model, layers, name)]


def default_method(
    model: Model, layers: Sequence[LayerInfo], layer_chosen: bool = False, fall_back: bool = True
) -> str:
    """Returns the most faithful of the quick methods. docs/methods.md has the measurements.

    Args:
        model: The model to explain.
        layers: The layers to explain it at.
        layer_chosen: Whether the user named them, which rules out the methods that read none.
        fall_back: Whether to take the first method that can run, where Grad-CAM cannot.
    """
    usable = usable_methods(model, layers)
    if own := [name for name in task_of(model).own_methods if name in usable]:
        return own[0]
    if not layer_chosen and (whole := whole_method(model, layers)):
        return whole
    if "hirescam" in usable and model.head.keeps_places:
        return "hirescam"
    return usable[0] if fall_back else "gradcam"


def whole_method(model: Model, layers: Sequence[LayerInfo]) -> str | None:
    """The default method, if it is one that reads no layer."""
    description, names = model.description, ["libra-refined", "libra", "rollout"]
    if description.rank == 3:
        # A volume's last map is too coarse to place a lesion. A clip model takes colour, or frames.
        is_of_clips = description.reads_frames or description.channels == 3
        names += [] if layers and (is_of_clips or model.head.grid) else ["smoothgrad"]
    return next((name for name in names if not _lack(model, layers, name)), None)


def check_method(model: Model, layers: Sequence[LayerInfo], name: str) -> None:
    """Raises an error that lists the usable methods, if this one is unknown or cannot run."""
    if lack := _lack(model, layers, require_choice("--method", name, METHODS)):
        raise CnnvizError(
            f"{model.name} has no {lack}, which --method {name} needs. "
            f"These work: {', '.join(usable_methods(model, layers))}."
        )


def _lack(model: Model, layers: Sequence[LayerInfo], method: str) -> str | None:
    """Names the first thing that the method needs and the model lacks, or returns None."""
    features: dict[str, object] = {
        "map": layers,
        "relu": model.head.has_relu,
        "attention": model.head.attending,
    }
    features["plane"] = model.description.rank == 2
    has = {*model.description.calls, *(need for need, present in features.items() if present)}
    task = task_of(model)
    has = has - task.withholds | task.provides
    if "layer gradient" in has or ("channel gradient" in has and all(t.averaged for t in layers)):
        has |= {"channel gradient", "cell gradient", "box gradient", "layer gradient"}
    return next((LACKS.get(need, need) for need in METHODS[method].needs if need not in has), None)


def explain(question: Question, method: str | None = None) -> Heatmap:
    """Computes the heatmap that answers a question, with the default method if none is given."""
    model, layers = question.subject.probe.model, question.subject.forward.layers
    method = method or default_method(model, layers)
    check_method(model, layers, method)
    question, cells = replace(question, notices=[]), METHODS[method].cells
    focus, rank = question.subject.probe.focus, model.description.rank
    if focus and focus.is_blank:
        return replace(Heatmap.blank(rank), notices=(focus.notice or "",), strength=0)
    function = resolve_name(f"cnnviz_cli.explain.{METHODS[method].function}")
    evidence, placement = (
        summed(function, question)
        if cells == "layer"
        else (function(question), Placement.whole(rank))
    )
    if cells == "tokens" and model.head.attending:
        placement = model.description.layer(model.head.attending).placement or placement
    values = normalised(evidence)
    strength = float(evidence.max()) if values.any() else 0
    if cells == "pixels" and (ceiling := np.percentile(values, PIXEL_CEILING_PERCENTILE)):
        values, strength = np.minimum(values / ceiling, 1), strength * float(ceiling)
    if focus and focus.notice:
        question.notices.append(focus.notice)
    if "map" in METHODS[method].needs:
        question.notices.extend(_layer_notices(model, layers))
    notices, box = tuple(question.notices), focus.box if focus else None
    return Heatmap(values, placement, cells == "pixels", notices, strength, box)


def _layer_notices(model: Model, layers: Sequence[LayerInfo]) -> Iterator[str]:
    """Yields a warning for each way in which a map at these layers may miss evidence."""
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
    """Clips a map at zero and divides it by its maximum. With nothing positive it is all zero."""
    highest = evidence.max()
    if highest <= ROUNDING * np.abs(evidence).max():
        return np.zeros(evidence.shape, np.float32)
    values: Floats = (np.maximum(evidence, 0) / highest).astype(np.float32)
    return values


MEASURING_SIDE = 512


def focus(heatmap: Heatmap, mask: Floats, size: Size, seen: Placement) -> float:
    """Returns the share of a map's heat that falls on a mask.

    Args:
        heatmap: The map.
        mask: Values from 0 to 1 that cover the whole picture.
        size: The picture's size.
        seen: Where the model's input lies on the picture.
    """
    small = within(size, MEASURING_SIDE)
    heat = heatmap.on(small, seen.rescaled(size, small))
    return float((heat * averaged(mask, small)).sum() / (heat.sum() or 1))


def shift(before: Floats, after: Floats) -> float:
    """Returns the share of the heat, from 0 to 1, that must move to turn one map into the other."""
    if not before.any() or not after.any():
        return float(before.any() != after.any())
    return float(np.abs(before / before.sum() - after / after.sum()).sum() / 2)
