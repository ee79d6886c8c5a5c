"""Finds the separate files in which an ONNX model may keep its weights."""

import os
from pathlib import Path

from cnnviz_cli.models.source import Source
from cnnviz_cli.support.errors import CnnvizError


def beside(source: Source, name: str) -> Path:
    """Returns the path of a weights file, which must lie in the model's own folder.

    Without that rule, a model could make cnnviz read any file.
    """
    assert source.path
    path = Path(os.path.realpath(source.path.parent / name.replace("\0", "")))
    # A download cache links both the model and its weights to one folder elsewhere.
    in_store = source.path.is_symlink() and path.parent == source.path.resolve().parent
    inside = path.is_relative_to(source.path.parent.resolve())
    if os.path.isabs(name) or ".." in Path(name).parts or not (inside or in_store):
        raise CnnvizError(
            f"{source.name} keeps weights in '{name}', outside its own folder, which is never "
            "read. Export it again, with its weights beside it."
        )
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        raise CnnvizError(
            f"{source.name} keeps its weights in '{name}', which is missing or unreadable. "
            "Copy that file to the same folder."
        )
    return path
