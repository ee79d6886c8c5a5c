"""From arguments to a list of pictures."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath

from cnnviz_cli.support.errors import brief

EXTENSIONS = frozenset(
    ".jpg .jpeg .jpe .jfif .png .webp .bmp .gif .tif .tiff .avif .heic .heif .hif".split()  # noqa: SIM905
)


@dataclass(frozen=True, slots=True)
class Found:
    given: str  # the path as typed, or as found under a folder that was typed
    relative: str  # the part under that folder; for a file that was typed, its name
    error: str | None = None

    @property
    def path(self) -> Path:
        return Path(self.given)

    @property
    def public_name(self) -> str:
        """The path without anything that tells of this machine."""
        path = PurePath(self.given)
        return self.relative if path.anchor or ".." in path.parts else path.as_posix()


def find_images(
    arguments: Iterable[str], ignore: Callable[[Path], bool] = lambda path: False
) -> list[Found]:
    """Files are taken as they are; folders are searched, leaving out what `ignore` accepts."""
    found: list[Found] = []
    for argument in arguments:
        if not os.path.isdir(argument):  # Path("") is the current folder
            found.append(Found(argument, PurePath(argument).name))
            continue
        inside = list(_walk(argument, "", set(), ignore))
        nothing = "no image found in this folder (JPEG, PNG, WebP, BMP, GIF, TIFF, AVIF or HEIC)."
        found += inside or [Found(argument, PurePath(argument).name, nothing)]
    return found


def _walk(
    folder: str, prefix: str, above: set[Path], ignore: Callable[[Path], bool]
) -> Iterator[Found]:
    real = Path(folder).resolve()
    # A link to any folder above leads back here, through pictures that nobody asked for.
    if any(ancestor.is_relative_to(real) for ancestor in above):
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        yield Found(folder, prefix, f"cannot list this folder: {brief(error)}.")
        return
    for entry in entries:
        path = Path(entry.path)
        if entry.name.startswith("."):
            continue
        if os.path.isdir(path):  # never raises, whatever a link points to
            if not ignore(path):
                yield from _walk(entry.path, f"{prefix}{entry.name}/", above | {real}, ignore)
        elif path.suffix.lower() in EXTENSIONS and not ignore(path):
            yield Found(entry.path, prefix + entry.name)
