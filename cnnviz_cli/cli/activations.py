from collections.abc import Iterator
from typing import Annotated

import typer

from cnnviz_cli.cli.options import (
    DEFAULT_OUT,
    Batch,
    Images,
    ModelOptions,
    Out,
    SkipExisting,
    number,
    repeated,
)
from cnnviz_cli.cli.tables import shape_text, written
from cnnviz_cli.cli.terminal import Record, Terminal
from cnnviz_cli.support.choices import Scale

EXAMPLE = "cnnviz activations img.jpg --layer 'layer1.*.conv2' --top 32"


def activations(
    terminal: Terminal,
    images: Images,
    model: ModelOptions,
    batch: Batch,
    layers: Annotated[
        list[str] | None, repeated("--layer", "L|GLOB|all", "Else an overview, and each stage.")
    ] = None,
    channels: Annotated[
        str | None, typer.Option(metavar="LIST", help="Such as 0-15,40. One alone is drawn large.")
    ] = None,
    top: Annotated[int | None, number("Only the N strongest channels.", 1, 10**5)] = None,
    columns: Annotated[int, number("Tiles in a row.", 1, 128)] = 16,
    scale: Annotated[
        Scale, typer.Option(metavar="NAME", help="Standardise each channel, or the whole layer.")
    ] = "channel",
    colormap: Annotated[str, typer.Option(metavar="NAME", help="Any of matplotlib's.")] = "viridis",
    skip_existing: SkipExisting = False,
    out: Out = DEFAULT_OUT,
) -> None:
    """Show what each layer did with an image."""
    from cnnviz_cli.workflows.activations import Request, activations

    request = Request(layers or (), channels, top, columns, scale, colormap)
    found = batch.find(images)
    records = activations(batch.session(model, terminal), found, request, out, skip_existing)
    terminal.show(records, _rows)


def _rows(record: Record) -> Iterator[str]:
    overview = record.get("overview")
    if overview:
        yield f"{record['image']}  overview"
        yield from written({**record, "outputs": [overview]})
    counts = f"{len(record['channels'])} drawn, {len(record['dead_channels'])} silent"
    yield f"{record['image']}  {record['layer']}  {shape_text(record['shape'])}  {counts}"
    yield from written({**record, "outputs": [x for x in record["outputs"] if x != overview]})
