"""A SavedModel in the form of a Keras model. Its layers are the name scopes of its graph."""

import glob
import json
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.python.keras.protobuf.saved_metadata_pb2 import SavedMetadata

from cnnviz_cli.models.heads import SUPPRESSES
from cnnviz_cli.models.keras_files import DAMAGED, TRUST, UNREADABLE
from cnnviz_cli.runtime.keras.saved_graph import (
    RANDOM,
    SavedGraph,
    Step,
    UnlistedOperationError,
    in_order,
    run,
)
from cnnviz_cli.support.errors import CnnvizError, brief

# Scopes that TensorFlow opens inside a layer's own.
INNER_SCOPE = re.compile(
    r"/(batchnorm|moments|Tensordot|Gelu|einsum|resize|convolution|separable_conv2d|depthwise"
    r"|l2_normalize|Repeat|cond)(_\d+)?(?=/).*"
)
TYPES = {
    "Conv2D": "Conv2D",
    "DepthwiseConv2dNative": "DepthwiseConv2D",
    "Conv2DBackpropInput": "Conv2DTranspose",
    "MaxPool": "MaxPooling2D",
    "AvgPool": "AveragePooling2D",
    "MatMul": "Dense",
    "Rsqrt": "Normalization",
}
LOOPS_AND_PROGRAMS = re.compile(r"(Stateless)?(While|Case)|TensorList.*|XlaCallModule|Switch|Merge")


class _Layer:
    """Stands for a name scope. It passes the scope's last tensor on, for a KerasNetwork to read."""

    def __init__(self, name: str) -> None:
        self.name = name

    def call(self, output: Any) -> Any:
        return output


class GraphModel:
    """One signature of a SavedModel, with as much of a Keras model's interface as cnnviz uses."""

    input_spec = None

    def __init__(self, graph: SavedGraph, signature: Any, folder: Path) -> None:
        given, wanted = (
            dict(sorted(group.items())) for group in (signature.inputs, signature.outputs)
        )
        values = graph.values(*([t.name for t in group.values()] for group in (given, wanted)))
        self._given = dict(zip(given, (step for step, _ in values), strict=False))
        self._wanted = dict(zip(wanted, values[len(given) :], strict=True))
        self._variables = graph.variables
        types, self.loss = _keras_metadata(folder)
        self._after = dict(_layers(list(in_order(values)), types))
        self.layers, self.weights = list(self._after.values()), list(graph.variables.values())
        self.input = {
            name: tf.TensorSpec(tf.TensorShape(tensor.tensor_shape), tensor.dtype)
            for name, tensor in given.items()
        }
        self.inputs = list(self.input.values())
        if any(spec.shape.rank is None for spec in self.inputs):
            raise CnnvizError(
                f"{folder} does not say what shape its input has. Export it with one."
            )

    def __call__(self, inputs: dict[str, Any], training: bool) -> dict[str, Any]:
        fed = {step: [inputs[name]] for name, step in self._given.items()}
        outputs = run(list(self._wanted.values()), fed, self._variables, self._after)
        return dict(zip(self._wanted, outputs, strict=True))


