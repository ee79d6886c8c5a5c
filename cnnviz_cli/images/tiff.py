"""Formats that Pillow does not handle unaided: HEIC, and packed or multi-page TIFF.

The HEIC decoder is optional, and its releases with known vulnerabilities are refused.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image

from cnnviz_cli.support.errors import ImageError
from cnnviz_cli.support.overrides import SharedOverride

PACKED = "packed;"  # starts the raw mode of such a picture, and its bit depth follows
PREVIEW_OR_MASK = 0b101  # the bits of NewSubfileType
MOST_PREVIEWS = 64


@contextmanager
def _packed_modes() -> Iterator[None]:
    """Let Pillow open all grey TIFFs of 9 to 15 bits, and not just the one form that it knows."""
    from PIL.TiffImagePlugin import II, MM, OPEN_INFO

    forms = {
        (order, 1, (1,), 1, (bits,), ()): bits for order, bits in product((II, MM), range(9, 16))
    }
    added: dict[Any, Any] = {
        form: ("F", f"{PACKED}{bits}") for form, bits in forms.items() if form not in OPEN_INFO
    }
    OPEN_INFO.update(added)
    try:
        yield
    finally:
        for form in added:
            del OPEN_INFO[form]


packed_tiffs = SharedOverride(_packed_modes)


def require_one_page(image: Image.Image, path: Path) -> None:
    """Refuse a TIFF that holds several pictures. Thumbnails and pyramid levels do not count."""
    first: Any = image.tag_v2  # type: ignore[attr-defined]
    # ImageJ writes a very large stack with a single directory.
    stack = re.search(
        r"(?s)^ImageJ=.*\nimages=(\d+)", str(first.get(ExifTags.Base.ImageDescription))
    )
    if (stack and int(stack[1]) > 1) or not all(
        _is_preview(page, first) for page in _later_pages(first.next, path)
    ):
        raise ImageError(
            "it is a TIFF of several pages, and cnnviz explains single pictures. "
            "Save the pages that you want as files of their own."
        )


def _later_pages(offset: int, path: Path) -> Iterator[Any]:
    """Yield each later page's tags. Pillow cannot seek to a page that it could not decode."""
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    seen: set[int] = set()
    with path.open("rb") as file:
        header = file.read(16)
        is_big = header[2] == 43  # BigTIFF has a longer header
        while offset and offset not in seen and len(seen) < MOST_PREVIEWS:
            seen.add(offset)
            page = ImageFileDirectory_v2(header if is_big else header[:8])
            file.seek(offset)
            page.load(file)
            yield page
            offset = page.next


def _is_preview(page: Any, first: Any) -> bool:
    """Whether the page says that it is no picture of its own, or has half the sides or less."""
    names = ExifTags.Base
    sides = (names.ImageWidth, names.ImageLength)
    is_small = all(page.get(side, 0) <= (first[side] + 1) // 2 for side in sides)
    return bool(page.get(names.NewSubfileType, 0) & PREVIEW_OR_MASK) or is_small
