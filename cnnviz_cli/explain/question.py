"""What a method is given: one image in one network, the target, and the branches to sum."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from cnnviz_cli.explain.methods import SCORECAM_CHANNELS
from cnnviz_cli.images.geometry import Box, Placement, enlarge
from cnnviz_cli.models.description import LayerInfo
from cnnviz_cli.models.targets import Target
from cnnviz_cli.runtime.probe import Pass, Probe
from cnnviz_cli.support.arrays import Floats, Size, blurred
from cnnviz_cli.support.choices import IntegrateFrom


class Cam(NamedTuple):
    """A class activation map, of one image or of each of a batch."""

    cells: Any
    cancels: Any = False  # whether the gradient sums to zero, so that the map is only rounding


class Subject:
    """An image's passes through the network, shared between targets and methods."""

    def __init__(
        self, probe: Probe, pixels: Floats, layers: Sequence[LayerInfo], forward: Pass | None = None
    ) -> None:
        self.probe = probe
        self.pixels, self.layers = pixels, layers
        self.size = Size.of(pixels)
        self.forward = forward or probe.forward(pixels, layers)
        self._last_gradients: tuple[object, list[Floats]] | None = None
        self.targets: Sequence[Target] = ()  # set if a batch chose them
        # The maps that a batch has made, by their method, target and branch.
        self.cams: dict[tuple[str, Target, int], Cam] = {}
        self._shared_logits: dict[object, Floats] = {}
        self.shared: dict[str, Any] = {}  # what a method keeps for all of the image's targets

    def gradients(self, target: Target, per_cell: bool = False) -> list[Floats]:
        """Returns the target's gradient at each layer. The latest result is cached."""
        if not self._last_gradients or self._last_gradients[0] != (target, per_cell):
            found = self.probe.layer_gradients(self.forward, target, per_cell)
            self._last_gradients = (target, per_cell), found
        return self._last_gradients[1]

    def logits_of(self, variants: Iterable[Floats], shared_as: object = None) -> Floats:
        """Returns the logits of altered copies. Those with a `shared_as` key are run only once."""
        if shared_as is None or shared_as not in self._shared_logits:
            self._shared_logits[shared_as] = self.probe.logits(variants, self.layers)
        return self._shared_logits[shared_as]

    def over(self, target: Target) -> "Subject":
        """The same image, with logits for the part of the output that the target is about."""
        raw = self.forward.raw
        focus = None if self.probe.focus else self.probe.task.focus(raw, target)
        if focus is None:
            return self
        forward = replace(self.forward, logits=focus.scores(raw[None])[0])
        focused = Subject(self.probe.focused(focus), self.pixels, self.layers, forward)
        focused.shared = self.shared
        return focused

    def blurred(self, values: Floats, share: float) -> Floats:
        """Blurs values on the model's input, by this share of its longest side."""
        return blurred(values, share * max(self.size), len(self.size))

    def on_input(self, cells: Floats, placement: Placement) -> Floats:
        """Enlarges a map to a value for each pixel of the model's input."""
        return enlarge(cells, placement.inside(Placement.over(Box.around(self.size))), self.size)


@dataclass(frozen=True)
class Question:
    """What to explain: an image in a network, a target, and the methods' options."""

    subject: Subject
    target: Target
    scorecam_channels: int = SCORECAM_CHANNELS
    integrate_from: IntegrateFrom = "blur"
    branch: int = 0  # which of the subject's layers the properties below are about
    notices: list[str] = field(default_factory=list)  # what a method has to say about its map

    def __post_init__(self) -> None:
        object.__setattr__(self, "subject", self.subject.over(self.target))

    @property
    def placement(self) -> Placement:
        placement = self.subject.forward.layers[self.branch].placement
        assert placement
        return placement

    @property
    def activation(self) -> Floats:
        # Doubles, since products of small gradients underflow in singles.
        return self.subject.forward.maps[self.branch].astype(np.float64)

    @property
    def gradient(self) -> Floats:
        return self.subject.gradients(self.target)[self.branch].astype(np.float64)

    @property
    def cell_gradient(self) -> Floats:
        """The gradient or, from some runtimes, only its component along each cell's values."""
        if "cell gradient" not in self.subject.probe.model.description.calls:
            return self.gradient
        return self.subject.gradients(self.target, True)[self.branch].astype(np.float64)


def summed(method: Callable[[Question], Floats], question: Question) -> tuple[Floats, Placement]:
    """Runs a method at each branch's layer, and returns the sum with its placement.

    Maps on different grids are first enlarged to one grid, as fine as the finest of them.
    """
    branches = [replace(question, branch=n) for n in range(len(question.subject.forward.layers))]
    maps, placements = list(map(method, branches)), [branch.placement for branch in branches]
    if len({(cells.shape, place) for cells, place in zip(maps, placements, strict=True)}) == 1:
        return np.sum(maps, axis=0), placements[0]
    view = Box.union(placement.view for placement in placements)
    sizes = [place.cell_size(cells.shape) for cells, place in zip(maps, placements, strict=True)]
    finest = np.maximum(np.min(sizes, axis=0), 1 / np.array(question.subject.size))
    grid = Size(*(math.ceil(side - 0.01) for side in view.sides / finest))
    to_view = np.linalg.inv(Placement.over(view).matrix)
    on_grid = Placement.of_matrix(Placement.over(Box.around(grid)).matrix @ to_view)
    total = np.zeros(grid[::-1])
    for cells, placement, size in zip(maps, placements, sizes, strict=True):
        # A coarse cell's evidence is spread over all that it covers.
        largest = np.abs(cells).max() or 1  # keeps float32 in range while enlarging
        total += enlarge(cells / largest, placement.inside(on_grid), grid) * (largest / size.prod())
    return total, Placement.over(view)
