"""The files that `cnnviz split` writes: its table, and the folders of --copy."""

import csv
import functools
import io
import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from cnnviz_cli.datasets.dataset import Dataset, Truth
from cnnviz_cli.datasets.split_table import HEADINGS
from cnnviz_cli.datasets.splits import SET_ASIDE
from cnnviz_cli.images.find import InputFile, files_of, name_parts
from cnnviz_cli.options.review import SplitOptions
from cnnviz_cli.store.folder import relative_to, write_file
from cnnviz_cli.store.records import Record
from cnnviz_cli.support.errors import CnnvizError, brief
from cnnviz_cli.support.text import as_cell, class_folder, printable

PARTS = ("train", "val", "test")
TABLE = "split.csv"


def class_names(dataset: Dataset, image: InputFile) -> list[str]:
    indices = sorted(set(getattr(dataset.truths.get(image), "classes", ())))
    return [dataset.labels.names[index] for index in indices] if dataset.labels else []


def label_of(dataset: Dataset, image: InputFile) -> str:
    return ";".join(class_names(dataset, image))


def _truth_cells(dataset: Dataset, image: InputFile) -> list[str]:
    """The picture's `label`, and then its cell under each of the data set's own headings.

    `label` is blank where it would change the truth: for a doubt, for several values, and for a
    1 or 0 that means nothing without its heading.
    """
    truth, count = dataset.truths.get(image), len(dataset.headings)
    if not isinstance(truth, Truth):
        return [label_of(dataset, image), *[""] * count]
    if truth.values:
        return [""] * bool(count) + list(map(repr, truth.values))
    if count < 2:
        return [""] * count + [label_of(dataset, image)]
    ticks = [(index in truth.classes) - (index in truth.uncertain) for index in range(count)]
    return [label_of(dataset, image), *map(str, ticks)]


def _truth_table(dataset: Dataset, images: Sequence[InputFile]) -> list[list[str]]:
    has_doubts = any(getattr(truth, "uncertain", ()) for truth in dataset.truths.values())
    rows = (_truth_cells(dataset, image) for image in images)
    return [[as_cell(label) * (not has_doubts), *map(as_cell, own)] for label, *own in rows]


def table_of(
    dataset: Dataset,
    parts: Mapping[InputFile, str],
    groups: Mapping[InputFile, str],
    options: SplitOptions,
) -> bytes:
    folder = functools.cache(lambda path: relative_to(path.resolve(), options.out.resolve()))

    def path(file: Path) -> str:
        text = (folder(file.parent) / file.name).as_posix()
        return printable(text if as_cell(text) == text else f"./{text}")

    # Boxes and masks do not fit in a cell, so the table names the file or folder that has them.
    is_apart = options.table and not all(isinstance(x, Truth) for x in dataset.truths.values())
    more = [path(options.table)] if options.table and is_apart else []
    rows = [[*HEADINGS, *map(as_cell, dataset.headings), *(["truth"] if more else [])]]
    images = [image for image in dataset.images if not image.error]
    for image, (label, *own) in zip(images, _truth_table(dataset, images), strict=True):
        place = parts.get(image, SET_ASIDE), as_cell(groups.get(image, ""))
        rows.append([path(image.path), label, *place, *own, *more])
    return _csv(rows)


def _csv(rows: Sequence[Sequence[str]]) -> bytes:
    csv.writer(buffer := io.StringIO(), lineterminator="\n").writerows(rows)
    return buffer.getvalue().encode()


def fits_class_folders(dataset: Dataset) -> bool:
    truths = dataset.truths.values()
    return all(isinstance(x, Truth) and len(x.classes) == 1 and not x.uncertain for x in truths)


