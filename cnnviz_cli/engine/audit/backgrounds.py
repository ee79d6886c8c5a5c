"""Telling a picture's subject from its background, where that can be done by colour alone."""

import numpy as np
import scipy  # which loads each part when it is first used
from PIL import Image

from cnnviz_cli.engine.audit import regions
from cnnviz_cli.engine.audit.sample import shrunk
from cnnviz_cli.images.geometry import within
from cnnviz_cli.support.arrays import Bytes, Floats, Mask, Size

SIDE = 96
EDGE_SHARE = 1 / 32  # of each side, whose colours are the background's
SAME_COLOUR = 4  # a Mahalanobis distance
NOISE = 2.5  # levels in 255
PLAIN_EDGE = (6, 8, 60)  # deviations of the edge's colours: shade may vary, and hue hardly
PLAIN_MARGIN = 40  # levels in 255 by which a subject differs from a plain margin


def trimmed(picture: Image.Image) -> Image.Image:
    """Crop away a plain margin around the largest thing in the picture, as in a scan."""
    size = Size(*picture.size)
    small = within(size, SIDE)
    grey = np.asarray(picture.resize(small, Image.Resampling.BOX).convert("L"), np.float32)
    margin = np.median(np.concatenate([grey[0], grey[-1], grey[:, 0], grey[:, -1]]))
    differs = scipy.ndimage.binary_opening(np.abs(grey - margin) > PLAIN_MARGIN)
    labels, count = scipy.ndimage.label(differs)
    if not count:
        return picture
    largest = labels == np.bincount(labels.ravel())[1:].argmax() + 1
    return picture.crop(regions.bounds(largest).rescaled(small, size).pixels_within(size))


def subject_of(pixels: Bytes) -> Mask | None:
    """Return the subject of a studio picture or a scan, or None where that cannot be trusted.

    The background is whatever has the edge's colours and is joined to the edge. On an ordinary
    photo that would swallow the subject, so the edge must be plain, and the rest one thing.
    """
    small = scipy.ndimage.uniform_filter(shrunk(pixels), (3, 3, 1))
    rim = frame(small.shape[:2], EDGE_SHARE)
    colours = small[rim]
    typical = np.abs(colours - np.median(colours, axis=0)).sum(1)
    kept = typical <= np.quantile(typical, 0.75)
    for _ in range(3):  # a subject that touches the edge must not widen the edge's colours
        distance, covariance = _distance(small, colours[kept])
        kept = distance[rim] < SAME_COLOUR
    background = regions.connected(distance < SAME_COLOUR, rim)
    subject = scipy.ndimage.binary_fill_holes(
        regions.closed(scipy.ndimage.binary_opening(~background), 2)
    )
    labels, count = scipy.ndimage.label(subject)
    if not count:
        return None
    is_plain = kept.mean() > 0.8 and (np.sqrt(np.linalg.eigvalsh(covariance)) < PLAIN_EDGE).all()
    is_one_thing = np.bincount(labels.ravel())[1:].max() > 0.85 * subject.sum()
    is_distinct = np.median(distance[subject]) > 1.5 * SAME_COLOUR
    if not (is_plain and is_one_thing and is_distinct and subject.mean() > 0.05):
        return None
    if (subject := regions.dilated(subject, 1)).mean() > 0.9:
        return None
    size = pixels.shape[1], pixels.shape[0]
    return np.asarray(Image.fromarray(subject).resize(size, Image.Resampling.NEAREST))


def _distance(pixels: Floats, colours: Floats) -> tuple[Floats, Floats]:
    """Each pixel's Mahalanobis distance from a list of colours, and the colours' covariance."""
    covariance = np.cov(colours.T) + NOISE**2 * np.eye(colours.shape[1])
    whitening = np.linalg.cholesky(np.linalg.inv(covariance)).astype(np.float32)
    gaps = (pixels - colours.mean(0)) @ whitening
    return np.sqrt(np.einsum("...c,...c", gaps, gaps)), covariance


def opacity(pixels: Bytes, subject: Mask) -> Floats:
    """The subject from 0 to 1, without the rim of background that its coarse mask includes."""
    smooth = scipy.ndimage.uniform_filter(pixels.astype(np.float32), (3, 3, 1))
    differs = _distance(smooth, smooth[~subject][::7])[0] > SAME_COLOUR
    core = ~regions.dilated(~subject, max(1, 3 * max(subject.shape) // SIDE))
    return np.asarray(
        scipy.ndimage.uniform_filter((core | subject & differs).astype(np.float32), 3)
    )


def frame(shape: tuple[int, ...], share: float) -> Mask:
    """The outer `share` of each side."""
    down, across = (max(1, round(length * share)) for length in shape[:2])
    mask = np.ones(shape[:2], bool)
    mask[down:-down, across:-across] = False
    return mask


def without_subject(pixels: Bytes, subject: Mask) -> Bytes:
    """The background alone, mirrored inwards over the subject."""
    nearest = scipy.ndimage.distance_transform_edt(
        subject, return_distances=False, return_indices=True
    )
    last = np.reshape(subject.shape, (2, 1, 1)) - 1
    mirrored = last - np.abs(last - np.abs(2 * nearest - np.indices(subject.shape)))
    mirrored = mirrored.clip(0, last)
    rows, columns = np.where(subject[mirrored[0], mirrored[1]], nearest, mirrored)
    return np.asarray(pixels[rows, columns])
