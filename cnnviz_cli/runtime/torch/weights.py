"""Reading a file of PyTorch weights without running any code in it."""

import pickle
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from cnnviz_cli.support.errors import CnnvizError, brief


class PickledCodeError(CnnvizError):
    """The file holds Python objects that only running it would rebuild."""


def read_weights(path: Path) -> Any:
    """What a safetensors file, or one from `torch.save`, holds. Tensors are put on the CPU."""
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise CnnvizError(f"{path} is a Git LFS pointer. Run `git lfs pull`.")
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise PickledCodeError(
            f"{path} holds more than weights, and opening it could run any code."
        ) from error
    except Exception as error:  # each reader raises its own kinds
        raise CnnvizError(
            f"{path} is truncated or damaged ({brief(error)}). Copy or fetch it again."
        ) from error
