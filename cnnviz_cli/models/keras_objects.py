"""Parts of Keras's own networks that its `load_model` does not find unaided."""

from importlib import import_module
from typing import Any

# Each layer, and the module of keras.applications that holds it.
APPLICATION_LAYERS = {
    "LayerScale": "convnext",
    "StochasticDepth": "convnext",
    "CustomScaleLayer": "inception_resnet_v2",
}


def keras_objects(is_keras2: bool, is_h5: bool) -> dict[str, Any]:
    """To be passed to `load_model` as custom objects."""
    package = "tf_keras" if is_keras2 else "keras"
    layers = {
        name: getattr(import_module(f"{package}.src.applications.{module}"), name)
        for name, module in APPLICATION_LAYERS.items()
    }
    return layers | {"Add": _EitherAdd} if is_h5 and not is_keras2 else layers


class _EitherAdd:
    """In a Keras 3 .h5, ConvNeXt's bare `a + b` has the same name as the Add layer."""

    @staticmethod
    def from_config(config: dict[str, Any]) -> Any:
        module = "keras.layers" if "trainable" in config else "keras.src.ops.numpy"
        return import_module(module).Add.from_config(config)
