"""What a model file is and whether it is safe to open, told without loading it."""

import json
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import h5py

from cnnviz_cli.models.safety import (
    TF_INITIALIZERS,
    config_nodes,
    outside_data,
    stored_code,
    unknown_objects,
)
from cnnviz_cli.support.errors import CnnvizError, brief

SAVE_WHOLE = "Save the whole model with model.save('model.keras')"
WEIGHTS_ONLY = (
    f"holds only weights, not a model. {SAVE_WHOLE}, or pass the file with --model NAME --weights"
)
SAVED_MODEL = f"is a TensorFlow SavedModel, which keeps no Keras layers to look into. {SAVE_WHOLE}"
PYTORCH = "is a PyTorch file or a pickle. cnnviz reads Keras models: rebuild it in Keras"
DAMAGED = "is truncated or damaged. Copy or save it again"
BY_SUFFIX = {
    ".onnx": "is an ONNX model. cnnviz reads Keras models: use the one it was exported from",
    ".tflite": "is a LiteRT model, which has no gradients. Use the Keras model it was made from",
    ".pb": SAVED_MODEL,
    **dict.fromkeys([".safetensors", ".index", ".npz"], WEIGHTS_ONLY),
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
    format: Literal["keras", "h5"]
    is_keras2: bool
    config: dict[str, Any]
    loss: Any  # as given to model.compile, serialised; None if the model was not compiled


def inspect_model(path: Path, trusted: bool, own: Collection[str] = ()) -> ModelFile:
    """`own` are the names under which the user's own code gives Keras classes and functions."""
    try:
        found = _read(path)
        if isinstance(found, str):
            raise CnnvizError(f"{path} {found}.")
        if not trusted and (danger := _danger(path, found, own)):
            raise CnnvizError(f"{path} {danger}. {TRUST}")
    except UNREADABLE as error:
        raise CnnvizError(f"{path} {DAMAGED} ({brief(error)}).") from error
    return found


def custom_classes(config: dict[str, Any]) -> list[str]:
    """Classes and functions that the file says are defined outside Keras."""
    return [
        str(node["config"] if node["class_name"] == "function" else node["class_name"])
        for node in config_nodes(config)
        if "class_name" in node
        and "module" in node
        and not KERAS_MODULE.fullmatch(str(node["module"]))
        and not (node["module"] == "builtins" and node["class_name"] == "function")
    ]


def _read(path: Path) -> ModelFile | str:
    """The model, or what the file is instead."""
    if path.is_dir():
        return _from_members({member.name for member in path.iterdir()}, path)
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"\x89HDF"):
        return _from_hdf5(path)
    if start.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            return _from_members(set(archive.namelist()), zipfile.Path(archive))
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model. Run `git lfs pull`"
    if start.startswith(b"\x80"):
        return PYTORCH
    if not start:
        return DAMAGED
    return BY_SUFFIX.get(
        path.suffix.lower(), "is not a Keras model (.keras, .h5 or a Keras folder)"
    )


def _from_members(names: set[str], root: Path | zipfile.Path) -> ModelFile | str:
    if {"config.json", "metadata.json"} <= names:
        config = json.loads((root / "config.json").read_bytes())
        version = json.loads((root / "metadata.json").read_bytes())["keras_version"]
        loss = (config.get("compile_config") or {}).get("loss")
        return ModelFile("keras", version.startswith("2"), config, loss)
    if any(name.endswith("saved_model.pb") for name in names):
        return SAVED_MODEL
    if any(name.endswith("data.pkl") for name in names):
        return PYTORCH
    if inside := sorted(name for name in names if name.endswith((".h5", ".keras"))):
        unzip = "" if isinstance(root, Path) else "unzip it and "
        return f"is not a model itself: {unzip}pass {inside[0]} from inside it"
    return "holds no Keras model (no config.json and metadata.json)"


def _from_hdf5(path: Path) -> ModelFile | str:
    with h5py.File(path, "r") as file:
        if "model_config" not in file.attrs:
            return WEIGHTS_ONLY
        version = file.attrs.get("keras_version", "2")
        version = version.decode() if isinstance(version, bytes) else str(version)
        loss = json.loads(file.attrs.get("training_config", "{}")).get("loss")
        return ModelFile(
            "h5", version.startswith("2"), json.loads(file.attrs["model_config"]), loss
        )


def _danger(path: Path, model: ModelFile, own: Collection[str]) -> str | None:
    """Keras 3's safe mode guards the rest of its own format. Nothing guards the older ones."""
    is_legacy = model.is_keras2 or model.format == "h5"
    if code := next(stored_code(model.config, lambdas_are_code=is_legacy), None):
        return f"holds {code}, and opening it could run any code"
    if model.is_keras2 and (name := next(unknown_objects(model.config, own), None)):
        return (
            f"uses the custom or unknown layer or function '{name}'. Keras 2 would run whatever "
            "has that name, so rebuild that part from built-in layers"
        )
    if is_legacy and (data := _outside_data(path, model)):
        return f"holds {data}, and opening it could read any file"
    return None


def _outside_data(path: Path, model: ModelFile) -> str | None:
    if model.format == "h5" or path.is_dir():
        with h5py.File(path / WEIGHTS_FILE if path.is_dir() else path, "r") as file:
            return outside_data(file)
    # Copied out, since HDF5 seeks to and fro and each step back would read the member anew.
    with zipfile.ZipFile(path) as archive, tempfile.TemporaryFile() as copy:
        with archive.open(WEIGHTS_FILE) as member:
            shutil.copyfileobj(member, copy)
        with h5py.File(copy, "r") as file:
            return outside_data(file)
