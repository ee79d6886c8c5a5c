"""An array for each picture, kept between runs. docs/audit.md gives the format."""

import hashlib
import io
import os
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cnnviz_cli.datasets.dataset import Problem
from cnnviz_cli.images.decode import require_file
from cnnviz_cli.images.find import Found
from cnnviz_cli.running.session import Session
from cnnviz_cli.store.folder import path_id, write_file
from cnnviz_cli.support.digests import digest_of, file_digest
from cnnviz_cli.support.errors import CnnvizError, ImageError, brief

FOLDER = "audit-scores"
FORMAT = 2
DIGITS = 32
SECONDS_BETWEEN_PARTS = 3  # the most work that a killed run loses


@dataclass(frozen=True, slots=True)
class StoredRow:
    stamp: str  # of the file's place, size and times: while it holds, the file need not be read
    digest: str  # of its content
    values: NDArray[Any]


@dataclass(frozen=True)
class Computed:
    """A row of `values` and a digest for each usable picture, and a problem for each other."""

    images: list[Found]
    digests: list[str]
    values: NDArray[Any]
    problems: list[Problem]


@dataclass(frozen=True)
class PictureCache:
    """Runs a function over pictures on every core, and keeps its results in the output folder.

    Attributes:
        session: Reports progress, and limits the number of workers.
        out: The output folder, or None to keep nothing.
    """

    session: Session
    out: Path | None = None

    def compute(
        self,
        name: str,
        images: Sequence[Found],
        function: Callable[[Found], NDArray[Any]],
        label: str,
        reuse: bool = True,
    ) -> Computed:
        """Return `function`'s array for each picture.

        Args:
            name: The subfolder. It must change whenever `function` would give other results.
            images: The pictures.
            function: Gives arrays of one shape and type. An ImageError costs only that picture.
            label: A word for the progress bar.
            reuse: Whether results of earlier runs may stand in.
        """
        store = Store(self.out and self.out / FOLDER / name)

        def work(image: Found) -> StoredRow | str:
            try:
                if image.error:
                    return image.error
                require_file(image.path)
                stamp = store.stamp(image.path)
                if reuse and stamp in store.by_stamp:
                    return store.by_stamp[stamp]
                digest = file_digest(image.path)[:DIGITS]
                if reuse and digest in store.by_digest:
                    return StoredRow(stamp, digest, store.by_digest[digest].values)
                return StoredRow(stamp, digest, function(image))
            except (ImageError, MemoryError) as error:
                return str(error) or "not enough memory for this picture."
            except OSError as error:
                return f"cannot read the picture: {brief(error)}."

        kept, digests, problems = list[Found](), [], []
        values: NDArray[Any] = np.empty((0, 0), np.float32)
        with store.saving():
            results = self.session.map(label, work, images, len(images))
            for image, result in zip(images, results, strict=True):
                if isinstance(result, str):
                    problems.append(Problem("unreadable", image, result))
                    continue
                store.add(result)
                if not kept:
                    values = np.empty((len(images), *result.values.shape), result.values.dtype)
                values[len(kept)] = result.values
                kept.append(image)
                digests.append(result.digest)
        return Computed(kept, digests, values[: len(kept)], problems)


class Store:
    """A folder of parts that are written once and never changed, so any runs can share it."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.by_stamp: dict[str, StoredRow] = {}
        self.by_digest: dict[str, StoredRow] = {}
        self._waiting: list[StoredRow] = []
        self._written = time.monotonic()
        for part in sorted(folder.glob("*.npz")) if folder else ():
            for row in _read(part):
                self.by_stamp[row.stamp] = self.by_digest[row.digest] = row

    def stamp(self, path: Path) -> str:
        if not self.folder:
            return ""
        status = os.stat(path)
        times = status.st_mtime_ns, status.st_ctime_ns
        return digest_of(path_id(path, self.folder), status.st_size, times)[:DIGITS]

    def add(self, row: StoredRow) -> None:
        if self.folder and row.stamp not in self.by_stamp:
            self._waiting.append(row)
        if time.monotonic() - self._written > SECONDS_BETWEEN_PARTS:
            self._flush()

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Keep what was added, however the block ends."""
        try:
            yield
        finally:
            self._flush()

    def _flush(self) -> None:
        rows, self._waiting, self._written = self._waiting, [], time.monotonic()
        if rows and self.folder:
            stamps = np.array([row.stamp for row in rows], "S")
            digests = np.array([row.digest for row in rows], "S")
            values, buffer = np.stack([row.values for row in rows]), io.BytesIO()
            checksum = _checksum(stamps, digests, values)
            arrays: dict[str, Any] = {"stamps": stamps, "digests": digests, "values": values}
            np.savez(buffer, format=FORMAT, checksum=checksum, **arrays)
            write_file(self.folder / f"{checksum[:16]}.npz", buffer.getvalue())


def _checksum(*arrays: NDArray[Any]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.dtype.str}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def _read(part: Path) -> list[StoredRow]:
    """A damaged part gives no rows, so its pictures are computed again."""
    try:
        with part.open("rb") as file, np.load(file) as arrays:
            # NumPy stops reading before the zip's own checksum if a header has lost a bit.
            if arrays.zip.testzip():
                return []
            if arrays["format"] > FORMAT:
                raise CnnvizError(f"{part} was written by a newer cnnviz. Upgrade, or remove it.")
            stamps, digests = arrays["stamps"], arrays["digests"]
            values = arrays["logits" if arrays["format"] == 1 else "values"]
            if arrays["format"] != 1 and arrays["checksum"] != _checksum(stamps, digests, values):
                return []
            return list(map(StoredRow, stamps.astype(str), digests.astype(str), values))
    except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile):
        return []
