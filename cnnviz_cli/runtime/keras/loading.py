"""Loading or building the Keras model that a Source names."""

import importlib
import json
import random
import re
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import h5py
import keras

from cnnviz_cli.models.catalogue import CatalogueEntry
from cnnviz_cli.models.inspection import ModelFile, custom_classes, inspect_model
from cnnviz_cli.models.source import KERAS_FOLDER_FILES, Source, is_saved_model
from cnnviz_cli.runtime.keras.applications import build_application
from cnnviz_cli.runtime.keras.borrowing import fresh_keras
from cnnviz_cli.runtime.keras.configs import keras_objects, repaired
from cnnviz_cli.runtime.keras.inputs import image_input
from cnnviz_cli.runtime.keras.network import KerasNetwork, parts_of
from cnnviz_cli.runtime.keras.own_objects import OwnObjects, own_objects
from cnnviz_cli.runtime.keras.resnet import build_resnet
from cnnviz_cli.runtime.keras.saved_model import open_saved_model
from cnnviz_cli.runtime.keras.weights import built_with_weights, with_weights
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError, brief

UNKNOWN_OBJECT = re.compile(
    r"(?:Unknown (?:layer|activation function|object)|Could not locate (?:class|function)"
    r"|Could not interpret activation function identifier):? '?([\w>.]+)"
    r"|name '(\w+)' is not defined"
)


def load(source: Source) -> KerasNetwork:
    """Return the model, ready to be called. Unsafe and damaged files are refused."""
    # Layers without a name are numbered, and must come out the same in every process.
    with fresh_keras():
        model, loss = (_build(source.entry, source), None) if source.entry else _open(source)
    return KerasNetwork(model, source.name, image_input(model, parts_of(model), source), loss)


def _open(source: Source) -> tuple[Any, Any]:
    """Return the model in a file, and the loss that it was compiled with, if the file says."""
    assert source.path
    builds = any(code.builder for code in source.code)
    if is_saved_model(source.path):
        if builds:
            raise CnnvizError(f"{source.name} is a SavedModel, which is whole. Leave out --code.")
        model = open_saved_model(source.path, source.trusted)
        return model, model.loss
    if builds and source.architecture:
        raise CnnvizError(f"{source.name} and --code both build the model. Give one of them.")
    path = source.architecture or source.path
    # Only to learn which Keras the user's code is meant for; nothing is loaded yet.
    file = inspect_model(path, True, only_weights=builds)
    library = importlib.import_module("tf_keras") if file.is_keras2 else keras
    with own_objects(source.code, library) as found:
        own = found.as_named_in(file.config)
        file = inspect_model(path, source.trusted, own.custom, builds)
        if own.builder:
            model = built_with_weights(own.builder, source, file)
            return model, file.loss or library.saving.serialize_keras_object(
                getattr(model, "loss", None)
            )
        model = _load_whole(source, file, library, own)
        if source.architecture:
            if not hasattr(model, "load_weights"):
                raise CnnvizError(f"{source.name} describes a {type(model).__name__}, not a model.")
            weights = inspect_model(source.path, source.trusted, only_weights=True)
            return with_weights(model, source.name, source, weights), file.loss or weights.loss
        return model, file.loss


def _load_whole(source: Source, file: ModelFile, library: Any, own: OwnObjects) -> Any:
    """Load the model that a file describes, and turn Keras's errors into plain messages."""
    # Keras 2 would import whatever module the file names.
    if custom := custom_classes(file.config, own.custom):
        raise _needs_custom_code(source, custom[0])
    try:
        return _load_file(source, file, library, own)
    except Exception as error:  # Keras raises every kind
        if unknown := UNKNOWN_OBJECT.search(str(error)):
            raise _needs_custom_code(source, unknown[1] or unknown[2]) from error
        raise CnnvizError(
            f"Keras cannot load {source.name}: {brief(error)}. If the file is whole, give a "
            "function that builds the model with --code FILE.py:FUNCTION."
        ) from error


def _build(entry: CatalogueEntry, source: Source) -> Any:
    """Build a named model."""
    size = source.input_size or Size(entry.side, entry.side)
    keras.config.set_image_data_format("channels_last")
    if source.is_random:
        random.seed(0)  # from which Keras seeds each initialiser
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


def _load_file(source: Source, file: ModelFile, library: Any, own: OwnObjects) -> Any:
    path = source.path
    assert path
    config = repaired(file.config, library.layers, file.is_keras2)
    names = keras_objects(file.is_keras2, file.format == "h5") | own.custom
    with tempfile.TemporaryDirectory() as scratch, _lambdas_seeing(own.names, file.is_keras2):
        if file.format == "json" and file.is_keras2:
            saving = importlib.import_module("tf_keras.src.saving.serialization_lib")
            with saving.SafeModeScope(not source.trusted):
                return library.models.model_from_json(json.dumps(config), names)
        if file.format == "json":
            return library.saving.deserialize_keras_object(config, names, not source.trusted)
        # Keras goes by the extension, and Keras 2 reads no folder.
        if config != file.config or path.is_dir() or path.suffix != f".{file.format}":
            path = _copy(path, Path(scratch, f"model.{file.format}"), json.dumps(config))
        return library.models.load_model(
            str(path.absolute()), custom_objects=names, compile=False, safe_mode=not source.trusted
        )


def _lambdas_seeing(names: dict[str, Any], is_keras2: bool) -> Any:
    """Give trusted lambdas these global names, since their script's imports are not saved."""
    module = "tf_keras.src.utils.generic_utils" if is_keras2 else "keras.src.utils.python_utils"
    original = importlib.import_module(module).func_load

    def load(*arguments: Any, globs: Any = None, **options: Any) -> Any:
        return original(*arguments, globs={**(globs or {}), **names}, **options)

    return patch(f"{module}.func_load", load)


def _copy(path: Path, copy: Path, config: str) -> Path:
    """Copy a model's file or folder with another config, and return the copy's path."""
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
    searched = "file or in --code" if source.code else "file"
    return CnnvizError(
        f"{source.name} uses the custom layer or function '{name}', whose code is not in the "
        f"{searched}. Give the file that defines it with --code FILE.py."
    )
