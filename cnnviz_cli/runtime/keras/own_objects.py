"""Running the user's `--code` for a Keras model: its custom objects, and the model's digest."""

import builtins
import hashlib
import importlib
import inspect
import os
import re
import sys
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

import numpy as np
import tensorflow as tf
from keras.src.backend.common import global_state

from cnnviz_cli.models.keras_files import KERAS_MODULE, config_nodes
from cnnviz_cli.models.user_code import RUN_NAME, Code, is_library, run_code
from cnnviz_cli.runtime.keras.network import KerasNetwork
from cnnviz_cli.support.errors import CnnvizError, brief, did_you_mean
from cnnviz_cli.support.files import digest_of

# Operations whose result can depend on something outside the graph each time that they run.
OPAQUE_OPERATION = re.compile("PyFunc|File|Table|Restore|Dataset")


def fingerprint(network: KerasNetwork) -> str:
    """Digest a trace of the model: its operations, their constants and its weights.

    No arithmetic is done, so every machine gets the same digest. A model that calls Python or reads
    a file at every pass gets a new one each time, so nothing stored for it is ever used again.
    """
    call = tf.function(lambda images: network(images, keep=False).outputs, autograph=False)
    try:
        graph = call.get_concrete_function(tf.TensorSpec(network.input.shape(1))).graph
    except Exception:  # the survey will report the error
        return uuid.uuid4().hex
    definition = graph.as_graph_def()
    bodies = [definition.node, *(function.node_def for function in definition.library.function)]
    if any(OPAQUE_OPERATION.search(node.op) for nodes in bodies for node in nodes):
        return uuid.uuid4().hex
    variables = {id(variable.handle): variable for variable in graph.variables}
    values = [variables.get(id(captured), captured) for captured in graph.external_captures]
    if any(value.dtype == tf.resource for value in values):
        return uuid.uuid4().hex
    return digest_of(sorted(map(_graph_digest, bodies)), list(map(_value_digest, values)))


def _value_digest(tensor: Any) -> str:
    return hashlib.sha256(tf.io.serialize_tensor(tensor).numpy()).hexdigest()


def _graph_digest(nodes: Iterable[Any]) -> str:
    """Digest a graph. Nodes are identified by position, as their names differ between runs."""
    digest, nodes = hashlib.sha256(), list(nodes)
    positions = {node.name: position for position, node in enumerate(nodes)}
    for node in nodes:
        inputs = [name.partition(":") for name in node.input]
        digest.update(repr([node.op, *((positions.get(n), out) for n, _, out in inputs)]).encode())
        for key, value in sorted(node.attr.items()):
            if not key.startswith("_") and not value.HasField("func"):
                digest.update(key.encode() + value.SerializeToString(deterministic=True))
    return digest.hexdigest()


@dataclass(frozen=True)
class OwnObjects:
    """What the user's code gives Keras."""

    custom: dict[str, Any]  # classes and functions, by each name that a file may know them under
    names: dict[str, Any]  # what a stored lambda may refer to
    builder: Callable[[], Any] | None

    def as_named_in(self, config: dict[str, Any]) -> "OwnObjects":
        """Return a copy that also knows each object by the `package>name` in this config."""
        saved = (
            value
            for node in config_nodes(config)
            for value in node.values()
            if isinstance(value, str)
        )
        bare = {name: name.partition(">")[2] for name in saved}
        aliases = {name: self.custom[own] for name, own in bare.items() if own in self.custom}
        return replace(self, custom=aliases | self.custom)


