"""Which models are PyTorch's: hub names, hub folders and live modules."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cnnviz_cli.models.catalogue import find_entry
from cnnviz_cli.models.hub import HUB_FILE
from cnnviz_cli.models.hub_folders import CONFIG, hub_name, is_hub_folder, snapshot
from cnnviz_cli.models.source import Source
from cnnviz_cli.runtime.torch.backend import TorchBackend
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.extras import require_extra


def torch_model(
    model: Any, weights: str | None, size: Size | None, offline: bool, notify: Callable[[str], None]
) -> tuple[Source, type[TorchBackend]] | None:
    """None for any other model."""
    if "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module):
        from cnnviz_cli.runtime.torch.live import LiveTorchBackend

        _refuse(weights, name := type(model).__name__)
        return Source(name, None, None, size, live=model), LiveTorchBackend
    if not isinstance(model, str | os.PathLike) or not model or find_entry(os.fspath(model)):
        return None
    typed, path = os.fspath(model), Path(model).expanduser()
    if path.name in (HUB_FILE, CONFIG) and path.is_file():
        typed, path = os.path.dirname(typed) or ".", path.parent
    repository = hub_name(model) if isinstance(model, str) and not path.exists() else None
    if not repository and not is_hub_folder(path):
        return None
    _refuse(weights, typed)
    require_extra("torch", *TorchBackend.libraries)
    if repository:
        folder = snapshot(repository, offline, notify)
        return Source(repository, None, folder, size, from_hub=True), TorchBackend
    return Source(typed, None, path, size), TorchBackend


def _refuse(weights: str | None, name: str) -> None:
    if weights:
        raise CnnvizError(f"--weights is for named models; {name} holds its own weights.")
