"""Telling a picture's subject from its background, where that can be done by colour alone."""

import numpy as np
from PIL import Image
from scipy import ndimage

from cnnviz_cli.engine.audit import regions
from cnnviz_cli.images.geometry import within
from cnnviz_cli.support.arrays import Size

SIDE = 96
PLAIN_MARGIN = 40  # levels in 255 by which a subject differs from a plain margin


def trimmed(picture: Image.Image) -> Image.Image:
    """Crop away a plain margin around the largest thing in the picture, as in a scan."""
    size = Size(*picture.size)
    small = within(size, SIDE)
    grey = np.asarray(picture.resize(small, Image.Resampling.BOX).convert("L"), np.float32)
    margin = np.median(np.concatenate([grey[0], grey[-1], grey[:, 0], grey[:, -1]]))
    differs = ndimage.binary_opening(np.abs(grey - margin) > PLAIN_MARGIN)
    labels, count = ndimage.label(differs)
    if not count:
        return picture
    largest = labels == np.bincount(labels.ravel())[1:].argmax() + 1
    return picture.crop(regions.bounds(largest).rescaled(small, size).pixels_within(size))
