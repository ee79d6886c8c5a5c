"""The commands that look at a model, and report, with their rows."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from cnnviz_cli.cli.command import Images, open_lens, paths_of
from cnnviz_cli.cli.terminal import Record, Terminal, class_cells, shape_text, written
from cnnviz_cli.options.looking import (
    ActivationsOptions,
    ConceptsOptions,
    FigureOptions,
    FiltersOptions,
    GradcamOptions,
    PredictOptions,
    ReportOptions,
    WhyOptions,
)
from cnnviz_cli.options.model import ModelOptions
from cnnviz_cli.support.text import counted


def predict(
    terminal: Terminal, images: Images, options: PredictOptions, model: ModelOptions
) -> None:
    """Name the likeliest classes of each image, or list its boxes."""
    paths = paths_of(images)
    terminal.show(open_lens(model, terminal).run(options, paths), _prediction_rows)


def gradcam(
    terminal: Terminal, images: Images, options: GradcamOptions, model: ModelOptions
) -> None:
    """Show where in each image the evidence for a class is."""
    paths = paths_of(images)
    terminal.show(open_lens(model, terminal).run(options, paths), _map_rows)


def why(terminal: Terminal, images: Images, options: WhyOptions, model: ModelOptions) -> None:
    """Show why an image got its answer, and what would change it."""
    paths = paths_of(images)
    terminal.show(open_lens(model, terminal).run(options, paths), _why_rows)


def concepts(
    terminal: Terminal, images: Images, options: ConceptsOptions, model: ModelOptions
) -> None:
    """Show what the model recognises a class by."""
    paths = paths_of(images)
    terminal.show(open_lens(model, terminal).run(options, paths), _concept_rows)


def activations(
    terminal: Terminal, images: Images, options: ActivationsOptions, model: ModelOptions
) -> None:
    """Show what each layer did with an image."""
    paths = paths_of(images)
    terminal.show(open_lens(model, terminal).run(options, paths), _activation_rows)


def filters(terminal: Terminal, options: FiltersOptions, model: ModelOptions) -> None:
    """Draw what each filter, or a class, looks for."""
    terminal.show(open_lens(model, terminal).run(options), _filter_rows)


def figure(terminal: Terminal, images: Images, options: FigureOptions, model: ModelOptions) -> None:
    """Lay out photos by methods, layers, classes or models, for print."""
    # The parser would split a repeatable option's variable at its spaces, so it is read here.
    first, *others = dict.fromkeys(options.model or [os.environ.get("CNNVIZ_MODEL", model.model)])
    paths, lens = paths_of(images), open_lens(replace(model, model=first), terminal)
    terminal.show(lens.run(replace(options, model=others), paths), _figure_rows)


def report(
    terminal: Terminal,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="An output folder of cnnviz.")],
    options: ReportOptions,
) -> None:
    """Gather a folder of results into one HTML file."""
    from cnnviz_cli.commands.report import report

    records = report(folder, options.out, terminal.progress)
    terminal.show(records, lambda record: [counted(record["results"], "picture"), *written(record)])


def _name(record: Record) -> str:
    return str(record["image"]) + (f", frame {record['frame']}" if "frame" in record else "")


def _prediction_rows(record: Record) -> Iterator[str]:
    yield _name(record)
    if "detections" not in record:
        yield from map(class_cells, record["predictions"])
    elif not record["detections"]:
        yield "  no box"
    for number, found in enumerate(record.get("detections", ()), 1):
        yield f"{class_cells(found)}  {_box_text(found, number)}"


def _box_text(detection: Record, number: int | None) -> str:
    """Gives the edges as `--region` takes them."""
    edges = ",".join(str(round(edge)) for edge in detection["box"])
    return f"box {number}: {edges}" if number else f"candidate {edges}"


def _map_rows(record: Record) -> Iterator[str]:
    from cnnviz_cli.explain.faithfulness import verdict

    peak = ", ".join(f"{axis} {at}" for axis, at in (record["peak"] or {}).items())
    where = f"peak at {peak}" if peak else "empty: no positive evidence"
    yield _name(record)
    how = " at ".join(filter(None, [record["method"], record["layer"]]))
    if "versus" in record:
        how = f"versus {record['versus']['label']}, {how}"
    if found := record.get("detection"):
        how = f"{_box_text(found, record.get('box_number'))}  {how}"
    elif "detection" in record:
        where = "no box to explain"
    yield f"{class_cells(record['class'])}  {how}, {where}"
    if "faithfulness" in record:
        yield f"    {verdict(record['faithfulness'])}"
    yield from written(record)


def _why_rows(record: Record) -> Iterator[str]:
    yield record["image"]
    yield from (f"  {sentence}" for sentence in record["summary"])
    yield from written(record)


def _concept_rows(record: Record) -> Iterator[str]:
    from cnnviz_cli.commands.concepts import verdict

    versus = f" versus {record['versus']['label']}" if "versus" in record else ""
    yield f"{record['class']['label']}{versus}, {counted(record['pictures'], 'picture')}"
    for number, entry in enumerate(record["concepts"], 1):
        yield f"  {number}. {entry['share']:>4.0%}  {verdict(entry)}"
    if not record["concepts"]:
        yield "  No place in these pictures speaks for it."
    yield from written(record)


def _activation_rows(record: Record) -> Iterator[str]:
    overview = record.get("overview")
    if overview:
        yield f"{record['image']}  overview"
        yield from written({**record, "outputs": [overview]})
    counts = f"{len(record['channels'])} drawn, {len(record['dead_channels'])} silent"
    yield f"{record['image']}  {record['layer']}  {shape_text(record['shape'])}  {counts}"
    sheets = [path for path in record["outputs"] if path != overview]
    yield from written({**record, "outputs": sheets})


def _filter_rows(record: Record) -> Iterator[str]:
    dead = [str(tile["index"]) for tile in record["filters"] if tile["dead"]]
    which = f" ({', '.join(dead)})" if dead else ""
    counts = f"{len(record['filters'])} drawn, {len(dead)} dead{which}"
    yield f"{record['layer']}  {record['method']}  {counts}"
    yield from written(record)


def _figure_rows(record: Record) -> Iterator[str]:
    columns = len(record["columns"])
    yield f"{counted(len(record['results']) // columns, 'image')} by {counted(columns, 'map')}"
    yield from written(record)
