"""A digest of what a loaded model computes, whatever files its own code read on the way."""

import hashlib
import re
import uuid
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from cnnviz_cli.runtime.keras.network import KerasNetwork
from cnnviz_cli.support.digests import digest_of

# Operations whose result can depend on something outside the graph each time that they run.
OPAQUE_OPERATION = re.compile("PyFunc|File|Table|Restore|Dataset")


def fingerprint(network: KerasNetwork) -> str:
    """Digest a trace of the model: its operations, their constants and its weights.

    No arithmetic is done, so every machine gets the same digest. A model that calls Python or reads
    a file at every pass gets a new one each time, so nothing stored for it is ever used again.
    """
    call = tf.function(lambda images: network(images, keep=False).outputs, autograph=False)
    try:
        graph = call.get_concrete_function(tf.TensorSpec(network.input.shape(1))).graph
    except Exception:  # the survey will report the error
        return uuid.uuid4().hex
    definition = graph.as_graph_def()
    bodies = [definition.node, *(function.node_def for function in definition.library.function)]
    if any(OPAQUE_OPERATION.search(node.op) for nodes in bodies for node in nodes):
        return uuid.uuid4().hex
    variables = {id(variable.handle): variable for variable in graph.variables}
    values = [variables.get(id(captured), captured) for captured in graph.external_captures]
    if any(value.dtype == tf.resource for value in values):
        return uuid.uuid4().hex
    return digest_of(sorted(map(_graph_digest, bodies)), list(map(_value_digest, values)))


def _value_digest(tensor: Any) -> str:
    return hashlib.sha256(tf.io.serialize_tensor(tensor).numpy()).hexdigest()


def _graph_digest(nodes: Iterable[Any]) -> str:
    """Digest a graph. Nodes are identified by position, as their names differ between runs."""
    digest, nodes = hashlib.sha256(), list(nodes)
    positions = {node.name: position for position, node in enumerate(nodes)}
    for node in nodes:
        inputs = [name.partition(":") for name in node.input]
        digest.update(repr([node.op, *((positions.get(n), out) for n, _, out in inputs)]).encode())
        for key, value in sorted(node.attr.items()):
            if not key.startswith("_") and not value.HasField("func"):
                digest.update(key.encode() + value.SerializeToString(deterministic=True))
    return digest.hexdigest()
