"""The networks that `--arch` names, built to suit a checkpoint's classes and channels."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from cnnviz_cli.runtime.torch.weight_sets import plain_name
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError, did_you_mean

Tensors = Mapping[str, Tensor]
# Given a network as it is built by default, gives the checkpoint's tensors for it.
Match = Callable[[Any], Tensors]

WITH_AUXILIARY_HEADS = ("googlenet", "inception_v3")
CLASS_COUNT = re.compile(r"(num|n|nb|number_of)_?class(es)?|num_labels|classes")
UNUSUAL_COUNT = 1009  # of classes, by which the layers that depend on it are told


def names_in(library: str) -> list[str]:
    """The classifiers of timm, or the classifiers and detectors of torchvision."""
    if library == "timm":
        import timm

        return list(timm.list_models())
    from torchvision import models

    return [*models.list_models(models), *models.list_models(models.detection)]


def is_detector(name: str) -> bool:
    """Whether torchvision's network of this name is a detector."""
    from torchvision import models

    return name in models.list_models(models.detection)


def library_network(arch: str, match: Match, size: Size | None) -> Any:
    """A network such as `torchvision/resnet18`, with random weights of the checkpoint's shapes."""
    library, _, name = arch.partition("/")
    known = names_in(library)
    # A tag, as in resnet50.a1_in1k, picks the size and scaling of one of timm's models.
    if (name.partition(".")[0] if library == "timm" else name) not in known:
        raise CnnvizError(f"{library} has no network '{name}'.{did_you_mean(name, known)}")
    return _timm(name, match, size) if library == "timm" else _torchvision(name, match, size)


def own_network(build: Any, match: Match) -> Any:
    """What the user's function or class builds. It is given the class count if it takes one."""
    if isinstance(build, nn.Module):
        return build
    count = next(filter(CLASS_COUNT.fullmatch, inspect.signature(build).parameters), None)
    module = build(**{count: UNUSUAL_COUNT}) if count else build()
    if not isinstance(module, nn.Module):
        raise CnnvizError(f"--arch returned {type(module).__name__}, not a torch.nn.Module.")
    if count:
        classes = _class_count(module, match(module), UNUSUAL_COUNT)
        return module if classes == UNUSUAL_COUNT else build(**{count: classes})
    return module


def default_network(arch: str, **options: Any) -> Any:
    """A library's network with shapes and no numbers, which takes little time and no memory."""
    library, _, name = arch.partition("/")
    try:
        with torch.device("meta"):
            return _built(library, name, **options)
    except (NotImplementedError, RuntimeError):  # a few compute with tensors as they are built
        return _built(library, name, **options)


def _built(library: str, name: str, **options: Any) -> Any:
    if library == "timm":
        import timm

        return timm.create_model(name, **options)
    from torchvision import models

    if name in WITH_AUXILIARY_HEADS:
        options["init_weights"] = False
    if is_detector(name):
        options["weights_backbone"] = None  # or it would download some
    return models.get_model(name, **options)


def _timm(name: str, match: Match, size: Size | None) -> Any:
    # Some have no head by default, so it is asked for one.
    default = default_network(f"timm/{name}", num_classes=UNUSUAL_COUNT)
    tensors = match(default)
    classes = _class_count(default, tensors, UNUSUAL_COUNT)
    options: dict[str, Any] = {"num_classes": 0 if classes == UNUSUAL_COUNT else classes}
    if _grey_stem(default, tensors):
        options["in_chans"] = 1
    if size and default.pretrained_cfg.get("fixed_input_size"):
        options["img_size"] = size.width if size.width == size.height else (size.height, size.width)
    return _built("timm", name, **options)


def _torchvision(name: str, match: Match, size: Size | None) -> Any:
    """People replace these networks' first and last layers by hand, and so does this."""
    if is_detector(name):
        default = default_network(f"torchvision/{name}", num_classes=UNUSUAL_COUNT)
        classes = _class_count(default, match(default), UNUSUAL_COUNT)
        return _built("torchvision", name, num_classes=classes)
    options: dict[str, Any] = {}
    if size and name.startswith("vit_"):
        options["image_size"] = size.width
    if name in WITH_AUXILIARY_HEADS:
        tensors = match(default_network(f"torchvision/{name}"))
        options["aux_logits"] = any(key.lower().startswith("aux") for key in tensors)
    module = _built("torchvision", name, **options)
    tensors = match(module)
    if stem := _grey_stem(module, tensors):
        stem.weight, stem.in_channels = nn.Parameter(stem.weight[:, :1].clone()), 1
    for key, layer in module.named_modules():
        saved = tensors.get(f"{key}.weight")
        if isinstance(layer, nn.Linear | nn.Conv2d) and saved is not None and saved.ndim:
            shape = layer.weight.shape
            if shape[0] == 1000 and shape[1:] == saved.shape[1:]:
                layer.weight = nn.Parameter(torch.empty(saved.shape))
                layer.bias = nn.Parameter(torch.empty(len(saved)))
    return module


def _class_count(module: Any, tensors: Tensors, built_with: int) -> int:
    """Reads the class count from the last tensor that has a row, or several, for each class."""
    for name, own in reversed(module.state_dict().items()):
        saved = tensors.get(plain_name(name))
        if saved is None or not saved.ndim or torch.nn.parameter.is_lazy(own):
            continue
        if own.ndim and len(own) and len(own) % built_with == 0:
            return len(saved) // (len(own) // built_with)
    return built_with


def _grey_stem(module: Any, tensors: Tensors) -> Any:
    """The first convolution, if it takes three channels and was saved with one."""
    for name, layer in module.named_modules():
        if isinstance(layer, nn.Conv2d):
            saved = tensors.get(f"{name}.weight")
            is_grey = saved is not None and saved.shape[1:2] == (1,)
            return layer if is_grey and layer.in_channels == 3 else None
    return None
