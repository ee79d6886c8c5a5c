"""Turns a function into a command: shared groups of options in, an exit code out."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import typer

from cnnviz_cli.cli.options import Reporting
from cnnviz_cli.cli.terminal import Terminal, open_terminal
from cnnviz_cli.support.errors import explained

INTERRUPTED = 130


def command(function: Callable[..., None]) -> Callable[..., None]:
    """The first parameter gets the Terminal. A dataclass stands for its fields' options."""
    _, *parameters = inspect.signature(function).parameters.values()
    groups: dict[str, Any] = {
        p.name: p.annotation for p in parameters if dataclasses.is_dataclass(p.annotation)
    }

    @functools.wraps(function)
    def run(**options: Any) -> None:
        def take(group: Any) -> Any:
            return group(
                **{field.name: options.pop(field.name) for field in dataclasses.fields(group)}
            )

        reporting = take(Reporting)
        options |= {name: take(group) for name, group in groups.items()}
        with open_terminal(reporting.json, reporting.quiet, reporting.debug) as terminal:
            code = _exit_code(lambda: function(terminal, **options), terminal, reporting.debug)
        raise typer.Exit(code)

    flat = [parameter for parameter in parameters if parameter.name not in groups]
    for group in [*groups.values(), Reporting]:
        flat += inspect.signature(group).parameters.values()
    run.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return run


def _exit_code(body: Callable[[], None], terminal: Terminal, debug: bool) -> int:
    try:
        body()
    except KeyboardInterrupt:
        terminal.notice("Interrupted. Every file written so far is whole.")
        return INTERRUPTED
    except BrokenPipeError:
        pass
    except Exception as error:
        if debug:
            import traceback

            traceback.print_exc()
        terminal.error(explained(error))
        return 2
    return int(terminal.exit_code)
