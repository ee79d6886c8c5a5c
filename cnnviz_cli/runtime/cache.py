"""The cache of model descriptions and converted programs. All of it can be made again."""

import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.files import digest_of, file_digest, write_atomically

DEFAULT_LIMIT_MB = 2048
MANIFEST, PROGRAM = "entry.json", "program.tflite"
# A file written this recently could be rewritten within one tick of a coarse file system's clock.
SETTLING_SECONDS = 2
REMEMBERED_DIGESTS = 500
THUMBNAIL_SECONDS = 14 * 24 * 3600


@dataclass(frozen=True)
class CacheEntry:
    """What is stored under one key."""

    data: dict[str, Any]
    program: bytes | Path | None = None  # content to store, or the file that it was found in


@dataclass(frozen=True)
class Listing:
    """One entry, as `cnnviz cache list` shows it."""

    path: Path
    model: str
    content: str
    size: int
    last_used: float


class Cache:
    """A folder of entries, from which the least recently used are dropped at its size limit."""

    def __init__(self) -> None:
        if not (root := os.environ.get("CNNVIZ_CACHE_DIR")):
            from platformdirs import user_cache_dir

            root = user_cache_dir("cnnviz")
        self.root = Path(root).expanduser()
        limit = os.environ.get("CNNVIZ_CACHE_LIMIT_MB") or str(DEFAULT_LIMIT_MB)
        if not limit.isdecimal():
            raise CnnvizError(f"CNNVIZ_CACHE_LIMIT_MB is '{limit}'; it must be a whole number.")
        self.limit = int(limit) * 1_000_000

    def load(self, key: str) -> CacheEntry | None:
        """Return the entry, or None if it is missing or damaged."""
        folder = self.root / "entries" / key
        try:
            body = _read_sealed(folder / MANIFEST, key)
            if body["program"] and self.file_digest(folder / PROGRAM) != body["program"]:
                return None
        except (OSError, ValueError):
            return None
        with suppress(OSError):
            os.utime(folder / MANIFEST)
        return CacheEntry(body["data"], body["program"] and folder / PROGRAM)

    def store(self, key: str, entry: CacheEntry, model: str, content: str) -> CacheEntry:
        """Store an entry, and return it with its program as a file if that could be written.

        Args:
            key: A digest of everything that shapes the entry.
            entry: What to store.
            model: The model's name, for listings.
            content: What the entry is, for listings.
        """
        folder = self.root / "entries" / key
        with suppress(OSError):  # a full or read-only cache is slower, but no error
            digest = None
            if isinstance(entry.program, bytes):
                write_atomically(folder / PROGRAM, entry.program)
                digest = hashlib.sha256(entry.program).hexdigest()
            body = {"model": model, "content": content, "data": entry.data, "program": digest}
            _write_sealed(folder / MANIFEST, key, body)
            self._trim(keep=folder)
            return CacheEntry(entry.data, folder / PROGRAM if digest else None)
        return entry

    @contextmanager
    def lock(self, key: str) -> Iterator[bool]:
        """Keep other processes from building the same entry. Yields whether it can be stored."""
        from filelock import FileLock

        with ExitStack() as held:
            try:
                (self.root / "locks").mkdir(parents=True, exist_ok=True)
                held.enter_context(FileLock(self.root / "locks" / key))
                writable = True
            except OSError:
                writable = False
            yield writable

    def file_digest(self, path: Path) -> str:
        """Return a file's SHA-256, which is remembered until the file may have changed.

        The file's change time is checked too, since unlike the modification time it cannot be set
        back.
        """
        status = path.stat()
        stamp = digest_of(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
        memo = self.root / "digests" / digest_of(path.resolve())
        with suppress(OSError, ValueError):
            return str(_read_sealed(memo, stamp)["digest"])
        settled = time.time() - max(status.st_ctime, status.st_mtime) > SETTLING_SECONDS
        digest = file_digest(path)
        if settled and os.name == "posix":  # Windows reports the creation time instead
            with suppress(OSError):
                _write_sealed(memo, stamp, {"digest": digest})
        return digest

    def met_before(self, key: str) -> bool:
        """Return whether this key has been asked about before, and remember that it now has."""
        mark = self.root / "digests" / key
        met = mark.exists() or (self.root / "entries" / key).exists()
        if not met:
            with suppress(OSError):
                write_atomically(mark, b"")
        return met

    def thumbnails(self, key: str) -> Path:
        """Return a private folder for an audit's thumbnails, and remove those that lie unused."""
        folder = self.root / "thumbnails" / key
        with suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            os.utime(folder)
            for other in self._own("thumbnails"):
                if time.time() - other.stat().st_mtime > THUMBNAIL_SECONDS:
                    shutil.rmtree(other, ignore_errors=True)
        return folder

    def listings(self) -> list[Listing]:
        """Return all entries, the most recently used first."""
        found = []
        for folder in self._own("entries"):
            with suppress(OSError):  # another process may be removing it
                files = [file.stat() for file in [folder, *folder.iterdir()]]
                body = {"model": "?", "content": "damaged"}
                with suppress(OSError, ValueError):
                    body = _read_sealed(folder / MANIFEST, folder.name)
                size, used = sum(f.st_size for f in files[1:]), max(f.st_mtime for f in files)
                found.append(Listing(folder, body["model"], body["content"], size, used))
        return sorted(found, key=lambda listing: -listing.last_used)

    def clear(self) -> list[Listing]:
        """Delete all entries, and return what they were."""
        listings = self.listings()
        for folder in [*(listing.path for listing in listings), *self._own("thumbnails")]:
            shutil.rmtree(folder)
        for file in [*self._own("digests"), *self._own("locks")]:
            file.unlink(missing_ok=True)
        return listings

    def _own(self, kind: str) -> list[Path]:
        """List cnnviz's own entries in a subfolder, which may also hold the user's files."""
        return [
            path for path in self.root.glob(f"{kind}/*") if re.fullmatch("[0-9a-f]{64}", path.name)
        ]

    def _trim(self, keep: Path) -> None:
        total = 0
        for listing in self.listings():
            total += listing.size
            if total > self.limit and listing.path != keep:
                shutil.rmtree(listing.path, ignore_errors=True)
        memos = sorted(self._own("digests"), key=lambda memo: -memo.stat().st_mtime)
        for memo in memos[REMEMBERED_DIGESTS:]:
            memo.unlink(missing_ok=True)


def _write_sealed(path: Path, key: str, body: dict[str, Any]) -> None:
    """Write JSON with a checksum that ties it to its key."""
    write_atomically(path, json.dumps({"body": body, "seal": digest_of(key, body)}).encode())


def _read_sealed(path: Path, key: str) -> dict[str, Any]:
    """Read what `_write_sealed` wrote for this key, or raise ValueError."""
    match json.loads(path.read_bytes()):
        case {"body": dict(body), "seal": seal} if seal == digest_of(key, body):
            return body
    raise ValueError("damaged")
