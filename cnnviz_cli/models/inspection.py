"""Finding out what a Keras file holds, and whether it is safe to open, without loading it."""

import json
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, Literal

import h5py

from cnnviz_cli.models.safety import (
    TF_INITIALIZERS,
    config_nodes,
    outside_data,
    stored_code,
    unknown_objects,
)
from cnnviz_cli.support.errors import CnnvizError, brief
from cnnviz_cli.support.files import checked_zip, refuse_lfs_pointer

WEIGHTS_ONLY = (
    "holds only weights, not a model. Name the function that builds the model with "
    "--code FILE.py:FUNCTION, or pass the file with --model NAME|FILE.json --weights"
)
FOREIGN_WEIGHTS = (
    "holds only weights, not a model. Save the whole model with model.save('model.keras'), or "
    "pass the file with --model NAME --weights"
)
PYTORCH = (
    "is a PyTorch file or a pickle, which can run code. Export the model to ONNX, save it as a "
    "hub folder, or pass the module to cnnviz from Python"
)
DAMAGED = "is truncated or damaged. Copy or save it again"
BY_SUFFIX = {
    ".pb": "is a bare TensorFlow graph. Pass a whole SavedModel folder, or a Keras file",
    **dict.fromkeys([".safetensors", ".npz"], FOREIGN_WEIGHTS),
    **dict.fromkeys([".pt", ".pth", ".pkl"], PYTORCH),
}
KERAS_MODULE = re.compile(rf"(keras|tf_keras)(\..*)?|{TF_INITIALIZERS}")
WEIGHTS_FILE = "model.weights.h5"
TRUST = "If you trust whoever made the file, pass --trust-model."
# What a reader raises on a file that is not as Keras writes them.
UNREADABLE = (
    *(OSError, ValueError, KeyError, TypeError, AttributeError, RuntimeError, EOFError),
    *(zipfile.BadZipFile, zlib.error),
)


@dataclass(frozen=True)
class ModelFile:
    """What a Keras file says of itself."""

    format: Literal["keras", "h5", "checkpoint", "json"]
    is_keras2: bool
    config: dict[str, Any]  # empty in a file of weights
    loss: Any  # as given to model.compile, serialised; None if the model was not compiled


def inspect_model(
    path: Path, trusted: bool, own: Collection[str] = (), only_weights: bool = False
) -> ModelFile:
    """Describe a Keras file, or refuse it if it is damaged, unsafe or something else.

    Args:
        path: The file or folder.
        trusted: Whether the user passed `--trust-model`.
        own: The names of the classes and functions that the user's `--code` defines.
        only_weights: Whether only its weights will be read.
    """
    try:
        found = _read(path)
        if isinstance(found, str):
            raise CnnvizError(f"{path} {found}.")
        if only_weights:
            found = replace(found, config={})
        elif not found.config:
            raise CnnvizError(f"{path} {WEIGHTS_ONLY}.")
        if not trusted and (danger := _danger(path, found, own)):
            raise CnnvizError(f"{path} {danger}. {TRUST}")
    except UNREADABLE as error:
        raise CnnvizError(f"{path} {DAMAGED} ({brief(error)}).") from error
    return found


def custom_classes(config: dict[str, Any], own: Collection[str]) -> list[str]:
    """Return the classes and functions that a config says come from outside Keras and `own`."""
    return [
        str(node["config"] if node["class_name"] == "function" else node["class_name"])
        for node in config_nodes(config)
        if "class_name" in node
        and "module" in node
        and not KERAS_MODULE.fullmatch(str(node["module"]))
        and not (node["module"] == "builtins" and node["class_name"] == "function")
        and str(node["config" if node["class_name"] == "function" else "class_name"]) not in own
        and str(node.get("registered_name")) not in own
    ]


