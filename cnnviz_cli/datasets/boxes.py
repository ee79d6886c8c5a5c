"""Finds a detector's truth, and matches its classes to the model's."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from cnnviz_cli.datasets.classes import has_names
from cnnviz_cli.datasets.coco import find_coco, read_coco
from cnnviz_cli.datasets.dataset import Dataset, Problem
from cnnviz_cli.datasets.objects import Annotations
from cnnviz_cli.datasets.splits import FolderSplits, side_of
from cnnviz_cli.datasets.yolo import other_labels, read_yolo
from cnnviz_cli.images.find import Found, distinct
from cnnviz_cli.models.labels import Labels
from cnnviz_cli.models.model import Model
from cnnviz_cli.support.errors import CnnvizError

LABEL_FOLDERS = ("labels", "Labels", "annotations", "Annotations")
LABEL_TABLE = re.compile(r"(?i).*(annot|instances|coco|boxes).*\.(jsonl?|xml|csv|txt)")


def read_objects(images: Sequence[Found] | Dataset, model: Model, coco: Path | None) -> Dataset:
    """Returns the pictures, with the `Objects` in each that has usable labels as its truth.

    Args:
        images: Files as they were found.
        model: The detector.
        coco: The file given as --truth.
    """
    if isinstance(images, Dataset):
        raise CnnvizError("A detector's truth is read from YOLO's or COCO's files. Give paths.")
    images = distinct(images)

    def is_class(name: str) -> bool:
        return model.labels.find(name) is not None

    splits = FolderSplits(images, is_class).splits
    found = read_coco(images, coco) if coco else read_yolo(images, splits, model.labels.names)
    if not (found := found or find_coco(images)):
        if unread := _unread_labels(images):
            raise CnnvizError(
                f"{os.path.relpath(unread)} seems to hold labels, but none could be read for these "
                "pictures. Give a YOLO text file for each, or COCO's JSON as --truth."
            )
        return Dataset(images, splits=splits)
    own_names = set(found.names.values())
    layout = FolderSplits(images, lambda name: name in own_names or is_class(name))
    layout.require_clear(found.objects)
    splits = layout.splits | layout.of_others(p.image for p in found.problems if p.is_fault)
    used = {int(number) for own in found.objects.values() for number in own.classes}
    index_of, labels, notices = _classes(model, found, used)
    objects, problems = {}, list(found.problems)
    for image, own in found.objects.items():
        if unknown := sorted(set(own.classes.tolist()) - index_of.keys()):
            name = f"'{found.names[unknown[0]]}'" if unknown[0] in found.names else unknown[0]
            problems.append(Problem("unknown label", image, f"the model has no class {name}."))
        else:
            classes = np.array([index_of[number] for number in own.classes.tolist()], np.intp)
            objects[image] = replace(own, classes=classes)
    notices = [*found.notices, *notices]
    return Dataset(images, found.source, objects, labels, splits, {}, problems, notices)


def _unread_labels(images: Sequence[Found]) -> Path | None:
    """Returns a file or a folder near the pictures that looks like their labels."""
    folders = {Path(os.path.abspath(image.path)).parent for image in images}
    others = (file.path for image in images if image.search for file in image.search.others)
    beside = (
        above / name
        for folder in folders
        for above in (folder, *folder.parents[: 1 + bool(side_of(folder.name))])
        for name in LABEL_FOLDERS
    )
    return next(
        chain(
            filter(None, map(other_labels, images)),
            (path for path in others if LABEL_TABLE.fullmatch(path.name)),
            (path for path in beside if os.path.isdir(path) and any(path.glob("*"))),
        ),
        None,
    )


def _classes(
    model: Model, found: Annotations, used: set[int]
) -> tuple[Mapping[int, int], Labels | None, list[str]]:
    """Returns the model's class for each of the data's, any names that it gains, and notices."""
    names, first = found.names, int(model.detector.background == "first")
    if names and has_names(model):
        by_name = {number: model.labels.find(name) for number, name in names.items()}
        if known := {number: index for number, index in by_name.items() if index is not None}:
            return known, None, []
        raise CnnvizError(
            f"No class of {model.name} is named as in the {found.source}, such as "
            f"'{next(iter(names.values()))}'. Give the data's names with --labels."
        )
    count, numbers = model.head.class_count, sorted(names or used)
    if len(numbers) == count - first + 1 and numbers[0] not in used:  # an export's parent class
        numbers = numbers[1:]
    if names and (len(numbers) == count - first or model.detector.is_list):
        index_of = {number: place + first for place, number in enumerate(numbers)}
    else:
        shift = first if 0 in numbers else 0
        index_of = {number: number + shift for number in numbers if number + shift < count}
    if not names:  # COCO alone is numbered in two ways, up to 80 and up to 91
        if not (index_of and has_names(model)):
            return index_of, None, []
        last = max(index_of)
        notice = (
            "The labels have no class names, so their numbers are taken as the model's: "
            f"{last} is {model.labels.names[index_of[last]]}. If that is wrong, add a classes.txt."
        )
        return index_of, None, [notice]
    named = {index_of[number]: names[number] for number in index_of}
    labels = Labels(tuple(named.get(index, f"class {index}") for index in range(count)))
    notice = (
        f"The classes are named after the {found.source}, in their order. "
        "If the model was trained in another order, give --labels."
    )
    return index_of, labels, [notice]
