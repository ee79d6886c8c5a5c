"""What has been measured on a network, as frozen data that the cache keeps as JSON."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from cnnviz_cli.images.find import Takes
from cnnviz_cli.images.fit import Framing
from cnnviz_cli.images.geometry import Box, Placement
from cnnviz_cli.models.detectors import Detector
from cnnviz_cli.models.heads import Head
from cnnviz_cli.support.arrays import Floats, Size
from cnnviz_cli.support.choices import Resampling

# A group is a nested model, and a block adds to a transformer's tokens.
Role = Literal["convolution", "pooling", "block", "group", "other"]

# What a runtime may be able to do besides a forward pass.
# A channel gradient is the mean of the layer gradient over the cells. A cell gradient is the part
# of it along each cell's own values, which is all that HiResCAM needs. A box gradient is
# as much of it as ODAM needs, for one box of a detector. A held gradient is that of
# a transformer whose gates are held still.
Call = Literal[
    "channel gradient",
    "cell gradient",
    "box gradient",
    "layer gradient",
    "pixel gradient",
    "held gradient",
]


@dataclass(frozen=True)
class LayerInfo:
    """A layer's output. Whatever its layout, everything outside the runtime sees channels last."""

    name: str
    type: str
    shape: tuple[int, ...]  # for one image, channels last
    role: Role
    channel_axis: int = 3  # in the model's own batch of maps
    # In fractions of the input; None if its cells have no position.
    placement: Placement | None = None
    heads: tuple[str, ...] = ()  # the heads that depend on this layer
    cuts: tuple[str, ...] = ()  # the heads that the image reaches only through this layer
    averaged: bool = False  # known to reach the heads only as each channel's mean
    # If the grid is held as a row of tokens: how many other tokens come before it, and after.
    set_aside: tuple[int, int] | None = None
    batch_axis: int = 0  # PyTorch's attention layers put the tokens first unless told otherwise
    rank: int = 2  # the axes of the model's input, besides its channels
    is_folded: bool = False  # the model keeps its frames in the batch's axis, as 2-D layers need

    @property
    def is_map(self) -> bool:
        return len(self.shape) == self.rank + 1

    @property
    def grid(self) -> tuple[int, ...]:
        """A map's cells along each axis."""
        return self.shape[: self.rank]

    @property
    def fineness(self) -> int:
        """The shorter of a map's two longest sides. A clip or a scan may have few slices."""
        return sorted(self.grid)[-2]

    @property
    def is_spatial(self) -> bool:
        """Whether it can show where. One cell for each frame of a clip shows only when."""
        return self.is_map and sum(side > 1 for side in self.grid) >= self.rank - 1

    @property
    def channels(self) -> int:
        return self.shape[-1]

    @property
    def token_count(self) -> int | None:
        return self.set_aside and sum(self.set_aside) + math.prod(self.grid)

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether the layer's own output for one image of another size is still a map."""
        tokens = self.set_aside and shape[3 - self.channel_axis]
        return (shape[0] == 1 or self.is_folded) and 0 not in shape and tokens == self.token_count

    def maps(self, output: Any, library: Any = np) -> Any:
        """A batch of the layer's own outputs as maps. `library` has NumPy's names for its type."""
        last = self._arranged(output, library)
        if self.is_folded:
            return library.reshape(last, (-1, self.shape[0], *last.shape[1:]))
        return library.reshape(last[:, self._tokens], (-1, *self.shape)) if self.set_aside else last

    def holding(self, maps: Any, output: Any, library: Any = np) -> Any:
        """The reverse of `maps`. The tokens that are set aside stay as they are in `output`."""
        if self.is_folded:
            maps = library.reshape(maps, (-1, *self.shape[1:]))
        if self.set_aside:
            grid = self._tokens
            maps = library.reshape(maps, (-1, grid.stop - grid.start, self.channels))
            if any(self.set_aside):
                own = self._arranged(output, library)
                maps = library.concatenate([own[:, : grid.start], maps, own[:, grid.stop :]], 1)
        return library.moveaxis(maps, (0, -1), (self.batch_axis, self.channel_axis))

    def resized(self, old: Size, new: Size, grid: Sequence[int]) -> "LayerInfo":
        """The layer on an input of another size, where its cells keep their size in pixels."""
        if not self.placement:
            return replace(self, shape=(*grid, self.channels))
        (a, b, c, d, e, f), (x, y) = self.placement.affine, np.divide(old, new).tolist()
        down, across = np.divide(grid, self.grid).tolist()
        affine = (a * x * across, b * x * down, c * x, d * y * across, e * y * down, f * y)
        return replace(self, shape=(*grid, self.channels), placement=Placement(affine))

    def token_grid(self, old: Size, new: Size, count: int) -> tuple[int, int] | None:
        """The rows and columns of its `count` tokens on an input of another size, if any fit."""
        assert self.set_aside
        cells = np.divide(new[::-1], np.round(np.divide(old[::-1], self.grid)))
        for rows, columns in np.array([np.ceil(cells), np.floor(cells)], int).tolist():
            if rows * columns + sum(self.set_aside) == count:
                return rows, columns
        return None

    def grid_of(self, per_token: Floats) -> Floats:
        return per_token[self._tokens].reshape(self.grid)

    def _arranged(self, output: Any, library: Any) -> Any:
        return library.moveaxis(output, (self.batch_axis, self.channel_axis), (0, -1))

    @property
    def _tokens(self) -> slice:
        assert self.set_aside
        return slice(self.set_aside[0], self.set_aside[0] + math.prod(self.grid))


