"""A transformer's map, from its attention."""

import numpy as np

from cnnviz_cli.engine.question import Question
from cnnviz_cli.support.arrays import Floats

# The share kept of attention that speaks against the class. With none, whatever draws attention is
# warm for every class; with all, most of the map is cold and its order is lost.
AGAINST = 0.25


def rollout(question: Question) -> Floats:
    """After Chefer et al., 2021, "Generic Attention-model Explainability", equations 5 and 6.

    From R = I, each block adds ĀR, where Ā is the mean over its heads of attention × its gradient.
    The map is the rows of R − I of the tokens that the classifier reads. The paper drops each
    head's negative values and differentiates the logit, which tells classes apart less well.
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
    """The weights on the logits that give the gradient of the target's log-odds."""
    logits, target = question.subject.forward.logits, question.target
    weights = target.weights(len(logits))
    if not question.subject.probe.task.has_rivals or target.versus is not None:
        return weights
    others = np.where(weights, -np.inf, logits)
    log_odds: Floats = weights - np.exp(others - np.logaddexp.reduce(others))
    return log_odds
