"""What tracing a network tells about it, as frozen data that the cache keeps as JSON."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from cnnviz_cli.support.arrays import Floats, Size

# "group" is a nested model; "layout" only pads, crops or rearranges.
Role = Literal["convolution", "pooling", "group", "layout", "other"]
HeadKind = Literal["softmax", "binary", "multilabel", "regression"]


@dataclass(frozen=True)
class Layer:
    name: str
    type: str
    shape: tuple[int, ...]  # one image's output, channels last
    role: Role
    heads: tuple[str, ...] = ()  # those that depend on this layer
    mirrored: bool = False  # it works on a flipped or turned copy of the picture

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
class Head:
    """One output of the network, taken before any softmax or sigmoid."""

    name: str
    kind: HeadKind
    units: int
    default_layer: str | None = None
    bypassed: bool = False  # some evidence reaches the head around the default layer
    has_relu: bool = False
    assumed: bool = False  # neither an activation nor a saved loss confirms the kind

    @property
    def class_count(self) -> int:
        return 2 if self.kind == "binary" else self.units

    def logits(self, units: Floats) -> Floats:
        """A logit per class: a lone sigmoid unit speaks for class 1, its negation for class 0."""
        return np.concatenate([-units, units], axis=-1) if self.kind == "binary" else units

    def direction(self, index: int) -> Floats:
        """The weights on the head's units that give one class's logit."""
        if self.kind == "binary":
            return np.array([1 if index else -1], np.float32)
        return np.eye(1, self.units, index, np.float32).ravel()

    def probabilities(self, logits: Floats) -> Floats | None:
        if self.kind == "regression":
            return None
        exact = logits.astype(np.float64)
        if self.kind == "softmax":
            total = np.logaddexp.reduce(exact, axis=-1, keepdims=True)
        else:
            total = np.logaddexp(0, exact)
        probabilities: Floats = np.exp(exact - total)
        return probabilities


@dataclass(frozen=True)
class Stem:
    """What the network does to its input before the first layer with a kernel."""

    scales_pixels: bool = False  # it brings 0–255 into a working range
    gain: float = 1.0
    offset: float = 0.0
    # Left, top, right and bottom as fractions of the input: less after a crop, more after padding.
    view: tuple[float, float, float, float] = (0, 0, 1, 1)


@dataclass(frozen=True)
class Description:
    input_size: Size
    channels: int
    weight_bytes: int
    stem: Stem
    layers: tuple[Layer, ...]
    heads: tuple[Head, ...]

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Description":
        def frozen(fields: dict[str, Any]) -> dict[str, Any]:
            return {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}

        return cls(
            Size(*data["input_size"]),
            data["channels"],
            data["weight_bytes"],
            Stem(**frozen(data["stem"])),
            tuple(Layer(**frozen(layer)) for layer in data["layers"]),
            tuple(Head(**head) for head in data["heads"]),
        )