@dataclass(frozen=True)
class Stem:
    """What the network does to the pixels' values before the first layer with a kernel."""

    scales_pixels: bool = False  # it brings 0–255 into a working range
    gain: float = 1.0
    offset: float = 0.0
    # If it is made for more than 8 bits: the span of input values that it brings to a span of 1.
    deep_span: float | None = None

    @property
    def trial_white(self) -> float:
        """The input value that stands for white while the network is surveyed."""
        return 255 if self.scales_pixels else self.deep_span or 1


@dataclass(frozen=True)
class ModelConfig:
    """What the model's own config says."""

    labels: tuple[str, ...] = ()
    resampling: Resampling = "bilinear"
    # As in a Normalization; empty if it does not say.
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    bgr: bool = False
    framing: Framing | None = None  # its own resize and crop
    notices: tuple[str, ...] = ()  # what was assumed in reading the config
    stated: tuple[str, ...] = ()  # "size" and "scaling", where a checkpoint itself gives them
    output_doubt: str | None = None  # the reason, if the user must say what the scores are


@dataclass(frozen=True)
class Description:
    input_size: Size
    channels: int
    weight_bytes: int
    batches: bool  # whether images give the same outputs in a batch as alone
    stem: Stem
    layers: tuple[LayerInfo, ...]
    heads: tuple[Head, ...]
    calls: tuple[Call, ...] = ("layer gradient", "pixel gradient")
    config: ModelConfig = ModelConfig()
    unread_boxes: str | None = None  # why it has no head, if it seems to be a detector
    input_axis: int = 1  # of the channels, in the batch that a PyTorch model takes
    reads_frames: bool = False  # it takes a stack, and begins by convolving each frame alone

    @property
    def rank(self) -> int:
        """2 for a model of pictures, and 3 for one of volumes or clips."""
        return len(self.input_size)

    @property
    def takes(self) -> Takes:
        """Photos are grey or RGB, and pictures with any other number of channels are bands."""
        return "stacks" if self.rank == 3 else "photos" if self.channels in (1, 3) else "bands"

    @property
    def takes_any_size(self) -> bool:
        """Whether each picture keeps its proportions, so that the layers' shapes are examples."""
        return bool(self.config.framing and self.config.framing.keeps_shape)

    def layer(self, name: str) -> LayerInfo:
        return next(layer for layer in self.layers if layer.name == name)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Description":
        def frozen(fields: dict[str, Any]) -> dict[str, Any]:
            if place := fields.get("placement"):
                fields = {**fields, "placement": Placement(tuple(place[0]), Box(*place[1]))}
            if detector := fields.get("detector"):
                fields = {**fields, "detector": Detector.from_json(detector)}
            if framing := fields.get("framing"):
                fields = {**fields, "framing": Framing.from_json(framing)}
            return {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}

        parts: dict[str, Any] = {
            "input_size": Size(*data["input_size"]),
            "stem": Stem(**data["stem"]),
            "config": ModelConfig(**frozen(data["config"])),
            "layers": tuple(LayerInfo(**frozen(layer)) for layer in data["layers"]),
            "heads": tuple(Head(**frozen(head)) for head in data["heads"]),
        }
        return cls(**frozen(data) | parts)
