"""Decides which of the `gradcam` results in a folder are in force.

Every file stores a revision number. For each image, the results in force are those with the highest
one. `Revisions` chooses the number when files are written, and `BaselineIndex` reads it back.

A number is used because a file's time does not survive a checkout, and a stored time would give a
repeated command different bytes.
"""

import os
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

from cnnviz_cli.images.find import Found
from cnnviz_cli.models.model import Model
from cnnviz_cli.store.folder import STEM_BYTES, Destination
from cnnviz_cli.store.publisher import Origin, model_id
from cnnviz_cli.store.records import SCHEMA, Record, read_record, results_in
from cnnviz_cli.store.results import Absences, StoredMap, folder_ids, gradcam_entries, read_again
from cnnviz_cli.support.text import file_name_part


class Revisions:
    """Numbers the files that a model writes to a folder, so that they become the ones in force."""

    def __init__(self, folder: Path, model: Model) -> None:
        self._folder, self._digest = folder, model.digest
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
        return sorted(Absences(search.folder, self._folder, self._everything()).left)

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

    def results_for(self, image: Found) -> list[Record]:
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
        lost = Absences(folder, self._folder, self._entries).lost()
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
