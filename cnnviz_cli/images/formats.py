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
from cnnviz_cli.support.extras import release
from cnnviz_cli.support.overrides import SharedOverride

HEVC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs")
FIXED_LIBHEIF = (1, 23, 4)  # CVE-2026-84383
INSTALL = "Run `pip install --upgrade pillow-heif`, or save the picture as JPEG"


def is_heic(path: Path) -> bool:
    """Whether the file's first box names a HEVC brand. AVIF has the same box with other brands."""
    with path.open("rb") as file:
        start = file.read(256)
    box = start[: int.from_bytes(start[:4])]
    return box[4:8] == b"ftyp" and any(box[i : i + 4] in HEVC_BRANDS for i in range(8, len(box), 4))


def open_heic(path: Path) -> Image.Image:
    """Open a HEIC picture, or say what to install."""
    try:
        import pillow_heif
    except ImportError as error:
        raise ImageError(f"it is HEIC, whose decoder is not installed. {INSTALL}.") from error
    # A build from source or from a distribution uses whichever libheif the system has.
    version = pillow_heif.libheif_version()
    if release(version) < FIXED_LIBHEIF:
        raise ImageError(f"it is HEIC, and a picture can run code in libheif {version}. {INSTALL}.")
    # Not registered with Pillow, which would then offer it the files that others open.
    image: Image.Image = pillow_heif.HeifImageFile(path)
    return image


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
            "it is a TIFF of several pages, and the model takes single pictures. "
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
