"""Marks the files of a `gradcam` run as the newest in their folder.

An image's files get a revision above those that they leave standing. Unlike a file's time it
survives a checkout, and unlike a stored time it gives a repeated command the same bytes.
"""

import os
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

from cnnviz_cli.models.model import Model
from cnnviz_cli.output.folder import STEM_BYTES, Destination
from cnnviz_cli.output.stored import SCHEMA, Record, read_record
from cnnviz_cli.support.text import file_name_part
from cnnviz_cli.workflows.absences import Absences, folder_ids
from cnnviz_cli.workflows.publisher import Origin, model_id
from cnnviz_cli.workflows.results import StoredMap, gradcam_entries


class Revisions:
    def __init__(self, folder: Path, model: Model) -> None:
        self._folder, self._digest = folder, model.digest
        self._owner = (model_id(model, folder), model.head_id)
        self._names = cache(_sorted_names)
        self._named_like = cache(self._read_named_like)
        self._everything = cache(lambda: gradcam_entries(folder))

    def marks(self, origin: Origin, targets: Iterable[Destination]) -> Record:
        """The fields to store in each of the image's files."""
        paths = {str(target.path) for target in targets}
        earlier = list(self._earlier(origin))
        standing = [entry for entry in earlier if entry.file not in paths]
        same = (e for e in earlier if e.file in paths and e.model_digest == self._digest)
        rivals = (e for e in standing if (e.model_id, e.head) == self._owner)
        revision = _highest(same)
        if revision <= _highest(rivals):
            revision = _highest(standing) + 1
        folders = folder_ids(origin.image.path, self._folder)
        return {"revision": revision, "folders": folders, "dropped": self._dropped(origin)}

    def _dropped(self, origin: Origin) -> list[str]:
        """A folder's first picture carries word of those that have left the folder."""
        search = origin.image.search
        if not search or not self._everything():
            return []
        return sorted(Absences(search.folder, self._folder, self._everything()).left)

    def _earlier(self, origin: Origin) -> Iterator[StoredMap]:
        """Results mirror as much of the image's path as lay under the folder that was typed."""
        above = Path(os.path.abspath(origin.image.path)).parts[1:-1]
        prefix = file_name_part(origin.image.path.stem, STEM_BYTES) + "."
        for start in range(len(above) + 1):
            folder = self._folder.joinpath(*above[start:])
            if self._names(folder):
                yield from self._named_like(folder, prefix).get(origin.path_id, [])

    def _read_named_like(self, folder: Path, prefix: str) -> dict[str, list[StoredMap]]:
        names, by_image = self._names(folder), dict[str, list[StoredMap]]()
        after = prefix[:-1] + chr(ord(prefix[-1]) + 1)
        for name in names[bisect_left(names, prefix) : bisect_left(names, after)]:
            record = read_record(folder / name)
            if record and (record["schema"], record["command"]) == (SCHEMA, "gradcam"):
                entry = StoredMap.of(str(folder / name), record)
                by_image.setdefault(entry.path_id, []).append(entry)
        return by_image


def _sorted_names(folder: Path) -> Sequence[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return ()


def _highest(entries: Iterable[StoredMap]) -> int:
    return max((entry.revision for entry in entries), default=-1)
