"""Reads back the results that are stored in an output folder."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from sys import intern

from cnnviz_cli.images.find import Found, files_under
from cnnviz_cli.output.stored import SCHEMA, Record, read_record
from cnnviz_cli.support.errors import CnnvizError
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
