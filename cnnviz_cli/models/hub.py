"""Models on the Hugging Face hub: the named models' weights, and folders of configs and weights.

No other file of such a folder is fetched or read, except the tokenizer's for `--prompt`, and no
code in it is run.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cnnviz_cli.models.catalogue import CatalogueEntry
from cnnviz_cli.support.errors import CnnvizError, brief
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


CONFIG = "config.json"
PROCESSORS = ("processor_config.json", "preprocessor_config.json")  # the first wins
# A file of weights, or the index of its shards. The first that is there is used.
WEIGHTS = (HUB_FILE, f"{HUB_FILE}.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
TWO_TOWERS = ("CLIPModel", "SiglipModel")  # they embed phrases as well as pictures
TOKENIZERS = ("spiece.model", "tokenizer.json", "tokenizer_config.json")
SENTENCEPIECE, TOKENIZER, TOKENIZER_CONFIG = TOKENIZERS
PREFIX = re.compile(r"hf[-_]hub:|https://huggingface\.co/")
NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
MODEL_FILE = re.compile(
    r".*\.(keras|h5|hdf5|onnx|tflite|pb|pth?|pkl|bin|ckpt|safetensors|zip|json)"
)

# Gives a file of the model by its name, or None if it has no such file.
Fetch = Callable[[str], Path | None]


def hub_name(typed: str) -> str | None:
    """Return the hub repository that was typed, or None for a likely path, which is never sent."""
    if prefix := PREFIX.match(typed):
        name = typed[prefix.end() :].rstrip("/")
        return name if NAME.fullmatch(name) else None
    is_path = Path(typed).parent.is_dir() or MODEL_FILE.fullmatch(typed.lower())
    return typed if NAME.fullmatch(typed) and not is_path else None


def is_hub_folder(path: Path) -> bool:
    """Whether a folder is a hub model, and not a Keras model, which has a config.json too."""
    others = ("metadata.json", "model.weights.h5", "saved_model.pb")
    if any((path / name).exists() for name in others):
        return False
    return (path / CONFIG).is_file() or (path / HUB_FILE).is_file()


def is_timm(config: dict[str, Any]) -> bool:
    return "architecture" in config


def read_config(path: Path, model: str) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise CnnvizError(f"The {path.name} of {model} is damaged: {brief(error)}.") from error
    if not isinstance(config, dict):
        raise CnnvizError(f"The {path.name} of {model} is damaged: it is no JSON object.")
    return config


def processor_config(folder: Path, model: str) -> dict[str, Any] | None:
    """The settings of the folder's image processor, or None if it has none."""
    combined, own = (folder / name for name in PROCESSORS)
    if combined.is_file():
        nested = read_config(combined, model).get("image_processor")
        if isinstance(nested, dict):
            return nested
    return read_config(own, model) if own.is_file() else None


def files_in(folder: Path, model: str) -> list[Path]:
    """Every file that is read of the folder, starting with its config."""
    return _files(model, lambda name: folder / name if (folder / name).is_file() else None)


def tokenizer_files(folder: Path) -> dict[str, Path]:
    """The files of the folder's tokenizer by their names. It is empty if there is none."""
    for names in ([SENTENCEPIECE], [TOKENIZER, TOKENIZER_CONFIG]):
        if all((folder / name).is_file() for name in names):
            return {name: folder / name for name in names}
    return {}