def copies_of(
    dataset: Dataset, parts: Mapping[InputFile, str], options: SplitOptions
) -> dict[Path, Path | bytes]:
    """Returns the files of --copy, by their places under the output folder."""
    truths = list(dataset.truths.values())
    has_files = not all(isinstance(truth, Truth) for truth in truths)
    by_class = fits_class_folders(dataset)
    files: dict[Path, Path | bytes] = {}
    taken, listed = set[str](), defaultdict[str, dict[InputFile, str]](dict)
    for image, part in parts.items():
        if part == SET_ASIDE:
            continue
        label = label_of(dataset, image)
        folder = Path(part, "images" if has_files else class_folder(label) * by_class)
        first, suffix = name_parts(image.path)
        stem, number = first, 1
        while str(folder / stem).casefold() in taken:  # a label file goes by the stem alone
            stem = f"{first}-{(number := number + 1)}"
        taken.add(str(folder / stem).casefold())
        place = listed[part][image] = stem + suffix
        # A sample may be a folder of slices or frames.
        files |= {folder / place / x.relative_to(image.path): x for x in files_of(image.path)}
        if file := getattr(dataset.truths.get(image), "file", None):
            truth = dataset.truths[image]
            files[Path(part, truth.folder, stem + name_parts(file)[1])] = file
            files |= {Path(part, name): key for name, key in truth.keys.items()}
    for part, own in listed.items():
        if has_files and not any(truth.file for truth in truths):
            files[Path(part, "images", "_annotations.coco.json")] = _coco(dataset, own)
        elif has_files and dataset.labels and truths[0].folder == "labels":
            files[Path(part, "classes.txt")] = "\n".join([*dataset.labels.names, ""]).encode()
        elif truths and not (has_files or by_class):
            cells = zip(own.values(), _truth_table(dataset, list(own)), strict=True)
            headings = ["file_name", "label", *map(as_cell, dataset.headings)]
            files[Path(part, "metadata.csv")] = _csv([headings, *([x, *y] for x, y in cells)])
    return files


def _coco(dataset: Dataset, names: Mapping[InputFile, str]) -> bytes:
    """These pictures' boxes as COCO's JSON, under the data's own class numbers."""
    entries, annotations = [], list[Record]()
    for number, (image, name) in enumerate(names.items(), 1):
        objects = dataset.truths[image]
        entries.append(
            {
                "id": number,
                "file_name": name,
                **(
                    dict(zip(("width", "height"), objects.size, strict=True))
                    if objects.size
                    else {}
                ),
            }
        )
        for box, label, crowd, area in zip(
            objects.boxes, objects.classes, objects.crowds, objects.areas, strict=True
        ):
            shape = {"bbox": [*box[:2], *(box[2:] - box[:2])], "area": area, "iscrowd": int(crowd)}
            ids = {"id": len(annotations) + 1, "image_id": number, "category_id": int(label)}
            annotations.append(ids | shape)
    labels = enumerate(dataset.labels.names if dataset.labels else ())
    used = {int(label) for objects in dataset.truths.values() for label in objects.classes}
    classes = [{"id": i, "name": name} for i, name in labels if name != str(i) or i in used]
    return json.dumps(
        {"images": entries, "annotations": annotations, "categories": classes}
    ).encode()


def write_split(out: Path, table: bytes, files: Mapping[Path, Path | bytes]) -> None:
    """Writes into a folder that has no other split, since two splits in one folder would leak."""
    try:
        if os.path.lexists(out / TABLE) and (out / TABLE).read_bytes() != table:
            raise CnnvizError(f"{out / TABLE} holds another split. Choose an empty folder with -o.")
        for path in (
            x for part in PARTS if files for x in (out / part).rglob("*") if not x.is_dir()
        ):
            if (
                not path.name.startswith(".")
                and _content(files.get(path.relative_to(out))) != path.read_bytes()
            ):
                raise CnnvizError(f"{path} is not of this split. Choose an empty folder with -o.")
        write_file(out / TABLE, table)
        for path, source in files.items():
            if not os.path.lexists(out / path):
                write_file(out / path, _content(source) or b"")
    except OSError as error:
        raise CnnvizError(f"Cannot read {error.filename}: {brief(error)}.") from error


def _content(source: Path | bytes | None) -> bytes | None:
    return source.read_bytes() if isinstance(source, Path) else source
