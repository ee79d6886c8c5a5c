"""Recognises exported networks by their file extension, and imports only the runtime needed."""

from pkgutil import resolve_name

from cnnviz_cli.models.source import Source
from cnnviz_cli.runtime.backend import Backend
from cnnviz_cli.support.errors import CnnvizError

BACKENDS = {
    ".onnx": "onnx.backend:OnnxBackend",
    **dict.fromkeys((".tflite", ".lite"), "tflite.backend:TfliteBackend"),
}


def exported_backend(source: Source) -> type[Backend] | None:
    """Returns the backend for an ONNX or .tflite file, or None for any other model."""
    if source.entry or not source.path or not source.path.is_file():
        return None
    name = BACKENDS.get(source.path.suffix.lower())
    if name and (source.code or source.inputs):
        raise CnnvizError(
            f"--code and --input are for Keras models. Leave them out for {source.name}."
        )
    return resolve_name(f"cnnviz_cli.runtime.{name}") if name else None
