"""Finding what in a Keras file could run code or read other files when the file is opened.

Keras calls whatever a file names, and its safe mode only lists some things that are forbidden. So a
file may name only what is on the lists in `allowed/`.
"""

import re
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import h5py

# Layers that only keras.applications uses, each with the module there that defines it.
APPLICATION_LAYERS = {
    "LayerScale": "convnext",
    "StochasticDepth": "convnext",
    "CustomScaleLayer": "inception_resnet_v2",
}
TF_INITIALIZERS = r"tensorflow\.python\.ops\.init_ops_v2"  # Keras 2's EfficientNetV2 uses one
# Keras imports whichever module a file names, and an allowed name could be harmful in another.
MODELLING_MODULE = re.compile(
    r"(tf_)?keras((\.src)?\.(activations|applications|backend|constraints|dtype_policies|engine"
    r"|initializers|layers|_?legacy\.layers|losses|metrics|mixed_precision|models|ops|optimizers"
    r"|quantizers|random|regularizers)(\.[a-z]\w*)*)?"
    rf"|{TF_INITIALIZERS}"
)
FUNCTION_LAYERS = ("TFOpLambda", "SlicingOpLambda")  # Keras 2's bare operations
NODE_LAYER = "TensorFlowOpLayer"  # the same, up to TensorFlow 2.3


@cache
def allowed(name: str) -> frozenset[str]:
    """The names in the list `allowed/NAME.txt`."""
    text = (Path(__file__).parent / "allowed" / f"{name}.txt").read_text(encoding="utf-8")
    return frozenset(re.sub("#.*", "", text).split())


def config_nodes(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Every mapping that Keras reads when it loads a model without compiling it."""
    pending: list[object] = [{**config, "compile_config": None}]
    for value in pending:
        if isinstance(value, dict):
            yield value
            pending += value.values()
        elif isinstance(value, list):
            pending += value


def stored_code(config: dict[str, Any], is_legacy: bool) -> Iterator[str]:
    """Describe each thing in a model's config that carries code or calls an unlisted operation.

    Args:
        config: The model's config.
        is_legacy: Whether the file is a Keras 2 file or an .h5, in which any Lambda may hold code.
    """
    for node in config_nodes(config):
        kind, settings = node.get("class_name"), node.get("config")
        settings = settings if isinstance(settings, dict) else {}
        function = settings.get("function")
        if kind == "__lambda__":
            yield "a serialised Python lambda"
        elif kind == "Lambda" and (is_legacy or isinstance(function, list)):
            yield f"a serialised Python lambda or function (layer {settings.get('name')})"
        elif kind in FUNCTION_LAYERS:
            if str(function).removeprefix("compat.v1.") not in allowed("tensorflow_functions"):
                yield f"a call to tf.{function}"
        elif kind == NODE_LAYER:
            definition = settings.get("node_def")
            operation = definition.get("op") if isinstance(definition, dict) else "of unknown kind"
            if str(operation) not in allowed("tensorflow_operations") | {"Identity"}:
                yield f"the TensorFlow operation {operation}"
        elif kind in ("TFSMLayer", "TorchModuleWrapper"):
            yield f"a {kind} layer"


def unknown_objects(config: dict[str, Any], own: Collection[str], is_keras2: bool) -> Iterator[str]:
    """Yield each class and function in a model's config that is not on the allow-lists.

    Args:
        config: The model's config.
        own: The names that the user's `--code` defines, which are allowed too.
        is_keras2: Whether Keras 2 will read the config, and not Keras 3.
    """
    known = allowed("keras2") | {*FUNCTION_LAYERS, NODE_LAYER, *APPLICATION_LAYERS}
    known |= {f"Custom>{name}" for name in APPLICATION_LAYERS}
    if not is_keras2:
        known |= allowed("keras3")
    for node in config_nodes(config):
        # Keras 2 looks an activation up in a whole module, and Keras 3 in a list of its own.
        for key, value in node.items():
            is_activation = is_keras2 and key.endswith("activation") and isinstance(value, str)
            if is_activation and value not in known and value not in own:
                yield value
        if "class_name" in node and (name := _unknown_name(node, known, own)):
            yield name


def _unknown_name(node: dict[str, Any], known: Collection[str], own: Collection[str]) -> str | None:
    """Return a node's disallowed name, if any. Keras may use its class or its registered name."""
    is_function = node["class_name"] == "function"
    name = str(node.get("config") if is_function else node["class_name"])
    alias, module = str(node.get("registered_name") or name), node.get("module")
    if is_function and name in own:
        return None
    if not is_function and alias in own:
        is_same = name in own or name in known or name == alias.rpartition(">")[2]
        return None if is_same else name
    if name not in known:
        return name
    if alias not in (name, f"Custom>{name}", node["class_name"]):
        return alias
    is_builtin = module is None or (is_function and module == "builtins")
    return None if is_builtin or MODELLING_MODULE.fullmatch(str(module)) else f"{module}.{name}"


def outside_data(file: h5py.File) -> str | None:
    """Describe the first weight that HDF5 would fill from another file. Keras never saves one."""

    def check(name: str, link: object) -> str | None:
        if not isinstance(link, h5py.HardLink):
            return f"an HDF5 link ({name})"
        item = file[name]
        if isinstance(item, h5py.Dataset) and (item.external or item.is_virtual):
            return f"weights in external storage ({name})"
        return None

    found: str | None = file.visititems_links(check)
    return found
