"""Attention rollout, the default map of a vision transformer."""

import numpy as np

from cnnviz_cli.explain.question import Question
from cnnviz_cli.support.arrays import Floats

# The share kept of attention that speaks against the class. With none, whatever draws attention is
# warm for every class; with all, most of the map is cold and its order is lost.
AGAINST = 0.25


def rollout(question: Question) -> Floats:
    """Computes gradient-weighted attention rollout.

    After Chefer et al., 2021, "Generic Attention-model Explainability", equations 5 and 6:

        R = I, and then for each block R = R + ĀR, with Ā = mean over heads of (A × ∂y/∂A)

    A is the block's attention. The map is the rows of R − I for the tokens that the classifier
    reads. The paper drops each head's negative values and takes the logit as y. Here a quarter of
    Ā's negative values is kept and y is the log-odds, which tells classes apart better.
    """
    subject = question.subject
    model = subject.probe.model
    assert model.head.attending
    blocks = subject.probe.weighted_attention(subject.pixels, _log_odds(question))
    read = blocks[-1].any(axis=1)  # the others get no gradient
    gathered = np.zeros(len(read))
    for block in blocks[::-1]:
        gathered += (read + gathered) @ np.maximum(block, AGAINST * block)
    return model.description.layer(model.head.attending).grid_of(gathered)


def _log_odds(question: Question) -> Floats:
    """Returns the weights on the logits that give the gradient of the target's log-odds."""
    logits, target = question.subject.forward.logits, question.target
    weights = target.weights(len(logits))
    if not question.subject.probe.task.has_rivals or target.versus is not None:
        return weights
    others = np.where(weights, -np.inf, logits)
    log_odds: Floats = weights - np.exp(others - np.logaddexp.reduce(others))
    return log_odds
