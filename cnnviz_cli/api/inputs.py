"""Turns what a Python caller passes, as images and as their classes, into lists for the runner."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cnnviz_cli.images.arrays import as_array, as_batch, flats_of, from_array, from_pillow
from cnnviz_cli.images.fit import Photo, fit_photo
from cnnviz_cli.options.values import as_list, class_names
from cnnviz_cli.running.runner import UNNAMED, Picture, blamed
from cnnviz_cli.running.session import Session
from cnnviz_cli.support.errors import CnnvizError, ImageError
from cnnviz_cli.support.text import counted


def gather(images: Any, session: Session) -> tuple[list[Picture], bool]:
    """Each of the images, and whether they were several rather than one. Files are not read yet."""
    if isinstance(images, str | os.PathLike):
        found = session.find([os.fspath(images)])
        # A folder of slices or frames is one sample.
        is_one = session.takes == "stacks" and found[0].path == Path(images)
        return [*found], os.path.isdir(images) and not is_one
    if isinstance(images, list | tuple | Iterator):
        return [image for part in images for image in gather(part, session)[0]], True
    with blamed(UNNAMED.given):
        if isinstance(images, Image.Image):
            return [from_pillow(images, session.value_range)], False
        if hasattr(images, "dataobj") and session.takes == "stacks":
            from cnnviz_cli.images.nifti import from_nibabel

            return [session.reader.of_volume(from_nibabel(images))], False
        values = as_array(images if hasattr(images, "__array__") else None)
        if values.ndim == 1 and values.dtype.kind in "UO":  # a table's column of paths
            return gather(values.tolist(), session)
        return _from_values(values, session)


def _from_values(values: NDArray[Any], session: Session) -> tuple[list[Picture], bool]:
    model = session.model
    size, channels = model.description.input_size, model.description.channels
    if session.takes != "photos":
        return _stacks_or_bands(values, session)
    shape = (size.height, size.width, channels)
    has_shape = values.size > 0 and shape in (values.shape, values.shape[1:])
    if values.dtype == np.uint8 and has_shape and not session.crops_or_transforms:
        batch = np.array(values, ndmin=4, order="C")  # a copy, since the caller may reuse theirs
        return [*map(Photo.of_levels, batch)], values.ndim == 4
    try:
        batch, is_batch = as_batch(values, channels == 1)
        pictures = flats_of(batch, session.value_range, has_alpha=True)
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


def _stacks_or_bands(values: NDArray[Any], session: Session) -> tuple[list[Picture], bool]:
    """A batch has an axis of channels. A copy is made, since the caller may reuse their array."""
    from cnnviz_cli.images.array_files import Stored, require_numbers

    require_numbers(values.shape[1:] if values.ndim > 4 else values.shape, values.dtype)
    is_batch = values.ndim == session.model.description.rank + 2
    batch = np.array(values if is_batch else values[None])
    return [session.reader.of_array(Stored(sample)) for sample in batch], is_batch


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
