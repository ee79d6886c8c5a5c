"""The options of the commands that look at a model, and of report."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from cnnviz_cli.explain.methods import METHODS, SCORECAM_CHANNELS
from cnnviz_cli.options import values
from cnnviz_cli.options.common import DEFAULT_OUT, Out, Shard, SkipExisting
from cnnviz_cli.options.declaration import Option, Options
from cnnviz_cli.options.model import MODEL
from cnnviz_cli.support.choices import FilterMethod, IntegrateFrom, Look, Product, Scale

PICTURE, LABELS = "Picture", "Labels"
_classes = partial(Option, metavar="C", flag="class", convert=values.class_names)
_file = partial(Option, metavar="FILE", short="-o", writes=True, own_meaning=True)
_truth = partial(Option, panel=LABELS, own_meaning=True)

Methods = Annotated[Sequence[str], Option(f"{', '.join(METHODS)}. Else the model's best.", "M")]
Boxes = Annotated[
    Sequence[int],
    Option(
        "For a detector: a box by its rank; else the five best.",
        "K",
        convert=values.ranks,
        rare=True,
    ),
]
StyleName = Annotated[
    Look,
    Option("classic tints the whole photo; clear leaves its cold parts untouched.", panel=PICTURE),
]
Alpha = Annotated[
    float | None,
    Option("Strength of the colours: 0.4, or 0.7 if clear.", panel=PICTURE, between=(0, 1)),
]
Colormap = Annotated[
    str | None, Option("Any of matplotlib's: jet, or plasma if clear.", "NAME", PICTURE)
]


@dataclass(frozen=True, kw_only=True)
class PredictOptions(Options):
    top: Annotated[int, Option("How many classes.", between=(1, 10**6))] = 5
    shard: Shard = None


@dataclass(frozen=True, kw_only=True)
class GradcamOptions(Options):
    target: Annotated[
        Sequence[str], _classes("Index, label or WordNet id; else the top class.")
    ] = ()
    top: Annotated[int | None, Option("Explain the N likeliest classes.", between=(1, 1000))] = None
    box: Boxes = ()
    versus: Annotated[
        str | None,
        Option("Show why that class rather than this one.", "C", convert=values.class_name),
    ] = None
    layer: Annotated[Sequence[str], Option("Else a late feature map of each branch.", "L")] = ()
    method: Methods = ()
    score: Annotated[bool, Option("Measure how faithful each map is.")] = False
    region: Annotated[
        tuple[float, ...] | None,
        Option(
            "Explain this part of a mask, or a box missed here.",
            "L,T,R,B",
            convert=values.region,
            rare=True,
        ),
    ] = None
    scorecam_channels: Annotated[
        int,
        Option("How many of the strongest channels scorecam tries.", between=(1, 10**5), rare=True),
    ] = SCORECAM_CHANNELS
    integrate_from: Annotated[
        IntegrateFrom, Option("Where integrated-gradients start: blur or black.", rare=True)
    ] = "blur"
    save: Annotated[
        Sequence[Product],
        Option("overlay (the default), heatmap, panel, npy or nifti.", "WHAT", PICTURE),
    ] = ()
    style: StyleName = "classic"
    alpha: Alpha = None
    colormap: Colormap = None
    max_size: Annotated[
        int, Option("Longest side of the overlay.", panel=PICTURE, between=(16, 16384))
    ] = 2048
    shard: Shard = None
    skip_existing: SkipExisting = False
    out: Out = DEFAULT_OUT


@dataclass(frozen=True, kw_only=True)
class TruthOptions(Options):
    """A table of labels, in place of class folders. It is seldom the one that is audited."""

    truth: Annotated[
        Path | None, _truth("A table of paths and labels; else class folders.", "FILE")
    ] = None
    truth_column: Annotated[Sequence[str], _truth("Its column of labels.", "NAME")] = ()
    path_column: Annotated[str | None, _truth("Its column of paths.", "NAME")] = None


@dataclass(frozen=True, kw_only=True)
class WhyOptions(TruthOptions):
    target: Annotated[
        str | None,
        _classes(
            "The class to explain; else the top one.", convert=values.class_name, own_meaning=True
        ),
    ] = None
    versus: Annotated[
        str | None, Option("Its rival; else the best of the rest.", "C", convert=values.class_name)
    ] = None
    train: Annotated[Path | None, Option("Show the most similar of these pictures.", "DIR")] = None
    region: Annotated[
        tuple[float, ...] | None,
        Option(
            "What if this box of pixels were gone?",
            "L,T,R,B",
            convert=values.region,
            own_meaning=True,
        ),
    ] = None
    method: Annotated[str | None, Option("Of the maps, as in gradcam.", "M", own_meaning=True)] = (
        None
    )
    layer: Annotated[str | None, Option("Of the maps, as in gradcam.", "L", own_meaning=True)] = (
        None
    )
    shard: Shard = None
    out: Out = DEFAULT_OUT


@dataclass(frozen=True, kw_only=True)
class ConceptsOptions(TruthOptions):
    target: Annotated[Sequence[str], _classes("Else each class of a small model.")] = ()
    versus: Annotated[
        str | None, Option("What tells it from this class.", "C", convert=values.class_name)
    ] = None
    count: Annotated[
        int | None, Option("The most concepts; else as many as recur, up to 5.", between=(1, 20))
    ] = None
    layer: Annotated[str | None, Option("Else a late feature map.", "L", own_meaning=True)] = None
    sample: Annotated[
        int, Option("The most pictures for a class.", between=(2, 2000), own_meaning=True)
    ] = 128
    seed: Annotated[int, Option("For the sample and its halves.", between=(0, 2**32 - 1))] = 0
    out: Out = DEFAULT_OUT


@dataclass(frozen=True, kw_only=True)
class ActivationsOptions(Options):
    layer: Annotated[
        Sequence[str],
        Option("Draw every channel of this; else the strongest of each stage.", "L|GLOB|all"),
    ] = ()
    channels: Annotated[
        str | None,
        Option("Such as 0-15,40. One alone is drawn large.", "LIST", convert=values.indices),
    ] = None
    top: Annotated[int | None, Option("Only the N strongest channels.", between=(1, 10**5))] = None
    columns: Annotated[int, Option("Tiles in a row.", between=(1, 128))] = 16
    scale: Annotated[Scale, Option("Standardise each channel, or the whole layer.")] = "channel"
    colormap: Annotated[str, Option("Any of matplotlib's.", "NAME")] = "viridis"
    shard: Shard = None
    skip_existing: SkipExisting = False
    out: Out = DEFAULT_OUT


@dataclass(frozen=True, kw_only=True)
class FiltersOptions(Options):
    layer: Annotated[str | None, Option("Else one in the middle.", "L")] = None
    filters: Annotated[
        str | None, Option("Such as 0-15,40; else the first 64.", "LIST", convert=values.indices)
    ] = None
    target: Annotated[Sequence[str], _classes("Draw a class instead.", own_meaning=True)] = ()
    method: Annotated[
        FilterMethod, Option("fourier, or pixel for the classic recipe.", own_meaning=True)
    ] = "fourier"
    size: Annotated[int | None, Option("Side of each picture.", between=(8, 1024))] = None
    steps: Annotated[int | None, Option("Steps of ascent.", between=(1, 10**5))] = None
    learning_rate: Annotated[float | None, Option("Size of a step.", between=(1e-6, 1000))] = None
    seed: Annotated[
        int, Option("For the starting noise and the jitter.", between=(0, 2**32 - 1))
    ] = 0
    examples: Annotated[
        Path | None, Option("Add the crops of these photos that excite each most.", "DIR")
    ] = None
    out: Out = DEFAULT_OUT


@dataclass(frozen=True, kw_only=True)
class FigureOptions(TruthOptions):
    out: Annotated[Path | None, _file("Ends in .pdf, .svg or .png.", required=True)] = None
    # The models after the first, which is the lens's own.
    model: Annotated[
        Sequence[Any],
        Option(
            "A column each.",
            "NAME|PATH",
            MODEL,
            short="-m",
            convert=values.models,
            may_be_path=True,
            own_meaning=True,
        ),
    ] = ()
    method: Methods = ()
    layer: Annotated[Sequence[str], Option("A column each.", "L")] = ()
    target: Annotated[Sequence[str], _classes("A column each; else the top class.")] = ()
    box: Boxes = ()
    row_label: Annotated[Sequence[str], Option("One for each image.", "TEXT")] = ()
    column_label: Annotated[Sequence[str], Option("One for each column of maps.", "TEXT")] = ()
    no_captions: Annotated[bool, Option("Leave out each class and its probability.")] = False
    width: Annotated[str, Option("In cm, mm, in or pt.", "LENGTH", PICTURE)] = "17cm"
    height: Annotated[
        str | None, Option("The tallest; else 24cm, or more if wide.", "LENGTH", PICTURE)
    ] = None
    dpi: Annotated[int, Option("Pixels an inch.", panel=PICTURE, between=(36, 2400))] = 300
    style: StyleName = "clear"
    alpha: Alpha = None
    colormap: Colormap = None


@dataclass(frozen=True, kw_only=True)
class ReportOptions(Options):
    out: Annotated[Path | None, _file("Else DIR/report.html.")] = None
