"""Methods for transformers, which follow the evidence back to the tokens."""

import math

import numpy as np

from cnnviz_cli.explain.question import Question
from cnnviz_cli.images.geometry import Placement
from cnnviz_cli.support.arrays import Floats, blurred, rank_shares, sigmoid

# How much of the attention with a negative gradient is kept. With 0, whatever draws attention is
# warm for every class. With 1, most of the map is clipped to zero and its ranking is lost.
AGAINST = 0.25
FAINT = 0.1  # of the peak: a little heat for the cells below zero, to keep their order
REGISTER = 4  # times the median token's length
TAIL = 2  # the percentage of cells at each end that are capped, so that none outshines the rest


def rollout(question: Question) -> Floats:
    """Computes gradient-weighted attention rollout.

    After Chefer et al., 2021, "Generic Attention-model Explainability", equations 5 and 6:

        R = I, and then for each block R = R + ĀR, with Ā = mean over heads of (A × ∂y/∂A)

    A is the block's attention. The map is the rows of R − I for the tokens that the classifier
    reads. The paper drops each head's negative values and takes the logit as y. Here a quarter of
    Ā's negative values is kept and y is the log-odds, which tells classes apart better.
    """
    subject = question.subject
    blocks = subject.probe.weighted_attention(subject.pixels, _log_odds(question))
    return _on_grid(question, _rolled_out(blocks))


def libra(question: Question) -> Floats:
    """Adds two maps from one backward pass, in which a transformer's gates are held still.

    After Mehri et al., 2025, "LibraGrad". One map is each token's input × gradient, summed over
    the inputs of all norms. The other is `rollout`, scaled to half of the first one's deviation.
    """
    subject = question.subject
    blocks, products, lengths = subject.probe.held_attention(subject.pixels, _log_odds(question))
    # A transformer keeps what it knows of the whole picture in a few very long tokens, which lie
    # in empty places (Darcet et al., 2024, "Vision Transformers Need Registers").
    is_register = (lengths > REGISTER * np.median(lengths, axis=1, keepdims=True)).any(axis=0)

    def tamed(per_token: Floats) -> Floats:
        cells = _on_grid(question, np.where(is_register, np.median(per_token), per_token))
        return np.asarray(cells.clip(*np.percentile(cells, [TAIL, 100 - TAIL])))

    evidence, attention = tamed(products), tamed(_rolled_out(blocks))
    total = evidence + attention * (evidence.std() or 1) / (2 * attention.std() or 1)
    faint = FAINT * total.max() * (total - total.min()) / (np.ptp(total) or 1)
    return np.asarray(np.maximum(total, 0) + faint)


# Each trial keeps (True) or removes the hottest share of the picture.
TRIALS = ((True, 0.25), (False, 0.15), (True, 0.15))
EDGE = 0.1  # the width of a mask's soft threshold, in ranks
BLANK_BLUR, SLOPE_BLUR = 10 / 224, 4 / 224  # as shares of the input's side
RATE = 0.4  # of the first map's deviation
LEAST_FREEDOM = 0.3  # the coldest pixels move only this share as far as the hottest


def libra_refined(question: Question) -> Floats:
    """Tries `libra` on the model, and corrects its order of pixels by what each trial shows.

    A trial shows the hottest pixels alone, or all but them, over a blurred copy B. That picture's
    (X − B) × ∇f says which pixels would raise the logit if they were sharp, and it is added to the
    map. The result is given `libra`'s own levels of heat.
    """
    subject = question.subject
    model, side = subject.probe.model, math.sqrt(math.prod(subject.size))
    placement = model.description.layer(model.head.attending or "").placement
    heat = subject.on_input(libra(question), placement or Placement())
    if heat.max() <= max(heat.min(), 0):  # it ranks nothing
        return heat
    blank = blurred(subject.pixels, BLANK_BLUR * side)
    detail, priority = subject.pixels - blank, heat / heat.std()
    freedom = LEAST_FREEDOM + (1 - LEAST_FREEDOM) * rank_shares(heat)
    for keeps, share in TRIALS:
        hottest = sigmoid((rank_shares(priority) - (1 - share)) / EDGE)
        trial = blank + (hottest if keeps else 1 - hottest)[..., None] * detail
        (gradient,) = subject.probe.pixel_gradient([trial], [question.target]).at_pixels
        slope = blurred(np.einsum("hwc,hwc->hw", gradient, detail), SLOPE_BLUR * side)
        priority += RATE * freedom * (slope - slope.mean()) / (slope.std() or 1)
    return np.asarray(np.sort(heat, None)[(rank_shares(priority) * heat.size).astype(int)])


def _rolled_out(blocks: Floats) -> Floats:
    read = blocks[-1].any(axis=1)  # the tokens that the classifier reads; others get no gradient
    gathered = np.zeros(len(read))
    for block in blocks[::-1]:
        gathered += (read + gathered) @ np.maximum(block, AGAINST * block)
    return gathered


def _on_grid(question: Question, per_token: Floats) -> Floats:
    model = question.subject.probe.model
    assert model.head.attending
    return model.description.layer(model.head.attending).grid_of(per_token)


def _log_odds(question: Question) -> Floats:
    """Returns the weights on the logits that give the gradient of the target's log-odds."""
    logits, target = question.subject.forward.logits, question.target
    weights = target.weights(len(logits))
    if not question.subject.probe.task.has_rivals or target.versus is not None:
        return weights
    others = np.where(weights, -np.inf, logits)
    log_odds: Floats = weights - np.exp(others - np.logaddexp.reduce(others))
    return log_odds
