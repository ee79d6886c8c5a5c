"""Reads back the results in an output folder: which are in force, and whose picture has gone.

Every `gradcam` file stores a revision number. For each image, the results in force are those with
the highest one. `Revisions` chooses the number when files are written, and `BaselineIndex` reads it
back. A file's time would not survive a checkout, and a stored time would give a repeated command
different bytes.

A record holds no absolute path, only the picture's name and digests of its path and its folders. So
a missing picture is located by trying likely paths until one has a matching digest.
"""

import os
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from sys import intern

from cnnviz_cli.images.find import InputFile, Takes, files_under, find_images
from cnnviz_cli.models.model import Model
from cnnviz_cli.store.folder import STEM_BYTES, Destination, path_id, relative_to
from cnnviz_cli.store.publisher import Origin, model_id
from cnnviz_cli.store.records import SCHEMA, Record, read_record, results_in
from cnnviz_cli.support.errors import CnnvizError, ImageError
from cnnviz_cli.support.files import changed_while_read
from cnnviz_cli.support.text import file_name_part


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


def stored_results(folder: Path) -> Iterator[tuple[InputFile, Record]]:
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
        if record["command"] == "gradcam" and "frame" not in record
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

    def __init__(self, folder: str, out: Path, entries: Sequence[StoredMap], takes: Takes) -> None:
        self._folder, self._out = Path(folder), out
        present = {
            path_id(image.path, out): image
            for image in find_images([folder], takes=takes)
            if not image.error
        }
        self._elsewhere = [entry for entry in entries if entry.path_id not in present]
        in_place = [
            (entry, present[entry.path_id]) for entry in entries if entry.path_id in present
        ]
        known = {entry.path_id for entry, _ in in_place}
        self._unknown = [image for key, image in present.items() if key not in known]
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
        unknown = _by_content(self._unknown, self._out)
        left = self.left or _missing(_by_name(self._folder, self._out, self._elsewhere, unknown))
        renamed = {entry.path_id for entry in self._elsewhere if entry.digest in unknown}
        return {key: path for key, path in left.items() if key not in renamed}


def _missing(pictures: Mapping[str, Path]) -> dict[str, Path]:
    """Keeps the paths that do not exist."""
    return {key: path for key, path in pictures.items() if not os.path.lexists(path)}


def _by_content(images: Iterable[InputFile], out: Path) -> dict[str, InputFile]:
    """Indexes images by the digest of their content."""
    found = {}
    for image in images:
        with suppress(ImageError):  # it gets its own error when its turn comes
            found[Origin.of(image, out).digest] = image
    return found


