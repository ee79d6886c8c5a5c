"""Finds the picture that a path in a table or in COCO's JSON means."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from cnnviz_cli.datasets.splits import folders_of, side_of
from cnnviz_cli.images.find import EXTENSIONS, NIFTI, NO_PHOTOS, InputFile

# Label Studio puts eight hex digits before the name of each file that is uploaded to it.
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
FOREIGN = re.compile(r"/|~|\.\./|[A-Za-z][A-Za-z0-9]*:/")  # from another machine, or an address
MOST_ROOTS = 100
Folders = tuple[str, ...]
ByEnding = dict[Folders, list[InputFile]]


class PictureIndex:
    """Finds pictures by their place, or else by the end of their path."""

    def __init__(self, images: Sequence[InputFile], table_folder: Path) -> None:
        self._real = cache(lambda base, folder: _normal(os.path.realpath(Path(base, folder))))
        self._listing, self._endings = cache(_listing), cache(self._endings_of)
        self._by_place = {self._place("", image.given): image for image in images}
        self._by_name: dict[str, list[InputFile]] = defaultdict(list)
        for image in images:
            name = _normal(image.path.name).casefold()
            for known_as in {name, os.path.splitext(name)[0], NIFTI.sub("", name)}:
                self._by_name[known_as].append(image)
        self._table_folder = str(table_folder)
        roots = {_normal(image.root) for image in images}
        self._roots = sorted(roots) if len(roots) < MOST_ROOTS else []

    def named(self, cell: str) -> list[InputFile]:
        """Returns the pictures with this file name, which may lack its extension."""
        return self._by_name.get(self._name(cell), [])

    def count(self, cells: Iterable[str]) -> int:
        """Returns how many pictures have a name that is in these cells."""
        names = set(map(self._name, set(cells)))
        return len({id(image) for name in names for image in self._by_name.get(name, ())})

    def find(self, cells: Sequence[str]) -> list[Sequence[InputFile]]:
        """Returns the pictures that each path may mean."""
        found = {cell: self._find(cell) for cell in set(cells)}
        if not any(found.values()):
            found |= self._under_renamed_root(found)
        return [found[cell] for cell in cells]

    def is_exact(self, cell: str) -> bool:
        """Whether the path leads from the table's folder straight to a picture."""
        return self._place(self._table_folder, _normal(cell)) in self._by_place

    def exists(self, cell: str) -> bool:
        """Whether the path means a file near the table or the pictures, asked for or not."""
        folder, name = os.path.split(_normal(cell))
        bases = [self._table_folder, "", *self._roots]
        places = [os.path.join(base, folder) for base in bases]
        if folder:
            places += [os.path.join(root, os.pardir, folder) for root in self._roots]
        if "/" in folder:  # the table may call its own folder by another name
            places.append(os.path.join(self._table_folder, folder.partition("/")[2]))
        return any(name.casefold() in self._listing(place) for place in places)

    def _name(self, cell: str) -> str:
        name = _normal(cell).rpartition("/")[2].casefold()
        if name in self._by_name:
            return name
        name = _normal(unquote(name)).removeprefix("?d=").rpartition("/")[2].partition("?")[0]
        return name if name in self._by_name else UPLOAD_PREFIX.sub("", name)

    def _find(self, cell: str) -> Sequence[InputFile]:
        path = _normal(cell)
        if not self.named(path):
            return []
        for bases in ([self._table_folder], [""], self._roots):
            found = (self._by_place.get(self._place(base, path)) for base in bases)
            if pictures := list(dict.fromkeys(filter(None, found))):
                return pictures
        if any(os.path.isfile(os.path.join(base, path)) for base in (self._table_folder, "")):
            return []
        folders = _folders(path)
        if "/data/upload/" in path:  # Label Studio keeps no folders
            folders = ()
        if pictures := self._endings(self._name(path))[0].get(folders, []):
            return pictures
        return self._by_searched_part(path)[1] if FOREIGN.match(path) else []

    def _by_searched_part(self, path: str) -> tuple[Folders, Sequence[InputFile]]:
        """Matches all of a picture's path under the folder searched, and returns what is left."""
        folders, whole = _folders(path), self._endings(self._name(path))[1]
        for start in range(len(folders) + 1):
            if pictures := whole.get(folders[start:]):
                # The same name may occur in each split.
                theirs = side_of(folders[start - 1]) if start else None
                ours = next(filter(None, map(side_of, folders_of(pictures[0]))), None)
                if theirs and ours and theirs != ours and not any(map(side_of, folders[start:])):
                    break
                return folders[:start], pictures
        return (), []

    def _under_renamed_root(self, cells: Iterable[str]) -> dict[str, Sequence[InputFile]]:
        """Matches paths that all start with one folder that is now called otherwise."""
        found = {cell: self._by_searched_part(cell) for cell in cells if self.named(cell)}
        found = {c: match for c, match in found.items() if match[1] and not self.exists(c)}
        is_one_root = len({root for root, _ in found.values()}) == 1
        return {cell: pictures for cell, (_, pictures) in found.items()} if is_one_root else {}

    def _endings_of(self, name: str) -> tuple[ByEnding, ByEnding]:
        """The pictures of one name by each ending of their folders, and by the long ones only."""
        every: ByEnding = defaultdict(list)
        whole: ByEnding = defaultdict(list)
        for image in self._by_name[name]:
            folders = _folders(os.path.abspath(image.given))
            for start in range(len(folders) + 1):
                every[folders[start:]].append(image)
                if len(folders) - start >= image.relative.count("/"):
                    whole[folders[start:]].append(image)
        return every, whole

    def _place(self, base: str, path: str) -> tuple[str, str]:
        folder, name = os.path.split(path)
        return self._real(base, folder), _normal(name)


def absent(cell: str, row: int) -> InputFile:
    """Returns a stand-in for a row's missing file, which shows no path of another machine."""
    path = cell.replace("\\", "/")
    name = PurePosixPath(path).name
    shown = name if FOREIGN.match(path) else path
    return InputFile(shown, shown, row=row)


def _listing(folder: str) -> set[str]:
    """The folded names in a folder, and those of its pictures without their extension too."""
    try:
        names = {_normal(name).casefold() for name in os.listdir(folder or os.curdir)}
    except (OSError, ValueError):
        return set()
    pairs = map(os.path.splitext, names)
    stems = {stem for stem, extension in pairs if EXTENSIONS.fullmatch(extension)}
    stems |= {NO_PHOTOS.sub("", name) for name in names if NO_PHOTOS.search(name)}
    return stems | {name for name in names if "." in name}


def _normal(path: str) -> str:
    return unicodedata.normalize("NFC", path.replace("\\", "/"))


def _folders(path: str) -> Folders:
    parts = _normal(unquote(path)).replace("?d=", "").casefold().split("/")
    return tuple(folder for folder in parts[:-1] if folder not in ("", "."))
