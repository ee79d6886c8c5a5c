"""The options for opening a model and for reading its pictures."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, get_args

from cnnviz_cli.options import values
from cnnviz_cli.options.common import IMAGES
from cnnviz_cli.options.declaration import Option, Options
from cnnviz_cli.support.choices import MIN_SCORE, Fit, Loader, Output, Preprocess, Runtime
from cnnviz_cli.support.errors import CnnvizError

LARGEST_STD = 8  # any more is surely of 0-255 pixels
MODEL = "Model"
_model = partial(Option, panel=MODEL, shared=True)
_images = partial(Option, panel=IMAGES, shared=True)


def is_library_arch(arch: object) -> bool:
    """Whether `--arch` names a network of torchvision or timm, which runs no user's code."""
    return re.fullmatch(r"(torchvision|timm)/[\w.-]+(?<!\.py)", str(arch)) is not None


def _mean(value: Any) -> tuple[float, ...]:
    numbers = _per_channel("--mean", value)
    if max(map(abs, numbers)) > 1:
        raise CnnvizError("--mean and --std are of pixels from 0 to 1. Divide yours by 255.")
    return numbers


def _std(value: Any) -> tuple[float, ...]:
    numbers = _per_channel("--std", value)
    if not 1e-6 <= min(numbers) <= max(numbers) <= LARGEST_STD:
        raise CnnvizError(
            "--std is of pixels from 0 to 1, and above 0. If yours is of 0-255, divide it by 255."
        )
    return numbers


def _per_channel(flag: str, value: Any) -> tuple[float, ...]:
    """One number, or one for each channel. They may be pasted from Python, brackets and all."""
    text = values.joined(value)
    with suppress(ValueError):
        numbers = tuple(map(float, text.strip("[]() ").replace(",", " ").split()))
        if numbers and all(map(math.isfinite, numbers)):
            return numbers
    raise CnnvizError(
        f"{flag} takes one number or one for each channel, such as 0.485,0.456,0.406; not '{text}'."
    )


def _device(value: Any) -> str:
    """A name, a `torch.device`, or a GPU's number."""
    name = re.sub(r"^gpu|^(?=\d)", "cuda:", str(value).lower()).replace("::", ":").rstrip(":")
    if not re.fullmatch(r"auto|cpu|mps|cuda(:(0|[1-9][0-9]?))?", name):
        raise CnnvizError(f"Unknown --device '{value}'. Choose from auto, cpu, cuda, cuda:N, mps.")
    return name


def _transform(value: Any) -> Any:
    if not (callable(value) or isinstance(value, str)):
        raise CnnvizError(f"--transform takes FILE.py:NAME or a function, not {value!r}.")
    return value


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
    arch: Annotated[
        str | None,
        _model(
            "A checkpoint's network, such as torchvision/resnet18. Your own file is run.",
            "NAME|FILE.py:NAME",
            may_be_path=True,
            runs_code=lambda arch: not is_library_arch(arch),
        ),
    ] = None
    weights: Annotated[
        str | None,
        _model(
            "For a named model or a Keras JSON, or which set in a checkpoint.",
            "FILE|random",
            may_be_path=True,
        ),
    ] = None
    labels: Annotated[
        Path | tuple[str, ...] | None,
        _model(
            "Class names: lines, CSV, JSON, YAML or class folders.",
            "FILE|DIR",
            convert=values.labels,
        ),
    ] = None
    prompt: Annotated[
        Sequence[str], Option("For CLIP or SigLIP: a phrase that is a class.", "TEXT", MODEL)
    ] = ()
    like: Annotated[
        Sequence[str],
        Option(
            "For an encoder: a picture to be like, or class folders.",
            "IMAGE|DIR",
            MODEL,
            may_be_path=True,
        ),
    ] = ()
    head: Annotated[str | None, _model("Which of several outputs.", "NAME")] = None
    output: Annotated[
        Output | None,
        _model(f"What its numbers are: {', '.join(get_args(Output))}."),
    ] = None
    min_score: Annotated[
        float, _model("For a detector: the weakest box to keep.", between=(0, 1))
    ] = MIN_SCORE
    iou: Annotated[
        float | None,
        _model("The overlap that suppresses a box. Default: its own, else 0.45.", between=(0, 1)),
    ] = None
    input_size: Annotated[
        tuple[int, ...] | None,
        _model("For a model that takes any size.", "N|WxH|AxBxC", convert=values.size),
    ] = None
    preprocess: Annotated[
        Preprocess | None, _model("Pixel scaling: raw, unit, signed, imagenet or caffe.")
    ] = None
    mean: Annotated[
        tuple[float, ...] | None,
        _model("Your own scaling: subtracted from 0-1 pixels.", "A[,B,C]", convert=_mean),
    ] = None
    std: Annotated[
        tuple[float, ...] | None, _model("What they are then divided by.", "A[,B,C]", convert=_std)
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
    device: Annotated[
        str, _model("Where it runs: auto, cpu, cuda, cuda:N or mps.", "NAME", convert=_device)
    ] = "auto"
    fast: Annotated[bool, _model("Reduced precision: bfloat16 on a CPU, TF32 on a GPU.")] = False
    offline: Annotated[bool, _model("Never download weights.")] = False
    fit: Annotated[
        Fit | None, _images("stretch, crop or pad. Default: as its config says, else stretch.")
    ] = None
    crop: Annotated[
        float | None,
        _images("Resize, and keep this share of the centre.", "FRACTION", between=(0.05, 1)),
    ] = None
    transform: Annotated[
        Any,
        _images(
            "Your function of a PIL image, or of a volume's array; it is run first.",
            "FILE.py:NAME",
            convert=_transform,
            may_be_path=True,
            runs_code=True,
        ),
    ] = None
    range: Annotated[
        tuple[float, float] | None,
        _images(
            "Black and white, for volumes and deep pictures.",
            "LOW,HIGH",
            convert=values.value_range,
        ),
    ] = None
    frames: Annotated[
        tuple[int | None, int | None, int | None] | None,
        _images("Which frames of a clip, from 0.", "START:STOP:STEP", convert=values.frames),
    ] = None
