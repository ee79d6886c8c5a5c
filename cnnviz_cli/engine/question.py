"""What a method is given: one image in one network, and the class to explain."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from cnnviz_cli.engine.methods import SCORECAM_CHANNELS
from cnnviz_cli.images.geometry import Box, enlarge
from cnnviz_cli.runtime.probe import LARGEST_BATCH, Probe
from cnnviz_cli.support.arrays import Floats, Size


class Subject:
    """An image's passes through the network, shared between classes and methods."""

    def __init__(
        self, probe: Probe, pixels: Floats, layer: str, scorecam_channels: int = SCORECAM_CHANNELS
    ) -> None:
        self.probe = probe
        self.pixels = pixels
        self.layer = layer
        self.scorecam_channels = scorecam_channels
        self.size = Size(pixels.shape[1], pixels.shape[0])
        self.through = probe.through(pixels, layer)
        # Not a cached_property: before Python 3.12 all threads would queue on its one lock.
        self.gradient = lru_cache(maxsize=1)(self.through.gradient)
        self.doubts: list[str] = []  # what a method wants the user to know about its map
        self._shared_logits: dict[str, Floats] = {}

    def logits_of(self, variants: Iterable[Floats], shared_as: str | None = None) -> Floats:
        """Of altered copies of the image. A named set is run once, whichever class asks."""
        if shared_as in self._shared_logits:
            return self._shared_logits[shared_as]
        waiting, parts = iter(variants), []
        while batch := list(itertools.islice(waiting, LARGEST_BATCH)):
            parts.append(self.probe.logits(np.stack(batch)))
        logits = np.concatenate(parts)
        if shared_as:
            self._shared_logits[shared_as] = logits
        return logits

    def on_input(self, cells: Floats) -> Floats:
        """A map of the layer, at the size of the input."""
        view = self.probe.model.description.stem.view
        return enlarge(cells, Box.around(self.size).part(view), self.size)


@dataclass(frozen=True)
class Question:
    subject: Subject
    index: int

    @property
    def activation(self) -> Floats:
        # Doubles, since products of small gradients underflow in singles.
        return self.subject.through.activation.astype(np.float64)

    @property
    def gradient(self) -> Floats:
        return self.subject.gradient(self.index).astype(np.float64)
