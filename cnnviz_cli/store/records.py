"""The record inside each file that cnnviz writes. docs/records.md gives the format."""

import io
import json
import os
import re
import struct
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NotRequired, TypedDict

from cnnviz_cli.models.predictions import ClassRecord as ClassRecord

if TYPE_CHECKING:
    from PIL import Image

    from cnnviz_cli.support.arrays import Floats


class Faithfulness(TypedDict):
    insertion: float | None
    deletion: float | None
    centre_insertion: float
    centre_deletion: float


class WithNotices(TypedDict):
    """A record with notices, which say why its result may need care."""

    notices: list[str]


class PredictRecord(WithNotices):
    predictions: list[ClassRecord]


_OfClass = TypedDict("_OfClass", {"class": ClassRecord})


class GradcamRecord(_OfClass, PredictRecord):
    layer: str | None
    method: str
    empty: bool
    heatmap: list[list[float]]
    transform: list[list[float]]
    size: list[int]
    peak: dict[str, int] | None
    region: NotRequired[list[float]]
    spacing: NotRequired[list[float]]
    orientation: NotRequired[str | None]
    range: NotRequired[list[float] | None]
    frames: NotRequired[list[int]]
    frame_weights: NotRequired[list[float]]
    strength: float
    further_predictions: NotRequired[list[ClassRecord]]
    versus: NotRequired[ClassRecord]
    detection: NotRequired[ClassRecord | None]
    box_number: NotRequired[int]
    reason: NotRequired[str]
    faithfulness: NotRequired[Faithfulness]


class ActivationsRecord(WithNotices):
    layer: str
    shape: list[int]
    channels: list[int]
    dead_channels: list[int]


class ExampleRecord(TypedDict):
    image: str
    box: list[int]
    activation: float
    probability: NotRequired[float]


class TileRecord(TypedDict):
    index: int
    activation: float
    dead: bool
    box: list[int]
    label: NotRequired[str]
    examples: NotRequired[list[ExampleRecord]]


class FiltersRecord(WithNotices):
    layer: str
    method: str
    size: list[int]
    filters: list[TileRecord]


SCHEMA = 1
KEYWORD = "cnnviz"
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_END = b"IEND\xaeB`\x82"
PNG_RGB, PNG_FILTER_UP = 2, 2
MARK = b"\ncnnviz\n"  # comes before the record in any file but a PNG
# Only files that are named as ours are read: others may be huge.
OUR_NAME = re.compile(r"\.[0-9a-f]{8}(-\d+)?\.(npy|gif|mp4|nii\.gz)$")
LONGEST_RECORD = 1 << 20
GZIP_HEADER, GZIP_COMMENT = 10, b"\x10"  # its length, and the flag for a comment after it

Record = dict[str, Any]


def new_record(command: str, model: str | None, random_weights: bool = False) -> Record:
    """Returns the fields that every record starts with."""
    random = {"weights": "random"} if random_weights else {}
    return {"schema": SCHEMA, "command": command, "model": model, **random}


def png_bytes(picture: "Image.Image", record: Record) -> bytes:
    """Encodes a PNG that holds the record.

    With one fixed row filter and ISA-L it takes an eighth of Pillow's time, for a tenth more bytes.
    """
    import numpy as np
    from isal import isal_zlib

    def chunk(kind: bytes, data: bytes) -> bytes:
        check = isal_zlib.crc32(data, isal_zlib.crc32(kind))
        return b"".join([struct.pack(">I4s", len(data), kind), data, struct.pack(">I", check)])

    rgb = picture if picture.mode == "RGB" else picture.convert("RGB")
    rows = np.asarray(rgb).reshape(picture.height, -1)
    filtered = np.empty((picture.height, 1 + rows.shape[1]), np.uint8)
    filtered[:, 0], filtered[0, 1:] = PNG_FILTER_UP, rows[0]
    np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
    chunks = {
        b"IHDR": struct.pack(">II5B", *picture.size, 8, PNG_RGB, 0, 0, 0),
        b"tEXt": f"{KEYWORD}\0{_text(record)}".encode(),
        b"IDAT": isal_zlib.compress(filtered.data, 1),
        b"IEND": b"",
    }
    return b"".join([PNG_SIGNATURE, *map(chunk, chunks, chunks.values())])


def npy_bytes(values: "Floats", record: Record) -> bytes:
    """Encodes an .npy file. The record follows the array, where NumPy never looks."""
    import numpy as np

    buffer = io.BytesIO()
    np.save(buffer, values)
    return buffer.getvalue() + trailer(record)


def trailer(record: Record) -> bytes:
    """The record, to follow an array or a GIF."""
    return MARK + _text(record).encode()


def mp4_trailer(record: Record) -> bytes:
    """The record in a box that players skip."""
    content = trailer(record)
    return struct.pack(">I4s", 8 + len(content), b"free") + content


def with_comment(gzipped: bytes, record: Record) -> bytes:
    """Puts the record in the comment of a gzip file, which leaves its content as it is."""
    start, rest = gzipped[:GZIP_HEADER], gzipped[GZIP_HEADER:]
    return b"".join([start[:3], GZIP_COMMENT, start[4:], trailer(record), b"\0", rest])


def read_record(path: Path) -> Record | None:
    """Returns the record in a file, or None if cnnviz did not write the file."""
    is_png = path.suffix.lower() == ".png"
    if not (is_png or OUR_NAME.search(path.name)) or not os.path.isfile(path):
        return None
    try:
        with path.open("rb") as file:
            record = json.loads(_chunk(file) if is_png else _marked(file, path))
    except (OSError, ValueError, struct.error):
        return None
    is_ours = isinstance(record, dict) and {"schema", "command", "id", "product"} <= record.keys()
    return record if is_ours else None


def is_whole(path: Path) -> bool:
    """Whether a file is complete. A copy or a download may cut a PNG short after its record."""
    with path.open("rb") as file:
        file.seek(-len(PNG_END), os.SEEK_END)
        ending = file.read()
    if path.suffix == ".gz":
        return _unzips(path)
    return path.suffix.lower() != ".png" or ending == PNG_END


def _unzips(path: Path) -> bool:
    import gzip
    import zlib

    try:
        with gzip.open(path) as file:
            file.seek(0, os.SEEK_END)
    except (OSError, EOFError, zlib.error):
        return False
    return True


def results_in(record: Record) -> list[Record]:
    """Lists the results in a file's record: several for a panel, and one for any other file."""
    return [{**record, **result} for result in record.get("results", [{}])]


def _text(record: Record) -> str:
    return json.dumps(record, allow_nan=False, separators=(",", ":"))


def _marked(file: BinaryIO, path: Path) -> bytes:
    """Returns what follows our mark: in a gzip file's comment, or at the end of any other."""
    if path.suffix == ".gz":
        return file.read(LONGEST_RECORD).partition(MARK)[2].partition(b"\0")[0]
    file.seek(max(0, path.stat().st_size - LONGEST_RECORD))
    return file.read().rpartition(MARK)[2]


def _chunk(file: BinaryIO) -> bytes:
    """Returns our text chunk from anywhere in a PNG, without decoding the picture."""
    if file.read(len(PNG_SIGNATURE)) != PNG_SIGNATURE:
        return b""
    prefix = KEYWORD.encode() + b"\0"
    while True:
        length, kind = struct.unpack(">I4s", file.read(8))
        if kind == b"IEND":
            return b""
        if kind != b"tEXt":
            file.seek(length + 4, os.SEEK_CUR)
        elif (data := file.read(length + 4)[:-4]).startswith(prefix):
            return data.removeprefix(prefix)
