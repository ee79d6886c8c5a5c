"""The options of audit and check."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cnnviz_cli.options import values
from cnnviz_cli.options.common import DEFAULT_OUT, OUTPUT, Out, Shard, SkipExisting
from cnnviz_cli.options.declaration import Option, Options
from cnnviz_cli.support.choices import Preprocess

SHARE = (0, 1)

TruthFile = Annotated[Path | None, Option("A CSV of each image's path and label.", "FILE")]


@dataclass(frozen=True, kw_only=True)
class AuditOptions(Options):
    truth: TruthFile = None
    against: Annotated[
        Any,
        Option("Another model to compare with.", "MODEL", convert=values.model, may_be_path=True),
    ] = None
    against_preprocess: Annotated[
        Preprocess | None, Option("Its pixel scaling, if that differs.")
    ] = None
    mistakes: Annotated[
        int, Option("How many of the surest mistakes to list.", between=(0, 10**6))
    ] = 24
    sample: Annotated[
        int, Option("Most pictures to search for shortcuts.", between=(16, 10**6))
    ] = 960
    shard: Shard = None
    skip_existing: SkipExisting = False
    out: Out = DEFAULT_OUT


@dataclass(frozen=True, kw_only=True)
class CheckOptions(Options):
    expect: Annotated[
        Sequence[str], Option("The class of every image.", "C", convert=values.class_names)
    ] = ()
    expect_folders: Annotated[bool, Option("Each image's folder names its class.")] = False
    truth: TruthFile = None
    min_accuracy: Annotated[
        float | None, Option("Fail below this, not for each mistake.", between=SHARE)
    ] = None
    no_shortcuts: Annotated[bool, Option("Fail if a stamp or border decides a class.")] = False
    min_probability: Annotated[
        float | None, Option("For that class, or the top one.", "P", between=SHARE)
    ] = None
    layer: Annotated[str | None, Option("Else as in gradcam.", "L")] = None
    masks: Annotated[
        Path | None, Option("A mask per image, or one for all; 0 off the object.", "DIR|FILE")
    ] = None
    min_focus: Annotated[
        float | None, Option("Share of the heat on the mask; else 0.5.", between=SHARE)
    ] = None
    baseline: Annotated[Path | None, Option("An earlier gradcam output folder.", "DIR")] = None
    probability_tolerance: Annotated[
        float | None, Option("How far a probability may move; else 0.1.", between=SHARE)
    ] = None
    heatmap_tolerance: Annotated[
        float | None, Option("Share of the heat that may move; else 0.2.", between=SHARE)
    ] = None
    junit: Annotated[Path | None, Option("Write JUnit XML.", "FILE", OUTPUT, writes=True)] = None
    summary: Annotated[
        Path | None, Option("Append a Markdown summary.", "FILE", OUTPUT, writes=True)
    ] = None
    shard: Shard = None
    out: Out = DEFAULT_OUT
