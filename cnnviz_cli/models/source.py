"""From what the user typed to the files that hold a model."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from cnnviz_cli.arrays import Size
from cnnviz_cli.digests import digest_of
from cnnviz_cli.errors import CnnvizError, brief, did_you_mean
from cnnviz_cli.models.catalogue import CATALOGUE, Entry, find_entry

HUB_FILE = "model.safetensors"
KERAS_FOLDER_FILES = ("config.json", "metadata.json", "model.weights.h5")


@dataclass(frozen=True)
class Source:
    """Everything that decides which graph gets built."""

    name: str  # the catalogue's name, or the path as typed
    entry: Entry | None  # None for a user's own model
    path: Path | None  # the model or weights file; None for random weights
    input_size: Size | None = None
    trusted: bool = False
    stock: bool = False  # the catalogue's own weights, wherever this machine keeps them

    @property
    def is_random(self) -> bool:
        return self.path is None

    @property
    def short_name(self) -> str:
        """A name that is safe to publish: never a path."""
        return self.entry.name if self.entry else Path(os.path.abspath(self.name)).name

    def digest(self, hash_file: Callable[[Path], str]) -> str:
        """Of the content alone, so it survives a move or a touch."""
        if self.path is None:
            return digest_of(self.name, "random")
        files = [self.path]
        if self.path.is_dir():
            files = [file for name in KERAS_FOLDER_FILES if (file := self.path / name).exists()]
        try:
            return digest_of(self.entry and self.entry.name, [hash_file(file) for file in files])
        except OSError as error:
            raise CnnvizError(f"Cannot read {self.path}: {brief(error)}.") from error


def locate(
    model: str, weights: str | None, offline: bool, notify: Callable[[str], None]
) -> tuple[Entry | None, Path | None]:
    """The catalogue entry, if any, and the file to load, downloading it when it must."""
    entry = find_entry(model)
    if entry is None:
        path = Path(model).expanduser()
        if not model or not path.exists():
            if path.suffix or len(path.parts) > 1:
                raise CnnvizError(f"Model file {model} does not exist.")
            raise CnnvizError(
                f"Unknown model '{model}'.{did_you_mean(model, CATALOGUE)} "
                "Give a Keras file, or a name from `cnnviz models`."
            )
        if weights:
            raise CnnvizError(f"--weights is for named models; {model} holds its own weights.")
        return None, path
    if weights == "random":
        return entry, None
    if weights:
        path = Path(weights).expanduser()
        if not path.is_file():
            raise CnnvizError(f"Weights file {weights} does not exist. Give a file or `random`.")
        return entry, path
    return entry, weights_on_disk(entry) or _download(entry, offline, notify)


def weights_on_disk(entry: Entry) -> Path | None:
    if entry.application:
        path = (
            Path(os.environ.get("KERAS_HOME", "~/.keras")).expanduser() / "models" / entry.weights
        )
        return path if path.is_file() else None
    # The hub documents this layout. Its own look-up takes as long to import as a whole repeat run.
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(HF_HUB_CACHE) / f"models--{entry.weights.replace('/', '--')}"
    snapshots = [path for path in repository.glob(f"snapshots/*/{HUB_FILE}") if path.is_file()]
    return max(snapshots, key=lambda path: path.stat().st_mtime, default=None)


def _download(entry: Entry, offline: bool, notify: Callable[[str], None]) -> Path:
    wanted = (
        entry.weights if entry.application else f"{HUB_FILE} from huggingface.co/{entry.weights}"
    )
    supply = f"fetch {wanted} elsewhere and pass it with --weights FILE."
    if offline:
        raise CnnvizError(
            f"The weights of {entry.name} are not on disk, and --offline forbids a download. "
            f"Run once without --offline, or {supply}"
        )
    notify(f"Downloading the weights of {entry.name} (once).")
    try:
        if entry.application:
            from cnnviz_cli.runtime.graph.applications import download_weights

            return download_weights(entry)
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(entry.weights, HUB_FILE))
    except Exception as error:  # Keras raises a bare Exception
        raise CnnvizError(
            f"Could not download the weights of {entry.name}: {brief(error)}. "
            f"Check the connection, or {supply}"
        ) from error
