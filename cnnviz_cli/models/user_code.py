"""Finding and running the user's own Python files, for `--code`, `--arch` and `--transform`."""

import importlib
import os
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cnnviz_cli.models.own_code import Code, find_code
from cnnviz_cli.support.errors import CnnvizError, brief, did_you_mean

RUN_NAME = "cnnviz_code"  # not __main__, so that a script does not start training


def find_named(option: str, typed: str) -> Code:
    """The code that `FILE.py:NAME` stands for. Nothing is run yet."""
    try:
        code = find_code(typed)
    except CnnvizError as error:
        raise CnnvizError(str(error).replace("--code", option)) from error
    if not code.builder:
        raise CnnvizError(f"{option} takes FILE.py:NAME. Add the name, as in {typed}:NAME.")
    return code


@contextmanager
def running(option: str, code: Code) -> Iterator[dict[str, Any]]:
    """Run the code and give the names that it defines. Inside, its neighbours can be imported."""
    before = sys.path, sys.argv, sys.dont_write_bytecode
    sys.path, sys.argv, sys.dont_write_bytecode = [*code.folders, *sys.path], [RUN_NAME], True
    imported = _forget_modules(code.files)  # they may have been edited since
    importlib.invalidate_caches()
    try:
        yield run_code(code)
    except CnnvizError:
        raise
    except (Exception, SystemExit) as error:
        raise CnnvizError(
            f"{option} {Path(code.target).name} failed with {type(error).__name__}: "
            f"{brief(error)}. --debug shows where."
        ) from error
    finally:
        sys.path, sys.argv, sys.dont_write_bytecode = before
        sys.modules.update(imported)


def run_code(code: Code) -> dict[str, Any]:
    """Run one file or import one module, and return its global names."""
    if isinstance(code.target, str):
        return vars(importlib.import_module(code.target))
    package = code.target.parent.relative_to(code.folders[1]).parts
    return runpy.run_path(str(code.target), run_name=".".join([*package, RUN_NAME]))


def named_in(names: dict[str, Any], option: str, code: Code) -> Any:
    """The function, class or other callable that the option names."""
    name = code.builder or ""
    if not callable(names.get(name)):
        near = did_you_mean(name, (key for key, value in names.items() if callable(value)))
        raise CnnvizError(f"{option}: {Path(code.target).name} defines no '{name}' to call.{near}")
    return names[name]


def _forget_modules(files: frozenset[Path]) -> dict[str, Any]:
    """Take the modules of these files out of `sys.modules`, and return them."""
    own_names, found = {file.name for file in files}, {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if name.startswith(("__", "cnnviz")) or not isinstance(file, str):
            continue
        if os.path.basename(file) in own_names and Path(file).resolve() in files:
            found[name] = sys.modules.pop(name)
    return found
