"""Finds a detector's truth, and matches its classes to the model's."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from cnnviz_cli.datasets.box_table import read_box_table
from cnnviz_cli.datasets.classes import has_names
from cnnviz_cli.datasets.coco import find_coco, read_coco
from cnnviz_cli.datasets.dataset import Dataset, Problem
from cnnviz_cli.datasets.label_files import LABEL_FOLDERS, label_places, other_labels
from cnnviz_cli.datasets.objects import Annotations
from cnnviz_cli.datasets.splits import FolderSplits, side_of
from cnnviz_cli.datasets.table import listed
from cnnviz_cli.datasets.voc import read_voc
from cnnviz_cli.datasets.yolo import YAML, listed_pictures, read_yolo
from cnnviz_cli.images.find import InputFile, distinct
from cnnviz_cli.models.labels import Labels
from cnnviz_cli.models.model import Model
from cnnviz_cli.options.review import DataOptions
from cnnviz_cli.support.errors import CnnvizError

LABEL_TABLE = re.compile(r"(?i).*(annot|instances|coco|boxes).*\.(jsonl?|xml|csv|txt)")
FORMATS = "YOLO's text files, VOC's XML, COCO's JSON or a table of boxes"


def find_boxes(
    images: Sequence[InputFile], options: DataOptions, known_names: Sequence[str] = ()
) -> tuple[Dataset, Annotations | None]:
    """Returns the pictures with their splits, and any labels in the data's own numbering.

    Args:
        images: Files as they were found, or the one YAML file that lists them.
        options: Where the truth is, if the user has said.
        known_names: The model's classes, if there is a model.
    """
    truth = options.table
    if truth and not os.path.exists(truth):
        raise CnnvizError(f"--truth {truth} does not exist.")
    folder = truth if truth and os.path.isdir(truth) else None
    suffix = truth.suffix.lower() if truth and not folder else None
    config = truth if suffix in YAML else None
    if len(images) == 1 and images[0].path.suffix.lower() in YAML:
        config, pictures = config or images[0].path, listed_pictures(images[0].path)
    else:
        images = distinct(images)
        splits = FolderSplits(images, set(known_names).__contains__).splits
        pictures = Dataset(images, splits=splits)
    images, file, columns = pictures.images, truth or Path(), options.truth_column
    is_table = suffix not in (None, ".json", *YAML)
    if (columns or options.path_column) and not is_table:
        raise CnnvizError("--truth-column and --path-column need a table. Give it with --truth.")
    layouts: list[tuple[bool, Callable[[], Annotations | None]]] = [
        (is_table, lambda: read_box_table(images, file, columns, options.path_column)),
        (suffix == ".json", lambda: read_coco(images, file)),
        (True, lambda: read_yolo(images, pictures.splits, known_names, folder, config)),
        (not config, lambda: read_voc(images, known_names, folder)),
        (not (config or folder), lambda: find_coco(images)),
    ]
    return pictures, next(filter(None, (read() for applies, read in layouts if applies)), None)


def with_boxes(
    pictures: Dataset, found: Annotations, is_class: Callable[[str], bool], is_strict: bool = True
) -> Dataset:
    """Puts the two together. With `is_strict`, it must be clear what was trained on."""
    names = set(found.names.values())
    layout = FolderSplits(pictures.images, lambda name: name in names or is_class(name))
    stated = {**(pictures.splits if pictures.source else {}), **found.splits}
    if is_strict:
        layout.require_clear(image for image in found.objects if image not in stated)
    lost = layout.of_others(problem.image for problem in found.problems if problem.is_fault)
    if pictures.source:
        lost |= _splits_of_strays(pictures, found.problems)
    return replace(
        pictures,
        source=found.source,
        truths=found.objects,
        splits=layout.splits | lost | stated,
        problems=found.problems,
        notices=[*pictures.notices, *found.notices],
    )


def _splits_of_strays(pictures: Dataset, problems: Sequence[Problem]) -> dict[InputFile, str]:
    """A file that is no picture has the split that the set's YAML file gives to its folder."""
    splits = defaultdict[Path, set[str]](set)
    for root, split in {(image.root, split) for image, split in pictures.splits.items()}:
        own = Path(os.path.abspath(root))
        for folder in (own, *label_places(own)):
            splits[folder].add(split)
    found = {}
    for file in (x.image for x in problems if x.is_fault and x.image not in pictures.splits):
        above = Path(os.path.abspath(file.path)).parents
        if len(names := next((splits[x] for x in above if x in splits), set())) == 1:
            (found[file],) = names
    return found


def read_objects(
    images: Sequence[InputFile] | Dataset, model: Model, options: DataOptions
) -> Dataset:
    """Returns the pictures, with the `Objects` in each that has usable labels as its truth."""
    if isinstance(images, Dataset):
        raise CnnvizError(f"A detector's truth is read from {FORMATS}. Give paths.")
    pictures, found = find_boxes(images, options, model.labels.names)
    if not found:
        if unread := options.table or _unread_labels(pictures.images):
            raise CnnvizError(
                f"{os.path.relpath(unread)} seems to hold labels, but none could be read for these "
                f"pictures. Give {FORMATS} as --truth."
            )
        return replace(pictures, source=None)
    dataset = with_boxes(pictures, found, lambda name: model.labels.find(name) is not None)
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
    notices = [*dataset.notices, *notices]
    return replace(dataset, truths=objects, labels=labels, problems=problems, notices=notices)


def _unread_labels(images: Sequence[InputFile]) -> Path | None:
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
    if names and len(numbers) == count - first:
        index_of = {number: place + first for place, number in enumerate(numbers)}
    else:
        shift = _shift(model, found, numbers)
        index_of = {number: number + shift for number in numbers if 0 <= number + shift < count}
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
    order = "their" if found.is_numbered else "alphabetical"
    notice = (
        f"The classes are named after the {found.source}, in {order} order. "
        "If the model was trained in another order, give --labels."
    )
    return index_of, labels, [notice]


def _shift(model: Model, found: Annotations, numbers: Sequence[int]) -> int:
    """What to add to the data's numbers, where it has not as many classes as the model."""
    detector = model.detector
    first = int(detector.background == "first")
    if not found.names or (0 in numbers and (found.is_numbered or detector.is_list)):
        return first if 0 in numbers else 0
    if found.is_numbered and first:
        return 0
    # Such a model's file says that it numbers from 0 what its labels number from 1.
    has_gaps = len(numbers) < numbers[-1]
    if found.is_numbered and (detector.layout == "offsets" or (detector.is_list and not has_gaps)):
        return -1
    classes = [f"{n} {found.names[n]}" if found.is_numbered else found.names[n] for n in numbers]
    raise CnnvizError(
        f"{model.name} has no class names, and it is not clear which of its classes are those of "
        f"the {found.source}: {listed(classes)}. Name all of its classes, in order, with --labels."
    )
