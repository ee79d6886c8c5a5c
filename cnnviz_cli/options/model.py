"""The options for opening a model and for reading its pictures."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, get_args

from cnnviz_cli.options import values
from cnnviz_cli.options.common import IMAGES
from cnnviz_cli.options.declaration import Option, Options
from cnnviz_cli.support.choices import Fit, Loader, Output, Preprocess, Runtime

MODEL = "Model"
_model = partial(Option, panel=MODEL, shared=True)
_images = partial(Option, panel=IMAGES, shared=True)


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    """The keywords of `cnnviz.load`, and the options of every command that uses a model."""

    model: Annotated[
        Any,
        _model(
            "From `cnnviz models` or the hub, or a file.",
            "NAME|PATH",
            short="-m",
            convert=values.model,
            may_be_path=True,
        ),
    ] = "resnet50"
    weights: Annotated[
        str | None, _model("Other weights for a named model.", "FILE|random", may_be_path=True)
    ] = None
    labels: Annotated[
        Path | tuple[str, ...] | None,
        _model(
            "Class names: lines, CSV, JSON, YAML or class folders.",
            "FILE|DIR",
            convert=values.labels,
        ),
    ] = None
    head: Annotated[str | None, _model("Which of several outputs.", "NAME")] = None
    output: Annotated[
        Output | None,
        _model("What its numbers are: logits, multilabel-logits, probabilities or values."),
    ] = None
    input_size: Annotated[
        tuple[int, int] | None,
        _model("For a model that takes any size.", "N|WxH", convert=values.size),
    ] = None
    preprocess: Annotated[
        Preprocess | None, _model("Pixel scaling: raw, unit, signed, imagenet or caffe.")
    ] = None
    loader: Annotated[
        Loader | None, _model(f"Read pictures as in training: {', '.join(get_args(Loader))}.")
    ] = None
    code: Annotated[
        Sequence[str],
        _model(
            "Your own layers; it is run. Add :FUNCTION to build the model.",
            "FILE.py|MODULE",
            may_be_path=True,
            runs_code=True,
        ),
    ] = ()
    input: Annotated[
        Sequence[str],
        _model(
            "Fixes an input other than the image.",
            "NAME=NUMBERS|FILE",
            convert=values.named_inputs,
            may_be_path=True,
        ),
    ] = ()
    trust_model: Annotated[
        bool, _model("Let the model's file run its own code.", runs_code=True)
    ] = False
    runtime: Annotated[Runtime, _model("auto, or tensorflow to compile and cache nothing.")] = (
        "auto"
    )
    fast: Annotated[bool, _model("Reduced precision, where the CPU has bfloat16.")] = False
    offline: Annotated[bool, _model("Never download weights.")] = False
    fit: Annotated[Fit | None, _images("stretch (default), crop or pad to the model's shape.")] = (
        None
    )
    range: Annotated[
        tuple[float, float] | None,
        _images(
            "Black and white, for 16-bit and float pictures.",
            "LOW,HIGH",
            convert=values.value_range,
        ),
    ] = None
