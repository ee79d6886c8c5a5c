"""The scores that runs leave for each other. docs/audit.md gives the format."""

import io
import os
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cnnviz_cli.output.folder import path_id, write_file
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.digests import digest_of
from cnnviz_cli.support.errors import CnnvizError

FORMAT = 1
DIGITS = 32
SECONDS_BETWEEN_PARTS = 3  # the most work that a killed run loses


@dataclass(frozen=True, slots=True)
class Score:
    stamp: str  # of the file's place, size and times: while it holds, the file need not be read
    digest: str  # of its content
    logits: Floats


class Store:
    """A folder of parts that are written once and never changed, so any runs can share it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.by_stamp: dict[str, Score] = {}
        self.by_digest: dict[str, Score] = {}
        self._waiting: list[Score] = []
        self._written = time.monotonic()
        for part in sorted(folder.glob("*.npz")):
            for score in _read(part):
                self.by_stamp[score.stamp] = self.by_digest[score.digest] = score

    def stamp(self, path: Path) -> str:
        status = os.stat(path)
        times = status.st_mtime_ns, status.st_ctime_ns
        return digest_of(path_id(path, self.folder), status.st_size, times)[:DIGITS]

    def add(self, score: Score) -> None:
        if score.stamp not in self.by_stamp:
            self._waiting.append(score)
        if time.monotonic() - self._written > SECONDS_BETWEEN_PARTS:
            self._flush()

    @contextmanager
    def saving(self) -> Iterator[None]:
        """However the block ends, what was added is kept."""
        try:
            yield
        finally:
            self._flush()

    def _flush(self) -> None:
        scores, self._waiting, self._written = self._waiting, [], time.monotonic()
        if scores:
            stamps, buffer = [score.stamp for score in scores], io.BytesIO()
            np.savez(
                buffer,
                format=FORMAT,
                stamps=np.array(stamps, "S"),
                digests=np.array([score.digest for score in scores], "S"),
                logits=np.stack([score.logits for score in scores]),
            )
            write_file(self.folder / f"{digest_of(stamps)[:16]}.npz", buffer.getvalue())


def _read(part: Path) -> list[Score]:
    try:
        with part.open("rb") as file, np.load(file) as arrays:
            if arrays["format"] > FORMAT:
                raise CnnvizError(f"{part} was written by a newer cnnviz. Upgrade, or remove it.")
            stamps, digests = (arrays[name].astype(str).tolist() for name in ("stamps", "digests"))
            return list(map(Score, stamps, digests, arrays["logits"]))
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return []  # cut short in a copy: its pictures are scored again
