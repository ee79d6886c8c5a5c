"""The models that can be asked for by name, and the layers of timm's ResNets among them.

Both the Keras model and the LiteRT program of a ResNet are built from one list of layers.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

INPUT = "input"
EPSILON = 1e-5  # of the batch norms
# Blocks per stage, and each convolution of a block as (kernel, multiple of the stage's width).
ARCHITECTURES = {
    "resnet18": ((2, 2, 2, 2), ((3, 1), (3, 1))),
    "resnet50": ((3, 4, 6, 3), ((1, 1), (3, 1), (1, 4))),
}


@dataclass(frozen=True)
class ResNetLayer:
    """One layer. A strided convolution or pooling is unpadded, and any other keeps the size.

    Attributes:
        inputs: The names of the layers that feed it.
        size: The side of its kernel, or the width of its padding.
        filters: A convolution's number of output channels.
    """

    kind: Literal["pad", "convolution", "norm", "relu", "max", "add", "mean", "dense"]
    name: str
    inputs: tuple[str, ...]
    size: int = 0
    stride: int = 1
    filters: int = 0


def description_path(name: str) -> Path:
    """Where the survey's result for the stock network is kept, by scripts/describe-resnets."""
    return Path(__file__).parent / "descriptions" / f"{name}.json"


def resnet_layers(name: str) -> list[ResNetLayer]:
    """Return the layers of a network in `ARCHITECTURES`, each after those that feed it."""
    depths, convolutions = ARCHITECTURES[name]
    layers: list[ResNetLayer] = []

    def add(layer: ResNetLayer) -> str:
        layers.append(layer)
        return layer.name

    def normed(x: str, conv: str, norm: str, filters: int, kernel: int, stride: int) -> str:
        # "Same" padding would pad a strided convolution on one side only; PyTorch pads both.
        if stride > 1 and kernel > 1:
            x = add(ResNetLayer("pad", f"{conv}.pad", (x,), kernel // 2))
        add(ResNetLayer("convolution", conv, (x,), kernel, stride, filters))
        return add(ResNetLayer("norm", norm, (conv,)))

    x = add(ResNetLayer("relu", "act1", (normed(INPUT, "conv1", "bn1", 64, 7, 2),)))
    x = add(ResNetLayer("pad", "maxpool.pad", (x,), 1))
    x, channels = add(ResNetLayer("max", "maxpool", (x,), 3, 2)), 64
    strided = [kernel for kernel, _ in convolutions].index(3) + 1
    for stage, depth in enumerate(depths):
        for position in range(depth):
            block, shortcut = f"layer{stage + 1}.{position}", x
            stride = 2 if stage and not position else 1
            for n, (kernel, multiple) in enumerate(convolutions, 1):
                filters, step = (64 << stage) * multiple, stride if n == strided else 1
                x = normed(x, f"{block}.conv{n}", f"{block}.bn{n}", filters, kernel, step)
                if n < len(convolutions):
                    x = add(ResNetLayer("relu", f"{block}.act{n}", (x,)))
            if stride > 1 or channels != filters:
                down = f"{block}.downsample"
                shortcut = normed(shortcut, f"{down}.0", f"{down}.1", filters, 1, stride)
            x = add(ResNetLayer("add", f"{block}.add", (x, shortcut)))
            x, channels = add(ResNetLayer("relu", block, (x,))), filters
    add(ResNetLayer("dense", "fc", (add(ResNetLayer("mean", "global_pool", (x,))),)))
    return layers
