"""The `cnnviz` command."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

import typer

from cnnviz_cli import __version__
from cnnviz_cli.cli import audit, check, data, listings, looking
from cnnviz_cli.cli.command import INTERRUPTED, StrictCommand, command
from cnnviz_cli.support import machine

# Each command, with its panel in the help and an example.
COMMANDS: list[tuple[Callable[..., None], str, str]] = [
    (looking.predict, "Look", "cnnviz predict photos/ --top 3"),
    (
        looking.gradcam,
        "Look",
        "cnnviz gradcam img.jpg --class 260 --class 'Egyptian cat' --save panel",
    ),
    (looking.why, "Look", "cnnviz why img.jpg --train data/train"),
    (looking.concepts, "Look", "cnnviz concepts photos/ --class bee"),
    (looking.activations, "Look", "cnnviz activations img.jpg --layer 'layer1.*.conv2' --top 32"),
    (
        looking.filters,
        "Look",
        "cnnviz filters --layer layer2.1.conv2 --filters 0-15 --examples photos/",
    ),
    (
        looking.figure,
        "Look",
        "cnnviz figure a.jpg b.jpg --method gradcam --method layercam --out fig.pdf",
    ),
    (audit.audit, "Review", audit.EXAMPLE),
    (check.check, "Review", check.EXAMPLE),
    (data.split, "Mend", data.SPLIT_EXAMPLE),
    (data.augment, "Mend", data.AUGMENT_EXAMPLE),
    (looking.report, "Review", "cnnviz report cnnviz-out --out review.html"),
    (listings.models, "List", "cnnviz models"),
    (listings.layers, "List", "cnnviz layers -m model.keras"),
    (listings.classes, "List", "cnnviz classes terrier"),
]


def make_app(asked: str | None = None) -> typer.Typer:
    """Builds the application. If `asked` names a command, only that is built, which is quicker."""
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["--help", "-h"]},
        epilog="Example: cnnviz gradcam img.jpg --class 260",
    )
    app.callback()(_root)
    chosen = [row for row in COMMANDS if row[0].__name__ == asked]
    for function, panel, example in chosen or COMMANDS:
        kind = check.CheckCommand if function is check.check else StrictCommand
        app.command(cls=kind, rich_help_panel=panel, epilog=f"Example: {example}")(
            command(function)
        )
    if not chosen:
        about = "List or clear the compiled models."
        app.add_typer(_cache_commands(), name="cache", help=about, rich_help_panel="List")
    return app


def _cache_commands() -> typer.Typer:
    cache = typer.Typer(no_args_is_help=True, epilog="Example: cnnviz cache list")
    cache.command("list", cls=StrictCommand, epilog="Example: cnnviz cache list --json")(
        command(listings.cache_list)
    )
    cache.command("clear", cls=StrictCommand, epilog="Example: cnnviz cache clear")(
        command(listings.cache_clear)
    )
    return cache


def _show_version(asked: bool) -> None:
    if asked:
        print(f"cnnviz {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    """See what a convolutional network sees."""


def main(when_ready: Callable[[], object] = lambda: None) -> None:
    # The workers fill the cores; BLAS threads would only spin against them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # PyTorch's threads would spin too
    machine.is_own_process = True
    code = 0
    try:
        when_ready()
        make_app(next(iter(sys.argv[1:]), None))(prog_name="cnnviz")
    except SystemExit as stop:
        code = int(stop.code or 0)
    except KeyboardInterrupt:
        code = INTERRUPTED
    with suppress(OSError):
        sys.stdout.flush()
    # Every file is closed by now. A normal exit would wait for stopped workers and for TensorFlow.
    os._exit(code)
