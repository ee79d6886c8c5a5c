"""Building a hub folder's network and processor with the library that saved them.

Both are built from values that cnnviz has read itself. Given the folder, the libraries would follow
its configs to other files, to the network and to remote code.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from cnnviz_cli.models import hub
from cnnviz_cli.models.hub import without_telemetry
from cnnviz_cli.models.source import Source
from cnnviz_cli.runtime.torch.towers import ImageTower
from cnnviz_cli.runtime.torch.weights import read_weights
from cnnviz_cli.support.errors import CnnvizError, brief
from cnnviz_cli.support.extras import require_safe

LARGEST_SIDE = 8192
# Their older configs give only a name of timm's, and transformers fills in the rest.
TIMM_BY_DEFAULT = ("detr", "conditional_detr", "dab-detr", "deformable_detr", "table-transformer")


def load(source: Source) -> Any:
    """The network of a hub folder that takes the picture, with its weights."""
    module = load_whole(source)
    return ImageTower(module) if type(module).__name__ in hub.TWO_TOWERS else module


def load_whole(source: Source) -> Any:
    """All of a hub folder's network, with any tower for text."""
    assert source.path
    config_path, *files = hub.files_in(source.path, source.name)
    config = hub.read_config(config_path, source.name)
    library = "timm" if hub.is_timm(config) else "transformers"
    require_safe(library)
    weights: dict[str, Any] = {}
    for file in files:
        if file.suffix != ".json":
            weights |= read_weights(file)
    try:
        with without_telemetry():
            if library == "timm":
                return _timm(config, source.path, weights)
            return _transformers(config, weights)
    except Exception as error:  # they raise every kind
        cause = brief(ValueError(" ".join(str(error).split())))  # PyTorch's is on a second line
        raise CnnvizError(f"{library} cannot load {source.name}: {cause}.") from error


def load_processor(source: Source) -> Any:
    """The image processor of a transformers folder, or None if none was saved."""
    import transformers
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

    assert source.path
    saved = hub.processor_config(source.path, source.name)
    if saved is None:
        return None
    config = hub.read_config(source.path / hub.CONFIG, source.name)
    usual = {kind: own.get("torchvision") for kind, own in IMAGE_PROCESSOR_MAPPING_NAMES.items()}
    name = saved.get("image_processor_type") or saved.get("feature_extractor_type")
    name = str(name or usual.get(config["model_type"]))
    name = name.replace("FeatureExtractor", "ImageProcessor")
    name = name.removesuffix("Fast").removesuffix("Pil")
    # Some processors of other models read files or the network as they start.
    kinds = [kind for kind, own in usual.items() if own == name]
    if not any(_is_self_contained(kind) or kind in _detectors() for kind in kinds):
        raise CnnvizError(
            f"{source.name} names the processor {name}, which is not a plain image model's and may "
            f"read other files. Remove its {hub.PROCESSORS[-1]}, and give --preprocess."
        )
    if max(_sides(saved.get("size")) + _sides(saved.get("crop_size")), default=0) > LARGEST_SIDE:
        raise ValueError(f"its processor makes pictures of more than {LARGEST_SIDE} pixels a side")
    return getattr(transformers, name).from_dict(saved)


def _sides(size: Any) -> list[float]:
    """The numbers in a processor's size, which may be a number, a list or a dict."""
    values = size.values() if isinstance(size, dict) else size if isinstance(size, list) else [size]
    return [value for value in values if isinstance(value, int | float)]


def _image_models() -> set[str]:
    """The model types that take a picture and nothing else."""
    from transformers.models.auto import modeling_auto as auto

    classifiers = auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    backbones = {*auto.MODEL_FOR_IMAGE_MAPPING_NAMES, *auto.MODEL_FOR_BACKBONE_MAPPING_NAMES}
    return {*classifiers, *backbones, "clip_vision_model", "siglip_vision_model"}