def open_saved_model(folder: Path, trusted: bool) -> GraphModel:
    """Read a SavedModel without running any of it.

    Args:
        folder: Holds saved_model.pb.
        trusted: Whether operations that are not known only to compute may run.
    """
    try:
        graphs = SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs
        if not graphs:
            raise ValueError("saved_model.pb holds no graph")
        graph = next(
            (candidate for candidate in graphs if "serve" in candidate.meta_info_def.tags),
            graphs[0],
        )
        with tempfile.TemporaryDirectory() as scratch:
            weights = folder.absolute() / "variables"
            if glob.has_magic(str(weights)):  # TensorFlow would take the path for a pattern
                weights = shutil.copytree(
                    weights, Path(scratch, "copy"), copy_function=shutil.copyfile
                )
            saved = SavedGraph(graph, weights / "variables", trusted)
            return GraphModel(saved, _signature(graph, folder), folder)
    except UnlistedOperationError as error:
        if "NonMaxSuppression" in str(error):
            raise CnnvizError(f"{folder} {SUPPRESSES}") from error
        if RANDOM.search(str(error)):
            raise CnnvizError(
                f"{folder} draws random numbers at each call, wherever it is served: it was "
                "exported with its augmentation or dropout on. Give the Keras model that it came "
                "from, or export that without its random layers."
            ) from error
        if LOOPS_AND_PROGRAMS.fullmatch(str(error)):
            raise CnnvizError(
                f"{folder} holds a loop or a compiled program ({error}), which cnnviz cannot look "
                "into. Use the Keras model that it was exported from."
            ) from error
        raise CnnvizError(
            f"{folder} holds the TensorFlow operation {error}, which is not known only to "
            f"compute. {TRUST}"
        ) from error
    except tf.errors.OpError as error:
        raise CnnvizError(
            f"{folder} {DAMAGED} (the weights in its variables folder are missing or unreadable)."
        ) from error
    except (*UNREADABLE, IndexError, DecodeError) as error:
        raise CnnvizError(f"{folder} {DAMAGED} ({brief(error)}).") from error


def _signature(graph: Any, folder: Path) -> Any:
    """Return the serving signature, or the only one."""
    names = sorted(name for name in graph.signature_def if not name.startswith("__"))
    usual = [name for name in ("serving_default", "serve") if name in names]
    if not usual and len(names) != 1:
        raise CnnvizError(
            f"{folder} is a SavedModel with no serving_default signature to say what to run "
            f"(it has: {', '.join(names) or 'none'}). Export it with model.export(folder)."
        )
    return graph.signature_def[(usual or names)[0]]


def _keras_metadata(folder: Path) -> tuple[dict[str, str], Any]:
    """Return each layer's type by its name, and the loss, if Keras 2 saved them."""
    path = folder / "keras_metadata.pb"
    nodes = SavedMetadata.FromString(path.read_bytes()).nodes if path.exists() else []
    found = {node.node_path: json.loads(node.metadata) for node in nodes}
    loss = (found.get("root", {}).get("training_config") or {}).get("loss")
    return {entry["name"]: entry["class_name"] for entry in found.values() if "name" in entry}, loss


def _layers(steps: Sequence[Step], types: dict[str, str]) -> Iterator[tuple[Step, _Layer]]:
    """Yield each layer's last step with the layer. An operation between layers counts as one."""
    dependent = dict.fromkeys(step for step in steps if step.node is None)
    for step in steps:
        if any(source in dependent for source, _ in step.inputs) and step.node.op != "Shape":
            dependent[step] = None
    paths = {step: INNER_SCOPE.sub("/", step.name).split("/") for step in dependent if step.node}
    scopes = {tuple(path[:-1]) for path in paths.values()}
    groups = {(), *(scope[:end] for scope in scopes for end in range(len(scope)))}
    roots = {scope[:1] for scope in scopes if scope}
    skipped = int(len(roots) == 1 and roots <= groups)  # the model's own name
    # Some releases of Keras 3 open each scope twice, and TensorFlow numbers the second.
    is_numbered = not types and all(re.search(r"_\d+$", part) for scope in scopes for part in scope)
    members: dict[str, list[Step]] = {}
    for step, (*scope, own) in paths.items():
        parts = [re.sub(r"_\d+$", "", part) if is_numbered else part for part in scope[skipped:]]
        if tuple(scope) in groups:
            parts.append(own or step.node.op)
        members.setdefault("/".join(parts), []).append(step)
    for name, inside in members.items():
        kinds = [TYPES[step.node.op] for step in inside if step.node.op in TYPES]
        kind = types.get(name.rpartition("/")[2]) or (kinds or [inside[-1].node.op])[0]
        yield inside[-1], type(kind, (_Layer,), {})(name)
