"""Renders HTML templates, escaping all of the users' text."""

from collections.abc import Iterator
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from cnnviz_cli.support.text import printable


def render(name: str, **values: object) -> Iterator[bytes]:
    """Fills in a template at this path in cnnviz_cli, and yields the page in pieces of UTF-8."""
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parents[1]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    return map(str.encode, environment.get_template(name).generate(values))
