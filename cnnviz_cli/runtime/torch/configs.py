"""What a model of timm or transformers says of itself: its size, scaling, labels and head."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cnnviz_cli.models import hub_folders
from cnnviz_cli.models.description import ModelConfig
from cnnviz_cli.models.heads import HeadKind, kind_of
from cnnviz_cli.models.labels import imagenet_labels
from cnnviz_cli.models.source import Source
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.choices import Resampling
from cnnviz_cli.support.errors import CnnvizError, brief

FILTERS: dict[str, Resampling] = {
    "bilinear": "antialiased",
    "nearest": "nearest",
    "lanczos": "lanczos",
}


@dataclass(frozen=True)
class Config:
    size: Size | None = None
    channels: int | None = None
    kind: HeadKind | None = None
    model_config: ModelConfig = ModelConfig(resampling="antialiased")  # noqa: RUF009 - as torchvision resizes


def read_config(module: Any, source: Source) -> Config:
    saved = {}
    if source.path:
        saved = hub_folders.read_config(source.path / hub_folders.CONFIG, source.name)
    try:
        if hasattr(module, "pretrained_cfg"):
            config = _timm(module, saved.get("problem_type"), live=not saved)
        elif hasattr(module, "config") and hasattr(module, "main_input_name"):
            config = _transformers(module, source.path)
        else:
            config = Config()
    except Exception as error:  # the libraries raise every kind
        raise CnnvizError(f"Cannot use the config of {source.name}: {brief(error)}.") from error
    return replace(config, size=source.input_size or config.size)


def _timm(module: Any, problem: str | None, live: bool) -> Config:
    config, count = module.pretrained_cfg, module.num_classes
    channels, height, width = config["input_size"]
    # A live model keeps the config that it began with, whatever was changed in it.
    patches = getattr(module, "patch_embed", None)
    if live and config.get("fixed_input_size") and getattr(patches, "img_size", None):
        height, width = module.patch_embed.img_size
    channels = getattr(module, "in_chans", None) or channels
    mean, std = (tuple(255 * float(x) for x in config[key]) for key in ("mean", "std"))
    model_config = ModelConfig(resampling=FILTERS.get(config.get("interpolation"), "bicubic"))
    if len(mean) in (1, channels) and len(std) == len(mean):
        model_config = replace(model_config, mean=mean, std=std)
    if not live or count == config.get("num_classes"):
        model_config = replace(model_config, labels=_timm_labels(config, count))
    return Config(Size(width, height), channels, _kind(count, problem), model_config)


def _timm_labels(config: dict[str, Any], count: int) -> tuple[str, ...]:
    from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset

    if names := config.get("label_names"):
        described = config.get("label_descriptions") or {}
        return tuple(str(described.get(name, name)) for name in names)
    if count == 1000:
        return imagenet_labels().names
    if subset := infer_imagenet_subset({"num_classes": count}):
        describe = ImageNetInfo(subset).index_to_description
        return tuple(describe(index).partition(",")[0] for index in range(count))
    return ()


def _transformers(module: Any, folder: Path | None) -> Config:
    saved = module.config
    count = saved.num_labels if "ForImageClassification" in type(module).__name__ else 0
    # Its loss for one unit is the squared error, unless told otherwise.
    kind = _kind(count, saved.problem_type or ("regression" if count == 1 else None))
    labels = tuple(str(saved.id2label[index]) for index in range(count))
    side, size = getattr(saved, "image_size", None), None
    if side:
        size = Size(*map(int, np.broadcast_to(side, 2)[::-1]))
    config = Config(
        size, getattr(saved, "num_channels", 3), kind, ModelConfig(labels, "antialiased")
    )
    has_processor = folder and (folder / hub_folders.PROCESSOR).is_file()
    return _with_processor(config, folder) if folder and has_processor else config


def _with_processor(config: Config, folder: Path) -> Config:
    """Measured on plain colours: each class of processor has its own defaults and extra steps."""
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(
        folder, trust_remote_code=False, local_files_only=True
    )
    mode = "L" if config.channels == 1 else "RGB"
    pictures = [Image.new(mode, config.size or (224, 224), c) for c in ("black", "white", "red")]
    inputs = np.asarray(processor(pictures, return_tensors="pt")["pixel_values"], np.float64)
    _, channels, height, width = inputs.shape
    black, white, red = inputs[:, :, height // 2, width // 2]
    std = 255 / (white - black)
    bgr = channels == 3 and bool(red[0] == black[0])
    mean, std = (x[:: -1 if bgr else 1].round(3).tolist() for x in (-black * std, std))
    model_config = replace(config.model_config, mean=tuple(mean), std=tuple(std), bgr=bgr)
    with suppress(AttributeError, ValueError):
        name = Image.Resampling(processor.resample).name.lower()
        model_config = replace(model_config, resampling=FILTERS.get(name, "bicubic"))
    return replace(config, size=Size(width, height), model_config=model_config)


def _kind(count: int, problem: str | None) -> HeadKind:
    if not count:
        return "features"
    if problem == "regression":
        return "regression"
    return kind_of(count, exclusive=problem != "multi_label_classification")
