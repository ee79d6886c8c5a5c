"""Describing a thumbnail by a few patches, which survive shifts, turns, crops and changes of light.

A patch lies where the determinant of the Hessian peaks, as in SURF (Bay et al., 2006). It is turned
to face its brighter side, as in ORB (Rublee et al., 2011).
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from cnnviz_cli.store.scores import THUMBNAIL_SIDE
from cnnviz_cli.support.arrays import Bytes, Floats


@cache
def gaussian(side: int, sigma: float, order: int = 0, step: int = 1) -> Floats:
    """Return a matrix that filters a line of pixels with a Gaussian or a derivative of one.

    Args:
        side: The length of the line.
        sigma: The Gaussian's deviation, in the line's pixels.
        order: 0 to blur, and 1 or 2 for that derivative.
        step: Each this many results are averaged into one.
    """
    from scipy.ndimage import gaussian_filter1d

    matrix = gaussian_filter1d(np.eye(side), sigma, 0, order, mode="nearest", truncate=5)
    matrix[np.abs(matrix) < 1e-9] = 0  # tiny products would be slow denormals
    return np.asarray(matrix.reshape(-1, step, side).mean(1), np.float32)


def filtered(pictures: Floats, down: Floats, across: Floats) -> Floats:
    """Apply one matrix of `gaussian` to each picture's columns, and another to its rows."""
    count, height, width = pictures.shape
    rows = (pictures.reshape(-1, width) @ across.T).reshape(count, height, len(across))
    return down @ rows


def blurred(pictures: Floats, sigma: float, step: int = 1) -> Floats:
    """Blur square pictures, and shrink them by `step`."""
    matrix = gaussian(pictures.shape[1], sigma, 0, step)
    return filtered(pictures, matrix, matrix)


def sampled(pictures: Floats, x: Floats, y: Floats) -> Floats:
    """Interpolate square pictures bilinearly. Points outside get the value at the edge.

    Args:
        pictures: Count × side × side.
        x: Count × points, in pixels from the centre of the first column.
        y: The same, from the centre of the first row.
    """
    count, side, _ = pictures.shape
    x, y = x.clip(0, side - 1.001), y.clip(0, side - 1.001)
    left, top = np.floor(x), np.floor(y)
    x -= left
    y -= top
    index = (top * side + left).astype(np.intp)
    index += np.arange(count)[:, None] * side * side
    flat = pictures.ravel()
    upper, lower = flat.take(index), flat[side:].take(index)
    upper += x * (flat[1:].take(index) - upper)
    lower += x * (flat[side + 1 :].take(index) - lower)
    return np.asarray(upper + y * (lower - upper))


SIDE = THUMBNAIL_SIDE  # of a thumbnail. Lengths here are in its pixels
STEP = 2  # the filters' results are this much smaller
BLOB_SIGMA, FACING_SIGMA, PATCH_BLUR, PATCH_SPACING = 2.8, 5.0, 1.5, 3.2

_rows, _columns = np.mgrid[-4:5, -4:5]
_in_disc = np.hypot(_rows, _columns) <= 4.2
PATCH_X, PATCH_Y = _columns[_in_disc].astype(np.float32), _rows[_in_disc].astype(np.float32)
# The order of a patch's points in its mirror image.
MIRRORED = np.lexsort((_columns[_in_disc], -_rows[_in_disc]))


@dataclass(frozen=True)
class Keypoints:
    """The same number of patches from each of several thumbnails.

    Attributes:
        patches: Thumbnails × keypoints × points, with mean 0 and length 1, or all 0 if blank.
        frames: Thumbnails × keypoints × 4: the patch's centre as x and y, then its own x axis.
    """

    patches: Floats
    frames: Floats


def find_keypoints(thumbnails: Bytes, count: int, scale: float = 1.0) -> Keypoints:
    """Find the strongest keypoints of each thumbnail.

    Args:
        thumbnails: A stack of grey pictures, `SIDE` pixels square.
        count: How many keypoints to take from each.
        scale: The size of the patches, to match a copy that is enlarged by this factor.
    """
    pictures = thumbnails.astype(np.float32)
    x, y = _blobs(pictures, count, BLOB_SIGMA * scale)
    smooth, slope = (gaussian(SIDE, FACING_SIGMA * scale, order, STEP) for order in (0, 1))
    facing = np.arctan2(
        sampled(filtered(pictures, slope, smooth), x, y),
        sampled(filtered(pictures, smooth, slope), x, y),
    )
    cos, sin = scale * np.cos(facing), scale * np.sin(facing)
    reach = PATCH_SPACING / STEP
    patch_x = x[..., None] + reach * (cos[..., None] * PATCH_X - sin[..., None] * PATCH_Y)
    patch_y = y[..., None] + reach * (sin[..., None] * PATCH_X + cos[..., None] * PATCH_Y)
    patches = sampled(
        blurred(pictures, PATCH_BLUR * scale, STEP),
        patch_x.reshape(len(x), -1),
        patch_y.reshape(len(x), -1),
    ).reshape(patch_x.shape)
    patches -= patches.mean(2, keepdims=True)
    lengths = np.linalg.norm(patches, axis=2, keepdims=True)
    patches *= (lengths > 1) / np.maximum(lengths, 1)
    centres = (STEP * value + (STEP - 1) / 2 for value in (x, y))
    return Keypoints(patches, np.stack([*centres, cos, sin], 2))


def _blobs(pictures: Floats, count: int, sigma: float) -> tuple[Floats, Floats]:
    """Return the x and y of the strongest blobs and saddles, in cells of the smaller grid."""
    smooth, slope, curve = (gaussian(SIDE, sigma, order, STEP) for order in range(3))
    strength = filtered(pictures, smooth, curve) * filtered(pictures, curve, smooth)
    strength = np.abs(strength - filtered(pictures, slope, slope) ** 2)
    across = np.maximum(np.maximum(strength[:, :, :-2], strength[:, :, 2:]), strength[:, :, 1:-1])
    around = np.maximum(np.maximum(across[:, :-2], across[:, 2:]), across[:, 1:-1])
    inner, cells = strength[:, 1:-1, 1:-1], SIDE // STEP - 2
    # The middle of a picture is the likeliest part to be in its copy too.
    window = np.sin(np.linspace(0, np.pi, cells, dtype=np.float32)) ** 4
    peaks = ((inner >= around) * inner * np.outer(window, window)).reshape(len(pictures), -1)
    rows, columns = np.divmod(np.argpartition(-peaks, count, 1)[:, :count], cells)
    picture, rows, columns = np.arange(len(pictures))[:, None], rows + 1, columns + 1

    def offset(down: int, right: int) -> Floats:
        """How far the top of a parabola through three cells is from the middle one."""
        before, here, after = (
            strength[picture, rows + n * down, columns + n * right] for n in (-1, 0, 1)
        )
        bend = np.maximum(2 * here - before - after, 1e-12)
        return np.asarray(((after - before) / (2 * bend)).clip(-0.5, 0.5))

    return columns.astype(np.float32) + offset(0, 1), rows.astype(np.float32) + offset(1, 0)
