"""A head's logits, from a network that only runs forwards."""

import numpy as np

from cnnviz_cli.models.heads import Head
from cnnviz_cli.runtime.scores import class_scores
from cnnviz_cli.runtime.survey.graph import Graph
from cnnviz_cli.runtime.survey.heads import logits_node
from cnnviz_cli.support.arrays import Floats


def scores_at(graph: Graph, head: Head) -> str:
    """The node to read: the output, or what it squashes."""
    output = graph.outputs[head.name]
    return (
        logits_node(graph, output)
        if head.has_logits and head.final_activation != "bare"
        else output
    )


def logits_of(head: Head, values: Floats) -> Floats:
    """From that node's values, one for each class, or for each cell and class."""
    if head.has_probabilities and not head.has_logits:
        with np.errstate(invalid="ignore"):  # the Probe says what NaN means
            return np.asarray(class_scores(head, values.astype(np.float64), True))
    return np.asarray(class_scores(head, values, False))