def _by_folder(
    folder: Path, out: Path, entries: Iterable[StoredMap], present: Iterable[InputFile]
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
    in_place: Iterable[tuple[StoredMap, InputFile]],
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
    folder: Path, out: Path, entries: Sequence[StoredMap], by_content: Mapping[str, InputFile]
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


class Revisions:
    """Numbers the files that a model writes to a folder, so that they become the ones in force."""

    def __init__(self, folder: Path, model: Model) -> None:
        self._folder, self._digest, self._takes = folder, model.digest, model.description.takes
        self._owner = (model_id(model, folder), model.head_id)
        self._names = cache(_sorted_names)
        self._named_like = cache(self._read_named_like)
        self._everything = cache(lambda: gradcam_entries(folder))

    def marks(self, origin: Origin, targets: Iterable[Destination]) -> Record:
        """Returns the fields to store in each of an image's files.

        Files that are only rewritten keep their revision, so a repeated command changes nothing.

        Args:
            origin: The image.
            targets: The files that this run writes for it.
        """
        paths = {str(target.path) for target in targets}
        earlier = list(self._earlier(origin))
        standing = [entry for entry in earlier if entry.file not in paths]
        same = (e for e in earlier if e.file in paths and e.model_digest == self._digest)
        rivals = (e for e in standing if e.owner == self._owner)
        revision = _highest(same)
        if revision <= _highest(rivals):
            revision = _highest(standing) + 1
        folders = folder_ids(origin.image.path, self._folder)
        return {"revision": revision, "folders": folders, "dropped": self._dropped(origin)}

    def _dropped(self, origin: Origin) -> list[str]:
        """Returns the IDs of deleted images, which are stored on a folder's first image."""
        search = origin.image.search
        if not search or not self._everything():
            return []
        return sorted(Absences(search.folder, self._folder, self._everything(), self._takes).left)

    def _earlier(self, origin: Origin) -> Iterator[StoredMap]:
        """Yields the image's stored results, from each subfolder that could mirror its path."""
        above = Path(os.path.abspath(origin.image.path)).parts[1:-1]
        prefix = file_name_part(origin.image.path.stem, STEM_BYTES) + "."
        for start in range(len(above) + 1):
            folder = self._folder.joinpath(*above[start:])
            if self._names(folder):
                yield from self._named_like(folder, prefix).get(origin.path_id, [])

    def _read_named_like(self, folder: Path, prefix: str) -> dict[str, list[StoredMap]]:
        """Reads the results whose file names start with `prefix`, and groups them by image."""
        names, by_image = self._names(folder), dict[str, list[StoredMap]]()
        after = prefix[:-1] + chr(ord(prefix[-1]) + 1)
        for name in names[bisect_left(names, prefix) : bisect_left(names, after)]:
            record = read_record(folder / name)
            if record and (record["schema"], record["command"]) == (SCHEMA, "gradcam"):
                entry = StoredMap.of(str(folder / name), record)
                by_image.setdefault(entry.path_id, []).append(entry)
        return by_image


class BaselineIndex:
    """Finds the results in force for each image of a baseline folder."""

    def __init__(self, folder: Path, model: Model, notify: Callable[[str], None]) -> None:
        self._folder, self._model, self._model_id = folder, model, model_id(model, folder)
        self._entries = gradcam_entries(folder)
        by_path: dict[str, list[StoredMap]] = {}
        for entry in self._entries:
            by_path.setdefault(entry.path_id, []).append(entry)
        self._by_path = {key: _newest_of_each_model(all_) for key, all_ in by_path.items()}
        self._by_content: dict[str, list[StoredMap]] = {}
        for entries in self._by_path.values():
            for entry in entries:
                self._by_content.setdefault(entry.digest, []).append(entry)
        if any(map(self._is_mixed, self._by_path.values())):
            notify(
                f"{folder} holds results of several trainings and does not say which is newest. "
                "Renew it with `cnnviz gradcam`."
            )

    def results_for(self, image: InputFile) -> list[Record]:
        """Returns an image's results, found by its path or, failing that, by its content."""
        origin = Origin.of(image, self._folder)
        entries = self._by_path.get(origin.path_id) or self._by_content.get(origin.digest, [])
        # An overlay, a panel and an array of one map all hold the same result.
        distinct = {
            (
                result["model_digest"],
                result["layer"],
                str(result.get("region")),
                result["method"],
                result["class"]["index"],
                result.get("versus", {}).get("index"),
                result["settings"]["scorecam_channels"],
            ): result
            for entry in self._chosen(entries)
            for result in results_in(read_again(entry.file))
        }
        return list(distinct.values())

    def gone_from(self, folder: str) -> list[Path]:
        """Lists the pictures that have left the folder since the baseline was last renewed."""
        lost = Absences(folder, self._folder, self._entries, self._model.description.takes).lost()
        excused = {
            dropped
            for key, entries in self._by_path.items()
            if key not in lost
            for entry in self._chosen(entries)
            for dropped in entry.dropped
        }
        return sorted({path for key, path in lost.items() if key not in excused})

    def _chosen(self, entries: Sequence[StoredMap]) -> list[StoredMap]:
        """Returns the newest entries, preferring those of this model's file, head and weights."""
        tests: tuple[Callable[[StoredMap], bool], ...] = (
            lambda entry: entry.model_id == self._model_id,
            lambda entry: entry.head == self._model.head_id,
            lambda entry: entry.model_digest == self._model.digest,
        )
        for belongs in tests:
            entries = list(filter(belongs, entries)) or entries
        return _newest(entries)

    def _is_mixed(self, entries: Iterable[StoredMap]) -> bool:
        """Whether results in force come from several trainings, as those of version 0.1 can."""
        own = (self._model_id, self._model.head_id)
        return len({e.model_digest for e in entries if e.owner == own}) > 1


def _newest_of_each_model(entries: Sequence[StoredMap]) -> list[StoredMap]:
    by_model: dict[tuple[str, str | None], list[StoredMap]] = {}
    for entry in entries:
        by_model.setdefault(entry.owner, []).append(entry)
    return [entry for own in by_model.values() for entry in _newest(own)]


def _newest(entries: Sequence[StoredMap]) -> list[StoredMap]:
    """Returns the entries that are in force: those with the highest revision."""
    highest = _highest(entries)
    return [entry for entry in entries if entry.revision == highest]


def _sorted_names(folder: Path) -> Sequence[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return ()


def _highest(entries: Iterable[StoredMap]) -> int:
    return max((entry.revision for entry in entries), default=-1)
