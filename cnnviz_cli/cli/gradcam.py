from collections.abc import Iterator
from typing import Annotated, get_args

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
from cnnviz_cli.cli.tables import class_cells, written
from cnnviz_cli.cli.terminal import Record, Terminal
from cnnviz_cli.engine.methods import METHODS, SCORECAM_CHANNELS
from cnnviz_cli.support.choices import IntegrateFrom, Look, Product
from cnnviz_cli.support.errors import require_choice
from cnnviz_cli.support.parsing import parse_region

EXAMPLE = "cnnviz gradcam img.jpg --class 260 --class 'Egyptian cat' --save panel"
PICTURE = "Picture"

Methods = Annotated[
    list[str] | None, repeated("--method", "M", f"{', '.join(METHODS)}. Else the model's best.")
]
StyleName = Annotated[
    Look,
    typer.Option(
        metavar="NAME",
        help="classic tints the whole photo; clear leaves its cold parts untouched.",
        rich_help_panel=PICTURE,
    ),
]
Alpha = Annotated[
    float | None, number("Strength of the colours: 0.4, or 0.7 if clear.", 0, 1, "X", PICTURE)
]
Colormap = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="Any of matplotlib's: jet, or plasma if clear.",
        rich_help_panel=PICTURE,
    ),
]


def gradcam(
    terminal: Terminal,
    images: Images,
    model: ModelOptions,
    batch: Batch,
    classes: Annotated[
        list[str] | None,
        repeated("--class", "C", "Index, label or WordNet id; else the top class."),
    ] = None,
    top: Annotated[int | None, number("Explain the N likeliest classes.", 1, 1000)] = None,
    versus: Annotated[
        str | None, typer.Option(metavar="C", help="Show why that class rather than this one.")
    ] = None,
    layers: Annotated[
        list[str] | None, repeated("--layer", "L", "Else the last feature map of each branch.")
    ] = None,
    methods: Methods = None,
    score: Annotated[
        bool, typer.Option("--score", help="Measure how faithful each map is.")
    ] = False,
    region: Annotated[
        str | None,
        typer.Option(metavar="L,T,R,B", help="For a segmenter: explain this box of pixels."),
    ] = None,
    scorecam_channels: Annotated[
        int, number("How many of the strongest channels scorecam tries.", 1, 10**5)
    ] = SCORECAM_CHANNELS,
    integrate_from: Annotated[
        IntegrateFrom,
        typer.Option(metavar="NAME", help="Where integrated-gradients start: blur or black."),
    ] = "blur",
    save: Annotated[
        list[str] | None,
        typer.Option(
            metavar="WHAT",
            help="overlay (the default), heatmap, panel or npy. Repeatable.",
            rich_help_panel=PICTURE,
        ),
    ] = None,
    style: StyleName = "classic",
    alpha: Alpha = None,
    colormap: Colormap = None,
    max_size: Annotated[
        int, number("Longest side of the overlay.", 16, 16384, "N", PICTURE)
    ] = 2048,
    skip_existing: SkipExisting = False,
    out: Out = DEFAULT_OUT,
) -> None:
    """Show where in each image the evidence for a class is."""
    from cnnviz_cli.output.overlay import Style
    from cnnviz_cli.workflows.explaining import Request
    from cnnviz_cli.workflows.gradcam import gradcam

    request = Request(
        classes or (),
        top,
        layers or (),
        methods or (),
        score,
        scorecam_channels,
        Style.of(style, alpha, colormap),
        max_size,
        [require_choice("--save", name, get_args(Product)) for name in save or ()],
        region=None if region is None else parse_region(region),
        versus=versus,
        integrate_from=integrate_from,
    )
    found = batch.find(images)
    terminal.show(
        gradcam(batch.session(model, terminal), found, request, out, skip_existing), _rows
    )


def _rows(record: Record) -> Iterator[str]:
    from cnnviz_cli.output.verdict import verdict

    peak = record["peak"]
    where = f"peak at x {peak['x']}, y {peak['y']}" if peak else "empty: no positive evidence"
    yield record["image"]
    how = " at ".join(filter(None, [record["method"], record["layer"]]))
    if "versus" in record:
        how = f"versus {record['versus']['label']}, {how}"
    yield f"{class_cells(record['class'])}  {how}, {where}"
    if "faithfulness" in record:
        yield f"    {verdict(record['faithfulness'])}"
    yield from written(record)
