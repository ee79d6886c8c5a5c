"""From a Source to a live Keras model."""

import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from cnnviz_cli.models.catalogue import Entry
from cnnviz_cli.models.inspection import ModelFile, custom_classes, inspect_model
from cnnviz_cli.models.keras_objects import keras_objects
from cnnviz_cli.models.source import Source
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError, brief

UNKNOWN_OBJECT = re.compile(
    r"(?:Unknown (?:layer|activation function|object)|Could not locate (?:class|function)"
    r"|Could not interpret activation function identifier):? '?([\w>.]+)"
)


def load(source: Source) -> tuple[Any, Any]:
    """The model, and the loss that it was compiled with, if its file says."""
    if source.entry:
        return _build(source.entry, source), None
    assert source.path
    file = inspect_model(source.path, source.trusted)
    # Keras 2 would import whatever module the file names.
    if custom := custom_classes(file.config):
        raise _needs_custom_code(source, custom[0])
    try:
        with tempfile.TemporaryDirectory() as scratch:
            return _load_file(
                _as_keras_expects(source.path, file, Path(scratch)), file, source
            ), file.loss
    except Exception as error:  # Keras raises every kind
        if unknown := UNKNOWN_OBJECT.search(str(error)):
            raise _needs_custom_code(source, unknown[1]) from error
        raise CnnvizError(
            f"Keras cannot load {source.name}: {brief(error)}. "
            "If the file is whole, save it again with model.save('model.keras')."
        ) from error


def _build(entry: Entry, source: Source) -> Any:
    import keras

    from cnnviz_cli.runtime.graph.applications import build_application
    from cnnviz_cli.runtime.graph.resnet import build_resnet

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


def _as_keras_expects(path: Path, file: ModelFile, scratch: Path) -> Path:
    """Keras goes by the extension, and Keras 2 reads no folder."""
    staged = scratch / f"model.{file.format}"
    if path.is_dir():
        if not file.is_keras2:
            return path
        return Path(shutil.make_archive(str(staged), "zip", path)).rename(staged)
    return path if path.suffix == staged.suffix else Path(shutil.copyfile(path, staged))


def _load_file(path: Path, file: ModelFile, source: Source) -> Any:
    if file.is_keras2:
        import tensorflow as tf
        import tf_keras as keras
    else:
        import keras
        import tensorflow as tf
    # A trusted lambda comes back without the imports of the script that made it.
    names = {"tf": tf} if source.trusted and file.is_keras2 else {}
    names |= keras_objects(file.is_keras2, file.format == "h5")
    return keras.models.load_model(
        str(path.absolute()), custom_objects=names, compile=False, safe_mode=not source.trusted
    )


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
