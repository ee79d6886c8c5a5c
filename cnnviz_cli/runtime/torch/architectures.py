"""The networks that `--arch` names, built to suit a checkpoint's classes and channels."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from cnnviz_cli.models.questions import MissingOptionsError, question
from cnnviz_cli.runtime.torch.weight_sets import Tensors, plain_name
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError, did_you_mean
from cnnviz_cli.support.extras import require_safe

WITH_AUXILIARY_HEADS = ("googlenet", "inception_v3")
# torchvision sets the epsilon of their frozen BatchNorm to 0 when it loads the weights COCO_V1.
WITHOUT_EPSILON = re.compile(r"(fasterrcnn|maskrcnn|keypointrcnn|retinanet)_resnet50_fpn")
NO_WEIGHTS = "none"  # the tag of a torchvision network that was built with weights=None
CLASS_COUNT = re.compile(r"(num|n|nb|number_of)_?class(es)?|num_labels|classes")
UNUSUAL_COUNT = 1009  # of classes, by which the layers that depend on it are told


def names_in(library: str) -> list[str]:
    """The classifiers of timm, or the classifiers, detectors and segmenters of torchvision."""
    if library == "timm":
        import timm

        return list(timm.list_models())
    from torchvision import models

    kinds = (models, models.detection, models.segmentation)
    return [name for kind in kinds for name in models.list_models(kind)]


def is_detector(name: str) -> bool:
    """Whether torchvision's network of this name is a detector."""
    from torchvision import models

    return name in models.list_models(models.detection)


def is_segmenter(name: str) -> bool:
    """Whether torchvision's network of this name is a segmenter."""
    from torchvision import models

    return name in models.list_models(models.segmentation)


def parts_of(arch: str) -> tuple[str, str, str]:
    """The library, name and tag. A tag, as in resnet50.a1_in1k, names the published weights."""
    library, _, tagged = arch.partition("/")
    name, _, tag = tagged.partition(".")
    return library, name, tag


def published_weights(arch: str) -> Any:
    """The weights of torchvision that the tag names or, without one, the network's first."""
    from torchvision.models import get_model_weights

    _, name, tag = parts_of(arch)
    known = get_model_weights(name).__members__
    if tag.upper() not in (*known, "", NO_WEIGHTS.upper()):
        raise CnnvizError(
            f"torchvision's {name} has no weights '{tag}'. Give {', '.join(known)} or {NO_WEIGHTS}."
        )
    return known.get(tag.upper()) or next(iter(known.values()))


def unfilled_network(arch: str) -> Any:
    """A network such as `torchvision/resnet18`, as shapes to compare with a checkpoint's."""
    library, name, _ = parts_of(arch)
    if name not in (known := names_in(library)):
        raise CnnvizError(f"{library} has no network '{name}'.{did_you_mean(name, known)}")
    if library == "timm":
        require_safe("timm")
    else:
        arch = f"{library}/{name}"
    return default_network(arch, num_classes=UNUSUAL_COUNT)  # some have no head unless asked


def library_network(arch: str, default: Any, tensors: Tensors, size: Size | None) -> Any:
    """That network with random weights of the tensors' shapes. `default` is the unfilled one."""
    library, name, _ = parts_of(arch)
    classes = _class_count(default, tensors, UNUSUAL_COUNT)
    if library == "timm":
        return _timm(arch.partition("/")[2], default, tensors, classes, size)
    if is_detector(name):
        return _detector(arch, default, tensors, classes)
    return _torchvision(arch, tensors, classes, size)


def require_tag(model: str, arch: str, default: Any, tensors: Tensors) -> None:
    """Asks which weights training began with, where torchvision builds another network for them."""
    library, name, tag = parts_of(arch)
    if tag or library != "torchvision":
        return
    if name in WITH_AUXILIARY_HEADS and not _grey_stem(default, tensors):
        change = "turns transform_input on"
    elif WITHOUT_EPSILON.fullmatch(name) and _is_frozen(tensors):
        change = "sets BatchNorm's epsilon to 0"
    else:
        return
    tagged = f"{arch}.{'IMAGENET1K_V1' if name in WITH_AUXILIARY_HEADS else 'COCO_V1'}"
    hint = (
        f"loading the published weights {change}, which a file does not show. Give\n"
        f"#   {tagged} if training began with those, or\n"
        f"#   {arch}.{NO_WEIGHTS} if it was built with weights=None."
    )
    raise MissingOptionsError(model, question("arch", hint), {"arch": tagged})


