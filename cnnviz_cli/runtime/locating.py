"""From what the user typed to the file that holds a model, downloading it if need be."""

from collections.abc import Callable
from pathlib import Path

from cnnviz_cli.models import hub
from cnnviz_cli.models.catalogue import CATALOGUE, CatalogueEntry, find_entry
from cnnviz_cli.models.source import keras_weights_path, weights_on_disk
from cnnviz_cli.support.errors import CnnvizError, brief, did_you_mean


def is_architecture(model: str) -> bool:
    """Whether this names a JSON file, as Keras saves a model's layers without their weights."""
    return model.lower().endswith(".json") and Path(model).expanduser().is_file()


def locate(
    model: str, weights: str | None, offline: bool, notify: Callable[[str], None]
) -> tuple[CatalogueEntry | None, Path | None]:
    """The catalogue entry, if any, and the file to load, downloading it when it must."""
    entry = find_entry(model)
    if entry is None:
        path = Path(model).expanduser()
        if not model or not path.exists():
            if path.suffix or len(path.parts) > 1:
                raise CnnvizError(f"Model file {model} does not exist.")
            raise CnnvizError(
                f"Unknown model '{model}'.{did_you_mean(model, CATALOGUE)} "
                "Give a model's file, a hub name such as timm/resnet18.a1_in1k, or a name from "
                "`cnnviz models`."
            )
        if not is_architecture(model):
            if weights:
                raise CnnvizError(f"{model} holds its own weights. Leave out --weights.")
            return None, path.parent if path.name == "saved_model.pb" else path
    elif weights == "random":
        return entry, None
    if weights:
        path = Path(weights).expanduser()
        if not path.is_file():
            raise CnnvizError(f"Weights file {weights} does not exist.")
        return entry, path
    if entry is None:
        raise CnnvizError(
            f"{model} is JSON, which holds no weights. If it is a Keras architecture, give them "
            "with --weights FILE."
        )
    return entry, weights_on_disk(entry) or _download(entry, offline, notify)


def _download(entry: CatalogueEntry, offline: bool, notify: Callable[[str], None]) -> Path:
    wanted = (
        entry.weights
        if entry.application
        else f"{hub.HUB_FILE} from huggingface.co/{entry.weights}"
    )
    supply = f"fetch {wanted} elsewhere and pass it with --weights FILE."
    if offline:
        raise CnnvizError(
            f"The weights of {entry.name} are not on disk, and --offline forbids a download. "
            f"Run once without --offline, or {supply}"
        )
    notify(f"Downloading the weights of {entry.name} (once).")
    try:
        return _download_with_keras(entry) if entry.application else hub.download_weights(entry)
    except Exception as error:  # Keras raises a bare Exception
        raise CnnvizError(
            f"Could not download the weights of {entry.name}: {brief(error)}. "
            f"Check the connection, or {supply}"
        ) from error


def _download_with_keras(entry: CatalogueEntry) -> Path:
    """Keras writes straight to the file's place, and takes some files that it finds unchecked."""
    from filelock import FileLock

    from cnnviz_cli.runtime.keras.applications import download_weights

    path = keras_weights_path(entry)
    with FileLock(path.with_name(f".{path.name}.lock")):  # another shard may be fetching it
        if whole := weights_on_disk(entry):
            return whole
        path.unlink(missing_ok=True)
        return download_weights(entry)
