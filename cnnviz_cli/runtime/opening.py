"""Opening a model: finding or downloading its files, choosing its runtime, and making a Probe."""

import os
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from cnnviz_cli.models import hub
from cnnviz_cli.models.catalogue import CATALOGUE, CatalogueEntry, find_entry
from cnnviz_cli.models.fixed_inputs import read_inputs
from cnnviz_cli.models.hub import CONFIG, WEIGHTS, hub_name, is_hub_folder, snapshot
from cnnviz_cli.models.labels import Labels, read_labels
from cnnviz_cli.models.model import Model
from cnnviz_cli.models.normalization import MeanStd
from cnnviz_cli.models.questions import LABELS, OUTPUTS, SCALINGS, MissingOptionsError, question
from cnnviz_cli.models.source import Source, keras_weights_path, weights_on_disk
from cnnviz_cli.models.transform import Transform
from cnnviz_cli.models.user_code import Code, find_code, find_named
from cnnviz_cli.options.model import ModelOptions, is_library_arch
from cnnviz_cli.runtime.backend import Backend
from cnnviz_cli.runtime.keras.backend import KerasBackend
from cnnviz_cli.runtime.probe import Probe
from cnnviz_cli.runtime.torch.backend import CheckpointBackend, TorchBackend
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError, brief, did_you_mean
from cnnviz_cli.support.extras import require_extra

if TYPE_CHECKING:
    from cnnviz_cli.models.transform import Transform


def is_architecture(model: str) -> bool:
    """Whether this names a JSON file, as Keras saves a model's layers without their weights."""
    return model.lower().endswith(".json") and Path(model).expanduser().is_file()


def locate(
    model: str, weights: str | None, offline: bool, notify: Callable[[str], None]
) -> tuple[CatalogueEntry | None, Path | None]:
    """The catalogue entry, if any, and the file to load, downloading it when it must."""
    entry = find_entry(model)
    if entry is None:
        path = Path(model).expanduser()
        if not model or not path.exists():
            if path.suffix or len(path.parts) > 1:
                raise CnnvizError(f"Model file {model} does not exist.")
            raise CnnvizError(
                f"Unknown model '{model}'.{did_you_mean(model, CATALOGUE)} "
                "Give a model's file, a hub name such as timm/resnet18.a1_in1k, or a name from "
                "`cnnviz models`."
            )
        if not is_architecture(model):
            if weights:
                raise CnnvizError(f"{model} holds its own weights. Leave out --weights.")
            return None, path.parent if path.name == "saved_model.pb" else path
    elif weights == "random":
        return entry, None
    if weights:
        path = Path(weights).expanduser()
        if not path.is_file():
            raise CnnvizError(f"Weights file {weights} does not exist.")
        return entry, path
    if entry is None:
        raise CnnvizError(
            f"{model} is JSON, which holds no weights. If it is a Keras architecture, give them "
            "with --weights FILE."
        )
    return entry, weights_on_disk(entry) or _download(entry, offline, notify)


def _download(entry: CatalogueEntry, offline: bool, notify: Callable[[str], None]) -> Path:
    wanted = (
        entry.weights
        if entry.application
        else f"{hub.HUB_FILE} from huggingface.co/{entry.weights}"
    )
    supply = f"fetch {wanted} elsewhere and pass it with --weights FILE."
    if offline:
        raise CnnvizError(
            f"The weights of {entry.name} are not on disk, and --offline forbids a download. "
            f"Run once without --offline, or {supply}"
        )
    notify(f"Downloading the weights of {entry.name} (once).")
    try:
        return _download_with_keras(entry) if entry.application else hub.download_weights(entry)
    except Exception as error:  # Keras raises a bare Exception
        raise CnnvizError(
            f"Could not download the weights of {entry.name}: {brief(error)}. "
            f"Check the connection, or {supply}"
        ) from error


def _download_with_keras(entry: CatalogueEntry) -> Path:
    """Download under a lock: Keras writes in place, and does not check every file it finds."""
    from filelock import FileLock

    from cnnviz_cli.runtime.keras.applications import download_weights

    path = keras_weights_path(entry)
    with FileLock(path.with_name(f".{path.name}.lock")):  # another shard may be fetching it
        if whole := weights_on_disk(entry):
            return whole
        path.unlink(missing_ok=True)
        return download_weights(entry)


BACKENDS = {
    ".onnx": "onnx.backend:OnnxBackend",
    **dict.fromkeys((".tflite", ".lite"), "tflite.backend:TfliteBackend"),
}


