"""Which of a baseline's stored results count: for each image, only the newest."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from cnnviz_cli.images.find import Found
from cnnviz_cli.models.model import Model
from cnnviz_cli.output.stored import Record, results_in
from cnnviz_cli.workflows.absences import Absences
from cnnviz_cli.workflows.publisher import Origin, model_id
from cnnviz_cli.workflows.results import StoredMap, gradcam_entries, read_again


class BaselineIndex:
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
        """By the image's place or else its content; of this model, if the folder has it."""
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
        """Pictures that have left the folder since the baseline was last renewed from it."""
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
        tests: tuple[Callable[[StoredMap], bool], ...] = (
            lambda entry: entry.model_id == self._model_id,
            lambda entry: entry.head == self._model.head_id,
            lambda entry: entry.model_digest == self._model.digest,
        )
        for belongs in tests:
            entries = list(filter(belongs, entries)) or entries
        return _newest(entries)

    def _is_mixed(self, entries: Iterable[StoredMap]) -> bool:
        own = (self._model_id, self._model.head_id)
        return len({e.model_digest for e in entries if (e.model_id, e.head) == own}) > 1


def _newest_of_each_model(entries: Sequence[StoredMap]) -> list[StoredMap]:
    by_model: dict[tuple[str, str | None], list[StoredMap]] = {}
    for entry in entries:
        by_model.setdefault((entry.model_id, entry.head), []).append(entry)
    return [entry for own in by_model.values() for entry in _newest(own)]


def _newest(entries: Sequence[StoredMap]) -> list[StoredMap]:
    highest = max((entry.revision for entry in entries), default=0)
    return [entry for entry in entries if entry.revision == highest]
