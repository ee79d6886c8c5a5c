"""Reading a file of PyTorch weights without running any code in it.

If PyTorch's weights-only reader refuses a file, its pickle is read with an inert stand-in for every
class and function that it names, so nothing is imported or called. That leaves plain data and the
recipes of tensors, and a copy with only those goes through the weights-only reader.
"""

import pickle
import re
import shutil
import tempfile
import zipfile
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import torch
from safetensors.torch import load_file

from cnnviz_cli.support.errors import CnnvizError, brief
from cnnviz_cli.support.extras import require_safe
from cnnviz_cli.support.files import checked_zip, refuse_lfs_pointer
from cnnviz_cli.support.overrides import warnings_ignored

MODULE = "_modules"  # the key of the one-item dict that stands for a pickled module, by its class
TENSOR = re.compile(r"torch\._utils\.(_rebuild_tensor(_v2|_v3)?)")
# Safety does not rest on this list. No ordinary checkpoint has these, so the user is warned.
HOSTILE = re.compile(
    r"(os|posix|nt|sys|subprocess)\.[a-zP].*|(builtins|__builtin__)\.(eval|exec|open|__import__)"
)
OLD_FORMAT_PICKLES, OLD_FORMAT_CONTENT = 5, 3  # it has three headers before, and keys after


class CallError(Exception):
    """The pickle names a function that acts on the machine. The argument is its name."""


def write_plain_copy(path: Path, is_zip: bool, copy: IO[bytes]) -> None:
    """Write the copy, as a pair of the content and its storages, since the old format needs all."""
    if is_zip:
        with checked_zip(path) as archive, zipfile.ZipFile(copy, "w") as new:
            for name in archive.namelist():
                with archive.open(name) as old, new.open(name, "w", force_zip64=True) as member:
                    if name.partition("/")[2] == "data.pkl":
                        _copy_pickle(old, member, with_storages=True)
                    else:
                        shutil.copyfileobj(old, member)
        return
    with path.open("rb") as file:
        for number in range(OLD_FORMAT_PICKLES):
            _copy_pickle(file, copy, with_storages=number == OLD_FORMAT_CONTENT)
        shutil.copyfileobj(file, copy)


def _copy_pickle(file: IO[bytes], copy: IO[bytes], with_storages: bool) -> None:
    reader = _Reader(file)
    content = _plain(reader.load(), {})
    _Writer(copy, protocol=2).dump((content, reader.storages) if with_storages else content)


class _StandIn(dict[Any, Any]):
    """An inert replacement for any pickled object, which only records its arguments and state."""

    name, arguments, state = "", tuple[Any, ...](), None

    def __new__(cls, /, *arguments: Any, **keywords: Any) -> "_StandIn":
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __init__(self, /, *arguments: Any, **keywords: Any) -> None:
        pass

    def __call__(self, *arguments: Any) -> "_StandIn":
        return _StandIn()

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    append = extend = add = __call__


class _Storage:
    """A reference to one of the file's blocks of numbers."""

    def __init__(self, reference: Any) -> None:
        self.reference = _plain(reference, {})


class _Tensor:
    """Is pickled as a call of one of PyTorch's functions, which is not called here."""

    def __init__(self, function: str, arguments: Any) -> None:
        self._recipe = getattr(torch._utils, function), arguments

    def __reduce__(self) -> Any:
        return self._recipe


class _Reader(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="utf-8", errors="replace")
        self.storages: list[_Storage] = []

    def find_class(self, module: str, name: str) -> Any:
        if HOSTILE.fullmatch(name := f"{module}.{name}"):
            raise CallError(name)
        if name == "collections.OrderedDict":
            return OrderedDict
        return type("StandIn", (_StandIn,), {"name": name})

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] == "module":  # the old format keeps a module's source with its class
            return reference[1]
        self.storages.append(_Storage(reference))
        return self.storages[-1]


class _Writer(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        return value.reference if isinstance(value, _Storage) else None


def _plain(value: Any, seen: dict[int, Any]) -> Any:
    """The value as numbers, text, lists, dicts and tensors. An object gives its attributes."""
    if isinstance(value, str | int | float | _Storage | None):
        return value
    if id(value) not in seen:
        seen[id(value)] = None  # which ends a cycle
        seen[id(value)] = _converted(value, seen)
    return seen[id(value)]


def _converted(value: Any, seen: dict[int, Any]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_plain(item, seen) for item in value)
    if isinstance(value, type) and issubclass(value, _StandIn):
        library, *_, last = value.name.split(".")
        own = vars(torch).get(last) if library == "torch" else None
        is_storage = isinstance(own, type) and last.endswith("Storage")
        return own if is_storage or isinstance(own, torch.dtype) else value.name
    if not isinstance(value, dict):
        return None
    items = dict(dict.items(value))
    if isinstance(value, _StandIn):
        name, arguments = value.name, value.arguments
        if name == "torch._tensor._rebuild_from_type_v2":  # a tensor with attributes of its own
            name, arguments = arguments[0].name, arguments[2]
        if tensor := TENSOR.fullmatch(name):
            return _Tensor(tensor[1], tuple(_plain(item, seen) for item in arguments))
        if name.startswith("torch._utils._rebuild_parameter"):
            return _plain(arguments[0], seen)
        items |= value.state if isinstance(value.state, dict) else {}
        if MODULE in items:
            return {MODULE: name}
        if name.startswith("omegaconf."):  # Hydra's settings, which Lightning saves as they are
            return _plain(items.get("_content", items.get("_val")), seen)
    return {key: _plain(item, seen) for key, item in items.items() if isinstance(key, str | int)}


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
    """Load with the weights-only reader or, if that refuses the file, load a plain copy of it."""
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
