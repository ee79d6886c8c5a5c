"""Turns what a Python caller passes, as images and as their classes, into lists for the runner."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cnnviz_cli.images.arrays import as_array, as_batch, from_array, from_pillow
from cnnviz_cli.images.fit import Photo, fit_photo
from cnnviz_cli.options.values import as_list, class_names
from cnnviz_cli.running.runner import UNNAMED, Picture, blamed
from cnnviz_cli.running.session import Session, find_inputs
from cnnviz_cli.support.errors import CnnvizError, ImageError
from cnnviz_cli.support.text import counted


def gather(images: Any, session: Session) -> tuple[list[Picture], bool]:
    """Each of the images, and whether they were several rather than one. Files are not read yet."""
    if isinstance(images, str | os.PathLike):
        return [*find_inputs([os.fspath(images)])], os.path.isdir(images)
    if isinstance(images, list | tuple | Iterator):
        return [image for part in images for image in gather(part, session)[0]], True
    with blamed(UNNAMED.given):
        if isinstance(images, Image.Image):
            return [from_pillow(images, session.value_range)], False
        values = as_array(images if hasattr(images, "__array__") else None)
        if values.ndim == 1 and values.dtype.kind in "UO":  # a table's column of paths
            return gather(values.tolist(), session)
        return _from_values(values, session)


def _from_values(values: NDArray[Any], session: Session) -> tuple[list[Picture], bool]:
    model = session.model
    size, channels = model.description.input_size, model.description.channels
    shape = (size.height, size.width, channels)
    has_shape = values.size > 0 and shape in (values.shape, values.shape[1:])
    if values.dtype == np.uint8 and has_shape and not session.crops_or_transforms:
        batch = np.array(values, ndmin=4, order="C")  # a copy, since the caller may reuse theirs
        return [*map(Photo.of_levels, batch)], values.ndim == 4
    try:
        pictures, is_batch = from_array(values, session.value_range, channels == 1)
    except ImageError:
        if values.dtype.kind != "f" or values.ndim not in (2, 3, 4) or not values.size:
            raise
        # A data loader's batch has been through the whole pipeline, so it is not cropped again.
        batch, is_batch = as_batch(values, channels == 1)
        levels = model.normalization.undo(batch) if batch.shape[3] == channels else None
        if levels is None:
            raise
        undone, _ = from_array(levels, None, channels == 1)
        return [fit_photo(x, size, channels, "stretch", model.resampling) for x in undone], is_batch
    return [*pictures], is_batch


def classes_of_each(
    target: Any, count: int, is_several: bool, keyword: str = "target"
) -> list[tuple[str, ...]]:
    """The classes to explain in each image. An entry of `target` may itself be a list."""
    if target is None:
        return [()] * count
    if not is_several:
        return [class_names(target)]
    entries = [class_names(entry) for entry in as_list(target)]
    if len(entries) not in (1, count):
        raise CnnvizError(
            f"{keyword} has {len(entries)} classes for {counted(count, 'image')}. "
            "Give one class, or one for each image."
        )
    return entries if len(entries) == count else entries * count
