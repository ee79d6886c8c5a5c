"""What a model of timm or transformers says of itself: its size, scaling, crop, labels and head."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cnnviz_cli.images.framing import Framing, Rule
from cnnviz_cli.images.resizing import PILLOW_FILTERS
from cnnviz_cli.models import hub_folders
from cnnviz_cli.models.description import Description, ModelConfig
from cnnviz_cli.models.heads import Head, HeadKind, kind_of
from cnnviz_cli.models.labels import imagenet_labels
from cnnviz_cli.models.source import Source
from cnnviz_cli.runtime.torch import detectors, processors
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.choices import Resampling
from cnnviz_cli.support.errors import CnnvizError, brief
from cnnviz_cli.support.text import counted

TIMM_CROP = 0.875  # where a config gives none


@dataclass(frozen=True)
class Config:
    """What is known of a model before it is run. Any of it may be missing."""

    size: Size | None = None
    channels: int | None = None
    classes: int | None = None  # 0 for a backbone
    problem: str | None = None  # the `problem_type` of transformers
    features: int | None = None  # how many numbers a backbone puts out
    # Without a config, pictures are resized as torchvision resizes them.
    model_config: ModelConfig = field(default_factory=lambda: ModelConfig(resampling="antialiased"))
    size_origin: str | None = None  # the attribute of a timm model, where that may be out of date
    problems: Collection[str] = ()  # each `problem` that fits what a checkpoint shows

    @property
    def kind(self) -> HeadKind | None:
        """What the model's bare scores are."""
        if self.classes is None:
            return None
        if self.classes == 0:
            return "features"
        if self.problem == "regression":
            return "regression"
        return kind_of(self.classes, exclusive=self.problem != "multi_label_classification")


def read_config(module: Any, source: Source) -> Config:
    """The config of a live module, or of one that was loaded from `source`."""
    try:
        if hasattr(module, "pretrained_cfg"):
            config = _timm(module, source)
        elif hasattr(module, "config") and hasattr(module, "main_input_name"):
            config = _transformers(module, source)
        elif detectors.candidates_of(module):
            config = _torchvision_detector(module, source)
        else:
            config = Config()
    except CnnvizError:
        raise
    except Exception as error:  # the libraries raise every kind
        raise CnnvizError(f"Cannot use the config of {source.name}: {brief(error)}.") from error
    return replace(config, size=source.input_size or config.size)


def corrected(description: Description, config: Config, source: Source) -> Description:
    """The description without what the model's output proves wrong in its config.

    Replacing a model's last layer leaves its config as it was, labels and all.
    """
    model_config, heads = description.config, description.heads
    counts = [head.units for head in heads if not head.grid]
    expected = config.classes or config.features
    is_stale = bool(expected and counts) and expected not in counts
    if is_stale:
        heads = tuple(
            replace(head, kind=replace(config, classes=head.units).kind or head.kind)
            if head.final_activation == "bare" and not head.grid
            else head
            for head in heads
        )
        notice = (
            f"The config of {source.short_name} is for {counted(expected or 0, 'output')} and the "
            f"model has {counts[0]}, so its labels are not used. If the numbers are not "
            "class scores, say what they are with --output."
        )
        model_config = replace(
            model_config, labels=(), framing=None, notices=(*model_config.notices, notice)
        )
    if config.problems and len(heads) == 1 and _has_bare_scores(head := heads[0]):
        kinds = {replace(config, classes=head.units, problem=x).kind for x in config.problems}
        if len(kinds) > 1:
            doubt = "its loss or its head fits more than one reading of its scores"
            model_config = replace(model_config, output_doubt=doubt)
        else:
            heads = (replace(head, kind=kinds.pop() or head.kind, trained_as_classifier=True),)
    stem = description.stem
    if "scaling" in model_config.stated and not np.allclose([stem.gain, stem.offset], [1, 0]):
        model_config = replace(model_config, mean=(), std=())  # the network may apply them itself
    if config.size_origin and not (source.input_size or source.arch):
        notice = (
            f"The input size is {config.size}, from the {config.size_origin} of "
            f"{source.short_name}. If it was fine-tuned at another, give that with --input-size."
        )
        model_config = replace(model_config, notices=(*model_config.notices, notice))
    return replace(description, heads=heads, config=model_config)


def _has_bare_scores(head: Head) -> bool:
    return head.final_activation == "bare" and bool(head.kind != "features" or head.grid)


def _has_folder(source: Source) -> bool:
    return source.path is not None and source.path.is_dir()


def _size_origin(module: Any) -> str:
    """A live model keeps the config that it began with, even when built for another size."""
    patches = getattr(module, "patch_embed", None)
    is_fixed = module.pretrained_cfg.get("fixed_input_size") and getattr(patches, "img_size", None)
    return "patch_embed" if is_fixed else "pretrained_cfg"