def as_python(arch: str, tensors: Tensors) -> str:
    """The expression that builds a library's classifier."""
    library, name, _ = parts_of(arch)
    if library == "timm":
        return f'timm.create_model("{name}")'
    options = (f"{key}={value}" for key, value in _inception_options(arch, tensors).items())
    return f"torchvision.models.{name}({', '.join(options)})"


def own_network(build: Any, match: Callable[[Any], Tensors]) -> Any:
    """What the user's function or class builds. It is given the class count if it takes one.

    `match` gives the checkpoint's tensors for a network.
    """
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
    if is_detector(name) or is_segmenter(name):
        options["weights_backbone"] = None  # or it would download some
    full_tail = options.pop("full_tail", False)
    module = models.get_model(name, **options)
    if full_tail:
        _widen_tail(module, options["num_classes"])
    return module


def _widen_tail(module: Any, classes: int) -> None:
    """Makes an SSDlite as torchvision does only when it downloads the backbone's weights."""
    from torchvision.models import mobilenet_v3_large
    from torchvision.models.detection import _utils, ssdlite

    norm = partial(nn.BatchNorm2d, eps=0.001, momentum=0.03)
    module.backbone = ssdlite._mobilenet_extractor(mobilenet_v3_large(norm_layer=norm), 6, norm)
    channels = _utils.retrieve_out_channels(module.backbone, module.transform.fixed_size)
    anchors = module.anchor_generator.num_anchors_per_location()
    module.head = ssdlite.SSDLiteHead(channels, anchors, classes, norm)


def _timm(name: str, default: Any, tensors: Tensors, classes: int, size: Size | None) -> Any:
    options: dict[str, Any] = {"num_classes": 0 if classes == UNUSUAL_COUNT else classes}
    if _grey_stem(default, tensors):
        options["in_chans"] = 1
    if size and default.pretrained_cfg.get("fixed_input_size"):
        options["img_size"] = size.width if size.width == size.height else (size.height, size.width)
    return _built("timm", name, **options)


def _detector(arch: str, default: Any, tensors: Tensors, classes: int) -> Any:
    from torchvision.ops import FrozenBatchNorm2d

    _, name, tag = parts_of(arch)
    own = default.state_dict()
    full_tail = name.startswith("ssdlite") and any(
        key.startswith("backbone.") and key in own and own[key].shape != tensor.shape
        for key, tensor in tensors.items()
    )
    module = _built("torchvision", name, num_classes=classes, full_tail=full_tail)
    is_coco = published_weights(arch).name == "COCO_V1" and tag.lower() not in ("", NO_WEIGHTS)
    if is_coco and WITHOUT_EPSILON.fullmatch(name):
        for key, layer in list(module.named_modules()):
            if isinstance(layer, nn.BatchNorm2d):
                module.set_submodule(key, FrozenBatchNorm2d(layer.num_features, eps=0))
    return module


def _is_frozen(tensors: Tensors) -> bool:
    """Whether its BatchNorm was frozen, which torchvision does for any published weights."""
    return not any(name.endswith("num_batches_tracked") for name in tensors)


def _inception_options(arch: str, tensors: Tensors) -> dict[str, Any]:
    _, name, tag = parts_of(arch)
    if name not in WITH_AUXILIARY_HEADS:
        return {}
    return {
        "aux_logits": any(key.lower().startswith("aux") for key in tensors),
        "transform_input": tag.lower() not in ("", NO_WEIGHTS),
    }


def _torchvision(arch: str, tensors: Tensors, classes: int, size: Size | None) -> Any:
    """People replace these networks' first and last layers by hand, and so does this."""
    name, options = parts_of(arch)[1], _inception_options(arch, tensors)
    published = published_weights(arch)
    if name.startswith("vit_"):
        options["image_size"] = size.width if size else published.meta["min_size"][0]
    if is_segmenter(name):
        options["num_classes"] = classes
    module = _built("torchvision", name, **options)
    if stem := _grey_stem(module, tensors):
        stem.weight, stem.in_channels = nn.Parameter(stem.weight[:, :1].clone()), 1
    for key, layer in module.named_modules():
        saved = tensors.get(f"{key}.weight")
        if isinstance(layer, nn.Linear | nn.Conv2d) and saved is not None and saved.ndim:
            shape = layer.weight.shape
            if shape[0] == 1000 and shape[1:] == saved.shape[1:]:
                layer.weight = nn.Parameter(torch.empty(saved.shape))
                has_bias = f"{key}.bias" in tensors
                layer.bias = nn.Parameter(torch.empty(len(saved))) if has_bias else None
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
