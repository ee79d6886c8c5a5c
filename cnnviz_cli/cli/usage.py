"""Refuses usage that Typer would accept: an empty value, or two values where one is taken."""

import copy
import os
import re
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption

Typed = dict[str, list[str]]  # by parameter, every value on the command line

EMPTY = "it is empty. Is a shell variable unset?"


class StrictCommand(TyperCommand):
    """A command that refuses empty and conflicting values."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        typed = ctx.meta["typed"] = self._typed(args)
        try:
            rest = super().parse_args(ctx, args)
            for parameter in self.params:
                if fault := _fault(parameter, typed.get(str(parameter.name), []), ctx):
                    raise typer.BadParameter(fault, ctx, parameter)
        except typer.TyperException as error:
            self.on_wrong_usage(ctx, error.format_message())
            raise
        return rest

    def on_wrong_usage(self, ctx: Any, message: str) -> None:
        """Lets a subclass report wrong usage elsewhere too, as `check` does in JUnit.

        `ctx.meta["typed"]` has what was typed.
        """

    def _typed(self, args: list[str]) -> Typed:
        """Collects every value on the command line, whatever else is wrong with it."""
        lenient = typer.Context(self, resilient_parsing=True, ignore_unknown_options=True)
        parser = self.make_parser(lenient)
        for parameter in self.params:
            if isinstance(parameter, TyperOption) and not parameter.is_flag:
                repeatable = copy.copy(parameter)
                repeatable.multiple = True
                repeatable.add_to_parser(parser, lenient)
        return {
            name: [value] if isinstance(value, str) else list(value)
            for name, value in parser.parse_args(list(args))[0].items()
            if isinstance(value, str | list | tuple)
        }


def _fault(parameter: Any, values: list[str], ctx: typer.Context) -> str | None:
    """Says what is wrong with the values that were typed for a parameter, or returns None."""
    is_option = isinstance(parameter, TyperOption)
    if "" in values and (is_option or parameter.required):
        return EMPTY
    # Taken as unset, an empty CNNVIZ_MODEL would have the default model checked instead.
    is_path = re.search("PATH|FILE|DIR", parameter.metavar or "")
    if is_path and not values and os.environ.get(parameter.envvar or "") == "":
        return f"{parameter.envvar} is set but empty. Give it a path, or unset it."
    if is_option and not parameter.multiple:
        is_path_type = parameter.type.name == "path"
        distinct = {
            Path(value) if is_path_type else parameter.type(value, parameter, ctx): value
            for value in values
        }
        if len(distinct) > 1:
            return f"it takes one value, but got {' and '.join(map(repr, distinct.values()))}."
    return None
