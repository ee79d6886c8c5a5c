"""Writing files atomically, and the errors that all readers of files share."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from cnnviz_cli.support.errors import CnnvizError

if TYPE_CHECKING:
    import zipfile


def write_atomically(path: Path, content: bytes | Iterable[bytes]) -> None:
    """Writes to a temporary file and renames it, so that no reader sees a partial file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".cnnviz-{os.urandom(8).hex()}.tmp")
    try:
        if isinstance(content, bytes):
            partial.write_bytes(content)
        else:
            with partial.open("wb") as file:
                file.writelines(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def refuse_lfs_pointer(start: bytes, name: object) -> None:
    """Raises an error if a file's first bytes are a Git LFS pointer in place of its content."""
    if start.startswith(b"version https://git-lfs"):
        raise CnnvizError(f"{name} is a Git LFS pointer, not the model. Run `git lfs pull`.")


def changed_while_read(name: object) -> CnnvizError:
    """Returns the error for a file that was replaced between two reads of it."""
    return CnnvizError(f"{name} changed while it was being read. Run the command again.")


def checked_zip(path: Path) -> "zipfile.ZipFile":
    """Opens a zip file, or raises BadZipFile if a member does not match its checksum.

    Neither PyTorch nor Keras checks them, and a damaged weight still gives answers.
    """
    import zipfile

    with ExitStack() as unless_whole:
        archive = unless_whole.enter_context(zipfile.ZipFile(path))
        if not any(member.CRC for member in archive.infolist()):  # PyTorch can leave them out
            for member in archive.infolist():
                del member.CRC
        elif damaged := archive.testzip():
            raise zipfile.BadZipFile(f"{damaged} has the wrong checksum")
        unless_whole.pop_all()
    return archive
