"""What a model file is and whether it is safe to open, told without loading it."""

import json
import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import h5py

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
KERAS_MODULE = re.compile(r"(keras|tf_keras)(\..*)?")
# Keras 2 stores a bare operation as the name of any TensorFlow function, file writers included.
PURE_FUNCTION = re.compile(
    r"(compat\.v1\.)?((math|nn|linalg|image|__operators__)\.\w+|broadcast_to|cast|clip_by_value"
    r"|concat|convert_to_tensor|einsum|expand_dims|gather|identity|norm|ones_like|pad|repeat"
    r"|reshape|reverse|roll|shape|slice|split|squeeze|stack|stop_gradient|strided_slice|tile"
    r"|transpose|unstack|where|zeros_like)"
)


@dataclass(frozen=True)
class ModelFile:
    format: Literal["keras", "h5"]
    is_keras2: bool
    config: dict[str, Any]
    loss: Any  # as given to model.compile, serialised; None if the model was not compiled


def inspect_model(path: Path, trusted: bool) -> ModelFile:
    try:
        found = _read(path)
    except (OSError, ValueError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        raise CnnvizError(f"{path} {DAMAGED} ({brief(error)}).") from error
    if isinstance(found, str):
        raise CnnvizError(f"{path} {found}.")
    if not trusted and (code := next(_stored_code(found), None)):
        raise CnnvizError(
            f"{path} holds {code}, and opening it could run any code. "
            "If you trust whoever made the file, pass --trust-model."
        )
    return found


def custom_classes(config: dict[str, Any]) -> list[str]:
    """Classes and functions that the file says are defined outside Keras."""
    return [
        str(node["config"] if node["class_name"] == "function" else node["class_name"])
        for node in _nodes({**config, "compile_config": None})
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


def _stored_code(model: ModelFile) -> Iterator[str]:
    for node in _nodes({**model.config, "compile_config": None}):
        kind, config = node.get("class_name"), node.get("config")
        if kind == "__lambda__":
            yield "a serialised Python lambda"
        elif not isinstance(config, dict):
            continue
        elif kind == "Lambda" and (model.is_keras2 or model.format == "h5"):
            yield f"a serialised Python lambda or function (layer {config.get('name')})"
        elif kind in ("TFOpLambda", "SlicingOpLambda"):
            if not PURE_FUNCTION.fullmatch(str(config.get("function"))):
                yield f"a call to tf.{config.get('function')}"
        elif kind in ("TFSMLayer", "TorchModuleWrapper"):
            yield f"a {kind} layer"


def _nodes(value: object) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _nodes(item)
