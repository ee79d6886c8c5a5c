"""Reads a segmenter's truth: pairs masks with pictures, and their values with the classes."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from cnnviz_cli.datasets.classes import Classes, naming_notice, whole_number
from cnnviz_cli.datasets.dataset import Dataset, Problem
from cnnviz_cli.datasets.folders import NO_PICTURE, passed_over
from cnnviz_cli.datasets.pairing import paired, says_label, unpaired
from cnnviz_cli.datasets.splits import FolderSplits
from cnnviz_cli.datasets.table import listed
from cnnviz_cli.images.find import NIFTI, InputFile, Takes, distinct, find_images
from cnnviz_cli.images.masks import (
    COLOUR,
    colour_value,
    read_values,
    read_volume_values,
    value_text,
)
from cnnviz_cli.models.labels import Labels
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError, ImageError, brief
from cnnviz_cli.support.tables import split_rows, words

VOID, NO_CLASS = -2, -1  # a pixel that is not judged, and one that has none of the classes
WHITE = 255
LEGENDS = ("classes.csv", "_classes.csv", "class_dict.csv", "labelmap.txt")


@dataclass(frozen=True)
class TrueMask:
    """One picture's mask.

    Attributes:
        file: Where it is.
        size: Its own, which need not be the picture's.
        pixels: How many pixels have each value.
        keys: The files, by name, that a copy needs beside it in order to be read.
        by_colour: A palette's colours are its values, and not their indices.
        class_of: The model's class for each value, once the two have been matched.
    """

    folder: ClassVar[str] = "masks"  # for its copy

    file: Path
    size: Size
    pixels: Mapping[int, int]
    keys: Mapping[str, Path]
    by_colour: bool = False
    class_of: Mapping[int, int] = field(default_factory=dict)

    @property
    def classes(self) -> tuple[int, ...]:
        """The classes that it shows."""
        return tuple(sorted({self.class_of[x] for x in self.pixels} - {VOID, NO_CLASS}))

    def read(self) -> NDArray[np.int16]:
        """Returns each pixel's class, or VOID or NO_CLASS."""
        values, known = _values(self.file, len(self.size) == 3, self.by_colour), sorted(self.pixels)
        classes = np.array([self.class_of[value] for value in known], np.int16)
        return np.asarray(classes.take(np.searchsorted(known, values), mode="clip"))


def _values(file: Path, is_volume: bool, by_colour: bool) -> NDArray[np.int32]:
    return read_volume_values(file) if is_volume else read_values(file, by_colour)


def read_masks(
    images: Sequence[InputFile],
    folder: Path,
    classes: Classes | None = None,
    takes: Takes = "photos",
) -> Dataset:
    """Returns the pictures, with a `TrueMask` as the truth of each that has a usable one.

    Args:
        images: Files as they were found. Any masks among them are taken out.
        folder: The masks, given as --truth.
        classes: The model's. Without them, the classes are the masks' own.
        takes: What the model is fed.
    """
    if not os.path.isdir(folder):
        raise CnnvizError(f"--truth {folder} is not a folder. A segmenter takes a folder of masks.")
    unreadable = passed_over(images := distinct(images))
    images, masks = _apart(images, folder, "stacks" if takes == "stacks" else "photos")
    if all(image.error for image in images):
        return Dataset(images)
    pairs = paired([*images, *unreadable], masks, "mask")
    legend_file = _legend_file(folder)
    legend = _legend(legend_file) if legend_file else {}
    keys = {legend_file.name: legend_file} if legend_file else {}
    by_colour = any(value >= COLOUR for value in legend)
    truths, problems = {}, list(unpaired(images, masks, pairs, "mask"))
    problems += [Problem("passed over", file, NO_PICTURE) for file in unreadable if file in pairs]
    for image in (image for image in images if not image.error):
        if not (mask := pairs.get(image)):
            problems.append(Problem("unknown label", image, f"it has no mask in {folder.name}."))
            continue
        try:
            values = _values(
                mask.path, takes == "stacks" or bool(NIFTI.search(mask.given)), by_colour
            )
            if NIFTI.search(mask.given) and NIFTI.search(image.given):
                from cnnviz_cli.images.nifti import require_same_order

                require_same_order(mask.path, image.path)
            pixels = dict(np.transpose(np.unique(values, return_counts=True)).tolist())
            truths[image] = TrueMask(mask.path, Size(*values.shape[::-1]), pixels, keys, by_colour)
        except ImageError as error:
            problems.append(Problem("unknown label", image, f"its mask {mask.relative}: {error}"))
    layout = FolderSplits(images, classes.has if classes else lambda name: False)
    layout.require_clear(truths if classes else ())
    splits = layout.splits | layout.of_others(p.image for p in problems if p.is_fault)
    source = f"the masks in {Path(os.path.abspath(folder)).name}"
    dataset = Dataset(images, source, truths, splits=splits, problems=problems)
    if not truths:
        return dataset
    return _matched(dataset, classes, legend) if classes else _by_own_classes(dataset, legend)


