"""Opening HEIC pictures. The decoder is optional, and releases with known holes are refused."""

from pathlib import Path

from PIL import Image

from cnnviz_cli.support.errors import ImageError
from cnnviz_cli.support.extras import release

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
