"""How 0–255 RGB pixels become a network's input."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cnnviz_cli.support.arrays import Bytes, Floats
from cnnviz_cli.support.choices import Preprocess

OVERSHOOT = 13  # in grey levels: bicubic resizing takes floats past black and white


@dataclass(frozen=True)
class Normalization:
    """(pixel − mean) / std, with one value for all channels or one each in RGB order."""

    meaning: str
    mean: tuple[float, ...] = (0,)
    std: tuple[float, ...] = (1,)
    bgr: bool = False

    def fits(self, channels: int) -> bool:
        return {len(self.mean), len(self.std)} <= {1, channels}

    def after_swapping(self) -> "Normalization":
        """Return this scaling for pixels that were read in BGR order, as OpenCV reads them."""
        return Normalization(self.meaning, self.mean[::-1], self.std[::-1], not self.bgr)

    def apply(self, pixels: Floats) -> Floats:
        scaled = _rows(pixels) - _tiled(self.mean, pixels)
        scaled /= _tiled(self.std, pixels)
        return np.ascontiguousarray(self._in_order(scaled.reshape(pixels.shape)), np.float32)

    def undo(self, values: Floats) -> Bytes | None:
        """The pixels that `apply` made these values of, or None if they were scaled otherwise.

        Undoing the right scaling gives whole grey levels or, if the picture was resized afterwards,
        at least a range from about black to about white.
        """
        pixels = self._in_order(values) * np.array(self.std, "f4") + np.array(self.mean, "f4")
        levels, darkest, brightest = pixels.round(), pixels.min(), pixels.max()
        is_whole = np.abs(pixels - levels).max() < 0.01
        spans_range = darkest < 0.15 * 255 and brightest > 0.85 * 255
        if darkest > -OVERSHOOT and brightest < 255 + OVERSHOOT and (is_whole or spans_range):
            return np.asarray(levels.clip(0, 255), np.uint8)
        return None

    def pull_back(self, gradient: Floats) -> Floats:
        """Turn a gradient at the network's input into one at the pixels."""
        return (_rows(self._in_order(gradient)) / _tiled(self.std, gradient)).reshape(
            gradient.shape
        )

    def _in_order(self, pixels: Floats) -> Floats:
        return pixels[..., ::-1] if self.bgr else pixels


class MeanStd(NamedTuple):
    """The user's own scaling of pixels from 0 to 1, as torchvision's `Normalize` takes it."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @property
    def normalization(self) -> Normalization:
        mean, std = (tuple(255 * value for value in values) for values in self)
        return Normalization("as --mean and --std say", mean, std)


def _rows(pixels: Floats) -> Floats:
    """Merge the width and channel axes, since NumPy is several times quicker on long rows."""
    return pixels.reshape(-1, pixels.shape[-2] * pixels.shape[-1])


def _tiled(per_channel: tuple[float, ...], pixels: Floats) -> Floats:
    return np.broadcast_to(np.array(per_channel, np.float32), pixels.shape[-2:]).ravel()


NORMALIZATIONS: dict[Preprocess, Normalization] = {
    "raw": Normalization("0 to 255: the pixels as they are"),
    "unit": Normalization("0 to 1: divided by 255, as rescale=1./255 does", std=(255,)),
    "signed": Normalization(
        "-1 to 1: Teachable Machine, MobileNet, Inception, Xception", (127.5,), (127.5,)
    ),
    "imagenet": Normalization(
        "ImageNet's mean and deviation: DenseNet, models from PyTorch",
        (123.675, 116.28, 103.53),
        (58.395, 57.12, 57.375),
    ),
    "caffe": Normalization(
        "BGR minus ImageNet's mean: VGG, Keras's ResNet50", (123.68, 116.779, 103.939), bgr=True
    ),
}


def name_of(normalization: Normalization) -> Preprocess | None:
    """The value of `--preprocess` that scales pixels in the same way, if there is one."""
    pixels = np.array([[[0, 100, 255], [255, 50, 0]]], np.float32)
    for name, known in NORMALIZATIONS.items():
        if np.allclose(known.apply(pixels), normalization.apply(pixels)):
            return name
    return None
