"""What an output's numbers are, by the evidence of the model and of its saved loss."""

import json
import re
from typing import Any

import numpy as np
import tensorflow as tf

from cnnviz_cli.models.heads import Ending, Head, HeadKind, kind_of
from cnnviz_cli.runtime.keras.graph import (
    CONVOLUTIONS,
    MATRIX_PRODUCTS,
    RESHAPES,
    Graph,
    before,
    sources,
    upstream,
)
from cnnviz_cli.support.arrays import Floats

SQUASHES: dict[str, tuple[Ending, Any]] = {
    "Softmax": ("softmax", tf.nn.softmax),
    "LogSoftmax": ("log-softmax", tf.nn.log_softmax),
    "Sigmoid": ("sigmoid", tf.sigmoid),
}
POOLS = ("Mean", "Max", "AvgPool", "MaxPool")
REGRESSION_LOSS = re.compile(r"\bm(se|ae|ape|sle)\b|mean_?squared|mean_?absolute|huber|log_?cosh")
CLASSIFIER_LOSS = re.compile(r"crossentropy|\b(bce|kld)\b|kl_?divergence")
INDEPENDENT_LOSS = re.compile(r"binary|\bbce\b")
ROUNDING = 1e-4


def read_head(graph: Graph, name: str, samples: Floats, loss: str) -> Head | None:
    """`samples` are its outputs for some very different images. None if it is a map."""
    units = samples[0].size
    if units != max(samples.shape[2:], default=1) or not units:
        return None
    output, values = graph.run.outputs[name], samples.reshape(-1, units)
    is_classifier, is_regression = CLASSIFIER_LOSS.search(loss), REGRESSION_LOSS.search(loss)
    from_logits = '"from_logits": true' in loss
    in_range = values.min() >= 0 and values.max() <= 1 + ROUNDING
    sums_to_one = units > 1 and np.allclose(values.sum(axis=1), 1, 0, ROUNDING)
    ending, said = _squash(graph, output, units), is_classifier and not from_logits
    if ending == "bare" and in_range and (sums_to_one or said or _pools_squashed(graph, output)):
        ending = "probabilities"
    kind: HeadKind
    if ending in ("softmax", "log-softmax") or (ending == "probabilities" and sums_to_one):
        kind = "softmax"
    elif is_regression and not is_classifier:
        kind = "regression"
    elif ending != "bare":
        kind = kind_of(units, exclusive=False)
    elif from_logits:
        kind = kind_of(units, exclusive=not INDEPENDENT_LOSS.search(loss))
    else:
        kind = "features" if not is_classifier and _is_features(output) else "values"
    return Head(name, kind, units, ending, bool(is_classifier))


def unsquashed(output: Any) -> Any:
    """The logits of an output that ends in a squashing."""
    return sources(before(output, RESHAPES))[0]


def loss_of(loss: Any, name: str, position: int) -> str:
    """One output's share of what `compile` was given, as lower-case text."""
    if isinstance(loss, dict) and loss.get("class_name") == "__tuple__":
        loss = loss["config"]["value"]
    if isinstance(loss, dict) and "class_name" not in loss:
        loss = loss.get(name)
    elif isinstance(loss, list):
        loss = loss[position] if position < len(loss) else None
    return json.dumps(loss).lower()


def _squash(graph: Graph, output: Any, units: int) -> Ending:
    """What the last operation seems to be, if doing that to any logits gives the model's output."""
    if (last := before(output, RESHAPES).op.type) not in SQUASHES:
        return "bare"
    ending, squash = SQUASHES[last]
    logits = np.linspace(-3, 4, units, dtype=np.float32)
    given = unsquashed(output)
    (own,) = graph.part([given], [output])(logits.reshape(graph.shape(given)))
    return ending if np.allclose(own.ravel(), squash(logits), 0, ROUNDING) else "bare"


def _pools_squashed(graph: Graph, output: Any) -> bool:
    """Whether it only averages or picks among probabilities, with no weights of its own."""

    def is_squashed(tensor: Any) -> bool:
        return tensor.op.type in ("Softmax", "Sigmoid")

    tail = upstream([output], is_squashed)
    if graph.input.name in tail or any(tensor.dtype == tf.resource for tensor in tail.values()):
        return False
    squashed = list(filter(is_squashed, tail.values()))
    if not squashed:
        return False
    pool = graph.part(squashed, [output])
    return all(
        np.allclose(pool(*(np.full(graph.shape(t), level) for t in squashed)), level, 0, ROUNDING)
        for level in (0.0, 1.0)
    )


def _is_features(output: Any) -> bool:
    """A backbone that ends in pooling or Flatten, unless what it pools is a map of scores."""
    last = before(output, (*RESHAPES, *POOLS))
    source = before(last, (*RESHAPES, "BiasAdd", "AddV2"))
    return last.shape.rank == 4 and source.op.type not in (*CONVOLUTIONS, *MATRIX_PRODUCTS)
