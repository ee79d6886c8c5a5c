"""Telling what kind of output a network has, and finding its value before any squashing.

The graph's operations decide, so it makes no difference whether a softmax sits in a Dense layer,
a layer of its own, a nested model or a bare function.
"""

import json
import math
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cnnviz_cli.models.description import HeadKind
from cnnviz_cli.runtime.graph.frozen import FrozenGraph
from cnnviz_cli.support.arrays import Floats

RESHAPES = ("Reshape", "Squeeze", "ExpandDims")
POOLS = ("Mean", "Max", "AvgPool", "MaxPool")
REGRESSION_LOSS = re.compile(r"\bmse\b|\bmae\b|mean_?squared|mean_?absolute|huber|log_?cosh")


@dataclass(frozen=True)
class Logits:
    tensor: str
    kind: HeadKind
    units: int
    assumed: bool = False
    take_log: bool = False  # the tensor holds probabilities that no single softmax made


def find_logits(graph: FrozenGraph, output: str, sample: Floats, loss: str) -> Logits | None:
    """`sample` is one image's output. None if that is features or a map, not an answer."""
    units = math.prod(sample.shape)
    if units != max(sample.shape, default=1):
        return None
    node = graph.node(_before_reshaping(graph, output))
    if node.op in ("Softmax", "LogSoftmax"):
        return Logits(node.input[0], "softmax", units)
    if node.op == "Sigmoid":
        return Logits(node.input[0], "binary" if units == 1 else "multilabel", units)
    after_softmax = any(graph.node(t).op == "Softmax" for t in graph.upstream([output]))
    if after_softmax and units > 1 and sample.min() >= 0 and np.isclose(sample.sum(), 1, atol=1e-4):
        return Logits(output, "softmax", units, take_log=True)
    if "crossentropy" in loss:
        several: HeadKind = "multilabel" if "binary" in loss else "softmax"
        return Logits(output, "binary" if units == 1 else several, units)
    if _is_features(graph, node):
        return None
    if REGRESSION_LOSS.search(loss):
        return Logits(output, "regression", units)
    return Logits(output, "regression" if units == 1 else "softmax", units, assumed=True)


def logits_again(known: Logits, known_output: str, graph: FrozenGraph, output: str) -> Logits:
    """The same head in another trace of its model."""
    if known.tensor == known_output:
        return replace(known, tensor=output)
    return replace(known, tensor=graph.node(_before_reshaping(graph, output)).input[0])


def loss_of(loss: Any, name: str, position: int) -> str:
    """One output's share of what `compile` was given, as lower-case text."""
    if isinstance(loss, dict) and loss.get("class_name") == "__tuple__":
        loss = loss["config"]["value"]
    if isinstance(loss, dict) and "class_name" not in loss:
        loss = loss.get(name)
    elif isinstance(loss, list):
        loss = loss[position] if position < len(loss) else None
    return json.dumps(loss).lower()


def _before_reshaping(graph: FrozenGraph, tensor: str) -> str:
    while graph.node(tensor).op in RESHAPES:
        tensor = graph.node(tensor).input[0]
    return tensor


def _is_features(graph: FrozenGraph, node: Any) -> bool:
    """A backbone that ends in pooling or Flatten, unless what it pools is a class map."""
    if node.op in POOLS:
        source = graph.node(_before_reshaping(graph, node.input[0]))
        return source.op not in ("BiasAdd", "Conv2D")
    kinds = {graph.node(tensor).op for tensor in graph.upstream([f"{node.name}:0"])}
    return not kinds & {"MatMul", "Einsum", "BatchMatMulV2"} and node.op not in (
        "BiasAdd",
        "Conv2D",
    )
