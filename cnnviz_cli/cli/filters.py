from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from cnnviz_cli.cli.options import DEFAULT_OUT, ModelOptions, Out, Reading, number, repeated
from cnnviz_cli.cli.tables import written
from cnnviz_cli.cli.terminal import Record, Terminal
from cnnviz_cli.support.choices import FilterMethod

EXAMPLE = "cnnviz filters --layer layer2.1.conv2 --filters 0-15 --examples photos/"


def filters(
    terminal: Terminal,
    model: ModelOptions,
    reading: Reading,
    layer: Annotated[str | None, typer.Option(metavar="L", help="Else one in the middle.")] = None,
    filters: Annotated[
        str | None, typer.Option(metavar="LIST", help="Such as 0-15,40; else the first 64.")
    ] = None,
    classes: Annotated[list[str] | None, repeated("--class", "C", "Draw a class instead.")] = None,
    method: Annotated[
        FilterMethod, typer.Option(metavar="NAME", help="fourier, or pixel for the classic recipe.")
    ] = "fourier",
    size: Annotated[int | None, number("Side of each picture.", 8, 1024)] = None,
    steps: Annotated[int | None, number("Steps of ascent.", 1, 10**5)] = None,
    learning_rate: Annotated[float | None, number("Size of a step.", 1e-6, 1000, "X")] = None,
    seed: Annotated[int, number("For the starting noise and the jitter.", 0, 2**32 - 1)] = 0,
    examples: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Add the crops of these photos that excite each most."),
    ] = None,
    out: Out = DEFAULT_OUT,
) -> None:
    """Draw what each filter, or a class, looks for."""
    from cnnviz_cli.workflows.filters import Request
    from cnnviz_cli.workflows.filters import filters as draw

    request = Request(
        layer, filters, classes or (), method, size, steps, learning_rate, seed, examples
    )
    terminal.show(draw(reading.session(model, terminal), request, out), _rows)


def _rows(record: Record) -> Iterator[str]:
    dead = [str(tile["index"]) for tile in record["filters"] if tile["dead"]]
    which = f" ({', '.join(dead)})" if dead else ""
    counts = f"{len(record['filters'])} drawn, {len(dead)} dead{which}"
    yield f"{record['layer']}  {record['method']}  {counts}"
    yield from written(record)
