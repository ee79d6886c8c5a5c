"""What a model of timm or transformers says of itself: its size, scaling, crop, labels and head.

An image processor of transformers is tried on test pictures. Each class of processor has its own
defaults and extra steps, so its config alone does not say what it does.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from PIL import Image

from cnnviz_cli.images.fit import PILLOW_FILTERS, Framing, Rule
from cnnviz_cli.models import hub
from cnnviz_cli.models.description import Description, ModelConfig
from cnnviz_cli.models.heads import Head, HeadKind, kind_of
from cnnviz_cli.models.labels import imagenet_labels
from cnnviz_cli.models.normalization import Normalization
from cnnviz_cli.models.source import Source
from cnnviz_cli.runtime.torch import detectors
from cnnviz_cli.support.arrays import Floats, Size
from cnnviz_cli.support.choices import Resampling
from cnnviz_cli.support.errors import CnnvizError, brief
from cnnviz_cli.support.text import counted

USUAL_CROP = 224 / 256
UNLIMITED = 8192  # the longer side, where a processor sets no limit
TORCH_FILTERS: dict[Resampling, Resampling] = {
    "antialiased": "torch-bilinear",
    "bicubic": "torch-bicubic",
}
UNKNOWN_FRAMING = (
    "cnnviz cannot repeat how this model's processor resizes and crops, so each picture is "
    "stretched. Give those steps with --transform, or --crop."
)


def measure(
    processor: Any, guess: Size, channels: int, any_size: bool = False
) -> tuple[Size, ModelConfig]:
    """The input size that the processor makes, and its scaling, filter and framing.

    Args:
        processor: An image processor of transformers.
        guess: The size of the pictures to try, which a processor that does not resize keeps.
        channels: 1 or 3.
        any_size: Whether the model takes each picture in its own proportions, as detectors may.
    """
    mode = "L" if channels == 1 else "RGB"
    plain = [
        _run(processor, Image.new(mode, guess.plane, name)) for name in ("black", "white", "red")
    ]
    height, width, _ = plain[0].shape
    size = Size(width, height)
    black, white, red = (inputs[height // 2, width // 2] for inputs in plain)
    std = 255 / (white - black)
    bgr = channels == 3 and bool(red[0] == black[0])
    mean, std = (x[:: -1 if bgr else 1].round(3).tolist() for x in (-black * std, std))
    resampling = _resampling(processor)
    config = ModelConfig(resampling=resampling, mean=tuple(mean), std=tuple(std), bgr=bgr)
    if not getattr(processor, "do_resize", True) and not processor.do_center_crop:
        return size, replace(config, framing=Framing("keep", size, resampling))
    framing = _framing(processor, size, channels, config)
    framing = None if framing and framing.keeps_shape and not any_size else framing
    return size, replace(config, framing=framing, notices=() if framing else (UNKNOWN_FRAMING,))


def _run(processor: Any, picture: Image.Image) -> Floats:
    """The network's input for one picture, with channels last."""
    (inputs,) = processor(picture, return_tensors="pt")["pixel_values"]
    return np.moveaxis(np.asarray(inputs, np.float64), 0, -1)


def _resampling(processor: Any) -> Resampling:
    if not isinstance(code := getattr(processor, "resample", None), int):
        return "antialiased"
    return PILLOW_FILTERS.get(Image.Resampling(code).name.lower(), "bicubic")


def _framing(processor: Any, size: Size, channels: int, config: ModelConfig) -> Framing | None:
    """The framing that gives what the processor gives, on a wide and a tall picture of noise."""
    scaling = Normalization("", config.mean, config.std, config.bgr)
    side, random = max(size), np.random.default_rng(0)
    pictures = [
        Image.fromarray(random.integers(0, 256, (*shape, channels), np.uint8).squeeze())
        for shape in ((side + 37, 2 * side + 3), (2 * side + 5, side + 11))
    ]
    wanted = [_run(processor, picture) for picture in pictures]

    def agrees(framing: Framing, picture: Image.Image, theirs: Floats) -> bool:
        ours = scaling.apply(framing.apply(picture, size, channels).pixels)
        grey_level = 1 / min(config.std)
        return ours.shape == theirs.shape and bool(np.abs(ours - theirs).mean() < grey_level)

    for framing in _candidates(processor, size, config.resampling):
        if all(agrees(framing, *pair) for pair in zip(pictures, wanted, strict=True)):
            return framing
    return None


def _candidates(processor: Any, size: Size, resampling: Resampling) -> Iterator[Framing]:
    if processor.backend == "torchvision":
        resampling = TORCH_FILTERS.get(resampling, resampling)
    stated = getattr(processor, "size", None) or {}
    edge = stated.get("shortest_edge")
    stated_size = Size(stated.get("width") or edge or 0, stated.get("height") or edge or 0)
    shares = [1, getattr(processor, "crop_pct", None) or 1, USUAL_CROP]
    yield Framing("stretch", size, resampling)
    if edge:
        limits = Size(edge, stated.get("longest_edge") or UNLIMITED)
        yield Framing("within", limits, resampling)
        yield Framing("within", limits, resampling, multiple=16)  # whole patches, for YOLOS
    yield Framing("crop", size, resampling, rounds_down=True)
    for share in dict.fromkeys(shares) if all(stated_size) else ():
        larger = Size(*(int(side / share) for side in stated_size))
        yield Framing("shortest", larger, resampling, rounds_down=True)
        yield Framing("stretch", larger, resampling, rounds_down=True)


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
    """Returns the description, less any part of the config that the model's output contradicts.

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
    """Names the attribute that gives a timm model's input size.

    A live model keeps the config that it began with, even when built for another size.
    """
    patches = getattr(module, "patch_embed", None)
    is_fixed = module.pretrained_cfg.get("fixed_input_size") and getattr(patches, "img_size", None)
    return "patch_embed" if is_fixed else "pretrained_cfg"


def _timm(module: Any, source: Source) -> Config:
    stated, count = module.pretrained_cfg, module.num_classes
    channels, height, width = stated["input_size"]
    saved = {}
    if _has_folder(source):
        assert source.path
        saved = hub.read_config(source.path / hub.CONFIG, source.name)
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
    """A torchvision detector's config. It takes 0-1 pixels, and `--input-size` is `min_size`."""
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
        size, model_config = measure(processor, guess, channels, is_detector)
        if source.input_size and (framing := model_config.framing):
            scaled = np.multiply(framing.size, source.input_size) // size
            framing = replace(framing, size=Size(*scaled.tolist()))
            model_config = replace(model_config, framing=framing)
    labels = tuple(str(stated.id2label[index]) for index in range(count))
    return Config(size, channels, count, problem, None, replace(model_config, labels=labels))
