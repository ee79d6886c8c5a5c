"""Reading a file of PyTorch weights without running any code in it."""

import pickle
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from cnnviz_cli.runtime.torch.pickles import CallError, write_plain_copy
from cnnviz_cli.support.errors import CnnvizError, brief
from cnnviz_cli.support.extras import require_safe
from cnnviz_cli.support.files import checked_zip, refuse_lfs_pointer
from cnnviz_cli.support.overrides import warnings_ignored


class PickledCodeError(CnnvizError):
    """The file holds Python objects that only running it would rebuild."""


def read_weights(path: Path) -> Any:
    """What a safetensors file, or one from `torch.save`, holds. Tensors are put on the CPU.

    Any other object, such as a script's arguments, comes back as a dict of its attributes.
    """
    with path.open("rb") as file:
        start = file.read(64)
    refuse_lfs_pointer(start, path)
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        if not start.startswith((b"PK", b"\x80")):
            raise ValueError("torch.save did not write it")
        require_safe("torch")
        if is_zip := start.startswith(b"PK"):
            _check_archive(path)
        return _read_pickled(path, is_zip)
    except CnnvizError:
        raise
    except CallError as error:
        raise PickledCodeError(
            f"{path} names {error}, which no weights need, and opening it could run any code."
        ) from error
    except Exception as error:  # each reader raises its own kinds
        raise CnnvizError(
            f"{path} is truncated or damaged ({brief(error)}). Copy or fetch it again."
        ) from error


def _check_archive(path: Path) -> None:
    with checked_zip(path) as archive:
        members = [member.rpartition("/")[2] for member in archive.namelist()]
    if "constants.pkl" in members or "archive_format" in members:
        raise CnnvizError(
            f"{path} is TorchScript or an exported program, which hides its layers. "
            "Save the model's state_dict(), or export it to ONNX."
        )


def _read_pickled(path: Path, is_zip: bool) -> Any:
    """PyTorch's reader refuses a whole file for one object, or for a later pickle protocol."""
    with warnings_ignored("torch"), suppress(pickle.UnpicklingError):
        return torch.load(path, "cpu", weights_only=True)
    with tempfile.TemporaryFile() as copy:
        try:
            write_plain_copy(path, is_zip, copy)
        except pickle.UnpicklingError as error:
            if "NEWOBJ" not in str(error):
                raise
            # It makes an object of a class that is the result of a call, as dill saves one.
            raise PickledCodeError(
                f"{path} holds the code of its own classes. Save only the model's state_dict()."
            ) from error
        copy.seek(0)
        return torch.load(copy, "cpu", weights_only=True)[0]
