"""The options that commands share. Anything slow is imported where it is used, for `--help`."""

import math
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from cnnviz_cli.support.choices import Fit, Loader, Output, Preprocess, Runtime
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.parsing import parse_shard

if TYPE_CHECKING:
    from cnnviz_cli.cli.terminal import Terminal
    from cnnviz_cli.images.find import Found
    from cnnviz_cli.runtime.probe import Probe
    from cnnviz_cli.workflows.session import Session


def shared(panel: str, *flags: str, help: str, metavar: str | None = None) -> Any:
    """An option that `CNNVIZ_ITS_NAME` can set too."""
    variable = "CNNVIZ_" + flags[0].removeprefix("--").replace("-", "_").upper()
    return typer.Option(
        *flags,
        help=help,
        metavar=metavar,
        envvar=variable,
        show_envvar=False,
        rich_help_panel=panel,
    )


def number(help: str, low: float, high: float, metavar: str = "N", panel: str | None = None) -> Any:
    """An option with limits. Checked here because NaN passes Typer's own, and they clutter help."""

    def check(value: float | None) -> float | None:
        if value is not None and (math.isnan(value) or not low <= value <= high):
            raise typer.BadParameter(f"{value} is not between {low} and {high}.")
        return value

    return typer.Option(help=help, metavar=metavar, callback=check, rich_help_panel=panel)


def repeated(flag: str, metavar: str, help: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=f"{help} Repeatable.")


Images = Annotated[
    list[str],
    typer.Argument(
        metavar="IMAGES...", help="Files, folders, or - for a list of paths on standard input."
    ),
]
Out = Annotated[
    Path, shared("Output", "--out", "-o", metavar="DIR", help="Folder for the pictures.")
]
SkipExisting = Annotated[
    bool,
    shared(
        "Images", "--skip-existing", help="Skip what the same source, model and settings produced."
    ),
]
DEFAULT_OUT = Path("cnnviz-out")


@dataclass(frozen=True)
class Reporting:
    json: Annotated[bool, shared("Output", "--json", help="One JSON object a line.")] = False
    quiet: Annotated[bool, shared("Output", "--quiet", "-q", help="No notices or progress.")] = (
        False
    )
    debug: Annotated[
        bool, shared("Output", "--debug", help="Show tracebacks and TensorFlow's log.")
    ] = False


@dataclass(frozen=True)
class ModelOptions:
    model: Annotated[
        str,
        shared(
            "Model",
            "--model",
            "-m",
            metavar="NAME|PATH",
            help="From `cnnviz models` or the hub, or a file.",
        ),
    ] = "resnet50"
    weights: Annotated[
        str | None,
        shared(
            "Model", "--weights", metavar="FILE|random", help="Other weights for a named model."
        ),
    ] = None
    labels: Annotated[
        Path | None,
        shared(
            "Model",
            "--labels",
            metavar="FILE|DIR",
            help="Class names: lines, CSV, JSON, YAML or class folders.",
        ),
    ] = None
    head: Annotated[
        str | None, shared("Model", "--head", metavar="NAME", help="Which of several outputs.")
    ] = None
    output: Annotated[
        Output | None,
        shared(
            "Model",
            "--output",
            metavar="NAME",
            help="What its numbers are: logits, multilabel-logits, probabilities or values.",
        ),
    ] = None
    input_size: Annotated[
        str | None,
        shared("Model", "--input-size", metavar="N|WxH", help="For a model that takes any size."),
    ] = None
    preprocess: Annotated[
        Preprocess | None,
        shared(
            "Model",
            "--preprocess",
            metavar="NAME",
            help="Pixel scaling: raw, unit, signed, imagenet or caffe.",
        ),
    ] = None
    loader: Annotated[
        Loader | None,
        shared(
            "Model",
            "--loader",
            metavar="NAME",
            help=f"Read pictures as in training: {', '.join(get_args(Loader))}.",
        ),
    ] = None
    code: Annotated[
        list[str] | None,
        shared(
            "Model",
            "--code",
            metavar="FILE.py|MODULE",
            help="Your own layers; it is run. Add :FUNCTION to build the model. Repeatable.",
        ),
    ] = None
    input: Annotated[
        list[str] | None,
        shared(
            "Model",
            "--input",
            metavar="NAME=NUMBERS|FILE",
            help="Fixes an input other than the image. Repeatable.",
        ),
    ] = None
    trust_model: Annotated[
        bool, shared("Model", "--trust-model", help="Let the model's file run its own code.")
    ] = False
    runtime: Annotated[
        Runtime,
        shared(
            "Model",
            "--runtime",
            metavar="NAME",
            help="auto, or tensorflow to compile and cache nothing.",
        ),
    ] = "auto"
    fast: Annotated[
        bool, shared("Model", "--fast", help="Reduced precision, where the CPU has bfloat16.")
    ] = False
    offline: Annotated[bool, shared("Model", "--offline", help="Never download weights.")] = False

    def open(self, terminal: "Terminal") -> "Probe":
        return Reading().session(self, terminal).probe


@dataclass(frozen=True)
class Reading:
    fit: Annotated[
        Fit | None,
        shared(
            "Images",
            "--fit",
            metavar="NAME",
            help="stretch (default), crop or pad to the model's shape.",
        ),
    ] = None
    range: Annotated[
        str | None,
        shared(
            "Images",
            "--range",
            metavar="LOW,HIGH",
            help="Black and white, for 16-bit and float pictures.",
        ),
    ] = None

    def session(self, model: ModelOptions, terminal: "Terminal") -> "Session":
        from cnnviz_cli import load

        # The terminal has taken the streams, and decides what the libraries may say.
        options = {**vars(model), "fit": self.fit, "range": self.range, "debug": True}
        return load(**options, notify=terminal.notice, progress=terminal.progress).session


@dataclass(frozen=True)
class Batch(Reading):
    shard: Annotated[
        str | None,
        shared("Images", "--shard", metavar="K/N", help="Do part K of N, counting from 1."),
    ] = None

    def find(self, arguments: list[str], but: Path | None = None) -> list["Found"]:
        from cnnviz_cli.workflows.session import find_inputs

        part, parts = (1, 1) if self.shard is None else parse_shard(self.shard)
        paths = [path for one in arguments for path in (_listed_paths() if one == "-" else [one])]
        if not paths:
            raise CnnvizError("No image was found: standard input listed no path.")
        return find_inputs(paths, but)[part - 1 :: parts]


def _listed_paths() -> list[str]:
    text = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
    if "\0" in text:
        raise CnnvizError("Standard input is not a UTF-8 list of paths, one a line.")
    return [line for line in re.split(r"\r\n|\r|\n", text) if line.strip()]
