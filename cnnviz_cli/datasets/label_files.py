"""Finds the label file of each picture, and accounts for those that have no picture."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from cnnviz_cli.datasets.dataset import Problem
from cnnviz_cli.datasets.folders import NO_PICTURE, passed_over
from cnnviz_cli.datasets.objects import Objects
from cnnviz_cli.datasets.pairing import paired, unpaired
from cnnviz_cli.images.find import EXTENSIONS, InputFile, files_under
from cnnviz_cli.models.labels import read_labels
from cnnviz_cli.support.errors import CnnvizError, brief

PICTURE_FOLDERS = ("images", "jpegimages")
LABEL_FOLDERS = ("labels", "Labels", "annotations", "Annotations")
NAME_FILES = ("classes.txt", "*.names", "*.yaml", "*.yml")
LEVELS_SEARCHED = 4  # folders above the labels, for the classes' names


class Kind(NamedTuple):
    """A kind of label file, by its suffix and the start of its content."""

    suffix: str
    start: re.Pattern[bytes]

    def fits(self, path: Path) -> bool:
        """Tells a file of boxes from the notes and the lists of names that lie among them."""
        if path.suffix != self.suffix or path.name == "classes.txt" or not os.path.isfile(path):
            return False
        try:
            with path.open("rb") as file:
                return bool(self.start.match(file.read(400)))
        except OSError:
            return True


def find_label_files(
    images: Sequence[InputFile], kind: Kind, folder: Path | None
) -> tuple[dict[InputFile, Path], list[Problem]]:
    """Looks in the folder or, without one, where such files usually lie."""

    @cache
    def may_have_any(pictures: str) -> bool:
        """Most folders have no such file, and looking for each picture's own takes long."""
        *apart, own = label_places(Path(os.path.abspath(pictures)))
        try:
            is_beside = any(name.lower().endswith(kind.suffix) for name in os.listdir(own))
        except OSError:
            return True
        return is_beside or any(map(os.path.lexists, apart))

    if not folder:
        near = [x for x in images if may_have_any(os.path.dirname(x.file or x.given))]
        files = {image: path for image in near if (path := _label_file(image, kind))}
        return files, list(_without_pictures(images, files, kind)) if files else []
    found = [file for file in files_under(str(folder)) if file.path.suffix == kind.suffix]
    if not any(kind.fits(file.path) for file in found):
        return {}, []
    unreadable = passed_over(images)
    pairs = paired([*images, *unreadable], found, "label file")
    problems = [Problem("passed over", x, NO_PICTURE) for x in unreadable if x in pairs]
    problems += (p for p in unpaired(images, found, pairs, "label file") if kind.fits(p.image.path))
    return {x: Path(os.path.abspath(pairs[x].path)) for x in images if x in pairs}, problems


def read_each(
    files: Mapping[InputFile, Path], read: Callable[[Path], Objects]
) -> tuple[dict[InputFile, Objects], list[Problem]]:
    objects, problems = {}, []
    for image, file in files.items():
        try:
            if not image.error:
                objects[image] = replace(read(file), file=file)
        except (OSError, ValueError) as error:
            cause = "it is not UTF-8 text" if isinstance(error, UnicodeError) else brief(error)
            problems.append(Problem("unknown label", image, f"{file.name}: {cause}."))
    return objects, problems


def other_labels(image: InputFile) -> Path | None:
    """Returns a file that holds the picture's labels, and is not YOLO's text."""
    places = label_places(Path(os.path.abspath(image.path)))
    files = (path.with_suffix(suffix) for path in places for suffix in (".xml", ".json", ".TXT"))
    return next(filter(os.path.isfile, files), None)


def label_places(path: Path) -> list[Path]:
    """Labels lie in `labels` where the picture lies in `images`, or else beside the picture."""
    swapped = [
        folder.with_name(name) / path.relative_to(folder)
        for folder in (path, *path.parents)
        if folder.name.lower() in PICTURE_FOLDERS
        for name in LABEL_FOLDERS
    ]
    return [*swapped, path]


def _label_file(image: InputFile, kind: Kind) -> Path | None:
    places = label_places(Path(os.path.abspath(image.path)))
    return next(filter(os.path.lexists, (path.with_suffix(kind.suffix) for path in places)), None)


def _without_pictures(
    images: Sequence[InputFile], files: Mapping[InputFile, Path], kind: Kind
) -> Iterator[Problem]:
    """Yields a problem for each label file that belongs to none of the pictures."""
    seen = set(files.values())
    unreadable = {_label_file(other, kind): other for other in passed_over(images)}
    searched = {image.root for image in images if image.search}

    @cache
    def stems(folder: Path) -> set[str]:
        pictures = (x for x in folder.glob("*") if EXTENSIONS.fullmatch(x.suffix.lower()))
        return {picture.stem for picture in pictures}

    for root in sorted({image.root for image in images}):
        own = Path(os.path.abspath(root))
        for folder in filter(os.path.isdir, label_places(own)):
            names = (
                (x.relative for x in files_under(str(folder)))
                if root in searched
                else os.listdir(folder)
            )
            for name in sorted(names):
                if (path := folder / name) in seen or not kind.fits(path):
                    continue
                seen.add(path)
                file = InputFile(os.path.relpath(path), name)
                if path in unreadable:
                    yield Problem("passed over", unreadable[path], NO_PICTURE)
                elif path.stem in stems((own / name).parent):
                    yield Problem("not asked for", file, "its picture was not asked for.")
                else:
                    yield Problem("no file", file, "it holds the labels of a missing picture.")


def names_near(label_file: Path, known: tuple[str, ...]) -> dict[int, str]:
    """Returns the classes' names from the nearest folder that has a list of them."""
    for folder in label_file.parents[:LEVELS_SEARCHED]:
        found = {
            read_labels(path).names: path.name
            for pattern in NAME_FILES
            for path in sorted(filter(os.path.isfile, folder.glob(pattern)))
            if path.suffix in (".txt", ".names") or has_key(path, "names")
        }
        if len(found) > 1 and known not in found:
            raise CnnvizError(
                f"{' and '.join(found.values())} in {folder.name} name the classes differently. "
                "Give the right one with --labels, or remove the other."
            )
        if found:
            return dict(enumerate(known if known in found else next(iter(found))))
    return {}


def has_key(path: Path, key: str) -> bool:
    """Whether a YAML file has this key at its top."""
    pattern = rb"(?m)^(\xef\xbb\xbf)?%b:" % key.encode()
    return os.access(path, os.R_OK) and bool(re.search(pattern, path.read_bytes()))
