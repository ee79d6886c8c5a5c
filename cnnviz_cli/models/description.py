"""What has been measured on a network, as frozen data that the cache keeps as JSON."""

from dataclasses import dataclass
from typing import Any, Literal

from cnnviz_cli.images.geometry import Box, Placement
from cnnviz_cli.models.heads import Head
from cnnviz_cli.support.arrays import Size

Role = Literal["convolution", "pooling", "group", "other"]  # a group is a nested model

# What a runtime may be able to do besides a forward pass.
# A channel gradient is the mean of the layer gradient over the cells.
Call = Literal["channel gradient", "layer gradient", "pixel gradient"]


@dataclass(frozen=True)
class Tap:
    """A layer's output. Whatever its layout, everything outside the runtime sees channels last."""

    name: str
    type: str
    shape: tuple[int, ...]  # for one image, channels last
    role: Role
    channel_axis: int = 3  # in the model's own batch of maps
    placement: Placement | None = None  # in fractions of the input; None if its cells have no place
    heads: tuple[str, ...] = ()  # those that depend on this layer
    cuts: tuple[str, ...] = ()  # those that the image reaches only through this layer
    averaged: bool = False  # known to reach the heads only as each channel's mean

    @property
    def is_map(self) -> bool:
        return len(self.shape) == 3

    @property
    def is_spatial(self) -> bool:
        return self.is_map and self.shape[:2] != (1, 1)

    @property
    def channels(self) -> int:
        return self.shape[-1]


@dataclass(frozen=True)
class Stem:
    """What the network does to the pixels' values before the first layer with a kernel."""

    scales_pixels: bool = False  # it brings 0–255 into a working range
    gain: float = 1.0
    offset: float = 0.0


@dataclass(frozen=True)
class Description:
    input_size: Size
    channels: int
    weight_bytes: int
    batches: bool  # several images at once give what each gives alone
    stem: Stem
    layers: tuple[Tap, ...]
    heads: tuple[Head, ...]
    calls: tuple[Call, ...] = ("layer gradient", "pixel gradient")

    def tap(self, name: str) -> Tap:
        return next(tap for tap in self.layers if tap.name == name)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Description":
        def frozen(fields: dict[str, Any]) -> dict[str, Any]:
            if place := fields.get("placement"):
                fields = {**fields, "placement": Placement(tuple(place[0]), Box(*place[1]))}
            return {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}

        parts: dict[str, Any] = {
            "input_size": Size(*data["input_size"]),
            "stem": Stem(**data["stem"]),
            "layers": tuple(Tap(**frozen(tap)) for tap in data["layers"]),
            "heads": tuple(Head(**frozen(head)) for head in data["heads"]),
        }
        return cls(**frozen(data) | parts)
