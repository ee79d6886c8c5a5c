"""What a method is given: one image in one network, and the target to explain."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from cnnviz_cli.explain.methods import SCORECAM_CHANNELS
from cnnviz_cli.images.geometry import Box, Placement, enlarge
from cnnviz_cli.models.description import LayerInfo
from cnnviz_cli.models.targets import Target
from cnnviz_cli.runtime.probe import Pass, Probe
from cnnviz_cli.support.arrays import Floats, Size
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
        self.size = Size(pixels.shape[1], pixels.shape[0])
        self.forward = forward or probe.forward(pixels, layers)
        self._last_gradients: tuple[object, list[Floats]] | None = None
        # Maps that were made with a batch, by their method, target and branch.
        self.targets: Sequence[Target] = ()  # those that the batch chose
        self.cams: dict[tuple[str, Target, int], Cam] = {}
        self._shared_logits: dict[object, Floats] = {}
        self.shared: dict[str, Any] = {}  # what a method keeps for all of the image's targets

    def gradients(self, target: Target, per_cell: bool = False) -> list[Floats]:
        """The target's gradient at each layer. Those that were asked for last are kept."""
        if not self._last_gradients or self._last_gradients[0] != (target, per_cell):
            found = self.probe.layer_gradients(self.forward, target, per_cell)
            self._last_gradients = (target, per_cell), found
        return self._last_gradients[1]

    def logits_of(self, variants: Iterable[Floats], shared_as: object = None) -> Floats:
        """Of altered copies of the image. A named set is run once, whichever target asks."""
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

    def on_input(self, cells: Floats, placement: Placement) -> Floats:
        return enlarge(cells, placement.inside(Placement.over(Box.around(self.size))), self.size)


@dataclass(frozen=True)
class Question:
    subject: Subject
    target: Target
    scorecam_channels: int = SCORECAM_CHANNELS
    integrate_from: IntegrateFrom = "blur"
    branch: int = 0  # which of the subject's layers is meant below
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
        """The gradient, or at least its part along each cell's own values."""
        if "cell gradient" not in self.subject.probe.model.description.calls:
            return self.gradient
        return self.subject.gradients(self.target, True)[self.branch].astype(np.float64)
