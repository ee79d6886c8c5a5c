"""An array for each picture, kept between runs. docs/audit-reference.md gives the format."""

import hashlib
import io
import os
import time
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cnnviz_cli.datasets.dataset import Problem
from cnnviz_cli.images.decode import require_sample, thumbnail
from cnnviz_cli.images.find import InputFile, files_of, sample_digest
from cnnviz_cli.images.previews import fingerprint, is_photo
from cnnviz_cli.options.model import is_library_arch
from cnnviz_cli.running.session import Session
from cnnviz_cli.runtime.cache import Cache
from cnnviz_cli.store.folder import path_id, write_file
from cnnviz_cli.support.arrays import parts
from cnnviz_cli.support.errors import CnnvizError, ImageError, brief
from cnnviz_cli.support.files import digest_of

FOLDER = "audit-scores"
FORMAT = 2
DIGITS = 32
SECONDS_BETWEEN_PARTS = 3  # the most work that a killed run loses
VERIFIED_ROWS, THUMBNAIL_SIDE = 4, 64
Function = Callable[[InputFile], NDArray[Any]]


@dataclass(frozen=True, slots=True)
class StoredRow:
    stamp: str  # of the file's place, size and times: while it holds, the file need not be read
    digest: str  # of its content
    values: NDArray[Any]
    part: str = ""  # the file that it was read from


@dataclass(frozen=True)
class Computed:
    """A row of `values` and a digest for each usable picture, and a problem for each other."""

    images: list[InputFile]
    digests: list[str]
    values: NDArray[Any]
    problems: list[Problem]


@dataclass(frozen=True)
class PictureCache:
    """Runs a function over pictures on every core, and keeps its results between runs.

    Attributes:
        session: Reports progress, and limits the number of workers.
        out: The output folder, or None to keep nothing.
    """

    session: Session
    out: Path | None = None

    def scores(
        self, name: str, images: Sequence[InputFile], score: Function, reuse: bool
    ) -> Computed:
        """Returns the model's output for each picture, and keeps them in the output folder.

        Args:
            name: The subfolder. It must change whenever `score` would give other results.
            images: The pictures.
            score: Gives arrays of one shape and type. An ImageError costs only that picture.
            reuse: Whether results of earlier runs may stand in.
        """
        store = Store(self.out and self.out / FOLDER / name)
        return self._compute(store, images, score, "scoring", reuse, self._runs_own_code)

    def features(self, name: str, images: Sequence[InputFile], describe: Function) -> Computed:
        """Returns the model's features of each picture, and keeps them in the user's cache."""
        store = Store(Cache().thumbnails(name), is_optional=True)
        return self._compute(store, images, describe, "reading features", True, self._runs_own_code)

    @property
    def _runs_own_code(self) -> bool:
        model, source = self.session.model, self.session.model.source
        own_arch = source.arch and not is_library_arch(source.arch)
        has_code = model.transform or source.code or own_arch or source.live is not None
        return bool(has_code or source.trusted)

    def thumbnails(self, images: Sequence[InputFile]) -> Computed:
        """Returns a grey thumbnail of each picture, and keeps them in the user's cache.

        People upload the output folder, and a thumbnail shows who or what is in a picture.
        """
        limits, takes = self.session.value_range, self.session.takes
        key = self.out and digest_of(str(self.out.resolve()), THUMBNAIL_SIDE, limits, takes)
        folder = Cache().thumbnails(key) if key else None

        def shrink(image: InputFile) -> NDArray[Any]:
            if not is_photo(image.path, takes):
                return fingerprint(image.path, THUMBNAIL_SIDE)
            return np.asarray(thumbnail(image.path, THUMBNAIL_SIDE, "L", limits))

        # A photo takes so little time that handing each to a thread would add a fifth.
        at_once = min(len(images) // 1000 + 1, 32) if takes == "photos" else 1
        store = Store(folder, is_optional=True)
        return self._compute(store, images, shrink, "fingerprinting", at_once=at_once)

    def _compute(
        self,
        store: "Store",
        images: Sequence[InputFile],
        function: Function,
        label: str,
        reuse: bool = True,
        verify: bool = False,
        at_once: int = 1,
    ) -> Computed:
        """With `verify`, a stored part is used only once some of its rows have come out the same.

        A user's code may read any file, so no digest shows that its results still hold.
        """
        agreed, stale = Counter[str](), set[str]()

        def row_of(image: InputFile) -> StoredRow:
            stamp = store.stamp(image.path)
            stored = store.by_stamp.get(stamp) if reuse else None
            digest = stored.digest if stored else sample_digest(image.path)[:DIGITS]
            stored = store.by_digest.get(digest) if reuse else None
            if not stored or stored.part in stale:
                return StoredRow(stamp, digest, function(image))
            if not verify or agreed[stored.part] >= VERIFIED_ROWS:
                return StoredRow(stamp, digest, stored.values)
            values = function(image)
            if _agree(values, stored.values):
                agreed[stored.part] += 1
            else:
                stale.add(stored.part)
            return StoredRow(stamp, digest, values)

        def work(image: InputFile) -> StoredRow | str:
            try:
                if image.error:
                    return image.error
                require_sample(image.path)
                return row_of(image)
            except (ImageError, MemoryError) as error:
                return str(error) or "not enough memory for this picture."
            except OSError as error:
                return f"cannot read the picture: {brief(error)}."

        kept, digests, problems = list[InputFile](), [], []
        values: NDArray[Any] = np.empty((0, 0), np.float32)
        with store.saving():
            batches = parts(images, at_once)
            results = self.session.map(label, lambda x: list(map(work, x)), batches, len(images))
            for image, result in zip(images, chain.from_iterable(results), strict=True):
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
    """A folder of parts that are written once and never changed, so any runs can share it.

    Where two parts have a picture, the newer one counts. Failing to write an optional store is no
    error.
    """

    def __init__(self, folder: Path | None, is_optional: bool = False) -> None:
        self.folder, self._is_optional = folder, is_optional
        self.by_stamp: dict[str, StoredRow] = {}
        self.by_digest: dict[str, StoredRow] = {}
        self._waiting: list[StoredRow] = []
        self._written = time.monotonic()
        for part in sorted(folder.glob("*.npz"), key=os.path.getmtime) if folder else ():
            for row in _read(part):
                self.by_stamp[row.stamp] = self.by_digest[row.digest] = row

    def stamp(self, path: Path) -> str:
        if not self.folder:
            return ""
        statuses = map(os.stat, dict.fromkeys([path, *files_of(path)]))
        facts = [x for y in statuses for x in (y.st_size, (y.st_mtime_ns, y.st_ctime_ns))]
        return digest_of(path_id(path, self.folder), *facts)[:DIGITS]

    def add(self, row: StoredRow) -> None:
        stored = self.by_digest.get(row.digest)
        is_known = stored and row.stamp in self.by_stamp and _agree(row.values, stored.values)
        if self.folder and not is_known:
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
            with suppress(CnnvizError) if self._is_optional else nullcontext():
                write_file(self.folder / f"{checksum[:16]}.npz", buffer.getvalue())


def _agree(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Whether two results differ by no more than two machines' rounding."""
    if first is second:
        return True
    return first.shape == second.shape and np.allclose(first, second, rtol=1e-4, atol=1e-5)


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
            rows = zip(stamps.astype(str), digests.astype(str), values, strict=True)
            return [StoredRow(*row, part.name) for row in rows]
    except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile):
        return []
