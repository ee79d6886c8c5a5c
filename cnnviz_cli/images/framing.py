"""Resizing a picture and then keeping its centre, as torchvision, timm and transformers do."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from PIL import Image

from cnnviz_cli.images.fit import Levels, Photo, level_type, with_channels
from cnnviz_cli.images.geometry import Box, Placement
from cnnviz_cli.images.resizing import RESIZERS
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.choices import Resampling
from cnnviz_cli.support.errors import ImageError

# How a picture is brought to `Framing.size`:
#   shortest  its shorter side becomes that long, and the other is rounded down, as in `Resize(256)`
#   cover     it keeps its proportions, and just covers that size
#   contain   it keeps its proportions, and just fits inside that size
#   corner    the same, with its sides rounded down, and in the top left corner, as in YOLOX
#   stretch   it becomes exactly that size
#   crop      it is not resized, only cropped
#   keep      it is neither resized nor cropped, so it must have the model's size already
# The last two are for detectors that take any size. `size` holds the shorter side and a limit on
# the longer, and the whole picture is fed. They round as transformers and torchvision do:
#   within, scaled
Rule = Literal[
    "shortest", "cover", "contain", "corner", "stretch", "crop", "keep", "within", "scaled"
]
MOST_RESIZED_PIXELS = 64_000_000
SHORTEST_SIDE = 16  # of an input that keeps its picture's proportions


@dataclass(frozen=True)
class Framing:
    """A resize, followed by a centre crop to the model's input size."""

    rule: Rule
    size: Size
    resampling: Resampling
    rounds_down: bool = False  # an odd margin; transformers does, and torchvision rounds to even
    fill: tuple[int, ...] = (0,)  # the colour around a picture that is smaller than the input
    multiple: int = 1  # the sides of a picture that keeps its shape are rounded down to this

    @classmethod
    def of_crop(cls, share: float, size: Size, resampling: Resampling) -> "Framing":
        """The framing of `--crop`: for 0.875 and 224, `Resize(256)` and then `CenterCrop(224)`."""
        larger = Size(round(size.width / share), round(size.height / share))
        return cls("shortest" if size.width == size.height else "cover", larger, resampling)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Framing":
        tuples: dict[str, Any] = {"size": Size(*data["size"]), "fill": tuple(data["fill"])}
        return cls(**data | tuples)

    @property
    def keeps_shape(self) -> bool:
        """Whether the model is shown the whole picture in its own proportions, with no padding."""
        return self.rule in ("within", "scaled")

    def crops(self, size: Size) -> bool:
        """Whether a model with this input size may be shown less than the whole picture."""
        if self.rule in ("stretch", "contain", "corner"):
            return self.size != size
        return self.rule != "keep" and not self.keeps_shape

    def resized(self, picture: Size) -> Size:
        """The size that a picture has before it is cropped."""
        if self.rule in ("crop", "keep"):
            return picture
        if self.rule == "stretch":
            return self.size
        if self.keeps_shape:
            return Size(*(side - side % self.multiple for side in self._bounded(picture)))
        if self.rule == "shortest":
            return Size(*(int(self.size.width * side / min(picture)) for side in picture))
        ratios = (picture.width / self.size.width, picture.height / self.size.height)
        ratio = min(ratios) if self.rule == "cover" else max(ratios)
        if self.rule == "corner":
            return Size(*(max(1, int(side / ratio + 1e-9)) for side in picture))
        return Size(*(max(1, round(side / ratio)) for side in picture))

    def apply(self, picture: Image.Image, size: Size, channels: int) -> Photo:
        """Frame a picture for a model whose input has this size and number of channels."""
        original = Size(*picture.size)
        resized = self.resized(original)
        if self.rule == "keep" and original != size:
            raise ImageError(
                f"it is {original}, and the model's config says not to resize pictures. Give their "
                f"size with --input-size, or resize them to {size} with --fit stretch."
            )
        if resized != original and resized.width * resized.height > MOST_RESIZED_PIXELS:
            raise ImageError(f"{original} is too long and thin to crop. Pass --fit stretch.")
        if self.keeps_shape:
            size = resized
            if min(size) < SHORTEST_SIDE:
                raise ImageError(f"{original} is too long and thin. Pass --fit pad.")
        resize = RESIZERS[self.resampling]
        values = resize(with_channels(picture, channels), Box.around(original), resized)
        left = self._margin(resized.width - size.width)
        top = self._margin(resized.height - size.height)
        kept = values[max(top, 0) :, max(left, 0) :][: size.height, : size.width]
        pixels: Levels = np.full((size.height, size.width, channels), self.fill, level_type(kept))
        pixels[max(-top, 0) :, max(-left, 0) :][: kept.shape[0], : kept.shape[1]] = kept
        box = Box(left, top, left + size.width, top + size.height)
        return Photo(picture, pixels, Placement.over(box.rescaled(resized, original)))

    def _bounded(self, picture: Size) -> Size:
        (shortest, longest), short, long = self.size, min(picture), max(picture)
        if self.rule == "scaled":
            scale = min(shortest / short, longest / long)
            return Size(*(int(side * scale) for side in picture))
        exact = longest * short / long if long / short * shortest > longest else shortest
        if round(exact) == short:
            return picture
        return Size(
            *(round(exact) if side == short else int(exact * long / short) for side in picture)
        )

    def _margin(self, excess: int) -> int:
        """Where the crop starts along one axis. It is negative where the picture is padded."""
        if self.rule == "corner":
            return 0
        return int(excess / 2) if self.rounds_down or excess < 0 else round(excess / 2)
