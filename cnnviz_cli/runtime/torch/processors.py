"""What an image processor of transformers does to a picture, found by trying it.

Each class of processor has its own defaults and extra steps, so its config alone does not say.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from cnnviz_cli.images.fit import PILLOW_FILTERS
from cnnviz_cli.images.framing import Framing
from cnnviz_cli.models.description import ModelConfig
from cnnviz_cli.models.normalization import Normalization
from cnnviz_cli.support.arrays import Floats, Size
from cnnviz_cli.support.choices import Resampling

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
    plain = [_run(processor, Image.new(mode, guess, name)) for name in ("black", "white", "red")]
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
