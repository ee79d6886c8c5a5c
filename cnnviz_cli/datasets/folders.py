"""Reads the truth from class folders."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from cnnviz_cli.datasets.classes import NAME_THEM, Classes, classes_of, naming_notice, why_unknown
from cnnviz_cli.datasets.dataset import Dataset, Problem, Truth
from cnnviz_cli.datasets.splits import FolderSplits, are_splits, folders_of, side_of
from cnnviz_cli.images.find import InputFile, distinct
from cnnviz_cli.models.labels import Labels, read_labels
from cnnviz_cli.models.model import Model
from cnnviz_cli.support.errors import CnnvizError

NO_PICTURE = "cnnviz cannot read it as a picture."
# What data sets and file managers keep beside the pictures.
COMPANIONS = re.compile(
    r"(?i).*\.(txt|jsonl?|xml|xmp|aae|[ct]sv|md|ya?ml|html?|db|ini|log|py|ipynb|cache|dvc)"
    r"|readme|licen[cs]e|dicomdir|.*zone\.identifier"
)


def from_folders(
    images: Sequence[InputFile], model: Model | Classes, infer_names: bool = True
) -> Dataset:
    """Take each picture's class from the first folder on its path that names one.

    Args:
        images: The pictures, as they were found.
        model: The model whose classes the folders should name.
        infer_names: Whether sorted folders may name the classes of a model that has no names.
            Without it, the splits are not used either, so they need not be clear.
    """
    classes, dataset, others = Classes.of(model), Dataset(images), passed_over(images)
    pictures = [image for image in images if not image.error]
    if infer_names and (named := _folders_as_labels(pictures, classes)):
        classes = classes.named(named)
        dataset = Dataset(images, labels=named, notices=[naming_notice(named, "their folders")])
    layout = FolderSplits([*images, *others], classes.has)
    dataset = replace(dataset, splits=layout.splits)
    if classes.is_regression:
        return dataset
    paths = [layout.others[image] for image in pictures]
    folders = _class_folders(pictures, paths, classes)
    known = classes_of(set(folders), classes.labels)
    if all(folder.isdecimal() for folder in folders) and any(paths):
        _refuse_unclear_numbers(set(folders), known, classes, infer_names)
    elif not all(folder.isdecimal() for folder in known):
        # Beside folders with class names, a numbered one is a patient or a fold, and no index.
        known = {name: index for name, index in known.items() if classes.has(name)}
    if not known:
        return _without_truth(dataset, pictures, paths, classes)

    hint = f" {NAME_THEM}" if classes.names_wanted else ""
    why = cache(lambda folder: why_unknown(folder, classes.labels))
    pairs = list(zip(pictures, folders, strict=True))
    truths = {image: Truth((known[folder],)) for image, folder in pairs if folder in known}
    problems = [
        Problem("unknown label", image, f"its folder should name its class. {why(folder)}{hint}")
        for image, folder in pairs
        if folder not in known
    ]
    if infer_names:
        layout.require_clear(truths)
    for file in others:
        for folder in [*layout.others[file], folders_of(file)[0]]:
            index = known.get(folder, classes.labels.find(folder))
            if index is not None and folder != layout.splits.get(file):
                truths[file] = Truth((index,))
                problems.append(Problem("passed over", file, NO_PICTURE))
                break
    splits = {image: split for image, split in layout.splits.items() if image in truths}
    splits |= {image: layout.splits[image] for image in images if image in layout.splits}
    return replace(dataset, source="class folders", truths=truths, splits=splits, problems=problems)


def passed_over(images: Sequence[InputFile]) -> list[InputFile]:
    """Files that are neither pictures, nor notes about them, nor the raw file beside a JPEG."""
    stems = {os.path.splitext(image.given)[0] for image in images}
    files = (file for image in images if image.search for file in image.search.others)
    return [
        file
        for file in distinct(files)
        if not COMPANIONS.fullmatch(file.path.name) and os.path.splitext(file.given)[0] not in stems
    ]


def classes_on_disk(roots: Iterable[Path]) -> set[str]:
    """The class folders in these folders. Keras and torchvision count an empty one too."""
    names = set[str]()
    for root in roots:
        with suppress(CnnvizError):
            names.update(read_labels(root).names)
    return names


def _parent(image: InputFile) -> str:
    """The name of the folder that directly holds the picture."""
    return os.path.basename(os.path.dirname(os.path.abspath(image.given)))


def _folders_as_labels(pictures: Sequence[InputFile], classes: Classes) -> Labels | None:
    """Returns the folders' names, sorted as Keras and torchvision do, if their count fits."""
    if not classes.names_wanted:
        return None
    used = _top_folders({tuple(folders_of(image)[1:]) for image in pictures})
    on_disk = classes_on_disk(map(Path, {image.root for image in pictures}))
    namings = [used, on_disk if used and used <= on_disk else set(), set(map(_parent, pictures))]
    usable = (names for names in namings if len(names) > 1 and not are_splits(names))
    return next(filter(None, (classes.as_labels(sorted(names)) for names in usable)), None)


