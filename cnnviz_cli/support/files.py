"""Writing a file so that no reader ever sees part of it."""

import os
from collections.abc import Iterable
from pathlib import Path


def write_atomically(path: Path, content: bytes | Iterable[bytes]) -> None:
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