@without_telemetry()
def snapshot(
    name: str, offline: bool, notify: Callable[[str], None], also: Iterable[str] = ()
) -> Path:
    """The model's folder in the hub's cache, with those of the files `also` that it has.

    The hub is asked only for what is not there.
    """
    unknown = (
        f"{name} does not exist, as a file or as a model on the Hugging Face hub. "
        "If it is private, run `hf auth login`."
    )

    def is_cached(files: Iterable[str]) -> bool:
        return any(cached_file(name, file) for file in files)

    def fetch(file: str) -> Path | None:
        if found := cached_file(name, file):
            return found
        # A model that is whole on disk needs no network, even if some files were never asked for.
        if file in WEIGHTS and is_cached(WEIGHTS):
            return None
        if file in PROCESSORS and is_cached(PROCESSORS) and is_cached(WEIGHTS):
            return None
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        is_known_absent = not isinstance(try_to_load_from_cache(name, file), str | None)
        if is_known_absent or (file == PROCESSORS[0] and offline):
            return None
        if offline:
            raise CnnvizError(
                f"The {file} of {name} is not on disk, and --offline forbids a download. "
                "Run once without --offline, or give the model's folder."
            )
        if file.endswith((".safetensors", ".bin")):
            notify(f"Downloading {file} of {name} (once).")
        try:
            return Path(hf_hub_download(name, file))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError as error:
            # The client takes a 404 without the hub's own header, as mirrors send, for an outage.
            cause = error.__cause__
            if not isinstance(cause, errors.HfHubHTTPError) or cause.response.status_code != 404:
                raise
            if file == CONFIG:
                raise CnnvizError(unknown) from error
            return None
        except errors.GatedRepoError as error:
            raise CnnvizError(
                f"{name} is gated. Ask for access on its page, then run `hf auth login`."
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise CnnvizError(unknown) from error

    try:
        # Asked twice: a download may move `main` to a newer revision than the first files have.
        _files(name, fetch)
        for file in also:
            fetch(file)
        return _files(name, fetch)[0].parent
    except CnnvizError:
        raise
    except Exception as error:  # the hub's client, and HTTP's
        raise CnnvizError(
            f"{name} is no file here, and the Hugging Face hub did not give it: {brief(error)}. "
            "Check the name and the connection."
        ) from error


def _files(model: str, fetch: Fetch) -> list[Path]:
    """Fetch the model's files. An unsupported model is refused before its weights are fetched."""
    if not (path := fetch(CONFIG)):
        raise CnnvizError(f"{model} has no {CONFIG}, which says what network the weights are for.")
    config = read_config(path, model)
    if "auto_map" in config:
        raise CnnvizError(f"{model} needs its own code, and cnnviz runs none from the hub.")
    if is_timm(config):
        return [path, *_weights(model, fetch)]
    if "model_type" not in config:
        raise CnnvizError(f"The {CONFIG} of {model} is neither timm's nor that of transformers.")
    kind, processors = architecture(config), list(filter(None, map(fetch, PROCESSORS)))
    is_backbone = kind and kind.endswith("Model") and processors
    if (
        kind
        and not re.search("ForImageClassification|ForObjectDetection", kind)
        and not is_backbone
    ):
        raise CnnvizError(
            f"{model} is a {kind}. From the hub, cnnviz takes image classifiers and detectors."
        )
    return [path, *processors, *_weights(model, fetch)]


def architecture(config: dict[str, Any]) -> str | None:
    """Return the name of the transformers class that saved the model."""
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else None


def _weights(model: str, fetch: Fetch) -> list[Path]:
    found = next(filter(None, map(fetch, WEIGHTS)), None)
    if not found:
        raise CnnvizError(f"{model} has no weights: neither {WEIGHTS[0]} nor {WEIGHTS[2]}.")
    if found.suffix != ".json":
        return [found]
    listed = read_config(found, model).get("weight_map")
    names = sorted(set(map(str, listed.values()))) if isinstance(listed, dict) else []
    if not names or not all(re.fullmatch(r"[\w.-]+\.(safetensors|bin)", name) for name in names):
        raise CnnvizError(f"The {found.name} of {model} does not list files of weights beside it.")
    shards = {name: fetch(name) for name in names}
    if missing := [name for name, path in shards.items() if not path]:
        raise CnnvizError(f"{model} lacks {missing[0]}, a part of its weights.")
    return list(filter(None, shards.values()))