def _read(path: Path) -> ModelFile | str:
    """Describe the model, or return the end of a sentence that says what the file is instead."""
    if path.is_dir():
        return _from_members({member.name for member in path.iterdir()}, path)
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"\x89HDF"):
        return _from_hdf5(path)
    if start.startswith(b"PK"):
        with checked_zip(path) as archive:
            return _from_members(set(archive.namelist()), zipfile.Path(archive))
    refuse_lfs_pointer(start, str(path))
    if start.startswith(b"\x80"):
        return PYTORCH
    if not start:
        return DAMAGED
    if path.suffix.lower() == ".json":
        return _from_json(json.loads(path.read_bytes()))
    if path.suffix == ".index":
        return ModelFile("checkpoint", True, {}, None)
    return BY_SUFFIX.get(
        path.suffix.lower(), "is not a Keras model (.keras, .h5 or a Keras folder)"
    )


def _from_members(names: set[str], root: Path | zipfile.Path) -> ModelFile | str:
    if {"config.json", "metadata.json"} <= names:
        config = json.loads((root / "config.json").read_bytes())
        version = json.loads((root / "metadata.json").read_bytes())["keras_version"]
        loss = (config.get("compile_config") or {}).get("loss")
        return ModelFile("keras", version.startswith("2"), config, loss)
    if isinstance(root, Path):
        names |= {file.relative_to(root).as_posix() for file in root.glob("*/saved_model.pb")}
        if (root / "variables").is_dir():
            return "is a SavedModel folder without its saved_model.pb. Copy or save it again"
    if any(name.endswith("data.pkl") for name in names):
        return PYTORCH
    if inside := sorted(
        name for name in names if name.endswith((".h5", ".keras", "saved_model.pb"))
    ):
        unzip = "" if isinstance(root, Path) else "unzip it and "
        return f"is not a model itself: {unzip}pass {inside[0]} from inside it"
    return "holds no Keras model (no config.json and metadata.json)"


def _from_json(config: Any) -> ModelFile | str:
    """Only Keras 2 writes its version into what `model.to_json` gives."""
    if not isinstance(config, dict) or not {"class_name", "config"} <= config.keys():
        return "is not a Keras architecture, as model.to_json() writes one"
    loss = (config.pop("compile_config", None) or {}).get("loss")  # or Keras would build it
    return ModelFile("json", str(config.get("keras_version")).startswith("2"), config, loss)


def _from_hdf5(path: Path) -> ModelFile | str:
    with h5py.File(path, "r") as file:
        config = json.loads(file.attrs.get("model_config", "{}"))
        is_old = config or "layer_names" in file.attrs or "_layer_checkpoint_dependencies" in file
        version = file.attrs.get("keras_version", "2" if is_old else "3")
        version = version.decode() if isinstance(version, bytes) else str(version)
        loss = json.loads(file.attrs.get("training_config", "{}")).get("loss")
        return ModelFile("h5", version.startswith("2"), config, loss)


def _danger(path: Path, model: ModelFile, own: Collection[str]) -> str | None:
    """Say why the file is not safe to open, or return None."""
    is_legacy = model.is_keras2 or model.format == "h5"
    if code := next(stored_code(model.config, is_legacy), None):
        return f"holds {code}, and opening it could run any code"
    if name := next(unknown_objects(model.config, own, model.is_keras2), None):
        return (
            f"uses the custom or unknown layer or function '{name}'. Keras would run whatever "
            "has that name, so give the file that defines it with --code FILE.py"
        )
    # In its own format, Keras 3 refuses such weights itself.
    if (is_legacy or not model.config) and model.format in ("keras", "h5"):
        with weights_in(path, model) as weights, h5py.File(weights, "r") as file:
            if data := outside_data(file):
                return f"holds {data}, and opening it could read any file"
    return None


@contextmanager
def weights_in(path: Path, model: ModelFile) -> Iterator[IO[bytes]]:
    """Open the HDF5 file that holds a model's weights."""
    if model.format == "h5" or path.is_dir():
        with (path / WEIGHTS_FILE if path.is_dir() else path).open("rb") as file:
            yield file
        return
    # Copied out, since HDF5 seeks to and fro and each step back would read the member anew.
    with zipfile.ZipFile(path) as archive, tempfile.TemporaryFile() as copy:
        with archive.open(WEIGHTS_FILE) as member:
            shutil.copyfileobj(member, copy)
        yield copy
