"""From a Source to a live Keras model."""

import importlib
import json
import re
import shutil
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py
import keras
import tensorflow as tf

from cnnviz_cli.models.catalogue import Entry
from cnnviz_cli.models.inspection import ModelFile, custom_classes, inspect_model
from cnnviz_cli.models.keras_objects import keras_objects
from cnnviz_cli.models.source import KERAS_FOLDER_FILES, Source
from cnnviz_cli.runtime.keras.applications import build_application
from cnnviz_cli.runtime.keras.configs import repaired
from cnnviz_cli.runtime.keras.inputs import image_input
from cnnviz_cli.runtime.keras.network import Network, parts_of
from cnnviz_cli.runtime.keras.resnet import build_resnet
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError, brief

UNKNOWN_OBJECT = re.compile(
    r"(?:Unknown (?:layer|activation function|object)|Could not locate (?:class|function)"
    r"|Could not interpret activation function identifier):? '?([\w>.]+)"
)


def load(source: Source) -> Network:
    # Recent GPUs otherwise round float32 products to ten bits.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    for gpu in tf.config.list_physical_devices("GPU"):
        with suppress(RuntimeError):  # too late if the caller has used the GPU already
            tf.config.experimental.set_memory_growth(gpu, True)
    model, loss = (_build(source.entry, source), None) if source.entry else _open(source)
    return Network(model, source.name, image_input(model, parts_of(model), source), loss)


def _open(source: Source) -> tuple[Any, Any]:
    """The model, and the loss that it was compiled with, if its file says."""
    assert source.path
    file = inspect_model(source.path, source.trusted)
    # Keras 2 would import whatever module the file names.
    if custom := custom_classes(file.config):
        raise _needs_custom_code(source, custom[0])
    try:
        return _load_file(source.path, file, source.trusted), file.loss
    except Exception as error:  # Keras raises every kind
        if unknown := UNKNOWN_OBJECT.search(str(error)):
            raise _needs_custom_code(source, unknown[1]) from error
        raise CnnvizError(
            f"Keras cannot load {source.name}: {brief(error)}. "
            "If the file is whole, save it again with model.save('model.keras')."
        ) from error


def _build(entry: Entry, source: Source) -> Any:
    size = source.input_size or Size(entry.side, entry.side)
    # Layers without a name are numbered, and must come out the same in every process.
    keras.utils.clear_session(free_memory=False)
    keras.config.set_image_data_format("channels_last")
    if source.is_random:
        keras.utils.set_random_seed(0)
    try:
        if entry.application:
            return build_application(entry, size, source.path)
        return build_resnet(entry.name, size, source.path)
    except Exception as error:
        if source.is_random:
            raise CnnvizError(f"Cannot build {entry.name} at {size}: {brief(error)}.") from error
        wanted = "an .h5 or .keras file" if entry.application else "a timm .safetensors file"
        raise CnnvizError(
            f"{source.path} does not hold weights for {entry.name} at {size}: {brief(error)}. "
            f"It takes {wanted} with the classifier included."
        ) from error


def _load_file(path: Path, file: ModelFile, trusted: bool) -> Any:
    library = importlib.import_module("tf_keras") if file.is_keras2 else keras
    config = repaired(file.config, library.layers, file.is_keras2)
    # A trusted lambda comes back without the imports of the script that made it.
    names = {"tf": tf} if trusted and file.is_keras2 else {}
    names |= keras_objects(file.is_keras2, file.format == "h5")
    with tempfile.TemporaryDirectory() as scratch:
        # Keras goes by the extension, and Keras 2 reads no folder.
        if config != file.config or path.is_dir() or path.suffix != f".{file.format}":
            path = _copy(path, Path(scratch, f"model.{file.format}"), json.dumps(config))
        return library.models.load_model(
            str(path.absolute()), custom_objects=names, compile=False, safe_mode=not trusted
        )


def _copy(path: Path, copy: Path, config: str) -> Path:
    """Of a model's file or folder, with another config."""
    if copy.suffix == ".h5":
        with h5py.File(shutil.copyfile(path, copy), "r+") as file:
            file.attrs["model_config"] = config
        return copy
    root = path if path.is_dir() else zipfile.Path(path)
    with zipfile.ZipFile(copy, "w") as archive:
        archive.writestr("config.json", config)
        for name in KERAS_FOLDER_FILES[1:]:
            archive.writestr(name, (root / name).read_bytes())
    return copy


def _needs_custom_code(source: Source, name: str) -> CnnvizError:
    if name in ("TrueDivide", "Subtract", "Multiply", "Divide", "GetItem"):
        return CnnvizError(
            f"{source.name} has bare arithmetic ({name}), which Keras 3 cannot read back from "
            "an .h5 file. Save it with model.save('model.keras')."
        )
    return CnnvizError(
        f"{source.name} uses the custom layer or function '{name}', whose code is not in the "
        "file. Rebuild that part from built-in Keras layers, and save the model again."
    )
