"""Which model is meant, and where its files are."""

import glob
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cnnviz_cli.models.catalogue import CatalogueEntry
from cnnviz_cli.models.fixed_inputs import FixedInput
from cnnviz_cli.models.hub import cached_weights, files_in, is_hub_folder
from cnnviz_cli.models.user_code import Code
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError, brief
from cnnviz_cli.support.files import digest_of

KERAS_FOLDER_FILES = ("config.json", "metadata.json", "model.weights.h5")


@dataclass(frozen=True)
class Source:
    """Everything that decides which graph gets built."""

    name: str  # the catalogue's name, or the path as typed
    entry: CatalogueEntry | None  # None for a user's own model
    path: Path | None  # the model or weights file; None for random weights
    input_size: Size | None = None
    trusted: bool = False
    stock: bool = False  # the catalogue's own weights, wherever this machine keeps them
    code: tuple[Code, ...] = ()
    inputs: tuple[FixedInput, ...] = ()
    from_hub: bool = False  # the name is the hub's, and the path is in its cache
    live: Any = None  # a model in the caller's process, which has no file
    arch: str | None = None  # the network of a PyTorch checkpoint
    weight_set: str | None = None  # which of the checkpoint's sets of weights
    architecture: Path | None = None  # the Keras JSON that the file's weights are for

    def __getstate__(self) -> dict[str, Any]:
        """Pickle only the name of a live model, and not the model."""
        return {**vars(self), "live": None if self.live is None else self.name}

    @property
    def is_random(self) -> bool:
        return self.path is None and self.live is None

    @property
    def short_name(self) -> str:
        """A name that is safe to publish: never a path."""
        if self.from_hub:
            return self.name
        return self.entry.name if self.entry else Path(os.path.abspath(self.name)).name

    @property
    def stored_inputs(self) -> dict[str, list[float] | str]:
        return {fixed.name: fixed.stored for fixed in self.inputs}

    def digest(self, hash_file: Callable[[Path], str]) -> str:
        """A digest of the model's content, which moving or touching its files does not change."""
        if self.path is None:
            return digest_of(self.name, "random")
        files = [self.path]
        if is_hub_folder(self.path):
            files = files_in(self.path, self.name)
        elif is_saved_model(self.path):
            files = sorted([*self.path.glob("*.pb"), *self.path.glob("variables/variables.*")])
        elif self.path.is_dir():
            files = [file for name in KERAS_FOLDER_FILES if (file := self.path / name).exists()]
        elif self.path.suffix == ".index":
            files += sorted(self.path.parent.glob(f"{glob.escape(self.path.stem)}.data-*"))
        files += filter(None, [self.architecture])
        try:
            more = [code.digest for code in self.code]
            more += filter(None, [self.arch, self.weight_set])
            return digest_of(self.entry and self.entry.name, list(map(hash_file, files)), *more)
        except OSError as error:
            raise CnnvizError(f"Cannot read {self.path}: {brief(error)}.") from error


def is_saved_model(path: Path) -> bool:
    return (path / "saved_model.pb").is_file()


def weights_on_disk(entry: CatalogueEntry) -> Path | None:
    """The file of a named model's weights, or None if it is missing or was cut short."""
    if not entry.application:
        return cached_weights(entry)
    path = keras_weights_path(entry)
    return path if path.is_file() and _is_whole_hdf5(path) else None


def keras_weights_path(entry: CatalogueEntry) -> Path:
    return Path(os.environ.get("KERAS_HOME", "~/.keras")).expanduser() / "models" / entry.weights


def _is_whole_hdf5(path: Path) -> bool:
    """Whether the file is as long as its superblock says. h5py checks too, but imports slowly."""
    with path.open("rb") as file:
        superblock = file.read(64)
    if len(superblock) < 64 or not superblock.startswith(b"\x89HDF"):
        return False
    offset = {0: 40, 1: 44}.get(superblock[8], 28)  # by the superblock's version
    return path.stat().st_size >= int.from_bytes(superblock[offset : offset + 8], "little")
