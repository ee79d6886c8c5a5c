import shutil
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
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
)
from cnnviz_cli.cli.tables import padded, written
from cnnviz_cli.cli.terminal import Record, Terminal
from cnnviz_cli.support.choices import Preprocess
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.parsing import parse_shard
from cnnviz_cli.support.text import counted

EXAMPLE = "cnnviz audit val/ -m model.keras"
MOST_CLASSES, WIDEST = 6, 100

TruthFile = Annotated[
    Path | None,
    typer.Option("--truth", metavar="FILE", help="A CSV of each image's path and label."),
]


def audit(
    terminal: Terminal,
    images: Images,
    model: ModelOptions,
    batch: Batch,
    truth: TruthFile = None,
    against: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Another model to compare with.")
    ] = None,
    against_preprocess: Annotated[
        Preprocess | None, typer.Option(metavar="NAME", help="Its pixel scaling, if that differs.")
    ] = None,
    mistakes: Annotated[int, number("How many of the surest mistakes to list.", 0, 10**6)] = 24,
    sample: Annotated[int, number("Most pictures to search for shortcuts.", 16, 10**6)] = 960,
    skip_existing: SkipExisting = False,
    out: Out = DEFAULT_OUT,
) -> None:
    """Find what is wrong with a model: shortcuts, mistakes, inputs."""
    from cnnviz_cli.workflows.audit.run import Request, audit

    if against_preprocess and against is None:
        raise CnnvizError("--against-preprocess needs --against.")
    shard = None if batch.shard is None else parse_shard(batch.shard)
    # Every shard sees every folder, so that all name the classes alike.
    found = replace(batch, shard=None).find(images)
    session, other = batch.session(model, terminal), None
    if against is not None:
        options = replace(
            model,
            model=against,
            weights=None,
            labels=None,
            head=None,
            output=None,
            preprocess=against_preprocess,
        )
        other = batch.session(options, terminal)
    request = Request(truth, other, mistakes, sample, shard, skip_existing)
    terminal.show(audit(session, found, request, out), _rows)


def _rows(record: Record) -> Iterator[str]:
    count = counted(record["images"], "picture")
    if "shard" in record:
        yield f"Shard {record['shard']} has scored {count}."
        yield "When all have, run once more with --skip-existing in place of --shard."
        return
    width = min(shutil.get_terminal_size().columns, WIDEST)
    yield f"Audit of {record['model']}"
    yield ""
    for finding in record["findings"]:
        yield from textwrap.wrap(
            finding,
            width,
            initial_indent="- ",
            subsequent_indent="  ",
            break_long_words=False,
            break_on_hyphens=False,
        )
    yield from _class_rows([one for one in record["classes"] if one["count"]])
    yield ""
    yield from (line.strip() for line in written(record))


def _class_rows(classes: list[Record]) -> Iterator[str]:
    if not classes:
        return
    more = len(classes[MOST_CLASSES:])
    known = classes[0]["recall"] is not None
    if more:
        classes = sorted(classes, key=lambda one: (one["recall"] or 0, -one["count"]))[
            :MOST_CLASSES
        ]
    width = max(5, *(len(one["label"]) for one in classes))
    yield ""
    yield f"  {padded('class', width)}  pictures" + "  recall  precision" * known
    for one in classes:
        recall, precision = (
            "-" if one[key] is None else f"{one[key]:.1%}" for key in ("recall", "precision")
        )
        shares = f"  {recall:>6}  {precision:>9}" * known
        yield f"  {padded(one['label'], width)}  {one['count']:>8,}{shares}"
    if more:
        yield f"  and {more:,} more, which {'do no worse' if known else 'are no commoner'}"