def _top_folders(paths: set[tuple[str, ...]]) -> set[str]:
    """Returns the first level of folders that is not one of splits."""
    tops = {path[0] for path in paths if path}
    inside, outside = (
        {path[1] for path in paths if path[1:] and bool(side_of(path[0])) == wanted}
        for wanted in (True, False)
    )
    all_sided = bool(inside) and all(map(side_of, tops))
    if are_splits(tops) or all_sided or len(inside & outside) > 1:
        return _top_folders({path[1:] for path in paths})
    return tops


def _class_folders(
    pictures: Sequence[InputFile], paths: Sequence[list[str]], classes: Classes
) -> list[str]:
    """For each picture, the folder that should name its class. Names come before numbers."""
    pairs = list(zip(pictures, paths, strict=True))
    # A picture that lies loose in a split has no class folder, even if a class has that name.
    inner = [path or [_parent(image) + "/" * ("/" in image.relative)] for image, path in pairs]
    for choices in (inner, [folders_of(image)[:1] for image in pictures]):
        if names := set(filter(classes.has, {folder for path in choices for folder in path})):
            return [next((name for name in path if name in names), path[0]) for path in choices]
    return [next(filter(str.isdecimal, path), path[-1]) for path in inner]


def _refuse_unclear_numbers(
    folders: set[str], known: dict[str, int], classes: Classes, infer_names: bool
) -> None:
    """Numbered folders are indices only if no other numbering fits them as well."""
    count, numbers = classes.count, sorted(map(int, folders))
    if known and all(map(classes.has, known)):
        return
    if numbers[-1] >= count and not (classes.is_built_in and not known):
        raise CnnvizError(
            f"The folders are numbered up to {numbers[-1]}, so they cannot be the indices of "
            f"{classes.owner}, whose classes are 0 to {count - 1}. {NAME_THEM}"
        )
    # They may count from 1, and past ten classes training has sorted 10 before 2.
    is_padded = {len(folder) for folder in folders} == {len(str(count - 1))}
    if infer_names and classes.names_wanted and (numbers[0] or not is_padded):
        raise CnnvizError(
            f"{classes.owner} has {count} classes and there are {len(folders)} numbered folders, "
            f"so it is not clear which class folder {numbers[0] or numbers[-1]} is. Add the "
            "missing folders, even empty, or list them all in the model's order with --labels."
        )


def _without_truth(
    dataset: Dataset, pictures: Sequence[InputFile], paths: Sequence[list[str]], classes: Classes
) -> Dataset:
    """Returns a data set with no truth, which says so if its folders look like class folders."""
    folders = {path[0] for path in paths if path}
    if len(folders) < 2:
        return dataset
    cause = f"None of the {len(folders)} folders names one of the {classes.count:,} classes"
    cause += "." if classes.labels.file or classes.is_built_in else f". {NAME_THEM}"
    if classes.is_built_in:  # they may be only somebody's albums
        return replace(dataset, notices=[cause])
    root = pictures[0].root
    return replace(dataset, problems=[Problem("no truth", InputFile(root, Path(root).name), cause)])
