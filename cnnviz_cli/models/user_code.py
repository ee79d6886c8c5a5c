"""Finding and running the user's own Python files, for `--code`, `--arch` and `--transform`."""

import ast
import importlib
import os
import re
import runpy
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cnnviz_cli.support.errors import CnnvizError, brief, did_you_mean
from cnnviz_cli.support.files import digest_of, file_digest

STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
MODULE_NAME = re.compile(r"\w+(\.\w+)*")


@dataclass(frozen=True)
class Code:
    """One value of `--code`."""

    target: Path | str  # a file, or a module's name
    builder: str | None  # the function that builds the model
    folders: tuple[str, ...]  # searched first for what it imports
    files: frozenset[Path]  # its own, and those of the user's that it imports

    @property
    def digest(self) -> str:
        return digest_of(self.builder, sorted(map(file_digest, self.files)))


def find_code(typed: str) -> Code:
    """Resolve FILE.py or MODULE, either of which may be followed by :FUNCTION."""
    name, colon, function = typed.rpartition(":")
    name, builder = (name, function) if colon and function.isidentifier() else (typed, None)
    path, here = Path(name).expanduser(), str(Path.cwd())
    target: Path | str
    folders: tuple[str, ...]
    if path.suffix == ".py":
        if not path.is_file():
            raise CnnvizError(f"--code {name} does not exist.")
        target = path.resolve()
        root = next(folder for folder in target.parents if not (folder / "__init__.py").exists())
        folders, own = (str(target.parent), str(root), here), [target]
        if root != target.parent:
            own += _files_of(target.relative_to(root).parts[0], (str(root),))
    else:
        target, folders = name, (here,)
        own = _files_of(name.partition(".")[0], folders) if MODULE_NAME.fullmatch(name) else []
        if not own:
            raise CnnvizError(
                f"--code {name} is neither a .py file nor a module that Python finds. "
                "Put the model's classes and functions in a .py file, and give that."
            )
    return Code(target, builder, folders, frozenset(_with_imports(own, folders)))


def is_library(path: Path) -> bool:
    """Whether a file belongs to an installed package or to Python itself."""
    installed = {"site-packages", "dist-packages"}.intersection(path.parts)
    return bool(installed) or path.is_relative_to(STANDARD_LIBRARY)


def _files_of(module: str, folders: tuple[str, ...]) -> list[Path]:
    """Return the source files of a top-level module or package."""
    spec = PathFinder.find_spec(module, [*folders, *sys.path])
    if spec is None and module not in sys.modules:
        spec = find_spec(module)  # an editable install has a finder of its own
    if spec is None:
        return []
    places = map(Path, spec.submodule_search_locations or ())
    files = [file for place in places for file in place.rglob("*.py")]
    return [file.resolve() for file in files or [Path(spec.origin or "")] if file.is_file()]


def _with_imports(own: list[Path], folders: tuple[str, ...]) -> list[Path]:
    """Return these files and the user's other files that they import. Libraries are left out."""
    files, tried = list(own), set(sys.stdlib_module_names)
    for file in files:
        if file.suffix != ".py" or is_library(file):
            continue
        try:
            imported = set(_imports(file)) - tried
        except (OSError, SyntaxError, ValueError) as error:
            if file == own[0]:
                raise CnnvizError(f"--code cannot read {file.name}: {brief(error)}.") from error
            continue  # it may never be imported
        tried |= imported
        for module in imported:
            spec = PathFinder.find_spec(module, [*folders, *sys.path])
            places = spec and (spec.submodule_search_locations or [spec.origin or ""])
            if places and not any(is_library(Path(place).resolve()) for place in places):
                files += _files_of(module, folders)
    return files


def _imports(file: Path) -> Iterator[str]:
    """Yield the top-level names of the modules that a file imports."""
    for node in ast.walk(ast.parse(file.read_bytes(), file.name)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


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
