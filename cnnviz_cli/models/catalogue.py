"""The models that can be asked for by name, and the layers of timm's ResNets among them.

Both the Keras model and the LiteRT program of a ResNet are built from one list of layers.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from cnnviz_cli.support.choices import Preprocess


@dataclass(frozen=True)
class Pin:
    """A fixed commit on the hub, with the checksum and size of its weights file."""

    revision: str
    sha256: str
    size: int


@dataclass(frozen=True)
class CatalogueEntry:
    """A named model: its input, its scaling, and where its weights come from."""

    name: str
    side: int
    preprocess: Preprocess
    weights: str  # a Hugging Face repository, or the name of the file that Keras downloads
    application: str | None = None  # the builder in keras.applications; None for timm's ResNets
    filter_layer: str | None = None
    pin: Pin | None = None  # for weights on the hub


def _tf_file(stem: str) -> str:
    return f"{stem}_weights_tf_dim_ordering_tf_kernels.h5"


_ENTRIES = [
    CatalogueEntry(
        "resnet50",
        224,
        "imagenet",
        "timm/resnet50.a1_in1k",
        filter_layer="layer3.3.conv2",
        pin=Pin(
            "767268603ca0cb0bfe326fa87277f19c419566ef",
            "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
            102_469_840,
        ),
    ),
    CatalogueEntry(
        "resnet18",
        224,
        "imagenet",
        "timm/resnet18.a1_in1k",
        filter_layer="layer3.1.conv2",
        pin=Pin(
            "491b427b45c94c7fb0e78b5474cc919aff584bbf",
            "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
            46_807_446,
        ),
    ),
    CatalogueEntry("xception", 299, "signed", _tf_file("xception"), "Xception", "block3_sepconv1"),
    *(CatalogueEntry(f"vgg{n}", 224, "caffe", _tf_file(f"vgg{n}"), f"VGG{n}") for n in (16, 19)),
    *(
        CatalogueEntry(f"keras-resnet{n}", 224, "caffe", _tf_file(f"resnet{n}"), f"ResNet{n}")
        for n in (50, 101, 152)
    ),
    *(
        CatalogueEntry(f"resnet{n}v2", 224, "signed", _tf_file(f"resnet{n}v2"), f"ResNet{n}V2")
        for n in (50, 101, 152)
    ),
    CatalogueEntry("inceptionv3", 299, "signed", _tf_file("inception_v3"), "InceptionV3"),
    CatalogueEntry(
        "inceptionresnetv2", 299, "signed", _tf_file("inception_resnet_v2"), "InceptionResNetV2"
    ),
    CatalogueEntry("mobilenet", 224, "signed", "mobilenet_1_0_224_tf.h5", "MobileNet"),
    CatalogueEntry(
        "mobilenetv2",
        224,
        "signed",
        "mobilenet_v2_weights_tf_dim_ordering_tf_kernels_1.0_224.h5",
        "MobileNetV2",
    ),
    *(
        CatalogueEntry(
            f"mobilenetv3{size}",
            224,
            "raw",
            f"weights_mobilenet_v3_{size}_224_1.0_float.h5",
            f"MobileNetV3{size.title()}",
        )
        for size in ("small", "large")
    ),
    *(
        CatalogueEntry(f"densenet{n}", 224, "imagenet", _tf_file(f"densenet{n}"), f"DenseNet{n}")
        for n in (121, 169, 201)
    ),
    *(
        CatalogueEntry(
            f"efficientnetb{n}", side, "raw", f"efficientnetb{n}.h5", f"EfficientNetB{n}"
        )
        for n, side in enumerate((224, 240, 260, 300, 380, 456, 528, 600))
    ),
    *(
        CatalogueEntry(
            f"efficientnetv2{n}",
            side,
            "raw",
            f"efficientnetv2-{n}.h5",
            f"EfficientNetV2{n.upper()}",
        )
        for n, side in {
            "b0": 224,
            "b1": 240,
            "b2": 260,
            "b3": 300,
            "s": 384,
            "m": 480,
            "l": 480,
        }.items()
    ),
    *(
        CatalogueEntry(
            f"convnext{n.lower()}", 224, "raw", f"convnext_{n.lower()}.h5", f"ConvNeXt{n}"
        )
        for n in ("Tiny", "Small", "Base", "Large", "XLarge")
    ),
    CatalogueEntry("nasnetmobile", 224, "signed", "nasnet_mobile.h5", "NASNetMobile"),
    CatalogueEntry("nasnetlarge", 331, "signed", "nasnet_large.h5", "NASNetLarge"),
]
CATALOGUE = {entry.name: entry for entry in _ENTRIES}

# Users paste Xception's layer names from Keras's tutorials, whatever model they are running.
XCEPTION_LAYER = re.compile(r"block(1_conv[12]|([2-9]|1[0-4])_(sepconv[1-3]|pool))(_bn|_act)?")


def find_entry(name: str) -> CatalogueEntry | None:
    """Return the entry of this name, ignoring case, hyphens and underscores, or None."""

    def bare(text: str) -> str:
        return re.sub("[-_]", "", text.lower())

    return next((entry for entry in _ENTRIES if bare(entry.name) == bare(name)), None)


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
