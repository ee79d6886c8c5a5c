"""Works out what an output's numbers mean, from the model's behaviour and its saved loss."""

import math
import re
from collections.abc import Callable

import numpy as np

from cnnviz_cli.models.heads import FinalActivation, Head, HeadKind, kind_of
from cnnviz_cli.runtime.survey.graph import RESHAPES, Graph, Node
from cnnviz_cli.support.arrays import Floats

FINAL_ACTIVATIONS: dict[str, tuple[FinalActivation, Callable[[Floats], Floats]]] = {
    "softmax": ("softmax", lambda x: np.exp(x - np.logaddexp.reduce(x))),
    "log-softmax": ("log-softmax", lambda x: x - np.logaddexp.reduce(x)),
    "sigmoid": ("sigmoid", lambda x: np.exp(x - np.logaddexp(0, x))),
}
REGRESSION_LOSS = re.compile(r"\bm(se|ae|ape|sle)\b|mean_?squared|mean_?absolute|huber|log_?cosh")
CLASSIFIER_LOSS = re.compile(r"crossentropy|\b(bce|kld)\b|kl_?divergence")
INDEPENDENT_LOSS = re.compile(r"binary|\bbce\b")
ROUNDING = 1e-4


def read_head(graph: Graph, name: str, samples: Floats, loss: str = "") -> Head | None:
    """Describes an output that is one row of numbers. Returns None for a map or a list of boxes.

    Args:
        graph: The network.
        name: The output's name.
        samples: The output for several very different images, stacked.
        loss: The loss that was saved for this output, as lower-case text.
    """
    units = samples[0].size
    sides = samples.shape[2:] or samples.shape[1:]  # `squeeze` takes a lone picture's axis too
    if units != max(sides) or not units or lists_boxes(graph, (units,)):
        return None
    return read_scores(graph, name, samples.reshape(-1, units), loss, 1)


def read_scores(graph: Graph, name: str, samples: Floats, loss: str, axis: int) -> Head:
    """Finds an output's kind and final activation. The classes lie along `axis` of `samples`."""
    output, units = graph.outputs[name], samples.shape[axis]
    values = np.moveaxis(samples, axis, -1).reshape(-1, units)
    if output not in graph.nodes:
        return Head(name, "values", units)
    is_classifier, is_regression = CLASSIFIER_LOSS.search(loss), REGRESSION_LOSS.search(loss)
    from_logits = '"from_logits": true' in loss
    in_range = values.min() >= 0 and values.max() <= 1 + ROUNDING
    sums_to_one = units > 1 and np.allclose(values.sum(axis=1), 1, 0, ROUNDING)
    final_activation = _final_activation(graph, output, samples[:1].shape, axis)
    loss_takes_probabilities = is_classifier and not from_logits
    if (
        final_activation == "bare"
        and in_range
        and (sums_to_one or loss_takes_probabilities or _pools_probabilities(graph, output))
    ):
        final_activation = "probabilities"
    kind: HeadKind
    if final_activation in ("softmax", "log-softmax") or (
        final_activation == "probabilities" and sums_to_one
    ):
        kind = "softmax"
    elif is_regression and not is_classifier:
        kind = "regression"
    elif final_activation != "bare":
        kind = kind_of(units, exclusive=False)
    elif from_logits:
        kind = kind_of(units, exclusive=not INDEPENDENT_LOSS.search(loss))
    else:
        kind = "features" if not is_classifier and _is_features(graph, output) else "values"
    return Head(name, kind, units, final_activation, bool(is_classifier))


def scores_node(graph: Graph, head: Head) -> str:
    """Returns the node with the head's logits, or its output if the model computes no logits."""
    output = graph.outputs[head.name]
    has_activation = head.has_logits and head.final_activation != "bare"
    return logits_node(graph, output) if has_activation else output


def logits_node(graph: Graph, output: str) -> str:
    """Returns the node that goes into an output's final activation."""
    return graph.before(output, RESHAPES).sources[0]


def _final_activation(
    graph: Graph, output: str, shape: tuple[int, ...], axis: int
) -> FinalActivation:
    """Names the last operation, after checking on made-up logits that it behaves as named."""
    if (last := graph.before(output, RESHAPES).kind) not in FINAL_ACTIVATIONS:
        return "bare"
    final_activation, activation = FINAL_ACTIVATIONS[last]
    logits = np.linspace(-3, 4, math.prod(shape), dtype=np.float32).reshape(shape)
    given = logits_node(graph, output)
    (own,) = graph.part([given], [output])(logits.reshape(graph.shape(given)))
    ours = activation(np.moveaxis(logits, axis, 0))
    theirs = np.moveaxis(own.reshape(shape), axis, 0)
    return final_activation if np.allclose(theirs, ours, 0, ROUNDING) else "bare"


def lists_boxes(graph: Graph, rows: tuple[int, ...]) -> bool:
    """Whether an output with these rows belongs to a list of boxes, as their scores or count."""
    shapes = [graph.shape(node) for node in graph.outputs.values() if node in graph.nodes]
    counts = [shape[1] for shape in shapes if len(shape) == 3 and shape[1] > 1 and shape[2] == 4]
    return any(rows in ((1,), (count,)) for count in counts)


def _pools_probabilities(graph: Graph, output: str) -> bool:
    """Whether the output only averages or picks among probabilities, with no weights of its own."""

    def is_probability(node: Node) -> bool:
        return node.kind in ("softmax", "sigmoid")

    tail = graph.upstream([output], is_probability)
    if graph.input in tail or any(n.kind in ("convolution", "product") for n in tail.values()):
        return False
    squashed = [name for name, node in tail.items() if is_probability(node)]
    pool = graph.part(squashed, [output])
    return all(
        np.allclose(pool(*(np.full(graph.shape(n), level) for n in squashed)), level, 0, ROUNDING)
        for level in (0.0, 1.0)
    )


def _is_features(graph: Graph, output: str) -> bool:
    """Whether the output is a backbone's pooled or flattened features, and not pooled scores."""
    last = graph.before(output, (*RESHAPES, "reduce", "pooling")).name
    source = graph.before(last, (*RESHAPES, "add"))
    return len(graph.shape(last)) >= 4 and source.kind not in ("convolution", "product")
