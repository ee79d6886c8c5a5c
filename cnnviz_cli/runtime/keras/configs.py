"""Repairs without which Keras would not load some saved models, or not run them in float32."""

import inspect
import json
import re
from importlib import import_module
from typing import Any

from cnnviz_cli.models.safety import APPLICATION_LAYERS

HALF_PRECISION = re.compile(r"(mixed_)?b?float16")


def repaired(config: Any, layers: Any, is_keras2: bool) -> Any:
    """Return a copy of a model's config that loads in this Keras, in float32.

    Args:
        config: The config as it was saved.
        layers: The `layers` module of the Keras that will read it.
        is_keras2: Whether that is Keras 2.
    """

    def repair(node: dict[str, Any]) -> dict[str, Any]:
        kind, settings = str(node.get("class_name")), node.get("config")
        # Half precision underflows gradients, and is slow on a CPU.
        if HALF_PRECISION.fullmatch(str(node.get("dtype"))):
            node["dtype"] = "float32"
        if not isinstance(settings, dict):
            return node
        if kind.endswith("Policy") and HALF_PRECISION.fullmatch(str(settings.get("name"))):
            settings["name"] = "float32"
        # Releases differ in the settings of augmentation, none of which matters outside training.
        if kind.startswith("Random") and hasattr(layers, kind):
            known = {"trainable", "dtype", "name", "batch_input_shape"}
            for base in getattr(layers, kind).__mro__:
                known |= inspect.signature(base.__init__).parameters.keys()
            node["config"] = {key: value for key, value in settings.items() if key in known}
        # Keras 2 writes a custom activation to an .h5 in a form that it reads only by name.
        match settings.get("activation"):
            case {"class_name": "function", "config": str(name)} if is_keras2:
                settings["activation"] = name
        # Keras 3.4 wrote a lone output as a list of one, which a Sequential now passes on as such.
        if kind == "Sequential" and not is_keras2:
            for inner in (layer["config"] for layer in settings["layers"]):
                match inner.get("output_layers"):
                    case [[str(), *_] as only]:
                        inner["output_layers"] = only
        return node

    return json.loads(json.dumps(config), object_hook=repair)


def keras_objects(is_keras2: bool, is_h5: bool) -> dict[str, Any]:
    """Return Keras's own layers that `load_model` finds only if given as custom objects.

    Args:
        is_keras2: Whether the file is from Keras 2.
        is_h5: Whether the file is an .h5.
    """
    package = "tf_keras" if is_keras2 else "keras"
    layers = {
        name: getattr(import_module(f"{package}.src.applications.{module}"), name)
        for name, module in APPLICATION_LAYERS.items()
    }
    return layers | {"Add": _EitherAdd} if is_h5 and not is_keras2 else layers


class _EitherAdd:
    """Tells the Add layer from a bare `a + b`, which has the same name in a Keras 3 .h5."""

    @staticmethod
    def from_config(config: dict[str, Any]) -> Any:
        module = "keras.layers" if "trainable" in config else "keras.src.ops.numpy"
        return import_module(module).Add.from_config(config)