def _timm(module: Any, source: Source) -> Config:
    stated, count = module.pretrained_cfg, module.num_classes
    channels, height, width = stated["input_size"]
    saved = {}
    if _has_folder(source):
        assert source.path
        saved = hub_folders.read_config(source.path / hub_folders.CONFIG, source.name)
    elif _size_origin(module) == "patch_embed":
        height, width = module.patch_embed.img_size
    size = source.input_size or Size(width, height)
    channels = getattr(module, "in_chans", None) or channels
    resampling = PILLOW_FILTERS.get(stated.get("interpolation"), "bicubic")
    model_config = ModelConfig(resampling=resampling)
    mean, std = (tuple(255 * float(x) for x in stated[key]) for key in ("mean", "std"))
    if len(mean) in (1, channels) and len(std) == len(mean):
        model_config = replace(model_config, mean=mean, std=std)
    # A checkpoint, or a live model with other classes or another size, was trained anew, and on
    # crops that are not known.
    if saved or count == stated.get("num_classes"):
        model_config = replace(model_config, labels=_timm_labels(stated, count))
        is_as_published = source.live is not None and size == Size(*stated["input_size"][:0:-1])
        if saved or is_as_published:
            framing = _timm_framing(stated, size, channels, resampling)
            model_config = replace(model_config, framing=framing)
    features = getattr(module, "head_hidden_size", None) or getattr(module, "num_features", None)
    origin = None if saved else _size_origin(module)
    return Config(size, channels, count, saved.get("problem_type"), features, model_config, origin)


def _timm_framing(
    stated: dict[str, Any], size: Size, channels: int, resampling: Resampling
) -> Framing:
    """As `timm.data.create_transform` frames a picture for evaluation."""
    share = stated.get("crop_pct") or TIMM_CROP
    larger = Size(*(math.floor(side / share) for side in size))
    if stated.get("crop_mode") == "border":
        fill = tuple(round(255 * value) for value in stated["mean"])[:channels]
        return Framing("contain", larger, resampling, fill=fill)
    rule: Rule = "shortest" if larger.width == larger.height else "cover"
    return Framing("stretch" if stated.get("crop_mode") == "squash" else rule, larger, resampling)


def _timm_labels(stated: dict[str, Any], count: int) -> tuple[str, ...]:
    from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset

    if names := stated.get("label_names"):
        if isinstance(names, dict):  # by index, which JSON turns into text; some may be left out
            by_index = {int(index): name for index, name in names.items()}
            names = [by_index.get(index, f"class {index}") for index in range(count)]
        described = stated.get("label_descriptions") or {}
        return tuple(str(described.get(name, name)) for name in names)
    if count == 1000:
        return imagenet_labels().names
    if subset := infer_imagenet_subset({"num_classes": count}):
        describe = ImageNetInfo(subset).index_to_description
        return tuple(describe(index).partition(",")[0] for index in range(count))
    return ()


def _torchvision_detector(module: Any, source: Source) -> Config:
    """It takes pixels from 0 to 1, and knows its size. `--input-size N` stands for `min_size`."""
    framing, chosen = detectors.torchvision_framing(module), source.input_size
    if chosen and framing.keeps_shape and chosen.width == chosen.height:
        framing = replace(framing, size=Size(chosen.width, max(chosen.width, framing.size.height)))
    elif chosen:
        framing = Framing("stretch", chosen, framing.resampling)
    size = Size(framing.size.width, framing.size.width) if framing.keeps_shape else framing.size
    return Config(size, 3, model_config=ModelConfig(mean=(0,), std=(255,), framing=framing))


def _transformers(module: Any, source: Source) -> Config:
    from cnnviz_cli.runtime.torch.loading import load_processor

    stated = module.config
    has_classes = "ForImageClassification" in type(module).__name__
    count = stated.num_labels if has_classes or detectors.candidates_of(module) else 0
    # Its loss for one unit is the squared error, unless told otherwise.
    problem = stated.problem_type or ("regression" if count == 1 else None)
    channels, size = getattr(stated, "num_channels", 3), None
    if side := getattr(stated, "image_size", None):
        size = Size(*map(int, np.broadcast_to(side, 2)[::-1]))
    model_config = ModelConfig(resampling="antialiased")
    if _has_folder(source) and (processor := load_processor(source)):
        guess, is_detector = size or Size(224, 224), bool(count) and not has_classes
        size, model_config = processors.measure(processor, guess, channels, is_detector)
        if source.input_size and (framing := model_config.framing):
            scaled = np.multiply(framing.size, source.input_size) // size
            framing = replace(framing, size=Size(*scaled.tolist()))
            model_config = replace(model_config, framing=framing)
    labels = tuple(str(stated.id2label[index]) for index in range(count))
    return Config(size, channels, count, problem, None, replace(model_config, labels=labels))
