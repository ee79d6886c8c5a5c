"""Reads back the results in an output folder, and finds those whose picture has gone.

A record holds no absolute path, only the picture's name and digests of its path and its folders. So
a missing picture is located by trying likely paths until one has a matching digest.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from sys import intern

from cnnviz_cli.images.find import Found, files_under, find_images
from cnnviz_cli.store.folder import path_id, relative_to
from cnnviz_cli.store.publisher import Origin
from cnnviz_cli.store.records import SCHEMA, Record, read_record
from cnnviz_cli.support.errors import CnnvizError, ImageError
from cnnviz_cli.support.files import changed_while_read


@dataclass(frozen=True, slots=True)
class StoredMap:
    """The fields that identify a stored gradcam file. Its maps stay on disk until needed."""

    file: str
    image: str
    path_id: str
    digest: str
    model_id: str
    head: str | None
    model_digest: str
    revision: int
    folders: tuple[str, ...]  # the IDs of the folders above the image, innermost first
    dropped: tuple[str, ...]  # the IDs of images that had been deleted when this was written

    @property
    def owner(self) -> tuple[str, str | None]:
        """The model file and the head that made it. Retraining does not change these."""
        return self.model_id, self.head

    @classmethod
    def of(cls, file: str, record: Record) -> "StoredMap":
        return cls(
            file,
            record["image"],
            record["source"]["path_id"],
            record["source"]["digest"],
            intern(record["model_id"]),
            record["settings"]["head"],
            intern(record["model_digest"]),
            record.get("revision", 0),
            tuple(map(intern, record.get("folders", ()))),
            tuple(record.get("dropped", ())),
        )


def stored_results(folder: Path) -> Iterator[tuple[Found, Record]]:
    """Yields every file under the folder that holds a record, in sorted order."""
    if not folder.is_dir():
        raise CnnvizError(f"{folder} is not a folder. Give one that cnnviz wrote with -o.")
    for file in files_under(str(folder)):
        if record := read_record(file.path):
            if record["schema"] != SCHEMA:
                raise CnnvizError(
                    f"{file.given} was written by a newer cnnviz. Upgrade to read it."
                )
            yield file, record


def gradcam_entries(folder: Path) -> list[StoredMap]:
    """Lists the files under the folder that `gradcam` wrote."""
    return [
        StoredMap.of(file.given, record)
        for file, record in stored_results(folder)
        if record["command"] == "gradcam"
    ]


def read_again(file: str) -> Record:
    """Reads the record of a file that had one a moment ago."""
    if record := read_record(Path(file)):
        return record
    raise changed_while_read(file)


def folder_ids(picture: Path, out: Path) -> list[str]:
    """Returns the IDs of the folders above a picture, innermost first.

    It stops at the folder that also holds `out`, so the IDs stay the same when a checkout moves.
    """
    ids = []
    for folder in relative_to(picture, out).parents:
        ids.append(path_id(out / folder, out))
        if folder.name == "..":
            break
    return ids


class Absences:
    """Compares a folder of pictures with the stored results in the folder `out`."""

    def __init__(self, folder: str, out: Path, entries: Sequence[StoredMap]) -> None:
        self._folder, self._out = Path(folder), out
        present = {
            path_id(image.path, out): image for image in find_images([folder]) if not image.error
        }
        self._elsewhere = [entry for entry in entries if entry.path_id not in present]
        in_place = [
            (entry, present[entry.path_id]) for entry in entries if entry.path_id in present
        ]
        known = {entry.path_id for entry, _ in in_place}
        self._strangers = [image for key, image in present.items() if key not in known]
        placed = _by_folder(self._folder, out, self._elsewhere, present.values())
        placed |= _by_path(self._folder, out, self._elsewhere, in_place)
        self._has_moved = not in_place and not placed
        self.left = _missing(placed)  # where each one was, by path_id

    def lost(self) -> dict[str, Path]:
        """Returns the missing pictures by ID, also matching pictures by their content.

        A renamed picture is thus not lost, and losses are found even if the whole folder has moved.
        """
        if not (self.left or (self._has_moved and self._elsewhere)):
            return {}
        strangers = _by_content(self._strangers, self._out)
        left = self.left or _missing(_by_name(self._folder, self._out, self._elsewhere, strangers))
        renamed = {entry.path_id for entry in self._elsewhere if entry.digest in strangers}
        return {key: path for key, path in left.items() if key not in renamed}


def _missing(pictures: Mapping[str, Path]) -> dict[str, Path]:
    """Keeps the paths that do not exist."""
    return {key: path for key, path in pictures.items() if not os.path.lexists(path)}


def _by_content(images: Iterable[Found], out: Path) -> dict[str, Found]:
    """Indexes images by the digest of their content."""
    found = {}
    for image in images:
        with suppress(ImageError):  # it gets its own error when its turn comes
            found[Origin.of(image, out).digest] = image
    return found


def _by_folder(
    folder: Path, out: Path, entries: Iterable[StoredMap], present: Iterable[Found]
) -> dict[str, Path]:
    """Locates the entries whose stored folder IDs match `folder` or one of its subfolders."""
    inside = {Path(), *(above for image in present for above in Path(image.relative).parents)}
    by_id = {path_id(folder / subfolder, out): folder / subfolder for subfolder in inside}
    return {
        entry.path_id: by_id[key] / ("…" if depth else "") / PurePosixPath(entry.image).name
        for entry in entries
        for depth, key in reversed(list(enumerate(entry.folders)))
        if key in by_id
    }


def _by_path(
    folder: Path,
    out: Path,
    entries: Iterable[StoredMap],
    in_place: Iterable[tuple[StoredMap, Found]],
) -> dict[str, Path]:
    """Locates entries by joining their stored name to `folder`, and checking the path's ID.

    A name may start above the folder. It may also start in a subfolder, which is learnt from the
    pictures that are still in place.
    """
    starts = set()
    for entry, image in in_place:
        *above, _ = PurePosixPath(image.relative).parts
        unnamed = len(above) + 1 - len(PurePosixPath(entry.image).parts)
        if unnamed > 0:
            starts.add(folder.joinpath(*above[:unnamed]))
    placed = {}
    for entry in entries:
        parts = PurePosixPath(entry.image).parts
        guesses = [folder.joinpath(*parts[cut:]) for cut in range(len(parts))]
        guesses += [start / entry.image for start in starts if not entry.folders]
        for guess in guesses:
            if path_id(guess, out) == entry.path_id:
                placed[entry.path_id] = guess
    return placed


def _by_name(
    folder: Path, out: Path, entries: Sequence[StoredMap], by_content: Mapping[str, Found]
) -> dict[str, Path]:
    """Locates entries after the folder has moved, learning its old name from those that remain."""
    old_names = set()
    for entry in entries:
        if image := by_content.get(entry.digest):
            depth = len(PurePosixPath(image.relative).parts)
            old_names.add(PurePosixPath(*PurePosixPath(entry.image).parts[:-depth]))
    return {
        entry.path_id: folder / PurePosixPath(entry.image).relative_to(old)
        for entry in entries
        # If the picture is still where it was, this folder is a selection and not a move.
        if not (os.path.exists(entry.image) and path_id(Path(entry.image), out) == entry.path_id)
        for old in old_names
        if PurePosixPath(entry.image).is_relative_to(old)
    }
