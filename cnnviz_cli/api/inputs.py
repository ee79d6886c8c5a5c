"""From whatever a caller has as images to photos that remember where they came from."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cnnviz_cli.images.arrays import from_array, from_pillow
from cnnviz_cli.images.find import Found
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.options.values import as_list, class_names
from cnnviz_cli.output.folder import path_id
from cnnviz_cli.support.digests import digest_of
from cnnviz_cli.support.errors import CnnvizError, ImageError
from cnnviz_cli.support.text import counted
from cnnviz_cli.workflows.publisher import Origin
from cnnviz_cli.workflows.session import Session, find_inputs

UNNAMED = "image"


@dataclass(frozen=True)
class Input:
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


def gather(images: Any, session: Session) -> tuple[list[Found | Image.Image], bool]:
    """Files are not read yet. Also says whether this was several images rather than one."""
    if isinstance(images, str | os.PathLike):
        return [*find_inputs([os.fspath(images)])], os.path.isdir(images)
    if isinstance(images, list | tuple | Iterator):
        return [image for part in images for image in gather(part, session)[0]], True
    with blamed(UNNAMED):
        if isinstance(images, Image.Image):
            return [from_pillow(images, session.value_range)], False
        if hasattr(images, "detach"):  # PyTorch
            images = images.detach().cpu()
            images = (
                images.float() if images.is_floating_point() else images
            )  # NumPy lacks bfloat16
        values = np.asarray(images if hasattr(images, "__array__") else None)
        if values.ndim == 1 and values.dtype.kind in "UO":  # a table's column of paths
            return gather(values.tolist(), session)
        grey_model = session.model.description.channels == 1
        pictures, is_batch = from_array(values, session.value_range, grey_model)
    return [*pictures], is_batch


def gather_photos(
    images: Any, session: Session
) -> tuple[Sequence[Found | Image.Image | Photo], bool]:
    """As `gather`, but bytes that have the model's shape already are taken as they are."""
    description = session.model.description
    shape = (*description.input_size[::-1], description.channels)
    is_bytes = isinstance(images, np.ndarray) and images.dtype == np.uint8 and images.size > 0
    if not (is_bytes and shape in (images.shape, images.shape[1:]) and session.keeps_fitting):
        return gather(images, session)
    batch = np.array(images, ndmin=4, order="C")  # a copy, since the caller may reuse the array
    return list(map(Photo.of_levels, batch)), images.ndim == 4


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


def photo(image: Found | Image.Image, session: Session) -> Photo:
    return session.fitted(image) if isinstance(image, Image.Image) else session.read(image.path)


def read(image: Found | Image.Image | Photo, session: Session) -> Input:
    if isinstance(image, Photo):
        return Input(Found(UNNAMED, UNNAMED), image, None, None)
    if isinstance(image, Image.Image):
        return Input(Found(UNNAMED, UNNAMED), session.fitted(image), None, None)
    with blamed(image.given):
        if image.error:
            raise ImageError(image.error)
        digest = Origin.of(image, Path()).digest
        return Input(image, session.read(image.path), image.path.absolute(), digest)


@contextmanager
def blamed(name: str) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        error.args = (f"{name}: {error}",)
        raise
