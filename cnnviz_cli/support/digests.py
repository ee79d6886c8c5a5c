"""SHA-256 digests of files and of plain data."""

import hashlib
import json
from pathlib import Path


def digest_of(*values: object) -> str:
    """Returns the hex digest of the values as JSON. The order of a dict's keys does not matter."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
