from pathlib import Path
from typing import Annotated

import typer

from cnnviz_cli.cli.tables import written
from cnnviz_cli.cli.terminal import Terminal
from cnnviz_cli.support.text import counted

EXAMPLE = "cnnviz report cnnviz-out --out review.html"


def report(
    terminal: Terminal,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="An output folder of cnnviz.")],
    out: Annotated[
        Path | None, typer.Option("--out", "-o", metavar="FILE", help="Else DIR/report.html.")
    ] = None,
) -> None:
    """Gather a folder of results into one HTML file."""
    from cnnviz_cli.workflows.report import report

    records = report(folder, out, terminal.progress)
    terminal.show(records, lambda record: [counted(record["results"], "picture"), *written(record)])
