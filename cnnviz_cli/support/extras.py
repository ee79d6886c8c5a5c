"""Checks that an optional part of the installation is present."""

from importlib.util import find_spec

from cnnviz_cli.support.errors import CnnvizError


def require_extra(name: str, *modules: str) -> None:
    """Raises an error that names the pip extra if a module is missing. It imports none of them."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise CnnvizError(
            f"This needs {' and '.join(missing)}. "
            f'In your clone of cnnviz, run: pip install ".[{name}]"'
        )
