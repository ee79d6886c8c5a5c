"""Reads Pascal VOC's labels: an XML file for each picture, with boxes in pixels."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

from cnnviz_cli.datasets.classes import whole_number
from cnnviz_cli.datasets.columns import tick
from cnnviz_cli.datasets.dataset import Problem
from cnnviz_cli.datasets.label_files import Kind, find_label_files, names_near, read_each
from cnnviz_cli.datasets.objects import Annotations, Objects, box_row, inclusive
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError, brief

XML = Kind(".xml", re.compile(rb".*<annotation\b(?!s)", re.DOTALL))
EDGES = ("xmin", "ymin", "xmax", "ymax")
SETS = ("trainval", "train", "val", "test")  # a later one wins


def read_voc(
    images: Sequence[InputFile], known_names: Sequence[str], folder: Path | None = None
) -> Annotations | None:
    """Reads the pictures' files, or returns None if there are none. See `read_yolo`."""
    files, problems = find_label_files(images, XML, folder)
    if not any(map(XML.fits, files.values())):
        return None
    numbers: dict[str, int] = {}
    objects, faults = read_each(files, lambda file: _objects(file, numbers))
    bare = (image for image in images if not (image.error or image in files))
    faults += [Problem("no row", image, "it has no XML file.") for image in bare]
    found = Annotations("VOC labels", objects, dict(enumerate(numbers)), problems + faults)
    order = names_near(next(iter(files.values())), tuple(known_names))
    return replace(found.renumbered(list(order.values())), splits=_splits(images))


def _objects(file: Path, numbers: dict[str, int]) -> Objects:
    """A difficult object is neither right nor wrong. `numbers` gains any class that is new."""
    try:
        root = ElementTree.parse(file).getroot()
    except (ElementTree.ParseError, LookupError) as error:
        raise ValueError(f"it is not valid XML ({error})") from error
    if root.tag != "annotation":
        raise ValueError("it is not in Pascal VOC's format")
    rows = []
    for element in root.findall("object"):
        name = element.findtext("name", "").strip()
        edges = [element.findtext(f"bndbox/{edge}", "").strip() for edge in EDGES]
        if not (name and all(edges)):
            raise ValueError("an object lacks its name or its box")
        box = inclusive(*map(float, edges))
        is_difficult = tick(element.findtext("difficult", "").strip()) == 1
        rows.append(box_row(box, numbers.setdefault(name, len(numbers)), is_difficult))
    sides = (root.findtext(f"size/{side}", "").strip() for side in ("width", "height"))
    size = Size(*(whole_number(side) or 0 for side in sides))
    return Objects.of(rows, size if min(size) > 0 else None)


def _splits(images: Sequence[InputFile]) -> dict[InputFile, str]:
    """The splits that ImageSets lists, if it lies in a folder that was searched."""
    split_of: dict[tuple[str, str], str] = {}
    for root in {image.root for image in images if image.search}:
        for file in filter(os.path.isfile, (Path(root, f"ImageSets/Main/{x}.txt") for x in SETS)):
            try:
                split_of |= {(root, x): file.stem for x in file.read_text("utf-8-sig").split()}
            except (OSError, ValueError) as error:
                raise CnnvizError(f"Cannot read {file}: {brief(error)}.") from error
    return {x: split for x in images if (split := split_of.get((x.root, x.path.stem)))}
