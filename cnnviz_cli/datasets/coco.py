"""Reads COCO's JSON, which lists pictures, their objects and the classes in one file."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any

from cnnviz_cli.datasets.dataset import Problem
from cnnviz_cli.datasets.objects import Annotations, Objects
from cnnviz_cli.images.find import Found
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError, brief
from cnnviz_cli.support.text import counted


def find_coco(images: Sequence[Found]) -> Path | None:
    """Returns the file where exports usually put it, if the pictures have exactly one."""
    found: set[Path] = set()
    for folder in {Path(os.path.abspath(image.path)).parent for image in images}:
        found.update(folder.glob("*annotations*.json"))
        for above in folder.parents[:2]:
            found.update(
                filter(Path.is_file, [above / "annotations" / f"instances_{folder.name}.json"])
            )
    return found.pop() if len(found) == 1 else None


def read_coco(images: Sequence[Found], path: Path) -> Annotations:
    """Matches the file's pictures to these, by the ends of their paths."""
    try:
        data = json.loads(path.read_bytes())
        names = {int(entry["id"]): str(entry["name"]) for entry in data["categories"]}
        entries = sorted(data["images"], key=lambda entry: entry["id"])
        by_image = defaultdict(list)
        for annotation in data["annotations"]:
            by_image[annotation["image_id"]].append(annotation)
        files = [str(entry["file_name"]).replace("\\", "/").split("/") for entry in entries]
    except KeyError as error:
        raise CnnvizError(f"{path} is not in COCO's format: it lacks {error}.") from error
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise CnnvizError(f"Cannot read {path} as COCO's JSON: {brief(error)}.") from error
    objects, problems, matched = {}, [], _matched(images, files)
    for image, number in sorted(matched.items(), key=lambda pair: pair[1]):
        try:
            objects[image] = _objects(entries[number], by_image[entries[number]["id"]])
        except (KeyError, TypeError, ValueError) as error:
            cause = f"an annotation lacks {error}" if isinstance(error, KeyError) else brief(error)
            problems.append(Problem("unknown label", image, f"in {path.name}, {cause}."))
    if not matched:
        raise CnnvizError(f"{path} lists none of these pictures.")
    unlisted = [image for image in images if image not in matched and not image.error]
    problems += [
        Problem("no row", image, f"{path.name} does not list it once.") for image in unlisted
    ]
    absent = len(entries) - len(set(matched.values()))
    notice = f"{path.name} also lists {counted(absent, 'picture')} that this run does not have."
    return Annotations(path.name, objects, names, problems, [notice] if absent else [])


def _matched(images: Sequence[Found], files: Sequence[list[str]]) -> dict[Found, int]:
    """Gives each picture the one entry whose path shares the longest end with its own."""
    by_name, matched = defaultdict(list), {}
    for number, parts in enumerate(files):
        by_name[parts[-1]].append(number)
    for image in images:
        own = Path(os.path.abspath(image.path)).parts[::-1]
        shared = {n: sum(takewhile(bool, map(eq, own, files[n][::-1]))) for n in by_name[own[0]]}
        best = [number for number in shared if shared[number] == max(shared.values())]
        if len(best) == 1:
            matched[image] = best[0]
    return matched


def _objects(entry: dict[str, Any], annotations: Sequence[dict[str, Any]]) -> Objects:
    rows = []
    for annotation in annotations:
        left, top, width, height = box = list(map(float, annotation["bbox"]))
        if not all(map(math.isfinite, box)) or min(width, height) <= 0:
            raise ValueError(f"its box {box} has no width or no height")
        if max(left + width, top + height) <= 1.5:
            raise ValueError(f"its box {box} is in shares of the picture, where pixels belong")
        area, label = (
            float(annotation.get("area") or width * height),
            int(annotation["category_id"]),
        )
        rows.append(
            [left, top, left + width, top + height, label, bool(annotation.get("iscrowd")), area]
        )
    size = Size(int(entry.get("width") or 0), int(entry.get("height") or 0))
    return Objects.of(rows, size if min(size) > 0 else None)
