"""Reads a .tflite model's labels and scaling.

The scaling is in a flatbuffer named TFLITE_METADATA, and the labels are in a zip at the file's end.
The numbers below are the fields' positions in that flatbuffer's schema.
"""

import io
import re
import struct
import zipfile
from collections.abc import Iterator
from dataclasses import replace

from flatbuffers.table import Table

from cnnviz_cli.models.labels import MAX_LABELS_BYTES
from cnnviz_cli.runtime.exported.network import Metadata, Names, label_lists

SUBGRAPHS = 3  # of ModelMetadata
INPUTS, OUTPUTS = 2, 3  # of SubGraphMetadata
PROCESS_UNITS, FILES = 4, 6  # of TensorMetadata
UNIT_KIND, UNIT_OPTIONS, NORMALIZATION = 0, 1, 1  # of ProcessUnit, and the kind that is wanted
MEAN, STD = 0, 1  # of NormalizationOptions
FILE_NAME, FILE_KIND, AXIS_LABELS = 0, 2, 2  # of AssociatedFile, and the kind that is wanted
SETTING = re.compile(r"""["'](task|imgsz|kpt_shape)["']:\s*["']?([\[(][\d\s,]*|\w+)""")


def read_metadata(content: bytes, flatbuffer: bytes | None, takes_bytes: bool) -> Metadata:
    """Reads the metadata of a model.

    Args:
        content: The whole file.
        flatbuffer: Its TFLITE_METADATA, if it has one.
        takes_bytes: Whether its input is uint8, which LiteRT's own tasks feed without scaling.
    """
    root = Table(flatbuffer, struct.unpack_from("<I", flatbuffer)[0]) if flatbuffer else None
    graphs = _tables(root, SUBGRAPHS)[:1] if root else []
    scalings = [
        Table(unit.Bytes, unit.Indirect(unit.Pos + _offset(unit, UNIT_OPTIONS)))
        for graph in graphs
        for tensor in _tables(graph, INPUTS)[:1]
        for unit in _tables(tensor, PROCESS_UNITS)
        if _byte(unit, UNIT_KIND) == NORMALIZATION
    ]
    label_files = [
        file.String(file.Pos + _offset(file, FILE_NAME)).decode()
        for graph in graphs
        for tensor in _tables(graph, OUTPUTS)
        for file in _tables(tensor, FILES)
        if _byte(file, FILE_KIND) == AXIS_LABELS
    ]
    labels, settings = list[Names](), dict[str, object]()
    for name, text in _packed_texts(content, label_files):
        is_mapping = text.lstrip().startswith("{")
        if name in label_files and not is_mapping:
            labels.append(tuple(line.strip() for line in text.rstrip().splitlines()))
        elif name in label_files or "label" in name.lower() or "names" in text:
            labels += label_lists(text)
        if is_mapping:  # as JSON, or as Python prints it
            settings |= dict(SETTING.findall(text))
    found = Metadata(tuple(labels)).with_settings(settings)
    if not scalings:
        return found
    if takes_bytes:
        return replace(found, mean=(0,), std=(1,))
    return replace(found, mean=_floats(scalings[0], MEAN), std=_floats(scalings[0], STD))


def _packed_texts(content: bytes, label_files: list[str]) -> Iterator[tuple[str, str]]:
    """Yields the name and text of the declared label files in the zip, or else of all its files."""
    if not zipfile.is_zipfile(io.BytesIO(content)):
        return
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        small = [x.filename for x in archive.infolist() if x.file_size <= MAX_LABELS_BYTES]
        for name in [name for name in label_files if name in small] or small:
            yield name, archive.read(name).decode("utf-8-sig", "replace")


def _offset(table: Table, field: int) -> int:
    """Returns the distance from the table's start to a field, or 0 if the field is absent."""
    return int(table.Offset(4 + 2 * field))


def _byte(table: Table, field: int) -> int:
    return int(table.Bytes[table.Pos + at]) if (at := _offset(table, field)) else 0


def _tables(table: Table, field: int) -> list[Table]:
    at = _offset(table, field)
    starts = range(table.Vector(at), table.Vector(at) + 4 * table.VectorLen(at), 4) if at else ()
    return [Table(table.Bytes, table.Indirect(start)) for start in starts]


def _floats(table: Table, field: int) -> tuple[float, ...]:
    if not (at := _offset(table, field)):
        return ()
    return struct.unpack_from(f"<{table.VectorLen(at)}f", table.Bytes, table.Vector(at))
