"""Puts JPEG pictures into a PDF of matplotlib's, which itself stores only lossless ones."""

import io
import itertools
import re
from collections.abc import Mapping

from PIL import Image, ImageOps

QUALITY = 90


def with_jpegs(pdf: bytes, pictures: Mapping[int, Image.Image]) -> bytes:
    """Returns the file with some images replaced, which are numbered from 0 as they were drawn."""
    table = int(pdf.rsplit(b"startxref", 1)[1].split()[0])
    starts = [int(offset) for offset in re.findall(rb"(\d{10}) 00000 n", pdf[table:])]
    ends = dict(itertools.pairwise([*sorted(starts), table]))
    objects = [pdf[start : ends[start]] for start in starts]
    names = next(own for own in objects if re.match(rb"\d+ 0 obj\s<< /I\d+ \d+ 0 R", own))
    numbers = {int(x) - 1: int(y) for x, y in re.findall(rb"/I(\d+)\s(\d+)\s0\sR", names)}
    for place, picture in pictures.items():
        objects[numbers[place] - 1] = _image_object(numbers[place], picture)
    head = pdf[: min(starts)]
    *offsets, end = itertools.accumulate(map(len, objects), initial=len(head))
    rows = b"".join(b"%010d 00000 n \n" % offset for offset in offsets)
    trailer = pdf[pdf.rindex(b"trailer") : pdf.rindex(b"startxref")]
    index = b"xref\n0 %d\n0000000000 65535 f \n" % (len(objects) + 1) + rows
    return b"".join([head, *objects, index, trailer, b"startxref\n%d\n%%%%EOF\n" % end])


def _image_object(number: int, picture: Image.Image) -> bytes:
    buffer = io.BytesIO()
    upturned = ImageOps.flip(picture.convert("RGB"))  # matplotlib draws the first row lowest
    # Colour is what a heatmap has to say, so it keeps its full resolution.
    upturned.save(buffer, "JPEG", quality=QUALITY, subsampling=0, optimize=True)
    return (
        b"%d 0 obj\n<< /Type /XObject /Subtype /Image /Width %d /Height %d /ColorSpace /DeviceRGB "
        b"/BitsPerComponent 8 /Filter /DCTDecode /Length %d >>\nstream\n%b\nendstream\nendobj\n"
    ) % (number, *picture.size, buffer.tell(), buffer.getvalue())
