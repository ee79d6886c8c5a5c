"""Names and writes result files, so that a command replaces only its own earlier results."""

import itertools
import os
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from cnnviz_cli.store.records import Record, read_record
from cnnviz_cli.support.errors import CnnvizError, brief
from cnnviz_cli.support.files import digest_of, write_atomically
from cnnviz_cli.support.text import class_folder, file_name_part

STEM_BYTES, WORD_BYTES = 70, 32  # with five words and the digest, under 255
SUFFIXES = {"npy": ".npy", "nifti": ".nii.gz", "animation": ".gif", "video": ".mp4"}
OWN = (".png", ".npy", ".gz", ".gif", ".mp4")


@dataclass(frozen=True)
class Destination:
    """The path chosen for one result file."""

    path: Path
    id: str  # stored in the file, to know it again
    product: str  # what the file holds, such as "overlay" or "npy"


def relative_to(path: Path, folder: Path) -> Path:
    """Returns the path as seen from the folder, or absolute if it is on another drive."""
    same_drive = path.absolute().anchor == folder.absolute().anchor
    return Path(os.path.relpath(path, folder)) if same_drive else path.absolute()


def path_id(path: Path, folder: Path) -> str:
    """Returns a digest of a path relative to a folder, so it survives moving a checkout."""
    return digest_of(relative_to(path, folder).as_posix())


class OutputFolder:
    """Chooses safe names for the files that one run writes to a folder.

    Args:
        root: The folder.
        inputs: The run's input files, which are never replaced.
        name: A fixed name for the first file. Any others add -2, -3 and so on.
    """

    def __init__(self, root: Path, inputs: Iterable[Path] = (), name: str | None = None) -> None:
        self.root, self._name, self._named = root, name, 0
        # An earlier result may be among this run's inputs.
        self._inputs = {os.path.realpath(path) for path in inputs if path.suffix.lower() in OWN}

    def check_writable(self) -> None:
        """Creates the folder, and raises if files cannot be written in it."""
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.root, prefix=".cnnviz-").close()
        except OSError as error:
            cause = "a file has that name" if isinstance(error, FileExistsError) else brief(error)
            raise CnnvizError(
                f"Cannot write to the output folder {self.root}: {cause}. Choose another with -o."
            ) from error

    def target(
        self, subfolder: Path, words: Sequence[str], identity: object, product: str
    ) -> Destination:
        """Chooses a result's path: its earlier file if there is one, or else a free name.

        Args:
            subfolder: Where the file goes, under the root.
            words: The readable parts of the name, starting with the image's stem.
            identity: Everything that sets this result apart from others. Its digest ends the name.
            product: What the file holds. It is a PNG, unless `SUFFIXES` has it.
        """
        file_id = digest_of(identity, product)
        if self._name and product not in SUFFIXES:
            return Destination(self._next_named(Path(self._name)), file_id, product)
        name = ".".join(
            file_name_part(word, WORD_BYTES if position else STEM_BYTES)
            for position, word in enumerate(words)
        )
        suffix = SUFFIXES.get(product, ".png")
        for attempt in itertools.count(1):
            counter = f"-{attempt}" if attempt > 1 else ""
            path = self.root / subfolder / f"{name}.{file_id[:8]}{counter}{suffix}"
            if not os.path.lexists(path) or self._is_replaceable(path, file_id):
                break
        return Destination(path, file_id, product)

    def _next_named(self, name: Path) -> Path:
        self._named += 1
        counter = f"-{self._named}" if self._named > 1 else ""
        path = self.root / name.with_stem(name.stem + counter)
        if os.path.lexists(path) and not self._own_record(path):
            raise CnnvizError(
                f"{path} is an input, or cnnviz did not write it. Choose another name."
            )
        return path

    def _is_replaceable(self, path: Path, file_id: str) -> bool:
        return self._own_record(path).get("id") == file_id

    def _own_record(self, path: Path) -> Record:
        """Returns the record in a file, or {} for a stranger's file, a link or an input."""
        is_anothers = path.is_symlink() or os.path.realpath(path) in self._inputs
        return {} if is_anothers else read_record(path) or {}


def write_file(path: Path, content: bytes | Iterable[bytes]) -> None:
    """Writes a file atomically, and reports a failure as a CnnvizError."""
    try:
        write_atomically(path, content)
    except OSError as error:
        raise CnnvizError(
            f"Cannot write {path}: {brief(error)}. Files written so far are whole; "
            "free some space, or choose another place."
        ) from error


def make_class_folders(root: Path, labels: Iterable[str]) -> None:
    """Makes a folder for each class, since training numbers the classes by their folders."""
    for folder in (root / class_folder(label) for label in labels):
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise CnnvizError(f"Cannot write {folder}: {brief(error)}.") from error


def append_text(path: Path, text: str, unless_it_is: Iterable[Path] = ()) -> None:
    """Appends to a text file. It refuses a binary file, and any file in `unless_it_is`."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_file():
            with path.open("rb") as file:
                is_input = any(other.exists() and path.samefile(other) for other in unless_it_is)
                if is_input or b"\0" in file.read(4096):
                    raise CnnvizError(f"{path} is an input or not text. Choose another --summary.")
        with path.open("a", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise CnnvizError(f"Cannot write {path}: {brief(error)}.") from error


def require_replaceable(path: Path, mark: bytes) -> None:
    """Raises if the path holds a file whose first bytes lack this command's `mark`."""
    try:
        if os.path.lexists(path):
            with path.open("rb") as file:
                start = file.read(400) if path.is_file() else b"?"
            if start and mark not in start:
                raise CnnvizError(
                    f"{path} exists and this command did not write it. "
                    "Remove it, or choose another name."
                )
    except OSError as error:
        raise CnnvizError(f"Cannot write {path}: {brief(error)}.") from error
