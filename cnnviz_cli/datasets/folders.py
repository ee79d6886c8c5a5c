"""The truth from class folders, and the splits above them."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from cnnviz_cli.datasets import classes
from cnnviz_cli.datasets.classes import NAME_THEM
from cnnviz_cli.datasets.dataset import SPLIT_NAME, Dataset, Problem, Truth
from cnnviz_cli.images.find import Found
from cnnviz_cli.models.labels import Labels, read_labels
from cnnviz_cli.models.model import Model
from cnnviz_cli.support.errors import CnnvizError

NO_PICTURE = "cnnviz cannot read it as a picture."
# What data sets and file managers keep beside the pictures.
COMPANIONS = re.compile(
    r"(?i).*\.(txt|jsonl?|xml|xmp|aae|[ct]sv|md|ya?ml|html?|db|ini|log|py|ipynb|cache|dvc)"
    r"|readme|licen[cs]e|dicomdir|.*zone\.identifier"
)


def from_folders(images: Sequence[Found], model: Model, infer_names: bool = True) -> Dataset:
    """Take each picture's class from the first folder on its path that names one.

    Args:
        images: The pictures, as they were found.
        model: The model whose classes the folders should name.
        infer_names: Whether sorted folders may name the classes of a model that has no names.
    """
    pictures = [image for image in images if not image.error]
    paths = _below_splits(pictures)
    dataset = Dataset(images, splits=folder_splits(images))
    if infer_names and (named := _folders_as_labels(pictures, paths, model)):
        model = replace(model, chosen_labels=named)
        notices = [classes.naming_notice(named, "their folders")]
        dataset = replace(dataset, labels=named, notices=notices)
    if classes.is_regression(model):
        return dataset
    folders = _class_folders(pictures, paths, model.labels)
    known = classes.classes_of(set(folders), model.labels)
    if all(folder.isdecimal() for folder in folders) and any(paths):
        _refuse_unclear_numbers(set(folders), known, model, infer_names)
    elif not all(folder.isdecimal() for folder in known):
        # Beside folders with class names, a numbered one is a patient or a fold, and no index.
        known = {name: i for name, i in known.items() if model.labels.find(name) is not None}
    if not known:
        return _without_truth(dataset, pictures, paths, model)

    hint = "" if classes.has_names(model) else f" {NAME_THEM}"
    why = cache(lambda folder: classes.why_unknown(folder, model.labels))
    pairs = list(zip(pictures, folders, strict=True))
    truths = {image: Truth((known[folder],)) for image, folder in pairs if folder in known}
    problems = [
        Problem("unknown label", image, f"its folder should name its class. {why(folder)}{hint}")
        for image, folder in pairs
        if folder not in known
    ]
    for file in passed_over(images):
        for folder in [*file.relative.split("/")[:-1], _searched(file)]:
            index = known.get(folder, model.labels.find(folder))
            if index is not None:
                truths[file] = Truth((index,))
                problems.append(Problem("passed over", file, NO_PICTURE))
                break
    return replace(dataset, source="class folders", truths=truths, problems=problems)


def passed_over(images: Sequence[Found]) -> list[Found]:
    """Files that are neither pictures, nor notes about them, nor the raw file beside a JPEG."""
    stems = {os.path.splitext(image.given)[0] for image in images}
    return [
        file
        for image in images
        if image.search
        for file in image.search.others
        if not COMPANIONS.fullmatch(file.path.name) and os.path.splitext(file.given)[0] not in stems
    ]


def folder_splits(images: Sequence[Found]) -> dict[Found, str]:
    """Each file's split: a folder such as `val` above or below its class, or the one searched."""
    files = [*images, *passed_over(images)]
    splits = {}
    for image, below in zip(files, _below_splits(files), strict=True):
        folders = image.relative.split("/")[:-1]
        candidates = [*folders[: len(folders) - len(below)], *below[1:]]
        if below:  # otherwise the folder searched is the class, which may be called `train`
            candidates.append(_searched(image))
        if split := next(filter(SPLIT_NAME.fullmatch, candidates), None):
            splits[image] = split
    return splits


