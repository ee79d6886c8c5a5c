"""From whatever a caller has as images to photos that remember where they came from."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cnnviz_cli.images.arrays import as_batch, from_array, from_pillow
from cnnviz_cli.images.find import Found
from cnnviz_cli.images.fit import Photo, fit_photo
from cnnviz_cli.options.values import as_list, class_names
from cnnviz_cli.running.session import Session, find_inputs
from cnnviz_cli.store.folder import path_id
from cnnviz_cli.store.publisher import Origin
from cnnviz_cli.support.digests import digest_of
from cnnviz_cli.support.errors import CnnvizError, ImageError
from cnnviz_cli.support.text import counted

UNNAMED = "image"
Gathered = Found | Image.Image | Photo  # a file, a picture, or one that is fitted already


@dataclass(frozen=True)
class Input:
    """A photo, and the file that it came from, if any."""

    image: Found
    photo: Photo
    path: Path | None  # absolute, as the caller may change folder before saving
    file_digest: str | None

    def origin(self, folder: Path) -> Origin:
        """A picture without a file is told from others by its pixels."""
        if self.path and self.file_digest:
            return Origin(self.image, path_id(self.path, folder), self.file_digest)
        digest = digest_of(self.photo.size, sha256(self.photo.picture.tobytes()).hexdigest())
        return Origin(self.image, digest, digest)

    @property
    def files(self) -> list[Found]:
        """What must not be written over."""
        return [Found(str(self.path), self.image.relative)] if self.path else []


def gather(images: Any, session: Session) -> tuple[list[Gathered], bool]:
    """Each of the images, and whether they were several rather than one. Files are not read yet."""
    if isinstance(images, str | os.PathLike):
        return [*find_inputs([os.fspath(images)])], os.path.isdir(images)
    if isinstance(images, list | tuple | Iterator):
        return [image for part in images for image in gather(part, session)[0]], True
    with blamed(UNNAMED):
        if isinstance(images, Image.Image):
            return [from_pillow(images, session.value_range)], False
        if hasattr(images, "detach"):  # PyTorch, whose bfloat16 NumPy lacks
            images = images.detach().cpu()
            images = images.float() if images.is_floating_point() else images
        values = np.asarray(images if hasattr(images, "__array__") else None)
        if values.ndim == 1 and values.dtype.kind in "UO":  # a table's column of paths
            return gather(values.tolist(), session)
        return _from_values(values, session)


def _from_values(values: NDArray[Any], session: Session) -> tuple[list[Gathered], bool]:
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


def photo(image: Gathered, session: Session) -> Photo:
    """The image as this session's model is shown it. It may have been gathered for another."""
    if isinstance(image, Found):
        return session.read(image.path)
    return session.fitted(image.picture if isinstance(image, Photo) else image)


def origin(image: Gathered, session: Session, folder: Path) -> Origin:
    """Which image this is, to results in the folder. A file is not decoded for that."""
    if isinstance(image, Found) and not image.error:
        with blamed(image.given):
            return Origin.of(image, folder)
    return read(image, session).origin(folder)


def read(image: Gathered, session: Session) -> Input:
    """The image as the model is shown it, together with where it came from."""
    if not isinstance(image, Found):
        fitted = image if isinstance(image, Photo) else session.fitted(image)
        return Input(Found(UNNAMED, UNNAMED), fitted, None, None)
    with blamed(image.given):
        if image.error:
            raise ImageError(image.error)
        digest = Origin.of(image, Path()).digest
        return Input(image, session.read(image.path), image.path.absolute(), digest)


@contextmanager
def blamed(name: str) -> Iterator[None]:
    """Put the image's name in front of any ImageError that is raised inside."""
    try:
        yield
    except ImageError as error:
        error.args = (f"{name}: {error}",)
        raise
