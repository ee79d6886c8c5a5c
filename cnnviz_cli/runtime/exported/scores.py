"""A head's logits, from a network that only runs forwards."""

import numpy as np

from cnnviz_cli.models.heads import ROUNDING, TINY, Head
from cnnviz_cli.runtime.survey.graph import Graph
from cnnviz_cli.runtime.survey.heads import unsquashed
from cnnviz_cli.support.arrays import Floats


def scores_at(graph: Graph, head: Head) -> str:
    """The node to read: the output, or what it squashes."""
    output = graph.outputs[head.name]
    return unsquashed(graph, output) if head.has_logits and head.ending != "bare" else output


def logits_of(head: Head, values: Floats) -> Floats:
    """From that node's values, one for each class, or for each cell and class."""
    shape, axis = [-1, *head.grid], head.channel_axis if head.grid else 1
    scores = np.moveaxis(values.reshape(*shape[:axis], head.units, *shape[axis:]), axis, -1)
    if head.has_probabilities and not head.has_logits:
        scores = scores.astype(np.float64)
        with np.errstate(invalid="ignore"):  # the Probe says what NaN means
            if head.kind == "softmax":
                # The winner as 1 less the others, which still move when it has rounded to 1.
                scores = np.log(
                    scores + (scores > 0.5) * (1 - scores.sum(-1, keepdims=True)) + TINY
                )
            else:
                scores = np.log(scores + TINY) - np.log(1 - scores + ROUNDING)
    return np.concatenate([-scores, scores], -1) if head.kind == "binary" else scores
