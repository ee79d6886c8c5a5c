"""The catalogue of models that can be asked for by name."""

import re
from dataclasses import dataclass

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
