"""A named model's weights on the Hugging Face hub, and in its cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cnnviz_cli.models.catalogue import CatalogueEntry
from cnnviz_cli.support.files import file_digest

HUB_FILE = "model.safetensors"


@contextmanager
def without_telemetry() -> Iterator[None]:
    """Turn the hub's telemetry off for whatever may reach the hub, and then put it back."""
    from huggingface_hub import constants

    before, constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_DISABLE_TELEMETRY, True
    try:
        yield
    finally:
        constants.HF_HUB_DISABLE_TELEMETRY = before


def _repository(name: str) -> Path:
    """A model's folder in the hub's cache."""
    # The hub documents this layout. Importing its look-up would add a sixth to a repeat call.
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"


def cached_file(name: str, file: str) -> Path | None:
    """A file of the model's main branch, if the hub's cache has it."""
    main = _repository(name) / "refs" / "main"
    path = main.parents[1] / "snapshots" / main.read_text() / file if main.is_file() else None
    return path if path and path.is_file() else None


def cached_weights(entry: CatalogueEntry) -> Path | None:
    """Return the pinned weights file if the cache has all of it, under any revision."""
    pin, repository = entry.pin, _repository(entry.weights)
    assert pin
    for path in sorted(repository.glob(f"snapshots/*/{HUB_FILE}")):
        named = path.parent.name == pin.revision or path.resolve().name == pin.sha256
        whole = path.is_file() and path.stat().st_size == pin.size
        if whole and (named or file_digest(path) == pin.sha256):
            return path
    return None


@without_telemetry()
def download_weights(entry: CatalogueEntry) -> Path:
    """Download the pinned weights. If a mirror has only `main`, the checksum must still match."""
    from huggingface_hub import hf_hub_download

    pin = entry.pin
    assert pin
    revision = pin.revision
    try:
        path = Path(hf_hub_download(entry.weights, HUB_FILE, revision=revision))
    except OSError:  # mirrors refuse in different ways, but all hub errors are OSErrors
        revision = "main"
        path = Path(hf_hub_download(entry.weights, HUB_FILE, revision=revision))
    if file_digest(path) != pin.sha256:  # the cached copy may be corrupt
        path = Path(
            hf_hub_download(entry.weights, HUB_FILE, revision=revision, force_download=True)
        )
        if file_digest(path) != pin.sha256:
            raise ValueError(f"the hub sent another file than that of revision {pin.revision[:7]}")
    return path
