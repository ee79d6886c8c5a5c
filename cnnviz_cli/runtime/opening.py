"""The way in: from a model's name or path to a Probe."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from cnnviz_cli.models.fixed_inputs import read_inputs
from cnnviz_cli.models.labels import Labels, read_labels
from cnnviz_cli.models.model import Model
from cnnviz_cli.models.normalization import MeanStd
from cnnviz_cli.models.own_code import find_code
from cnnviz_cli.models.questions import LABELS, OUTPUTS, SCALINGS, MissingOptionsError, question
from cnnviz_cli.models.source import Source
from cnnviz_cli.models.transform import Transform
from cnnviz_cli.options.model import ModelOptions
from cnnviz_cli.runtime.backend import Backend
from cnnviz_cli.runtime.exported.formats import exported_backend
from cnnviz_cli.runtime.keras.backend import KerasBackend
from cnnviz_cli.runtime.locating import is_architecture, locate
from cnnviz_cli.runtime.probe import Probe
from cnnviz_cli.runtime.torch.opening import torch_model
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError


def open_probe(
    model: Any = None, *, notify: Callable[[str], None] = lambda message: None, **given: Any
) -> Probe:
    """Opens a model. The other keywords are the fields of `ModelOptions`."""
    options = ModelOptions.of(model=model, **given)
    try:
        return _open(options, notify)
    except MissingOptionsError as error:
        lines = error.lines | _further_questions(replace(options, **error.trial))
        raise MissingOptionsError(error.model, lines) from None


def _further_questions(trial: ModelOptions) -> dict[str, str]:
    """What else the model would ask for, once it had been told enough to open."""
    try:
        return _open(trial, lambda message: None).model.questions
    except CnnvizError:  # it does not run at the trial's size, so it cannot be measured
        lines: dict[str, str] = {}
        if not (trial.preprocess or trial.mean):
            lines |= question("preprocess", f"raw, if it scales 0-255 pixels itself. {SCALINGS}")
        if not trial.output:
            lines |= question("output", f"leave it out after a softmax or sigmoid. Else {OUTPUTS}")
        return lines if trial.labels else lines | {"labels": LABELS}


def _open(options: ModelOptions, notify: Callable[[str], None]) -> Probe:
    labels = None
    if isinstance(options.labels, Path):
        labels = read_labels(options.labels)
    elif options.labels is not None:
        labels = Labels(options.labels)
    if options.crop and options.fit not in (None, "crop"):
        raise CnnvizError(f"--crop and --fit {options.fit} disagree. Give one of them.")
    transform = None if options.transform is None else Transform(options.transform)
    mean_std = _mean_std(options, transform)
    source, kind = torch_model(options, transform, notify) or _other_model(options, notify)
    backend = kind(source, options.runtime, notify)
    backend.use(options.device, options.fast)
    chosen = Model(
        source,
        backend.digest,
        backend.description,
        chosen_head=options.head,
        chosen_preprocess=options.preprocess,
        chosen_labels=labels,
        chosen_output=options.output,
        chosen_loader=options.loader,
        chosen_mean_std=mean_std,
        chosen_crop=options.crop,
        transform=transform,
        min_score=options.min_score,
        chosen_iou=options.iou,
    )
    return Probe(chosen, backend, options.fast)


def _other_model(
    options: ModelOptions, notify: Callable[[str], None]
) -> tuple[Source, type[Backend]]:
    """A Keras, ONNX or .tflite model, and the backend that runs it."""
    model, weights = options.model, options.weights
    size = Size(*options.input_size) if options.input_size else None
    kind: type[Backend]
    if isinstance(model, str):
        entry, path = locate(model, weights, options.offline, notify)
        name, stock = entry.name if entry else model, bool(entry and not weights)
        source = Source(name, entry, path, size, options.trust_model, stock=stock)
        if is_architecture(model):
            source, kind = replace(source, architecture=Path(model).expanduser()), KerasBackend
        else:
            kind = exported_backend(source) or KerasBackend
    else:
        from cnnviz_cli.runtime.keras.live import LiveBackend, live_source

        source, kind = live_source(model, weights, size), LiveBackend
    if source.entry and (options.code or options.input):
        raise CnnvizError(
            f"--code and --input are for your own model; {source.name} needs neither."
        )
    code, inputs = tuple(map(find_code, options.code)), read_inputs(options.input)
    return replace(source, code=code, inputs=inputs), kind


def _mean_std(options: ModelOptions, transform: Transform | None) -> MeanStd | None:
    """The scaling of `--mean` and `--std`, or else the one that the transform ends with."""
    if options.mean is None and options.std is None:
        return transform.scaling if transform and not options.preprocess else None
    if options.mean is None or options.std is None:
        raise CnnvizError("--mean and --std go together. --mean 0 or --std 1 changes nothing.")
    if options.preprocess:
        raise CnnvizError("--preprocess and --mean both say how pixels are scaled. Give one.")
    return MeanStd(options.mean, options.std)