def exported_backend(source: Source) -> type[Backend] | None:
    """Returns the backend for an ONNX or .tflite file, or None for any other model."""
    if source.entry or not source.path or not source.path.is_file():
        return None
    name = BACKENDS.get(source.path.suffix.lower())
    if name and (source.code or source.inputs):
        raise CnnvizError(
            f"--code and --input are for Keras models. Leave them out for {source.name}."
        )
    return resolve_name(f"cnnviz_cli.runtime.{name}") if name else None


CHECKPOINT_SUFFIXES = (".pth", ".pt", ".ckpt", ".bin", ".safetensors", ".pth.tar", ".pt.tar")
NOT_CHECKPOINTS = (".keras", ".h5", ".hdf5", ".onnx", ".tflite")


def torch_model(
    options: ModelOptions, transform: "Transform | None", notify: Callable[[str], None]
) -> tuple[Source, type[TorchBackend]] | None:
    """The model's source and the backend that runs it, or None if it is not PyTorch's."""
    model, size = options.model, Size.typed(options.input_size) if options.input_size else None
    is_module = "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)
    is_file = is_checkpoint(model, options.arch)
    # Neither states its training size, so take the size that `--transform` gives.
    if (is_module or is_file) and not (size or options.crop) and transform and transform.fixed_size:
        size = Size(*transform.fixed_size)
    if is_file:
        return _checkpoint(options, size), CheckpointBackend
    if options.arch:
        if isinstance(model, str) and Path(model).suffix and not os.path.lexists(model):
            raise CnnvizError(f"Model file {model} does not exist, and --arch needs a checkpoint.")
        name = model if isinstance(model, str) else type(model).__name__
        raise CnnvizError(
            f"--arch is for a PyTorch checkpoint, and {name} is not one. "
            "Give the checkpoint with --model FILE."
        )
    if is_module:
        from cnnviz_cli.runtime.torch.live import LiveTorchBackend

        _refuse_extras(options, name := type(model).__name__)
        return Source(name, None, None, size, live=model), LiveTorchBackend
    if not isinstance(model, str) or not model or find_entry(model):
        return None
    if options.weights and is_architecture(model):
        return None
    path = Path(model).expanduser()
    if path.name in (*WEIGHTS, CONFIG) and path.is_file():
        model, path = os.path.dirname(model) or ".", path.parent
    repository = None if path.exists() else hub_name(model)
    if not repository and not is_hub_folder(path):
        return None
    _refuse_extras(options, model)
    require_extra("torch", *TorchBackend.libraries)
    if repository:
        folder = snapshot(repository, options.offline, notify)
        return Source(repository, None, folder, size, from_hub=True), TorchBackend
    return Source(model, None, path, size), TorchBackend


def is_checkpoint(model: object, arch: str | None) -> bool:
    """Whether this is a file of PyTorch weights that is not opened as part of a hub folder."""
    if not isinstance(model, str) or not os.path.isfile(path := Path(model).expanduser()):
        return False
    if arch:
        return path.suffix.lower() not in NOT_CHECKPOINTS
    in_hub_folder = path.name in WEIGHTS and path.with_name(CONFIG).is_file()
    return path.name.lower().endswith(CHECKPOINT_SUFFIXES) and not in_hub_folder


def _checkpoint(options: ModelOptions, size: Size | None) -> Source:
    name, arch = options.model, options.arch
    if options.input or (options.code and (arch or len(options.code) > 1)):
        raise CnnvizError(
            f"{name} is a PyTorch checkpoint, which takes no --input. Its code is one file: that "
            "of --arch FILE.py:NAME or, for a pickled module, of --code."
        )
    require_extra("torch", "torch", "torchvision", "timm")
    code: tuple[Code, ...] = tuple(map(find_code, options.code))
    if arch and not is_library_arch(arch):
        if ":" not in arch and not arch.endswith(".py"):
            raise CnnvizError(
                f"--arch {arch} does not say whose network it is. "
                f"Give torchvision/{arch}, timm/{arch} or FILE.py:NAME."
            )
        code = (find_named("--arch", arch),)
        arch = f"{Path(code[0].target).name}:{code[0].builder}"  # records hold no path
    path = Path(name).expanduser()
    return Source(
        name,
        None,
        path,
        size,
        options.trust_model,
        code=code,
        arch=arch,
        weight_set=options.weights,
    )


def _refuse_extras(options: ModelOptions, name: str) -> None:
    if options.weights:
        raise CnnvizError(f"--weights is for named models; {name} holds its own weights.")
    if options.code or options.input:
        raise CnnvizError(f"--code and --input are for your own model; {name} needs neither.")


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
    size = Size.typed(options.input_size) if options.input_size else None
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