def _detectors() -> dict[str, str]:
    """The detectors' classes by model type, less those that find text and give no boxes."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES

    names = MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES
    return {kind: name for kind, name in names.items() if not kind.startswith("pp_")}


def _with_plain_backbone(saved: dict[str, Any]) -> dict[str, Any]:
    """Returns a detector's config, checked so that building its backbone downloads nothing."""
    import timm

    require_safe("timm")
    config, name = saved.get("backbone_config"), saved.get("backbone")
    if name is not None and config is None and saved.get("use_timm_backbone", True):
        if extra := saved.get("backbone_kwargs"):  # with these, the name would be sought on the hub
            config = {**extra, "model_type": "timm_backbone", "backbone": name}
        elif saved["model_type"] not in TIMM_BY_DEFAULT:
            config = {"model_type": "timm_backbone", "backbone": name}
    elif name is not None and config is None:
        raise ValueError(f"its backbone '{name}' would be read from elsewhere")
    if config is not None:
        is_timm = config.get("model_type") == "timm_backbone"
        name = config.get("backbone") if is_timm else None
        if not is_timm and not _is_self_contained(str(config.get("model_type"))):
            raise ValueError("its backbone is not a plain image model")
        saved = {**saved, "backbone_config": config, "backbone": None, "backbone_kwargs": None}
    if name is not None and (not timm.is_model(name) or not re.fullmatch(r"[\w.]+", name)):
        raise ValueError(f"its backbone '{name}' is not one of timm's own")
    return saved


def _is_self_contained(model_type: str) -> bool:
    """Whether this is an image model whose config cannot name another model as a part of it."""
    import transformers

    if model_type not in _image_models() or model_type.startswith("timm_"):
        return False
    return (
        transformers.AutoConfig not in transformers.CONFIG_MAPPING[model_type].sub_configs.values()
    )


def _timm(saved: dict[str, Any], folder: Path, weights: dict[str, Any]) -> Any:
    import timm

    only = {"source": None, "state_dict": weights, "custom_load": False}
    module = timm.create_model(f"local-dir:{folder}", True, pretrained_cfg_overlay=only)
    count = saved.get("num_classes", module.pretrained_cfg["num_classes"])
    if module.num_classes != count:  # it has put a random head in the place of the saved one
        raise ValueError(f"its config has both {count} and {module.num_classes} classes")
    module.pretrained_cfg.pop("state_dict", None)  # or the weights would be in memory twice
    return module


def _transformers(saved: dict[str, Any], weights: dict[str, Any]) -> Any:
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

    model_type = str(saved["model_type"])
    if saved.get("quantization_config"):
        raise ValueError("its weights are quantised")
    if model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(f"it knows no model type '{model_type}'")
    if model_type in _detectors():
        saved = _with_plain_backbone(saved)
    elif not _is_self_contained(model_type):
        raise ValueError(
            f"'{model_type}' is not a plain image model, and its config may name a backbone or "
            "other part to be read from elsewhere"
        )
    name = hub.architecture(saved)
    usual = {**MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES, **_detectors()}
    kind = getattr(transformers, name or usual[model_type])
    config_kind = transformers.CONFIG_MAPPING[model_type]
    parts = (config_kind, *config_kind.sub_configs.values())
    if getattr(kind, "config_class", None) not in parts:
        raise ValueError(f"{kind.__name__} is not a model of the type '{model_type}'")
    with _quietly():
        module, found = kind.from_pretrained(
            None,
            config=config_kind.from_dict(saved),
            state_dict=weights,
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            use_kernels=False,  # which are code from the hub
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    # It would fill these with random numbers.
    wrong = [*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])]
    if lacking := sorted(key for key in wrong if not key.startswith("pooler.")):
        raise ValueError(f"its weights do not fit its config, at {lacking[0]}")
    if wrong:  # a backbone that was saved without its pooler, whose embedding is its class token
        module.pooler = _ClassToken()
    return module


class _ClassToken(torch.nn.Module):  # type: ignore[misc]
    def forward(self, tokens: Any) -> Any:
        return tokens[:, 0]


@contextmanager
def _quietly() -> Iterator[None]:
    """Hides the progress bar and the report on the weights, which cnnviz checks itself."""
    from transformers import logging

    def silent(factory: Any, args: Any, kwargs: Any) -> Any:
        return factory(*args, **kwargs | {"disable": True})

    before, verbosity = logging.set_tqdm_hook(silent), logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_tqdm_hook(before)
        logging.set_verbosity(verbosity)
