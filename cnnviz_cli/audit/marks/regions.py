"""Growing, splitting and smoothing regions of a picture."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy  # which loads each part when it is first used
from PIL import Image

from cnnviz_cli.images.geometry import Box, within
from cnnviz_cli.support.arrays import Bytes, Floats, Mask, Size

Spectra = np.typing.NDArray[np.complexfloating]

SEARCH_SIDE = 96
SAME_COLOUR = 18  # in grey levels; JPEG and resizing change a colour by less
SHARP = 0.55  # the least drop in the share of agreeing copies across a mark's edge
CONTRAST = 15  # in grey levels; a background with less contrast is plain


def as_bytes(pixels: Floats | Bytes) -> Bytes:
    return np.clip(np.rint(pixels), 0, 255).astype(np.uint8)


def search_size(pixels: Bytes) -> Size:
    return within(Size(pixels.shape[1], pixels.shape[0]), SEARCH_SIDE)


def shrunk(pixels: Bytes) -> Floats:
    """Return the picture in RGB, at the size at which pictures are compared."""
    picture = Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels[..., :3])
    small = picture.resize(search_size(pixels).plane, Image.Resampling.BILINEAR)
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

    @cached_property
    def spectra(self) -> list[Spectra]:
        return list(map(spectra_of, self.small))


def spectra_of(pictures: Floats) -> Spectra:
    """For each picture, the Fourier transforms of each colour and of the sum of their squares."""
    planes = np.concatenate([pictures, (pictures**2).sum(3, keepdims=True)], 3)
    return np.fft.rfft2(np.ascontiguousarray(np.moveaxis(planes, 3, 1)))


def patch_distances(
    spectra: Spectra, shape: tuple[int, ...], colours: Floats, mask: Mask
) -> Floats:
    """For each picture and each place of a patch's corner: the mean squared gap under its mask."""
    weights = mask / np.float32(max(mask.sum(), 1))
    # Σ w (p − c)², expanded into correlations.
    kernel = np.dstack([-2 * colours * weights[..., None], weights])
    waves = np.fft.rfft2(np.moveaxis(kernel, 2, 0), shape).conj()
    sums = np.fft.irfft2(np.einsum("nchw,chw->nhw", spectra, waves), shape)
    sums += (weights * (colours**2).sum(2)).sum()
    rows, columns = np.subtract(shape, mask.shape) + 1
    return np.asarray(sums[:, :rows, :columns] / 3)


@dataclass(frozen=True)
class Suspect:
    """A possible mark: its region in each held-out picture that shows it, by picture index."""

    regions: dict[int, Mask]  # at the size of the search
    recurs: bool  # True if the regions hold the same pixels, False if only their position is shared


def alike(pixels: Floats, colours: Floats) -> Floats:
    """Return colour similarity: 1 if equal, 0.5 at a distance of SAME_COLOUR, and 0 far apart."""
    gap = pixels - colours
    distance = np.einsum("...c,...c", gap, gap) / (3 * SAME_COLOUR**2)
    closeness: Floats = 1 / (1 + distance * distance)
    return closeness


def ends_sharply(agreement: Floats, core: Mask) -> bool:
    """Whether agreement drops sharply at the region's edge. For sky or petals it fades slowly."""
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


NEIGHBOURS = np.ones((3, 3), bool)


def box_mean(values: Floats, radius: int) -> Floats:
    """The mean over a square window in the first two axes, ignoring what is outside the array."""
    side = 2 * radius + 1
    means = scipy.ndimage.uniform_filter(
        values.astype(np.float32), side, mode="constant", axes=(0, 1)
    )
    inside = scipy.ndimage.uniform_filter(
        np.ones(values.shape[:2], np.float32), side, mode="constant"
    )
    return np.asarray(means / inside.reshape(inside.shape + (1,) * (values.ndim - 2)))


def dilated(mask: Mask, radius: int) -> Mask:
    return np.asarray(scipy.ndimage.maximum_filter(mask, 2 * radius + 1, mode="constant"))


def closed(mask: Mask, radius: int) -> Mask:
    """The mask with gaps of up to twice the radius filled."""
    padded = np.pad(mask, radius)
    return ~dilated(~dilated(padded, radius), radius)[radius:-radius, radius:-radius]


def connected(mask: Mask, start: Mask) -> Mask:
    """The parts of `mask` that overlap `start`."""
    labels, _ = scipy.ndimage.label(mask, NEIGHBOURS)
    return np.isin(labels, labels[start & mask])


def parts(mask: Mask, strength: Floats) -> Iterator[Mask]:
    """The connected parts, in the order of their strongest pixels."""
    labels, count = scipy.ndimage.label(mask, NEIGHBOURS)
    if count:
        strongest = np.asarray(scipy.ndimage.maximum(strength, labels, range(1, count + 1)))
        yield from (labels == number + 1 for number in np.argsort(-strongest, kind="stable"))


def bounds(mask: Mask) -> Box:
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    return Box(int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1)


def span(mask: Mask) -> Floats:
    """The mask's height and width, as shares of the picture's."""
    box = bounds(mask)
    return np.asarray(np.divide([box.height, box.width], mask.shape))


def filled(mask: Mask) -> Mask:
    """The smallest rectangle that covers the mask."""
    left, top, right, bottom = map(int, bounds(mask))
    box = np.zeros_like(mask)
    box[top:bottom, left:right] = True
    return box


def depth(mask: Mask) -> float:
    """The mean distance from the nearest edge, as a share of the side: 0.5 at the centre."""
    down, across = ((np.arange(length) + 0.5) / length for length in mask.shape)
    from_edge = np.minimum.outer(np.minimum(down, 1 - down), np.minimum(across, 1 - across))
    return float(from_edge[mask].mean())


def inpainted(pixels: Floats, hole: Mask) -> Floats:
    """The picture with the hole filled smoothly from what surrounds it."""
    result, missing, radius = pixels.astype(np.float32), hole.copy(), 2
    known = np.dstack([pixels, np.ones(hole.shape)]).astype(np.float32) * ~hole[..., None]
    while missing.any() and radius < 2 * max(hole.shape):
        near = box_mean(known, radius)
        reached = missing & (near[..., -1] > 0.05)
        result[reached] = near[reached, :-1] / near[reached, -1:]
        missing &= ~reached
        radius *= 2
    result[hole] = box_mean(result, 2)[hole]
    return result
