"""Changes to a saved model's config, without which it would not load or not run in float32."""

import inspect
import json
import re
from typing import Any

HALF_PRECISION = re.compile(r"(mixed_)?b?float16")


def repaired(config: Any, layers: Any, is_keras2: bool) -> Any:
    """`layers` is the module of layer classes that will read it."""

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