@contextmanager
def own_objects(codes: Sequence[Code], library: Any) -> Iterator[OwnObjects]:
    """Run the user's code and yield what it defines. Keras's registry is afterwards as it was.

    Args:
        codes: The files and modules of `--code`.
        library: The Keras that saved the model, `keras` or `tf_keras`.
    """
    files = {file for code in codes for file in code.files}
    own_tf = tf if library.__name__ == "keras" else _tensorflow_with(library)
    names = {"tf": own_tf, "tensorflow": own_tf, "np": np, "keras": library}
    names |= {"K": own_tf.keras.backend, "layers": library.layers}
    names |= {"ops": library.ops} if hasattr(library, "ops") else {}
    registry, builder = library.utils.get_custom_objects(), None
    if not codes:
        yield OwnObjects({}, names, None)
        return
    with (
        patch.dict(registry),
        _numbering_afresh(library),
        patch.object(
            sys, "path", [*(folder for code in codes for folder in code.folders), *sys.path]
        ),
        patch.object(sys, "argv", [RUN_NAME]),
        patch.object(sys, "dont_write_bytecode", True),
        patch.object(builtins, "__import__", _importer(files, own_tf, library)),
    ):
        # What an earlier model imported may have been edited since.
        for name in _modules_in(files):
            del sys.modules[name]
        importlib.invalidate_caches()
        earlier = set(sys.modules)
        for code in codes:
            names |= (found := _run(code))
            if code.builder:
                builder = _builder(code.builder, found)
        for name, path in _module_files().items():
            if (
                name not in earlier
                and path.resolve() not in files
                and not is_library(path.resolve())
            ):
                raise CnnvizError(
                    f"--code imports {path.name} from a place where a change to it would go "
                    f"unnoticed. Add --code {path}."
                )
        modules = _modules_in(files)
        everything = [*(vars(module) for module in modules.values()), names]
        custom = {
            alias: value
            for namespace in everything
            for name, value in namespace.items()
            if _is_own(value, modules)
            for alias in (value.__name__, name)
        }
        yield OwnObjects(custom | registry, names, builder)


def _numbering_afresh(library: Any) -> Any:
    """Restart the numbering of unnamed layers, so that their names are the same in every run."""
    if library.__name__ == "keras":
        state = global_state.GLOBAL_STATE_TRACKER
        return patch.object(state, "object_name_uids", defaultdict(int), create=True)
    return patch("tf_keras.src.backend.PER_GRAPH_OBJECT_NAME_UIDS", WeakKeyDictionary())


def _run(code: Code) -> dict[str, Any]:
    try:
        return run_code(code)
    except (Exception, SystemExit) as error:
        raise CnnvizError(
            f"--code {Path(code.target).name} failed with {type(error).__name__}: {brief(error)}. "
            "--debug shows where."
        ) from error


def _builder(name: str, names: dict[str, Any]) -> Any:
    if not callable(names.get(name)):
        functions = [key for key, value in names.items() if callable(value)]
        raise CnnvizError(f"--code has no function '{name}'.{did_you_mean(name, functions)}")
    return names[name]


def _module_files() -> dict[str, Path]:
    """The files of all imported modules, except cnnviz's own and those like __main__."""
    return {
        name: Path(file)
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType) and not name.startswith(("__", "cnnviz_cli"))
        if os.path.isabs(file := vars(module).get("__file__") or "")
    }


def _modules_in(files: set[Path]) -> dict[str, ModuleType]:
    """The imported modules that come from these files."""
    names = {file.name for file in files}
    return {
        name: sys.modules[name]
        for name, path in _module_files().items()
        if path.name in names and path.resolve() in files
    }


def _is_own(value: Any, modules: dict[str, ModuleType]) -> bool:
    """Whether a model's file may name this value. A function that the code only imports may not."""
    if inspect.isclass(value) and hasattr(value, "from_config"):
        return not KERAS_MODULE.fullmatch(value.__module__)
    if not callable(value) or not isinstance(getattr(value, "__name__", None), str):
        return False
    module = str(getattr(value, "__module__", ""))
    return module in modules or module.endswith(RUN_NAME)


def _tensorflow_with(keras2: Any) -> Any:
    """A copy of the tensorflow module whose `keras` is Keras 2."""
    stand_in = ModuleType("tensorflow")
    vars(stand_in).update(vars(tf), keras=keras2)
    return stand_in


def _importer(files: set[Path], own_tf: Any, library: Any) -> Callable[..., Any]:
    """Return an `__import__` that gives the user's files `library` for `keras` and `tf.keras`."""
    original = builtins.__import__

    def find(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        top, *rest = name.split(".")
        is_keras = top in ("keras", "tensorflow") and not level
        if not is_keras or Path((globals or {}).get("__file__") or "").resolve() not in files:
            return original(name, globals, locals, fromlist, level)
        if top == "keras" or rest[:1] == ["keras"]:
            name = ".".join([library.__name__, *rest[top != "keras" :]])
        found = original(name, globals, locals, fromlist, level)
        return own_tf if found is tf or (top == "tensorflow" and not fromlist) else found

    return original if own_tf is tf else find
