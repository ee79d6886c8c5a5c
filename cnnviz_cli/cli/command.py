"""Turns a function into a command: declared options in, an exit code out."""

import copy
import functools
import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_origin

import typer
from typer.core import TyperCommand, TyperOption

from cnnviz_cli.cli.terminal import Terminal, open_terminal
from cnnviz_cli.options.common import IMAGES, OUTPUT, TerminalOptions
from cnnviz_cli.options.declaration import Field, Options, fields_of
from cnnviz_cli.options.looking import LABELS, PICTURE
from cnnviz_cli.options.model import MODEL, ModelOptions
from cnnviz_cli.options.settings import Settings, read_settings
from cnnviz_cli.support.errors import CnnvizError, explained

if TYPE_CHECKING:
    from cnnviz_cli.api.lens import Lens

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


INTERRUPTED = 130
METAVARS = {int: "N", float: "X"}

Images = Annotated[
    list[str],
    typer.Argument(
        metavar="IMAGES...", help="Files, folders, or - for a list of paths on standard input."
    ),
]
_Config = Annotated[
    str | None,
    typer.Option(
        metavar="FILE",
        help="Settings; else cnnviz.toml or pyproject.toml here.",
        envvar="CNNVIZ_CONFIG",
        show_envvar=False,
        rich_help_panel=MODEL,
        hidden=True,
    ),
]
# Of these panels, `--help` lists only the options that nearly everyone needs, and puts them first.
LONG_PANELS = (MODEL, IMAGES, PICTURE, LABELS, OUTPUT)
EVERYDAY = ("model", "labels", "preprocess", "out", "json", "save", "width")


def _show_all(context: typer.Context, asked: bool) -> None:
    if asked:
        for parameter in context.command.params:
            if isinstance(parameter, TyperOption):
                parameter.hidden = False
        typer.echo(context.get_help())
        raise typer.Exit


_HelpAll = Annotated[
    bool, typer.Option("--help-all", help="List every option.", callback=_show_all, is_eager=True)
]


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Gives Typer a function that has a parameter for each declared option.

    The first parameter of `function` gets the Terminal, and each one that is annotated with an
    `Options` class gets an instance of that. The others are arguments, which Typer fills.
    """
    _, *parameters = inspect.signature(function).parameters.values()
    groups = {p.name: p.annotation for p in parameters if _declares_options(p.annotation)}
    arguments = [p for p in parameters if p.name not in groups]
    # If two groups have an option of the same name, the first group gets it.
    fields: dict[str, tuple[str, Field]] = {}
    for group, kind in {**groups, "terminal": TerminalOptions}.items():
        for name, field in fields_of(kind).items():
            fields.setdefault(name, (group, field))

    @functools.wraps(function)
    def run(context: typer.Context, config: str | None, help_all: bool, **values: Any) -> None:
        given: dict[str, dict[str, Any]] = {group: {} for group in [*groups, "terminal"]}
        for name, (group, _) in fields.items():
            value, source = values.pop(name), context.get_parameter_source(name)
            if source and source.name != "DEFAULT":
                given[group][name] = value
        try:
            settings = read_settings(config)
            options, used = _chosen({**groups, "terminal": TerminalOptions}, given, settings)
        except CnnvizError as error:
            context.command.on_wrong_usage(context, str(error))  # type: ignore[attr-defined]
            with open_terminal(False, False, False) as terminal:
                terminal.error(str(error))
            raise typer.Exit(2) from None
        shown = options.pop("terminal")
        with open_terminal(shown.json, shown.quiet, shown.debug) as terminal:
            if used:
                terminal.notice(settings.notice(used))
            body = functools.partial(function, terminal, **values, **options)
            code = _exit_code(body, terminal, shown.debug)
        raise typer.Exit(code)

    flat = [
        _parameter("context", typer.Context),
        *(argument.replace(kind=argument.KEYWORD_ONLY) for argument in arguments),
        *(_typer_option(fields[name][1]) for name in sorted(fields, key=_place_in_help)),
        _parameter("config", _Config, None),
        _parameter("help_all", _HelpAll, False),
    ]
    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return run


def open_lens(model: ModelOptions, terminal: Terminal) -> "Lens":
    from cnnviz_cli.api.lens import Lens

    return Lens(model, terminal.notice, terminal.progress)


def paths_of(arguments: list[str]) -> list[str]:
    """The arguments, with `-` replaced by the paths on standard input."""
    paths = []
    for argument in arguments:
        paths += _listed_paths() if argument == "-" else [argument]
    if not paths:
        raise CnnvizError("No image was found: standard input listed no path.")
    return paths


def _listed_paths() -> list[str]:
    text = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
    if "\0" in text:
        raise CnnvizError("Standard input is not a UTF-8 list of paths, one a line.")
    return [line for line in re.split(r"\r\n|\r|\n", text) if line.strip()]


def _chosen(
    groups: Mapping[str, type[Options]], given: Mapping[str, Mapping[str, Any]], settings: Settings
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Each group's options, and the values that the settings file gave."""
    typed = {name: value for values in given.values() for name, value in values.items()}
    options: dict[str, Any] = {}
    used: dict[str, Any] = {}
    for group, kind in groups.items():
        defaults = settings.defaults(kind, typed)
        options[group] = kind.of(**defaults, **given[group])
        used |= defaults
    return options, used


def _declares_options(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Options)


def _place_in_help(name: str) -> int:
    """The model comes first, then the command's own options, and then where the results go."""
    return {"model": -3, "labels": -2, "preprocess": -1, "out": 1, "json": 2}.get(name, 0)


def _typer_option(field: Field) -> inspect.Parameter:
    """Declares one of our options to Typer, as a function's parameter."""
    option = field.option
    kind: Any = field.kind if field.kind in (bool, int, float, Path) else str
    if option.convert and kind is not Path:
        kind = str
    is_everyday = field.name in EVERYDAY
    is_choice = get_origin(field.kind) is Literal
    info = typer.Option(
        field.flag,
        *filter(None, [option.short]),
        help=f"{option.help} Repeatable." if field.repeatable else option.help,
        metavar=option.metavar or ("NAME" if is_choice else METAVARS.get(kind)),
        envvar=f"CNNVIZ_{field.name.upper()}" if option.shared else None,
        show_envvar=False,
        rich_help_panel=None if is_everyday else option.panel,
        hidden=option.rare or (option.panel in LONG_PANELS and not is_everyday),
    )
    if field.repeatable:
        return _parameter(field.name, Annotated[list[kind] | None, info], None)
    default = inspect.Parameter.empty if option.required else field.default
    return _parameter(field.name, Annotated[kind | None, info], default)


def _parameter(
    name: str, annotation: Any, default: Any = inspect.Parameter.empty
) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=default, annotation=annotation)


def _exit_code(body: Callable[[], None], terminal: Terminal, debug: bool) -> int:
    """Runs a command, prints any error, and returns the exit code."""
    try:
        body()
    except KeyboardInterrupt:
        terminal.notice("Interrupted. Every file written so far is whole.")
        return INTERRUPTED
    except BrokenPipeError:
        pass
    except (Exception, SystemExit) as error:  # only a user's transform or model exits here
        if debug:
            import traceback

            traceback.print_exc()
        terminal.error(explained(error))
        return 2
    return int(terminal.exit_code)
