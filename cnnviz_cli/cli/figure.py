import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import typer

from cnnviz_cli.cli.gradcam import PICTURE, Alpha, Colormap, Methods, StyleName
from cnnviz_cli.cli.options import Batch, Images, ModelOptions, Reading, number, repeated
from cnnviz_cli.cli.tables import written
from cnnviz_cli.cli.terminal import Record, Terminal
from cnnviz_cli.support.parsing import parse_width
from cnnviz_cli.support.text import counted

EXAMPLE = "cnnviz figure a.jpg b.jpg --method gradcam --method layercam --out fig.pdf"


@dataclass(frozen=True)
class Models(ModelOptions):
    # The parser would split an environment variable at its spaces, so `each` reads it.
    model: Annotated[
        list[str] | None,
        typer.Option(
            "--model", "-m", metavar="NAME|PATH", help="Repeatable.", rich_help_panel="Model"
        ),
    ] = None  # type: ignore[assignment]

    def each(self) -> list[ModelOptions]:
        names = self.model or [os.environ.get("CNNVIZ_MODEL", ModelOptions.model)]
        return [replace(ModelOptions(**vars(self)), model=name) for name in dict.fromkeys(names)]


def figure(
    terminal: Terminal,
    images: Images,
    models: Models,
    reading: Reading,
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="FILE", help="Ends in .pdf, .svg or .png.")
    ],
    methods: Methods = None,
    layers: Annotated[list[str] | None, repeated("--layer", "L", "A column each.")] = None,
    classes: Annotated[
        list[str] | None, repeated("--class", "C", "A column each; else the top class.")
    ] = None,
    row_labels: Annotated[
        list[str] | None, repeated("--row-label", "TEXT", "One for each image.")
    ] = None,
    column_labels: Annotated[
        list[str] | None, repeated("--column-label", "TEXT", "One for each column of maps.")
    ] = None,
    no_captions: Annotated[
        bool, typer.Option("--no-captions", help="Leave out each class and its probability.")
    ] = False,
    width: Annotated[
        str, typer.Option(metavar="LENGTH", help="In cm, mm, in or pt.", rich_help_panel=PICTURE)
    ] = "17cm",
    dpi: Annotated[int, number("Pixels an inch.", 36, 2400, "N", PICTURE)] = 300,
    style: StyleName = "clear",
    alpha: Alpha = None,
    colormap: Colormap = None,
) -> None:
    """Lay out photos by methods, layers, classes or models, for print."""
    from cnnviz_cli.output.overlay import Style
    from cnnviz_cli.workflows import explaining
    from cnnviz_cli.workflows.figure import Request, figure

    maps = explaining.Request(
        classes or (), None, layers or (), methods or (), style=Style.of(style, alpha, colormap)
    )
    request = Request(
        maps, parse_width(width), dpi, row_labels or (), column_labels or (), not no_captions
    )
    found = Batch().find(images, but=out)
    sessions = [reading.session(model, terminal) for model in models.each()]
    terminal.show(figure(sessions, found, request, out), _rows)


def _rows(record: Record) -> Iterator[str]:
    columns = len(record["columns"])
    yield f"{counted(len(record['results']) // columns, 'image')} by {counted(columns, 'map')}"
    yield from written(record)
