"""What `leaks` and `duplicates` share: a kept thumbnail of each picture, and the search."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from cnnviz_cli.checks.store import Computed, PictureCache
from cnnviz_cli.engine.copies.keypoints import SIDE
from cnnviz_cli.engine.copies.search import Match, find_copies
from cnnviz_cli.images.decode import decode, grey_thumbnail
from cnnviz_cli.images.find import Found
from cnnviz_cli.output.audit import pictures
from cnnviz_cli.output.audit.exhibits import Thumbnail
from cnnviz_cli.support.arrays import Bytes
from cnnviz_cli.support.digests import digest_of
from cnnviz_cli.support.errors import ImageError

EDITS = "resized, recompressed, flipped, turned, cropped or brightened"


def fingerprints(cache: PictureCache, images: Sequence[Found]) -> Computed:
    """Return a small grey thumbnail of each picture, from the cache where it has one."""
    value_range = cache.session.value_range
    name = f"fingerprints-1.{digest_of(value_range)[:8]}" if value_range else "fingerprints-1"

    def thumbnail(image: Found) -> Bytes:
        return np.asarray(grey_thumbnail(image.path, SIDE, value_range))

    return cache.compute(name, images, thumbnail, "fingerprinting")


def search(cache: PictureCache, queries: Bytes, library: Bytes | None = None) -> list[Match]:
    """Run `find_copies` on every core, with a progress bar."""

    def each(work: Callable[[Any], Any], items: Sequence[Any]) -> Iterable[Any]:
        return cache.session.map("finding copies", work, items, len(items))

    return find_copies(queries, library, each)


def figures(cache: PictureCache, captioned: Iterable[tuple[Found, str]]) -> list[Thumbnail]:
    """Return pictures for the page, each under its name and a remark."""
    made = []
    for image, remark in captioned:
        try:
            picture = decode(image.path, cache.session.value_range)
        except ImageError:  # it has gone since it was fingerprinted
            continue
        made.append(Thumbnail(pictures.thumbnail(picture), f"{remark}: {short_name(image)}"))
    return made


def short_name(image: Found) -> str:
    """A picture's name with its class folder, and nothing that tells of this machine."""
    return image.relative if "/" in image.relative else image.public_name
