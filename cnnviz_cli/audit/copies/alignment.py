"""Confirming that two thumbnails show the same picture: align them, then compare their detail.

The alignment is affine, by inverse compositional Gauss-Newton (Baker and Matthews, 2004).
"""

from functools import cache

import numpy as np

from cnnviz_cli.audit.copies.keypoints import blurred, sampled
from cnnviz_cli.support.arrays import Bytes, Floats, Mask, parts

# The rounds at half size: the steps of each, and the correlation that a pair needs to go on.
COARSE_ROUNDS = ((3, 0.45), (3, 0.7))
COARSE_BLUR, COARSE_SIGMA, FINE_BLUR, FINE_SIGMA, FINE_STEPS = 1.2, 3.0, 0.5, 1.2, 2
LEAST_OVERLAP, MOST_ZOOM = 0.5, 1.7
IN_PLACE, MOST_IF_MOVED = 0.01, 0.8
MARGIN = 1.5  # pixels at a thumbnail's edge that are not compared
FLOOR = 0.02  # of a picture's mean energy. Weaker detail is not brought up to full contrast
NOISE = 1.0  # in grey levels. Fainter detail may be the work of compression
PAIRS_AT_ONCE = 64  # so that they stay in the processor's cache


def compare(firsts: Bytes, seconds: Bytes, warps: Floats) -> tuple[Floats, Floats]:
    """Return for each pair of thumbnails the correlation of their fine detail, and the evidence.

    The evidence is their mutual information in nats, −n / 2 × log(1 − correlation²), where n is
    about the number of independent values in the detail. Both are 0 if alignment fails.

    Args:
        firsts: A stack of thumbnails.
        seconds: One for each of those.
        warps: For each pair, a 3 × 3 matrix that takes a point of the first thumbnail roughly to
            its place in the second. Points run from -1 to 1 across a thumbnail.
    """
    correlation, evidence, agreement = np.zeros((3, len(firsts)), np.float32)
    rows, warps = np.arange(len(firsts)), warps.copy()
    for steps, least in COARSE_ROUNDS:
        for part in parts(rows, PAIRS_AT_ONCE):
            warps[part], agreement[part] = _coarse(firsts[part], seconds[part], warps[part], steps)
        rows = rows[(agreement[rows] >= least) & _is_mild(warps[rows])]
    for part in parts(rows, PAIRS_AT_ONCE // 2):
        correlation[part], evidence[part] = _fine(firsts[part], seconds[part], warps[part])
    return correlation, evidence


def _coarse(firsts: Bytes, seconds: Bytes, warps: Floats, steps: int) -> tuple[Floats, Floats]:
    """Return better warps, found at half size, and the correlations there."""
    first, second = (blurred(x.astype(np.float32), COARSE_BLUR, 2) for x in (firsts, seconds))
    change, agreement = _align(*_details(first, second, warps, COARSE_SIGMA), steps)
    return warps @ change, agreement


def _fine(firsts: Bytes, seconds: Bytes, warps: Floats) -> tuple[Floats, Floats]:
    """Return the correlation and the evidence of pairs that are almost aligned."""
    first, second = (blurred(stack.astype(np.float32), FINE_BLUR) for stack in (firsts, seconds))
    warps = warps @ _align(*_details(first, second, warps, FINE_SIGMA), FINE_STEPS)[0]
    ours, theirs, shared = _details(first, second, warps, FINE_SIGMA)
    overlap = shared.mean((1, 2)) * np.maximum(np.abs(np.linalg.det(warps)), 1)
    correlation = np.where(overlap >= LEAST_OVERLAP, _correlation(ours, theirs), 0)
    # Any two plain discs match after shifting and scaling, so a pair that had to be moved needs
    # more detail to count as a copy.
    is_in_place = np.abs(warps - warps.round()).max((1, 2)) < IN_PLACE
    counted = np.minimum(correlation, np.where(is_in_place, 0.9999, MOST_IF_MOVED))
    return correlation, -np.minimum(_amount(ours), _amount(theirs)) / 2 * np.log1p(-(counted**2))


def _details(
    first: Floats, second: Floats, warps: Floats, sigma: float
) -> tuple[Floats, Floats, Floats]:
    """Return the detail of both pictures in the first one's frame, and 1 where they overlap.

    Detail is what a blur takes away, with its contrast evened out so that no single outline
    outweighs the rest. Nothing outside the overlap counts, such as the corners of a turned copy.
    """
    warped, inside = _warped(second, warps, MARGIN)
    shared = (inside & _inner(first.shape[1], MARGIN)).reshape(first.shape).astype(np.float32)
    weight = shared / (blurred(shared, sigma) + 1e-6)
    details = []
    for pictures in (first * shared, warped.reshape(first.shape) * shared):
        detail = pictures - blurred(pictures, sigma) * weight
        energy = blurred(detail * detail, 2 * sigma)
        floor = np.maximum(FLOOR * energy.mean((1, 2), keepdims=True), NOISE**2)
        details.append(detail / np.sqrt(energy + floor))
    return details[0], details[1], shared


def _amount(detail: Floats) -> Floats:
    """Estimate how much detail there is, from the squared differences between neighbours."""
    down, across = np.diff(detail, axis=1), np.diff(detail, axis=2)
    return np.asarray((_dot(down, down) + _dot(across, across)) / 4)


def _align(first: Floats, second: Floats, shared: Floats, steps: int) -> tuple[Floats, Floats]:
    """Return the small warps that best lay `second` on `first`, and the correlations then."""
    count, side, _ = first.shape
    points, target = _points(side), first.reshape(count, -1)
    slopes = [slope * shared for slope in np.gradient(first, 2 / side, axis=(2, 1))]
    jacobian = np.concatenate([slope.reshape(count, 1, -1) * points for slope in slopes], 1)
    inverse = np.linalg.inv(jacobian @ jacobian.transpose(0, 2, 1) + np.eye(6, dtype=np.float32))
    identity = np.tile(np.eye(3, dtype=np.float32), (count, 1, 1))
    warps, warped, power = identity, second.reshape(count, -1), _dot(target, target)
    for _ in range(steps):
        # Dividing by the correlation lengthens the steps while it is low, as ECC does.
        gain = power / (np.maximum(_dot(warped, target), 0.3 * power) + 1e-6)
        change = inverse @ (jacobian @ (gain[:, None] * warped - target)[..., None])
        update = identity.copy()
        update[:, :2] += change.reshape(count, 2, 3).clip(-0.2, 0.2)
        warps = warps @ np.linalg.inv(update)
        warped = _warped(second, warps)[0]
    return warps, _correlation(target, warped)


def _warped(pictures: Floats, warps: Floats, margin: float = 0.5) -> tuple[Floats, Mask]:
    """Return the warped pictures, flattened, and which pixels fell inside the originals."""
    side = pictures.shape[1]
    x, y = (warps[:, axis] @ _points(side) for axis in (0, 1))
    inside = np.maximum(np.abs(x), np.abs(y)) <= 1 - 2 * margin / side
    return sampled(
        pictures, x * (side / 2) + (side - 1) / 2, y * (side / 2) + (side - 1) / 2
    ), inside


def _is_mild(warps: Floats) -> Mask:
    zooms = np.linalg.svd(warps[:, :2, :2], compute_uv=False)
    return np.asarray((zooms[:, 0] < MOST_ZOOM) & (zooms[:, 1] > 1 / MOST_ZOOM))


def _correlation(first: Floats, second: Floats) -> Floats:
    lengths = np.sqrt(_dot(first, first) * _dot(second, second))
    return np.asarray(_dot(first, second) / np.maximum(lengths, 1e-3))


def _dot(first: Floats, second: Floats) -> Floats:
    return np.asarray(np.vecdot(first.reshape(len(first), -1), second.reshape(len(first), -1)))


@cache
def _points(side: int) -> Floats:
    """The x, y and 1 of each pixel's centre, as three rows."""
    y, x = (np.mgrid[:side, :side].reshape(2, -1) + 0.5) * 2 / side - 1
    return np.array([x, y, np.ones_like(x)], np.float32)


def _inner(side: int, margin: float) -> Mask:
    return np.asarray(np.abs(_points(side)[:2]).max(0) <= 1 - 2 * margin / side)