def _below_splits(images: Sequence[Found]) -> list[list[str]]:
    """Each picture's folders under the one searched, without the splits above the classes."""
    paths = [image.relative.split("/")[:-1] for image in images]
    while True:
        tops = {folders[0] for folders in paths if folders}
        splits = set(filter(SPLIT_NAME.fullmatch, tops))
        inside, outside = (
            {path[1] for path in paths if path[1:] and (path[0] in splits) == wanted}
            for wanted in (True, False)
        )
        # A lone `train` among classes is a class too, unless both sides hold the same folders.
        if not splits or (len(splits) == 1 < len(tops) and len(inside & outside) < 2):
            return paths
        paths = [path[1:] if path and path[0] in splits else path for path in paths]


def _searched(image: Found) -> str:
    """The name of the folder that the user gave, under which the picture was found."""
    return os.path.basename(os.path.abspath(image.given.removesuffix(image.relative)))


def _parent(image: Found) -> str:
    """The name of the folder that directly holds the picture."""
    return os.path.basename(os.path.dirname(os.path.abspath(image.given)))


def _folders_as_labels(
    pictures: Sequence[Found], paths: Sequence[list[str]], model: Model
) -> Labels | None:
    """Sorted folder names, as Keras and torchvision number them, if their count fits."""
    used, on_disk = {path[0] for path in paths if path}, set[str]()
    for root in {image.given.removesuffix(image.relative) for image in pictures}:
        with suppress(CnnvizError):  # both libraries count an empty folder too
            on_disk.update(read_labels(Path(root)).names)
    namings = [used, on_disk if used and used <= on_disk else set(), set(map(_parent, pictures))]
    usable = (
        names for names in namings if len(names) > 1 and not all(map(SPLIT_NAME.fullmatch, names))
    )
    return next(filter(None, (classes.as_labels(model, sorted(names)) for names in usable)), None)


def _class_folders(
    pictures: Sequence[Found], paths: Sequence[list[str]], labels: Labels
) -> list[str]:
    """For each picture, the folder that should name its class. Names come before numbers."""
    inner = [path or [_parent(image)] for image, path in zip(pictures, paths, strict=True)]
    for choices in (inner, [[_searched(image)] for image in pictures]):
        folders = {folder for path in choices for folder in path}
        if names := {folder for folder in folders if labels.find(folder) is not None}:
            return [next((name for name in path if name in names), path[0]) for path in choices]
    return [next(filter(str.isdecimal, path), path[-1]) for path in inner]


def _refuse_unclear_numbers(
    folders: set[str], known: dict[str, int], model: Model, infer_names: bool
) -> None:
    """Numbered folders are indices only if no other numbering fits them as well."""
    count, numbers = model.head.class_count, sorted(map(int, folders))
    if known and all(model.labels.find(folder) is not None for folder in known):
        return
    if numbers[-1] >= count and not (model.source.entry and not known):
        raise CnnvizError(
            f"The folders are numbered up to {numbers[-1]}, so they cannot be the indices of "
            f"{model.name}, whose classes are 0 to {count - 1}. {NAME_THEM}"
        )
    # They may count from 1, and past ten classes training has sorted 10 before 2.
    is_padded = {len(folder) for folder in folders} == {len(str(count - 1))}
    if infer_names and not classes.has_names(model) and (numbers[0] or not is_padded):
        raise CnnvizError(
            f"{model.name} has {count} classes and there are {len(folders)} numbered folders, so "
            f"it is not clear which class folder {numbers[0] or numbers[-1]} is. Add the missing "
            "folders, even empty, or list all of them in the model's order with --labels."
        )


def _without_truth(
    dataset: Dataset, pictures: Sequence[Found], paths: Sequence[list[str]], model: Model
) -> Dataset:
    """No folder names a class. If they look like class folders all the same, say so."""
    folders = {path[0] for path in paths if path}
    if len(folders) < 2:
        return dataset
    cause = (
        f"None of the {len(folders)} folders names one of the {model.head.class_count:,} classes"
    )
    cause += "." if model.chosen_labels or model.source.entry else f". {NAME_THEM}"
    if model.source.entry:  # they may be only somebody's albums
        return replace(dataset, notices=[cause])
    root = pictures[0].given.removesuffix(pictures[0].relative)
    return replace(dataset, problems=[Problem("no truth", Found(root, Path(root).name), cause)])
