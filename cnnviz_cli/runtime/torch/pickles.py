"""Copies a checkpoint without the Python objects that PyTorch's weights-only reader refuses.

The file's pickle is read with an inert stand-in for every class and function that it names, so
nothing is imported or called. What is left is plain data and the recipes of tensors. The copy then
goes through the weights-only reader, as any other file does.
"""

import pickle
import re
import shutil
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import torch

from cnnviz_cli.support.files import checked_zip

MODULE = "_modules"  # the key of the one-item dict that stands for a pickled module, by its class
TENSOR = re.compile(r"torch\._utils\.(_rebuild_tensor(_v2|_v3)?)")
# Not needed for safety. No honest checkpoint has these, so its user should hear of them.
HOSTILE = re.compile(
    r"(os|posix|nt|sys|subprocess)\.[a-zP].*|(builtins|__builtin__)\.(eval|exec|open|__import__)"
)
OLD_FORMAT_PICKLES, OLD_FORMAT_CONTENT = 5, 3  # it has three headers before, and keys after


class CallError(Exception):
    """The pickle names a function that acts on the machine. The argument is its name."""


def write_plain_copy(path: Path, is_zip: bool, copy: IO[bytes]) -> None:
    """The copy holds a pair: the content, and its storages, of which the old format needs all."""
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
    """Takes whatever a pickle does to an object, and only remembers it."""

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
