"""Loading or building the Keras model that a Source names.

A saved config is repaired first, so that it loads in this Keras and runs in float32. A model that
the user's function or a JSON file builds is filled with the weights in a file.
"""

import importlib
import inspect
import json
import math
import random
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import h5py
import keras
import tensorflow as tf

from cnnviz_cli.models.catalogue import CatalogueEntry
from cnnviz_cli.models.keras_files import (
    APPLICATION_LAYERS,
    ModelFile,
    custom_classes,
    inspect_model,
    weights_in,
)
from cnnviz_cli.models.source import KERAS_FOLDER_FILES, Source, is_saved_model
from cnnviz_cli.runtime.keras.applications import build_application, build_resnet
from cnnviz_cli.runtime.keras.inputs import image_input
from cnnviz_cli.runtime.keras.network import KerasNetwork, parts_of
from cnnviz_cli.runtime.keras.own_objects import OwnObjects, own_objects
from cnnviz_cli.runtime.keras.saved_graph import read_checkpoint
from cnnviz_cli.runtime.keras.saved_model import open_saved_model
from cnnviz_cli.runtime.keras.startup import fresh_keras
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError, brief

HALF_PRECISION = re.compile(r"(mixed_)?b?float16")


def repaired(config: Any, layers: Any, is_keras2: bool) -> Any:
    """Return a copy of a model's config that loads in this Keras, in float32.

    Args:
        config: The config as it was saved.
        layers: The `layers` module of the Keras that will read it.
        is_keras2: Whether that is Keras 2.
    """

    def repair(node: dict[str, Any]) -> dict[str, Any]:
        kind, settings = str(node.get("class_name")), node.get("config")
        # Half precision underflows gradients, and is slow on a CPU.
        if HALF_PRECISION.fullmatch(str(node.get("dtype"))):
            node["dtype"] = "float32"
        if not isinstance(settings, dict):
            return node
        if kind.endswith("Policy") and HALF_PRECISION.fullmatch(str(settings.get("name"))):
            settings["name"] = "float32"
        # Releases differ in the settings of augmentation, none of which matters outside training.
        if kind.startswith("Random") and hasattr(layers, kind):
            known = {"trainable", "dtype", "name", "batch_input_shape"}
            for base in getattr(layers, kind).__mro__:
                known |= inspect.signature(base.__init__).parameters.keys()
            node["config"] = {key: value for key, value in settings.items() if key in known}
        # Keras 2 writes a custom activation to an .h5 in a form that it reads only by name.
        match settings.get("activation"):
            case {"class_name": "function", "config": str(name)} if is_keras2:
                settings["activation"] = name
        # Keras 3.4 wrote a lone output as a list of one, which a Sequential now passes on as such.
        if kind == "Sequential" and not is_keras2:
            for inner in (layer["config"] for layer in settings["layers"]):
                match inner.get("output_layers"):
                    case [[str(), *_] as only]:
                        inner["output_layers"] = only
        return node

    return json.loads(json.dumps(config), object_hook=repair)


def keras_objects(is_keras2: bool, is_h5: bool) -> dict[str, Any]:
    """Return Keras's own layers that `load_model` finds only if given as custom objects.

    Args:
        is_keras2: Whether the file is from Keras 2.
        is_h5: Whether the file is an .h5.
    """
    package = "tf_keras" if is_keras2 else "keras"
    layers = {
        name: getattr(import_module(f"{package}.src.applications.{module}"), name)
        for name, module in APPLICATION_LAYERS.items()
    }
    return layers | {"Add": _EitherAdd} if is_h5 and not is_keras2 else layers


class _EitherAdd:
    """Tells the Add layer from a bare `a + b`, which has the same name in a Keras 3 .h5."""

    @staticmethod
    def from_config(config: dict[str, Any]) -> Any:
        module = "keras.layers" if "trainable" in config else "keras.src.ops.numpy"
        return import_module(module).Add.from_config(config)


TRAINING_STATE = re.compile("optimizer|metric")


def built_with_weights(builder: Callable[[], Any], source: Source, file: ModelFile) -> Any:
    """Build a model with the user's function, and load a file's weights into it.

    Args:
        builder: The function or class of `--code FILE.py:FUNCTION`.
        source: Names the file.
        file: What the file was found to be.
    """
    name = f"{builder.__name__}()"
    try:
        model = builder()
    except Exception as error:
        raise CnnvizError(
            f"--code's {name} failed with {type(error).__name__}: {brief(error)}. "
            "It is called with no arguments; --debug shows where."
        ) from error
    if not hasattr(model, "load_weights"):
        raise CnnvizError(f"--code's {name} must return a Keras model, not {type(model).__name__}.")
    return with_weights(model, f"the model that {name} builds", source, file)


def with_weights(model: Any, described: str, source: Source, file: ModelFile) -> Any:
    """Load a file's weights into a model, which errors call `described`."""
    assert source.path
    image = image_input(model, parts_of(model), source)
    try:
        model(image.feed(tf.zeros(image.shape(1))))  # a subclass makes its weights when called
        _load_weights(model, source.path, file)
    except Exception as error:  # Keras raises every kind
        raise CnnvizError(f"{source.path} does not fit {described}: {brief(error)}.") from error
    return model


def _load_weights(model: Any, path: Path, file: ModelFile) -> None:
    """Load the weights, and refuse a file that has more of them than the model."""
    if file.format == "checkpoint":
        prefix = path.absolute().with_suffix("")
        saved = read_checkpoint(prefix).get_variable_to_shape_map()
        model.load_weights(str(prefix)).expect_partial().assert_existing_objects_matched()
        shapes = {name: shape for name, shape in saved.items() if "OPTIMIZER" not in name}
    else:
        with weights_in(path, file) as weights, tempfile.TemporaryDirectory() as scratch:
            with h5py.File(weights, "r") as stored:
                shapes = {}
                stored.visititems(lambda name, item: shapes.update({name: _shape(item)}))
                by_order = "layer_names" in stored.attrs or "model_weights" in stored
            # Keras chooses the weights' format by the file's name.
            named = Path(scratch, "old.h5" if by_order else "new.weights.h5")
            with named.open("wb") as copy:
                weights.seek(0)
                shutil.copyfileobj(weights, copy)
            model.load_weights(str(named))
    # Keras gives no error if the file has layers that the model lacks.
    sizes = [
        math.prod(shape)
        for name, shape in shapes.items()
        if shape and not TRAINING_STATE.search(name)
    ]
    if sum(sizes) > sum(math.prod(variable.shape) for variable in model.variables):
        raise ValueError("it holds more weights than the model has")


def _shape(item: Any) -> tuple[int, ...]:
    return getattr(item, "shape", None) or ()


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
