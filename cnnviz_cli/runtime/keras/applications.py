"""Building the named models in Keras: those of keras.applications, and timm's ResNets."""

from pathlib import Path
from typing import Any

import numpy as np

from cnnviz_cli.models.catalogue import CatalogueEntry
from cnnviz_cli.models.source import weights_on_disk
from cnnviz_cli.runtime.keras.startup import fresh_keras, import_keras
from cnnviz_cli.support.arrays import Size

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
