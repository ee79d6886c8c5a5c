"""Pairs the masks or label files in a folder with their pictures, by name."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePath

from cnnviz_cli.datasets.dataset import Problem
from cnnviz_cli.datasets.splits import side_of
from cnnviz_cli.datasets.table import listed
from cnnviz_cli.images.find import EXTENSIONS, InputFile, name_parts
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.tables import words

SAYS_LABEL = re.compile(
    r"(mask|label|seg|segmentation|annotation|anno?|gt|truth|groundtruth|trimap|target)s?"
)
SAYS_PICTURE = re.compile(r"(image|jpegimage|img|picture|photo|input|raw|sat)s?")
Name = tuple[str, ...]


def says_label(path: str) -> bool:
    return any(map(SAYS_LABEL.fullmatch, _words(path)))


def _words(name: str) -> list[str]:
    return re.findall(r"\d+|[^\d ]+", words(unicodedata.normalize("NFC", name)))


def _bare(name: str) -> Name:
    """A name without the words that only say what kind of file it is."""
    return tuple(
        x for x in _words(name) if not (SAYS_LABEL.fullmatch(x) or SAYS_PICTURE.fullmatch(x))
    )


def _folders(path: str) -> tuple[Name, ...]:
    return tuple(filter(None, map(_bare, PurePath(path).parent.parts)))


def paired(
    images: Sequence[InputFile], files: Sequence[InputFile], noun: str
) -> dict[InputFile, InputFile]:
    """Pairs equal names, and then those that differ by a word such as `mask` or by an ending.

    A file's subfolders must be the last of its picture's folders.
    """
    named: dict[object, list[InputFile]] = defaultdict(list)
    for file in files:
        stem, folders = name_parts(file.path)[0], _folders(file.relative)
        names = [stem, _bare(stem), _bare(re.sub(r"[ _.-]+[^\W\d_]+$", "", stem))]
        for looseness, name in enumerate(names):
            named[looseness, folders, name].append(file)
        named[0, folders, file.path.name].append(file)
    claims: dict[InputFile, dict[tuple[int, int], list[InputFile]]] = defaultdict(dict)
    for image in images:
        stem, folders = name_parts(image.path)[0], _folders(os.path.abspath(image.given))
        ways = [(0, image.path.name), (0, stem), (1, _bare(stem)), (2, _bare(stem))]
        found = (
            ((looseness, -depth), own)
            for looseness, name in ways
            for depth in range(len(folders), -1, -1)
            if (own := named.get((looseness, folders[len(folders) - depth :], name)))
        )
        distance, own = next(found, ((0, 0), []))
        if own[1:]:
            raise CnnvizError(
                f"It is not clear which {noun} belongs to {image.relative}: "
                f"{listed([file.relative for file in own], ' or ')}. Keep one in that folder."
            )
        for file in own:
            claims[file].setdefault(distance, []).append(image)
    pairs = {}
    for file, by_distance in claims.items():
        own = by_distance[min(by_distance)]
        if own[1:]:
            raise CnnvizError(
                f"It is not clear which picture the {noun} {file.relative} belongs to: "
                f"{listed([image.relative for image in own], ' or ')}. "
                f"Give each {noun} the same subfolder and name as its picture."
            )
        pairs[own[0]] = file
    if not pairs:
        raise CnnvizError(
            f"No {noun} is named after a picture: one is {files[0].relative}, and a picture is "
            f"{images[0].relative}. Give each {noun} the same subfolder and name as its picture."
        )
    return pairs


def unpaired(
    images: Sequence[InputFile],
    files: Sequence[InputFile],
    pairs: Mapping[InputFile, InputFile],
    noun: str,
) -> Iterator[Problem]:
    """Yields a problem for each file that belongs to none of the pictures."""
    taken = set(pairs.values())
    folders = {Path(os.path.abspath(image.path)).parent for image in images}
    asked = {name for folder in folders for name in folder.parts}
    places = {os.path.abspath(file.path) for file in (*images, *files)}
    beside = {
        _bare(path.stem)
        for folder in folders
        for path in folder.glob("*")
        if EXTENSIONS.fullmatch(path.suffix.lower()) and str(path) not in places
    }
    is_one_split = any(side_of(Path(os.path.abspath(image.root)).name) for image in images[:1])
    is_one_split |= any(side_of(folder.parent.name) for folder in folders) and len(folders) == 1
    for file in (file for file in files if file not in taken):
        splits = set(filter(side_of, file.relative.split("/")[:-1]))
        if (is_one_split and splits - asked) or _bare(file.path.stem) in beside:
            yield Problem("not asked for", file, "its picture was not asked for.")
        else:
            yield Problem("no file", file, f"it is the {noun} of a missing picture.")
