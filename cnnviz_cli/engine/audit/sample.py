"""The pictures that a search for shortcuts works on, and what it proposes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image

from cnnviz_cli.engine.audit.regions import box_mean, closed, dilated, filled
from cnnviz_cli.images.geometry import within
from cnnviz_cli.support.arrays import Bytes, Floats, Mask, Size

SEARCH_SIDE = 96
SAME_COLOUR = 18  # levels in 255, which JPEG and resizing stay within
SHARP = 0.55  # the fall in the share of copies that agree, from a mark to just beside it
CONTRAST = 15  # levels in 255: less is a plain background


def as_bytes(pixels: Floats | Bytes) -> Bytes:
    return np.clip(np.rint(pixels), 0, 255).astype(np.uint8)


def search_size(pixels: Bytes) -> Size:
    return within(Size(pixels.shape[1], pixels.shape[0]), SEARCH_SIDE)


def shrunk(pixels: Bytes) -> Floats:
    """In RGB, at the size at which pictures are compared."""
    picture = Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels[..., :3])
    small = picture.resize(search_size(pixels), Image.Resampling.BILINEAR)
    return np.asarray(small.convert("RGB"), np.float32)


@dataclass(frozen=True)
class ClassSample:
    """Pictures of one class and of the others, as the model is shown them."""

    members: Sequence[Bytes]
    others: Sequence[Bytes]

    @cached_property
    def small_members(self) -> Floats:
        return np.stack([shrunk(pixels) for pixels in self.members])

    @cached_property
    def small_others(self) -> Floats:
        return np.stack([shrunk(pixels) for pixels in self.others])

    @property
    def small(self) -> tuple[Floats, Floats]:
        return self.small_members, self.small_others


@dataclass(frozen=True)
class Suspect:
    """A region of each held-out member that shows it, by position in the sample."""

    regions: dict[int, Mask]  # at the size of the search
    recurs: bool  # they hold the same pixels; otherwise only the place is the same


def alike(pixels: Floats, colours: Floats) -> Floats:
    """From 1 for the same colour, through a half at SAME_COLOUR, to 0."""
    gap = pixels - colours
    distance = np.einsum("...c,...c", gap, gap) / (3 * SAME_COLOUR**2)
    closeness: Floats = 1 / (1 + distance * distance)
    return closeness


def ends_sharply(agreement: Floats, core: Mask) -> bool:
    """Sky and petals agree from picture to picture too, but they fade out. A mark ends."""
    whole = closed(core, 3)
    ring = dilated(whole, 4) & ~dilated(whole, 2)
    return bool(ring.any() and agreement[core].mean() - agreement[ring].mean() > SHARP)


def shows_more(copies: Sequence[tuple[Floats, Mask]]) -> bool:
    """Whether most pictures hold more than a plain or noisy background away from their region.

    If not, the region is their subject, however exactly it recurs.
    """
    return bool(np.mean([_is_busy(*copy) for copy in copies[:8]]) > 0.5)


def _is_busy(picture: Floats, region: Mask) -> bool:
    side = max(region.shape)
    away = ~dilated(filled(region), side // 7)[:-1, :-1]
    if not away.any():
        return True
    deviation = picture - np.median(picture[:-1, :-1][away], axis=0)
    here = deviation[:-1, :-1] * away[..., None]

    def product(other: Floats) -> Floats:
        return box_mean((here * other).mean(2), side // 20 + 1)

    shared = np.maximum(product(deviation[1:, :-1]), product(deviation[:-1, 1:]))
    return bool(((shared > CONTRAST**2) & (shared > 0.7 * product(here))).any())
