import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any

import typer

from cnnviz_cli.cli.audit import TruthFile
from cnnviz_cli.cli.options import DEFAULT_OUT, Batch, Images, ModelOptions, Out, number, repeated
from cnnviz_cli.cli.tables import written
from cnnviz_cli.cli.terminal import Record, Terminal
from cnnviz_cli.cli.usage import StrictCommand, Typed
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.parsing import parse_shard
from cnnviz_cli.support.text import score_text

EXAMPLE = "cnnviz check val/ -m model.keras --labels labels.txt --expect-folders --masks masks/"


class CheckCommand(StrictCommand):
    def on_wrong_usage(self, typed: Typed, message: str) -> None:
        from cnnviz_cli.output.ci_files import CiFiles

        def paths(name: str, *more: str) -> list[Path]:
            return [Path(value) for value in dict.fromkeys([*typed.get(name, []), *more]) if value]

        inputs = [
            *paths("labels", os.environ.get("CNNVIZ_LABELS", "")),
            *paths("junit"),
            *paths("truth"),
        ]
        for junit, summary in zip_longest(paths("junit"), paths("summary")):
            CiFiles(junit, summary, "cnnviz", inputs).stopped(message)


def _path(metavar: str, help: str, panel: str | None = None) -> Any:
    return typer.Option(metavar=metavar, help=help, rich_help_panel=panel)


def check(
    terminal: Terminal,
    images: Images,
    model: ModelOptions,
    batch: Batch,
    expect: Annotated[
        list[str] | None, repeated("--expect", "C", "The class of every image.")
    ] = None,
    expect_folders: Annotated[
        bool, typer.Option("--expect-folders", help="Each image's folder names its class.")
    ] = False,
    truth: TruthFile = None,
    min_accuracy: Annotated[
        float | None, number("Fail below this, not for each mistake.", 0, 1, "X")
    ] = None,
    no_shortcuts: Annotated[
        bool, typer.Option("--no-shortcuts", help="Fail if a stamp or border decides a class.")
    ] = False,
    min_probability: Annotated[
        float | None, number("For that class, or the top one.", 0, 1, "P")
    ] = None,
    layer: Annotated[
        str | None, typer.Option(metavar="L", help="Else the last feature map.")
    ] = None,
    masks: Annotated[
        Path | None, _path("DIR|FILE", "A mask per image, or one for all; 0 off the object.")
    ] = None,
    min_focus: Annotated[
        float | None, number("Share of the heat on the mask; else 0.5.", 0, 1, "X")
    ] = None,
    baseline: Annotated[Path | None, _path("DIR", "An earlier gradcam output folder.")] = None,
    probability_tolerance: Annotated[
        float | None, number("How far a probability may move; else 0.1.", 0, 1, "X")
    ] = None,
    heatmap_tolerance: Annotated[
        float | None, number("Share of the heat that may move; else 0.2.", 0, 1, "X")
    ] = None,
    junit: Annotated[Path | None, _path("FILE", "Write JUnit XML.", "Output")] = None,
    summary: Annotated[Path | None, _path("FILE", "Append a Markdown summary.", "Output")] = None,
    out: Out = DEFAULT_OUT,
) -> None:
    """Fail a build when the model is wrong, or looks at the wrong thing."""
    from cnnviz_cli.output.ci import totals
    from cnnviz_cli.output.ci_files import CiFiles

    files = CiFiles(junit, summary, Path(model.model).name, [*filter(None, [model.labels, truth])])
    with files.telling():
        from cnnviz_cli.workflows.check import check
        from cnnviz_cli.workflows.check_request import Request

        limits = {
            "min_focus": (min_focus, masks, "--masks"),
            "probability_tolerance": (probability_tolerance, baseline, "--baseline"),
            "heatmap_tolerance": (heatmap_tolerance, baseline, "--baseline"),
        }
        for name, (value, folder, needed) in limits.items():
            if value is not None and folder is None:
                raise CnnvizError(f"--{name.replace('_', '-')} checks nothing without {needed}.")
        given = {name: value for name, (value, _, _) in limits.items() if value is not None}
        request = Request(
            expect or (),
            expect_folders,
            min_probability,
            layer,
            masks,
            baseline,
            **given,
            truth=truth,
            min_accuracy=min_accuracy,
            no_shortcuts=no_shortcuts,
            shard=None if batch.shard is None else parse_shard(batch.shard),
        )
        found = replace(batch, shard=None).find(images, but=masks)
        records = files.noted(check(batch.session(model, terminal), found, request, out))
        try:
            terminal.show(records, _rows)
        except BrokenPipeError:  # the exit code is the verdict, so finish even with nobody reading
            terminal.show(records, rows=None)
        terminal.conclude(totals(files.verdicts, files.model))


def _rows(record: Record) -> Iterator[str]:
    top = [
        f"{one['label']} {score_text(one['probability'], one['logit'])}"
        for one in record["predictions"][:1]
    ]
    verdict = "FAIL" if not record["passed"] else "miss" if "mistakes" in record else "pass"
    yield "  ".join([verdict, record.get("image") or record["check"], *top])
    if "summary" in record and record["passed"]:
        yield f"    {record['summary']}"
    yield from (f"    {failure}" for failure in record.get("mistakes", []) + record["failures"])
    yield from written(record)
