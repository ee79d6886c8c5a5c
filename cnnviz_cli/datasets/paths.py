"""Which picture a table's cell means."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from cnnviz_cli.images.find import Found

# Label Studio puts eight hex digits before the name of each file that is uploaded to it.
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
FOREIGN = re.compile(r"/|\.\./|[A-Za-z][A-Za-z0-9]*:/")  # from another machine, or an address
MOST_ROOTS = 100


class PictureIndex:
    """Finds pictures by their place, or else by the end of their path."""

    def __init__(self, images: Sequence[Found], table_folder: Path) -> None:
        self._real = cache(os.path.realpath)
        self._by_place = {self._place(image.given): image for image in images}
        self._by_name: dict[str, list[Found]] = defaultdict(list)
        for image in images:
            name = _normal(image.path.name).casefold()
            for known_as in {name, os.path.splitext(name)[0]}:
                self._by_name[known_as].append(image)
        self._bases = [str(table_folder), ""]
        roots = {_normal(image.given.removesuffix(image.relative)) for image in images}
        self._roots = sorted(roots) if len(roots) < MOST_ROOTS else []

    def named(self, cell: str) -> list[Found]:
        """The pictures with this file name, in any folder. The extension may be left out."""
        name = _normal(cell).rpartition("/")[2].casefold()
        if name in self._by_name:
            return self._by_name[name]
        name = _normal(unquote(name)).removeprefix("?d=").rpartition("/")[2].partition("?")[0]
        return self._by_name.get(name) or self._by_name.get(UPLOAD_PREFIX.sub("", name), [])

    def find(self, cell: str) -> list[Found] | None:
        """The pictures that a path may mean, or None for a file that was not asked for."""
        path = _normal(cell)
        places = [os.path.join(base, path) for base in self._bases]
        for bases in ([self._bases[0]], [""], self._roots):
            found = (self._by_place.get(self._place(os.path.join(base, path))) for base in bases)
            if pictures := list(dict.fromkeys(filter(None, found))):
                return pictures
        if any(map(os.path.isfile, places)):
            return None
        folders = _folders(unquote(path).replace("?d=", ""))

        def shared(image: Found) -> int:
            own = _folders(_normal(os.path.abspath(image.given)))
            return sum(takewhile(bool, map(str.__eq__, own[::-1], folders[::-1])))

        def needed(image: Found) -> int:
            """A foreign path need only agree on the part under the folder that was searched."""
            if "/data/upload/" in path:  # Label Studio keeps no folders
                return 0
            return image.relative.count("/") if FOREIGN.match(path) else len(folders)

        fits = {image: n for image in self.named(path) if (n := shared(image)) >= needed(image)}
        return [image for image, count in fits.items() if count == max(fits.values())]

    def _place(self, path: str) -> str:
        folder, name = os.path.split(path)
        return _normal(os.path.join(self._real(folder), name))


def _normal(path: str) -> str:
    return unicodedata.normalize("NFC", path.replace("\\", "/"))


def _folders(path: str) -> list[str]:
    return [folder for folder in path.casefold().split("/")[:-1] if folder not in ("", ".")]