def _apart(
    images: Sequence[InputFile], folder: Path, takes: Takes
) -> tuple[list[InputFile], list[InputFile]]:
    """Returns the pictures and the masks. Where one folder has both, the masks' names say so."""
    files = {
        os.path.realpath(x.path): x for x in find_images([str(folder)], takes=takes) if not x.error
    }
    places = {image: os.path.realpath(image.path) for image in images}
    if all(place in files for image, place in places.items() if not image.error):
        files = {place: file for place, file in files.items() if says_label(file.relative)}
    pictures = [image for image in images if places[image] not in files]
    if not (files and pictures):
        raise CnnvizError(
            f"--truth {folder} has no masks that can be told from the pictures. Keep them as "
            "pictures, such as PNG, in a folder of their own or with names such as 1_mask.png."
        )
    return pictures, list(files.values())


# Which value stands for which class.


def _legend_file(folder: Path) -> Path | None:
    folder = Path(os.path.abspath(folder))
    files = (place / name for place in (folder, folder.parent) for name in LEGENDS)
    return next(filter(os.path.isfile, files), None)


def _legend(file: Path) -> dict[int, str]:
    """Reads the name of each value or colour."""
    try:
        rows = split_rows(re.sub("[:;\t]", ",", file.read_text("utf-8-sig")), ",")
    except (OSError, ValueError) as error:
        raise CnnvizError(f"Cannot read {file} as UTF-8 text: {brief(error)}.") from error
    legend, order = dict[int, str](), [0, 1, 2]
    for line, cells in rows:
        numbers = [n for n in map(whole_number, cells) if n is not None and 0 <= n < 1 << 16]
        names = [cell for cell in cells if cell and whole_number(cell) is None]
        if cells[0].startswith("#") or not (numbers or legend):  # a comment, or the header
            heads = [x[0].lower() for x in cells if re.fullmatch("(?i)r(ed)?|g(reen)?|b(lue)?", x)]
            order = list(map(heads.index, "rgb")) if sorted(heads) == sorted("rgb") else order
            continue
        value = int(colour_value(np.take(numbers, order))) if len(numbers) == 3 else sum(numbers)
        if len(numbers) not in (1, 3) or len(names) != 1 or value in legend:
            raise CnnvizError(
                f"Line {line} of {file} needs a class's name and a value of its own, "
                "such as road,7 or road,128,64,128."
            )
        legend[value] = names[0]
    return legend


def _matched(dataset: Dataset, classes: Classes, legend: Mapping[int, str]) -> Dataset:
    """Gives each mask the model's classes. One with any other value is left out."""
    labels, masks = None, list(dataset.truths.values())
    if legend:
        names = [x for x in dict.fromkeys(legend.values()) if not _is_void(x) or classes.has(x)]
        labels = classes.as_labels(names)
        class_of = _by_name(legend, classes.named(labels) if labels else classes)
        notices = [naming_notice(labels, "the masks' list of classes")] if labels else []
    else:
        class_of, notice = _by_value(masks, classes)
        notices = [f"In the masks, {notice}."] if notice else []
    truths, problems = {}, list(dataset.problems)
    for image, mask in dataset.truths.items():
        if unknown := sorted(mask.pixels.keys() - class_of.keys()):
            what = f"'{legend[unknown[0]]}'" if unknown[0] in legend else value_text(unknown[0])
            message = f"its mask has {what}, which is no class of the model."
            problems.append(Problem("unknown label", image, message))
        elif {class_of[value] for value in mask.pixels} == {VOID}:
            problems.append(Problem("unknown label", image, "its mask leaves every pixel out."))
        else:
            truths[image] = replace(mask, class_of=class_of)
    return replace(dataset, truths=truths, labels=labels, problems=problems, notices=notices)


