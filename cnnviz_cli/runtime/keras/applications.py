"""Building the named models in Keras: those of keras.applications, and timm's ResNets."""

from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from cnnviz_cli.models.catalogue import EPSILON, INPUT, CatalogueEntry, ResNetLayer, resnet_layers
from cnnviz_cli.models.source import weights_on_disk
from cnnviz_cli.runtime.keras.startup import fresh_keras, import_keras
from cnnviz_cli.support.arrays import Floats, Size

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_DEVIATION = (0.229, 0.224, 0.225)


def build_application(entry: CatalogueEntry, size: Size, weights: Path | None) -> Any:
    """Build a named model.

    Args:
        entry: Its row in the catalogue.
        size: The size of its input.
        weights: The file of weights, or None for random ones.
    """
    model = _builder(entry)(weights=None, input_shape=(size.height, size.width, 3))
    if weights:
        model.load_weights(weights)
        if entry.name.startswith("efficientnetb"):
            _restore_efficientnet_scaling(model)
    return model


def download_weights(entry: CatalogueEntry) -> Path:
    """Have Keras download a model's ImageNet weights, and return their path.

    Keras knows the address and the checksum, but fetches the file only while building the model.
    """
    with fresh_keras():
        _builder(entry)(weights="imagenet", input_shape=(entry.side, entry.side, 3))
    path = weights_on_disk(entry)
    if path is None:
        raise FileNotFoundError(
            "Keras could not keep the file; set KERAS_HOME to a writable folder"
        )
    return path


def _builder(entry: CatalogueEntry) -> Any:
    keras = import_keras()
    keras.config.set_image_data_format("channels_last")
    return getattr(keras.applications, str(entry.application))


def _restore_efficientnet_scaling(model: Any) -> None:
    """Add the division that ImageNet weights need, which Keras adds only if it downloads them."""
    layer = next(x for x in model.layers if isinstance(x, import_keras().layers.Normalization))
    mean, variance, count = layer.get_weights()
    if np.allclose(mean, IMAGENET_MEAN, atol=1e-3):
        layer.set_weights([mean, variance * IMAGENET_DEVIATION, count])
        layer.finalize_state()


def build_resnet(name: str, size: Size, weights: Path | None) -> Any:
    """Build one of timm's ResNets.

    Args:
        name: Its name in the catalogue.
        size: The size of its input.
        weights: timm's safetensors file, or None for random weights.
    """
    keras = import_keras()
    tensors = load_file(weights) if weights else None
    # Drawing 25 million random numbers only to overwrite them costs seconds.
    initializer = "zeros" if tensors else "glorot_uniform"
    classes = len(tensors["fc.bias"]) if tensors else 1000
    made = {INPUT: keras.Input((size.height, size.width, 3))}
    for layer in resnet_layers(name):
        inputs = [made[source] for source in layer.inputs]
        built = _keras_layer(layer, initializer, classes)
        made[layer.name] = built(inputs if layer.kind == "add" else inputs[0])
    model = keras.Model(made[INPUT], made["fc"], name=name)
    if tensors:
        _copy_weights(model, tensors)
    return model


def _keras_layer(layer: ResNetLayer, initializer: str, classes: int) -> Any:
    name, layers = layer.name, import_keras().layers
    match layer.kind:
        case "pad":
            return layers.ZeroPadding2D(layer.size, name=name)
        case "convolution":
            window = layer.size, layer.stride, "same" if layer.stride == 1 else "valid"
            return layers.Conv2D(
                layer.filters, *window, use_bias=False, kernel_initializer=initializer, name=name
            )
        case "norm":
            return layers.BatchNormalization(epsilon=EPSILON, name=name)
        case "max":
            return layers.MaxPooling2D(layer.size, layer.stride, name=name)
        case "dense":
            return layers.Dense(classes, "softmax", name=name)
    plain = {"relu": layers.ReLU, "add": layers.Add, "mean": layers.GlobalAveragePooling2D}
    return plain[layer.kind](name=name)


def _copy_weights(model: Any, tensors: dict[str, Floats]) -> None:
    """Copy PyTorch's tensors into the layers of the same names."""
    layers = import_keras().layers
    for layer in model.layers:
        if isinstance(layer, layers.Conv2D):
            layer.set_weights([np.transpose(tensors[f"{layer.name}.weight"], (2, 3, 1, 0))])
        elif isinstance(layer, layers.BatchNormalization):
            parts = ("weight", "bias", "running_mean", "running_var")
            layer.set_weights([tensors[f"{layer.name}.{part}"] for part in parts])
        elif isinstance(layer, layers.Dense):
            layer.set_weights([tensors["fc.weight"].T, tensors["fc.bias"]])
    known = {layer.name for layer in model.layers}
    if extra := sorted(key for key in tensors if key.rpartition(".")[0] not in known):
        raise ValueError(f"it has {extra[0]}, which belongs to a deeper network")
