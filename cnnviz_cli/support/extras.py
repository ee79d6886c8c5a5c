"""Checks that an optional part of the installation is present, and is new enough to be safe."""

import re
from importlib import import_module
from importlib.util import find_spec

from cnnviz_cli.support.errors import CnnvizError

# Before these releases, opening a model can run its code, or read what its config names.
SAFE_FROM = {"torch": "2.10", "timm": "1.0.32", "transformers": "5.27"}


def require_extra(name: str, *modules: str) -> None:
    """Raises an error that names the pip extra if a module is missing. It imports none of them."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise CnnvizError(
            f"This needs {' and '.join(missing)}. "
            f'In your clone of cnnviz, run: pip install ".[{name}]"'
        )


def require_safe(library: str) -> None:
    """Refuses a release with a known hole, which may have been installed without the extra."""
    version, floor = str(import_module(library).__version__), SAFE_FROM[library]
    if release(version) < release(floor):
        raise CnnvizError(
            f"{library} {version} cannot open a model's files safely. "
            f'Run: pip install "{library}>={floor}"'
        )


def release(version: str) -> tuple[int, ...]:
    """The first three numbers of a version, which compare as releases do."""
    return tuple(map(int, re.findall(r"\d+", version)[:3]))