def _by_own_classes(dataset: Dataset, legend: Mapping[int, str]) -> Dataset:
    pixels = _all_pixels(dataset.truths.values())
    name_of = {
        value: legend.get(value, f"value {value_text(value)}")
        for value in sorted(pixels.keys() | legend.keys())
    }
    if not legend and _is_soft(pixels):
        name_of = {value: f"value {WHITE * (2 * value > WHITE)}" for value in name_of}
    index_of = {name: index for index, name in enumerate(dict.fromkeys(name_of.values()))}
    class_of = {value: index_of[name] for value, name in name_of.items()}
    truths = {image: replace(mask, class_of=class_of) for image, mask in dataset.truths.items()}
    return replace(dataset, truths=truths, labels=Labels(tuple(index_of)))


def _all_pixels(masks: Iterable[TrueMask]) -> Counter[int]:
    pixels = Counter[int]()
    for mask in masks:
        pixels.update(mask.pixels)
    return pixels


def _is_void(name: str) -> bool:
    return words(name) in ("void", "ignore", "unlabeled", "unlabelled")


def _by_name(legend: Mapping[int, str], classes: Classes) -> dict[int, int]:
    class_of = {}
    for value, name in legend.items():
        if (index := classes.labels.find(name)) is not None:
            class_of[value] = index
        elif _is_void(name):
            class_of[value] = VOID
        elif classes.is_multilabel and words(name) == "background":
            class_of[value] = NO_CLASS
    if max(class_of.values(), default=VOID) < 0:
        raise CnnvizError(
            f"No class of {classes.owner} is named as in the masks' list of classes: "
            f"{listed(list(legend.values()))}. Name its {classes.count} classes with --labels."
        )
    return class_of


def _by_value(masks: Sequence[TrueMask], classes: Classes) -> tuple[dict[int, int], str]:
    """Returns each value's class, and what should be said of that. Asks if nothing fits."""
    pixels = _all_pixels(masks)
    values, count, names = sorted(pixels), classes.count, classes.labels.names
    indices = {index: index for index in range(count)}
    is_pair = count == 2 and not classes.is_multilabel
    if values[-1] < count:
        return indices, ""
    if is_pair and _is_soft(pixels):
        halves = {value: int(2 * value > WHITE) for value in range(WHITE + 1)}
        return halves, f"the edges are soft, so values from 128 up are taken as {names[1]}"
    if is_pair and len(set(values) - {0}) == 1:
        return {0: 0, values[-1]: 1}, ""
    if classes.is_multilabel and values[-1] == count:
        class_of = {value: value - 1 for value in range(count + 1)}
        return class_of, f"0 is taken as no class, and 1 as {names[0]}"
    usual, notice = indices, ""
    if is_pair and not any({1, WHITE} <= mask.pixels.keys() for mask in masks):
        usual = indices | {WHITE: 1}
    elif count <= WHITE and WHITE in pixels and any(0 < value < count for value in values):
        usual, notice = indices | {WHITE: VOID}, f"pixels of {WHITE} are not judged"
    if usual.keys() >= set(values):
        return usual, notice
    if len(values) == count and values[-1] < COLOUR:
        pairs = [f"{value} as {name}" for value, name in zip(values, names, strict=True)]
        return dict(zip(values, indices, strict=True)), f"cnnviz takes {listed(pairs)}"
    fits = [usual.keys() >= mask.pixels.keys() for mask in masks if any(mask.pixels)]
    if np.mean(fits) >= 0.75:  # the few others are mistakes
        return usual, notice
    raise CnnvizError(
        f"The masks hold {listed(list(map(value_text, values)))}, and it is not clear how those "
        f"stand for the {count} classes of {classes.owner}. Put a classes.csv among the masks, "
        "with a line for each value, such as road,7 or road,128,64,128. One named void is left out."
    )


def _is_soft(pixels: Mapping[int, int]) -> bool:
    """Whether these are black and white blurred by resizing or JPEG, and not objects' numbers."""
    light = {value: count for value, count in pixels.items() if 2 * value > WHITE}
    white = sum(count for value, count in light.items() if value > 0.9 * WHITE)
    return max(pixels) <= WHITE and len(light) > 2 and 2 * white > sum(light.values())
