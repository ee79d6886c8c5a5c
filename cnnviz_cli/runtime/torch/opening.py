"""Which models are PyTorch's: hub names, hub folders, checkpoints and live modules."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from cnnviz_cli.models.catalogue import find_entry
from cnnviz_cli.models.hub_folders import CONFIG, WEIGHTS, hub_name, is_hub_folder, snapshot
from cnnviz_cli.models.own_code import Code, find_code
from cnnviz_cli.models.source import Source
from cnnviz_cli.models.user_code import find_named
from cnnviz_cli.options.model import ModelOptions, is_library_arch
from cnnviz_cli.runtime.locating import is_architecture
from cnnviz_cli.runtime.torch.backend import CheckpointBackend, TorchBackend
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.extras import require_extra

if TYPE_CHECKING:
    from cnnviz_cli.models.transform import Transform

CHECKPOINT_SUFFIXES = (".pth", ".pt", ".ckpt", ".bin", ".safetensors", ".pth.tar", ".pt.tar")
NOT_CHECKPOINTS = (".keras", ".h5", ".hdf5", ".onnx", ".tflite")


def torch_model(
    options: ModelOptions, transform: "Transform | None", notify: Callable[[str], None]
) -> tuple[Source, type[TorchBackend]] | None:
    """The model's source and the backend that runs it, or None if it is not PyTorch's."""
    model, size = options.model, Size(*options.input_size) if options.input_size else None
    is_module = "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)
    is_file = is_checkpoint(model, options.arch)
    # Neither says what size it was trained at, and the user's own pipeline may.
    if (is_module or is_file) and not (size or options.crop) and transform and transform.fixed_size:
        size = Size(*transform.fixed_size)
    if is_file:
        return _checkpoint(options, size), CheckpointBackend
    if options.arch:
        if isinstance(model, str) and Path(model).suffix and not os.path.lexists(model):
            raise CnnvizError(f"Model file {model} does not exist, and --arch needs a checkpoint.")
        name = model if isinstance(model, str) else type(model).__name__
        raise CnnvizError(
            f"--arch is for a PyTorch checkpoint, and {name} is not one. "
            "Give the checkpoint with --model FILE."
        )
    if is_module:
        from cnnviz_cli.runtime.torch.live import LiveTorchBackend

        _refuse_extras(options, name := type(model).__name__)
        return Source(name, None, None, size, live=model), LiveTorchBackend
    if not isinstance(model, str) or not model or find_entry(model):
        return None
    if options.weights and is_architecture(model):
        return None
    path = Path(model).expanduser()
    if path.name in (*WEIGHTS, CONFIG) and path.is_file():
        model, path = os.path.dirname(model) or ".", path.parent
    repository = None if path.exists() else hub_name(model)
    if not repository and not is_hub_folder(path):
        return None
    _refuse_extras(options, model)
    require_extra("torch", *TorchBackend.libraries)
    if repository:
        folder = snapshot(repository, options.offline, notify)
        return Source(repository, None, folder, size, from_hub=True), TorchBackend
    return Source(model, None, path, size), TorchBackend


def is_checkpoint(model: object, arch: str | None) -> bool:
    """Whether this is a file of PyTorch weights that is not opened as part of a hub folder."""
    if not isinstance(model, str) or not os.path.isfile(path := Path(model).expanduser()):
        return False
    if arch:
        return path.suffix.lower() not in NOT_CHECKPOINTS
    in_hub_folder = path.name in WEIGHTS and path.with_name(CONFIG).is_file()
    return path.name.lower().endswith(CHECKPOINT_SUFFIXES) and not in_hub_folder


def _checkpoint(options: ModelOptions, size: Size | None) -> Source:
    name, arch = options.model, options.arch
    if options.input or (options.code and (arch or len(options.code) > 1)):
        raise CnnvizError(
            f"{name} is a PyTorch checkpoint, which takes no --input. Its code is one file: that "
            "of --arch FILE.py:NAME or, for a pickled module, of --code."
        )
    require_extra("torch", "torch", "torchvision", "timm")
    code: tuple[Code, ...] = tuple(map(find_code, options.code))
    if arch and not is_library_arch(arch):
        if ":" not in arch and not arch.endswith(".py"):
            raise CnnvizError(
                f"--arch {arch} does not say whose network it is. "
                f"Give torchvision/{arch}, timm/{arch} or FILE.py:NAME."
            )
        code = (find_named("--arch", arch),)
        arch = f"{Path(code[0].target).name}:{code[0].builder}"  # records hold no path
    path = Path(name).expanduser()
    return Source(
        name,
        None,
        path,
        size,
        options.trust_model,
        code=code,
        arch=arch,
        weight_set=options.weights,
    )


def _refuse_extras(options: ModelOptions, name: str) -> None:
    if options.weights:
        raise CnnvizError(f"--weights is for named models; {name} holds its own weights.")
    if options.code or options.input:
        raise CnnvizError(f"--code and --input are for your own model; {name} needs neither.")
