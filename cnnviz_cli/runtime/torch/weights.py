"""Reading a file of PyTorch weights without running any code in it."""

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from cnnviz_cli.support.errors import CnnvizError, brief

BUILT_IN_TYPES = ("dict", "list", "tuple", "set", "frozenset", "int", "long", "float", "range")


class PickledCodeError(CnnvizError):
    """The file holds Python objects that only running it would rebuild."""


class Skipped:
    """Stands in for a NumPy value in a checkpoint."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def read_weights(path: Path) -> Any:
    """What a safetensors file, or one from `torch.save`, holds. Tensors are put on the CPU.

    PyTorch's weights-only reader refuses a whole file for any object beside the weights, such as a
    script's arguments. Such objects are given harmless stand-ins, and their classes are not loaded.
    """
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise CnnvizError(f"{path} is a Git LFS pointer. Run `git lfs pull`.")
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        if not start.startswith((b"PK", b"\x80")):
            raise ValueError("torch.save did not write it")
        with torch.serialization.safe_globals(_stand_ins(path) if start[:2] == b"PK" else []):
            return torch.load(path, "cpu", weights_only=True)
    except CnnvizError:
        raise
    except pickle.UnpicklingError as error:
        raise PickledCodeError(
            f"{path} holds more than weights, and opening it could run any code."
        ) from error
    except Exception as error:  # each reader raises its own kinds
        raise CnnvizError(
            f"{path} is truncated or damaged ({brief(error)}). Copy or fetch it again."
        ) from error


def _stand_ins(path: Path) -> list[tuple[Any, str]]:
    """For the classes that the file names. A file that calls a function stays refused."""
    with zipfile.ZipFile(path) as archive:
        members = [member.rpartition("/")[2] for member in archive.namelist()]
    if "constants.pkl" in members or "archive_format" in members:
        raise CnnvizError(
            f"{path} is TorchScript or an exported program, which hides its layers. "
            "Save the model's state_dict(), or export it to ONNX."
        )
    stand_ins: list[tuple[Any, str]] = []
    for name in torch.serialization.get_unsafe_globals_in_checkpoint(path):
        module, _, own_name = name.rpartition(".")
        is_container = module in ("builtins", "collections") and own_name.endswith(BUILT_IN_TYPES)
        if module.partition(".")[0] == "numpy":
            stand_ins.append((Skipped, name))
        elif own_name[:1].isupper() or is_container:
            stand_ins.append((_Attributes, name))
    return stand_ins


class _Attributes:
    """Stands in for any other class. An OrderedDict takes both the items and the attributes."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()
