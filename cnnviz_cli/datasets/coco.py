"""Reads COCO's JSON, which lists pictures, their objects and the classes in one file."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from cnnviz_cli.datasets.box_table import joined
from cnnviz_cli.datasets.columns import tick
from cnnviz_cli.datasets.dataset import Problem
from cnnviz_cli.datasets.folders import passed_over
from cnnviz_cli.datasets.objects import Annotations, Objects, box_row
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError, brief


def find_coco(images: Sequence[InputFile]) -> Annotations | None:
    """Reads the files that lie where exports put them, which may be one for each folder."""
    by_folder, by_file = defaultdict(list), defaultdict[Path, list[InputFile]](list)
    for image in images:
        by_folder[os.path.dirname(os.path.abspath(image.file or image.given))].append(image)
    for folder, own in zip(map(Path, by_folder), by_folder.values(), strict=True):
        name = f"instances_{folder.name}.json"
        above = (parent / "annotations" / name for parent in folder.parents[:2])
        files = sorted([*folder.glob("*annotations*.json"), *filter(os.path.lexists, above)])
        if files[1:]:
            raise CnnvizError(
                f"Both {files[0].name} and {files[1].name} may hold the labels of {folder.name}. "
                "Say which with --truth."
            )
        for file in files:
            by_file[file] += own
    # A folder's pictures may all have gone.
    near = (file for image in images if image.search for file in image.search.others)
    homes = {
        Path(os.path.abspath(x.path)): x for x in near if x.path.name == "_annotations.coco.json"
    }
    if len(files := sorted({*by_file, *homes})) < 2:
        return read_coco(images, files[0]) if files else None
    others = defaultdict(list)
    for other in passed_over(images):
        others[os.path.dirname(other.given)].append(other)
    parts = []
    for file in files:
        home = homes.get(file) or by_file[file][0]
        parts.append(_read(by_file[file], others[os.path.dirname(home.given)], file, home))
    names = {number: name for part in parts for number, name in part.names.items()}
    if any(part.names.items() - names.items() for part in parts):
        raise CnnvizError(
            "The folders' COCO files number the classes differently. Give one folder."
        )
    listed = {image for own in by_file.values() for image in own}
    unlisted = [image for image in images if image not in listed and not image.error]
    return Annotations(
        "COCO files",
        {image: objects for part in parts for image, objects in part.objects.items()},
        names,
        [
            *(problem for part in parts for problem in part.problems),
            *(Problem("no row", image, "its folder has no COCO file.") for image in unlisted),
        ],
        [notice for part in parts for notice in part.notices],
    )


def read_coco(images: Sequence[InputFile], path: Path) -> Annotations:
    """Reads one file for all of the pictures."""
    found = _read(images, passed_over(images), path)
    unlisted = {problem.image for problem in found.problems if problem.cause == "no row"}
    if not found.objects and all(image.error or image in unlisted for image in images):
        raise CnnvizError(f"{path} lists none of these pictures.")
    return found


def _read(
    images: Sequence[InputFile],
    unreadable: Sequence[InputFile],
    path: Path,
    home: InputFile | None = None,
) -> Annotations:
    """Matches a file's entries to the pictures. Missing ones belong in the folder of `home`."""
    try:
        data = json.loads(path.read_bytes())
        names = {int(entry["id"]): str(entry["name"]) for entry in data["categories"]}
        entries = sorted(data["images"], key=lambda entry: entry["id"])
        by_image = defaultdict(list)
        for annotation in data["annotations"]:
            by_image[str(annotation["image_id"])].append(annotation)
        files = [str(entry["file_name"]) for entry in entries]
    except KeyError as error:
        raise CnnvizError(f"{path} is not in COCO's format: it lacks {error}.") from error
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise CnnvizError(f"Cannot read {path} as COCO's JSON: {brief(error)}.") from error
    ids = {str(entry["id"]) for entry in entries}
    if len(ids) < len(entries):
        raise CnnvizError(f"In {path}, several pictures have the same id. Give each its own.")
    if strays := sorted(by_image.keys() - ids):
        raise CnnvizError(f"{path} has objects for the id {strays[0]}, which no picture has.")

    listing = [
        (file, partial(_objects, entry, by_image[str(entry["id"])]))
        for file, entry in zip(files, entries, strict=True)
    ]
    return replace(joined(images, unreadable, path, listing, home), names=names)


def _objects(entry: dict[str, Any], annotations: Sequence[dict[str, Any]]) -> Objects:
    rows = []
    for annotation in annotations:
        left, top, width, height = map(float, annotation["bbox"])
        if (crowd := tick(str(annotation.get("iscrowd") or 0))) not in (0, 1):
            raise ValueError(f"iscrowd is {annotation['iscrowd']!r}, where 0 or 1 belongs")
        label, area = int(annotation["category_id"]), float(annotation.get("area") or 0)
        rows.append(box_row([left, top, left + width, top + height], label, bool(crowd), area))
    size = Size(int(entry.get("width") or 0), int(entry.get("height") or 0))
    return Objects.of(rows, size if min(size) > 0 else None)
