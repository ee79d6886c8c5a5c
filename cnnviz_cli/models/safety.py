"""What a model file holds that could run code or read other files when Keras opens it."""

import re
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import h5py

from cnnviz_cli.models.keras_objects import APPLICATION_LAYERS

TF_INITIALIZERS = r"tensorflow\.python\.ops\.init_ops_v2"  # Keras 2's EfficientNetV2 uses one
# Keras 2 imports whichever module a file names.
MODELLING_MODULE = re.compile(
    r"(tf_)?keras((\.src)?\.(activations|applications|backend|constraints|engine|initializers|layers"
    r"|losses|metrics|mixed_precision|models|optimizers|regularizers)(\.[a-z]\w*)*)?"
    rf"|{TF_INITIALIZERS}"
)
# Keras 2 stores a bare operation as the name of any TensorFlow function, file writers included.
PURE_FUNCTION = re.compile(
    r"(compat\.v1\.)?((math|nn|linalg|image|__operators__)\.\w+|broadcast_to|cast|clip_by_value"
    r"|concat|convert_to_tensor|einsum|expand_dims|gather|identity|norm|ones_like|pad|repeat"
    r"|reshape|reverse|roll|shape|slice|split|squeeze|stack|stop_gradient|strided_slice|tile"
    r"|transpose|unstack|where|zeros_like)"
)
# Up to TensorFlow 2.3 it stored any node of a graph instead.
PURE_OPERATION = re.compile(
    r"Abs|Add|AddN|AddV2|AvgPool|BatchMatMulV2|BiasAdd|Cast|ConcatV2|Erf|Exp|ExpandDims|GatherV2"
    r"|Identity|LeakyRelu|Log|LogSoftmax|MatMul|Max|MaxPool|Maximum|Mean|Min|Minimum|MirrorPad|Mul"
    r"|Neg|Pack|Pad|PadV2|Pow|RealDiv|Relu|Relu6|Reshape|Resize(Bicubic|Bilinear|NearestNeighbor)"
    r"|ReverseV2|Rsqrt|Shape|Sigmoid|Slice|Softmax|Softplus|Split|SplitV|Sqrt|Square|Squeeze"
    r"|StopGradient|StridedSlice|Sub|Sum|Tanh|Tile|Transpose|Unpack"
)
OPERATION_LAYERS = ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer")


def config_nodes(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Every mapping that Keras reads when it loads a model without compiling it."""
    pending: list[object] = [{**config, "compile_config": None}]
    for value in pending:
        if isinstance(value, dict):
            yield value
            pending += value.values()
        elif isinstance(value, list):
            pending += value


def stored_code(config: dict[str, Any], lambdas_are_code: bool) -> Iterator[str]:
    """Known ways to carry code, in the files of any Keras."""
    for node in config_nodes(config):
        kind, settings = node.get("class_name"), node.get("config")
        settings = settings if isinstance(settings, dict) else {}
        if kind == "__lambda__":
            yield "a serialised Python lambda"
        elif kind == "Lambda" and lambdas_are_code:
            yield f"a serialised Python lambda or function (layer {settings.get('name')})"
        elif kind in ("TFOpLambda", "SlicingOpLambda"):
            if not PURE_FUNCTION.fullmatch(str(settings.get("function"))):
                yield f"a call to tf.{settings.get('function')}"
        elif kind == "TensorFlowOpLayer":
            definition = settings.get("node_def")
            operation = definition.get("op") if isinstance(definition, dict) else "of unknown kind"
            if not PURE_OPERATION.fullmatch(str(operation)):
                yield f"the TensorFlow operation {operation}"
        elif kind in ("TFSMLayer", "TorchModuleWrapper"):
            yield f"a {kind} layer"


def unknown_objects(config: dict[str, Any], own: Collection[str]) -> Iterator[str]:
    """Keras 2 calls whatever a file names, so only what is known to be harmless may pass."""
    for node in config_nodes(config):
        for key, value in node.items():
            is_activation = key.endswith("activation") and isinstance(value, str)
            if is_activation and not (_is_known(value) or value in own):
                yield value
        if "class_name" not in node:
            continue
        is_function = node["class_name"] == "function"
        name = str(node.get("config") if is_function else node["class_name"])
        # Keras tries the user's own objects, and then both of these names in the module.
        alias, module = str(node.get("registered_name") or name), node.get("module")
        if (name if is_function else alias) in own:
            continue
        if not _is_known(name):
            yield name
        elif alias not in (name, f"Custom>{name}", node["class_name"]):
            yield alias
        elif module not in (None, "builtins" if is_function else None) and not (
            MODELLING_MODULE.fullmatch(str(module))
        ):
            yield f"{module}.{name}"


def outside_data(file: h5py.File) -> str | None:
    """HDF5 can fill a weight from any other file on this machine. Keras never asks it to."""

    def check(name: str, link: object) -> str | None:
        if not isinstance(link, h5py.HardLink):
            return f"an HDF5 link ({name})"
        item = file[name]
        if isinstance(item, h5py.Dataset) and (item.external or item.is_virtual):
            return f"weights in external storage ({name})"
        return None

    found: str | None = file.visititems_links(check)
    return found


def _is_known(name: str) -> bool:
    return name.removeprefix("Custom>") in APPLICATION_LAYERS or name in _known_names()


@cache
def _known_names() -> frozenset[str]:
    text = Path(__file__).with_name("keras2_names.txt").read_text(encoding="utf-8")
    return frozenset([*re.sub("#.*", "", text).split(), *OPERATION_LAYERS])
