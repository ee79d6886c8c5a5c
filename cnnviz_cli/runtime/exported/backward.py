"""Runs gradient jobs on an exported network's backward pass, and checks that pass.

The pass is two files. The first runs forwards, and also gives all that the second needs to go
back. So a picture's further classes or boxes cost only the second.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cnnviz_cli.models.description import LayerInfo
from cnnviz_cli.models.detectors import FIRST_SCORE
from cnnviz_cli.models.heads import ROUNDING, TINY, Head
from cnnviz_cli.runtime.candidates import by_candidate, class_scores
from cnnviz_cli.runtime.exported.differences import logits_of
from cnnviz_cli.runtime.exported.inputs import Feed
from cnnviz_cli.runtime.jobs import PixelGradient, Program
from cnnviz_cli.runtime.scores import LEAK, MARGIN, cell_axes, cell_shares
from cnnviz_cli.support.arrays import Floats

if TYPE_CHECKING:
    from cnnviz_cli.runtime.exported.tape import Tape

# Given weights on the ends, returns the gradient at each source.
PullBack = Callable[[Sequence[Floats]], list[Floats]]


class Files(NamedTuple):
    """A backward pass as it is stored."""

    forwards: bytes
    backwards: bytes
    kept: list[int]  # what the second takes, by position among the first one's inputs and outputs


def with_gradient(tape: "Tape", count: int, ends: Sequence[str]) -> Files:
    """Adds the backward pass from some of a tape's tensors to its first `count` inputs.

    The first file's outputs begin with those ends, and then the tape's other outputs.

    Raises:
        NotImplementedError: If an operation on the way has no rule.
    """
    from cnnviz_cli.runtime.exported.gradient import backwards

    seeds = {name: tape.fresh(tape.shapes[name]) for name in ends}
    found = backwards(tape, seeds, tape.inputs[:count])
    gradients, shown = (
        [tape.copied(name, tape.shapes[name]) for name in names]
        for names in (found, dict.fromkeys([*ends, *tape.outputs]))
    )
    early, late = tape.downstream(tape.inputs), tape.downstream(seeds.values())
    read = (name for step in tape.steps if step.outputs[0] in late for name in step.inputs)
    kept = list(dict.fromkeys(name for name in read if name in early and name not in late))
    known = [*tape.inputs, *shown, *(name for name in kept if name not in tape.inputs)]
    return Files(
        tape.file(tape.inputs, known[len(tape.inputs) :]),
        tape.file([*seeds.values(), *kept], gradients),
        list(map(known.index, kept)),
    )


class Backward(NamedTuple):
    """A backward pass that is ready to run."""

    forwards: Program
    backwards: Program
    kept: Sequence[int]

    def __call__(self, inputs: Sequence[Floats]) -> tuple[list[Floats], PullBack]:
        """Runs forwards. Returns the outputs, and the function that goes back from there."""
        given = [np.ascontiguousarray(values, np.float32) for values in inputs]
        known = [*given, *(outputs := self.forwards.run(given))]

        def pull_back(weights: Sequence[Floats]) -> list[Floats]:
            seeds = [np.ascontiguousarray(values, np.float32) for values in weights]
            return self.backwards.run([*seeds, *(known[n] for n in self.kept)])

        return outputs, pull_back


# Relative steps for the check, of which one must agree. All inputs move at once, so the largest may
# be too large for a deep network, and the smallest is close to rounding error.
STEPS, TOLERANCE = (1e-5, 1e-4, 1e-3, 1e-6), 0.03


def checked(tape: "Tape", count: int, samples: Iterable[Sequence[Floats]]) -> Files:
    """Returns the pass from a tape's outputs, once it has proved right on one of these inputs.

    Raises:
        NotImplementedError: If an operation has no rule, or the gradient is wrong.
    """
    files = with_gradient(tape, count, tape.outputs)
    backward = Backward(tape.load(files.forwards), tape.load(files.backwards), files.kept)
    if not any(_foretells(backward, len(tape.outputs), sample) for sample in samples):
        raise NotImplementedError("its gradient disagrees with finite differences")
    return files


def _foretells(backward: Backward, ends: int, sample: Sequence[Floats]) -> bool:
    """Whether the gradient of a random sum of the ends says what a small step does to that sum."""
    rng = np.random.default_rng(0)
    outputs, pull_back = backward(sample)
    # Scale the weights, so that coordinates in pixels do not outweigh probabilities.
    weights = [rng.normal(size=x.shape) / (abs(x) + 0.01) for x in outputs[:ends]]
    gradients = pull_back(weights)
    steps = [np.sign(g) * np.abs(x) for g, x in zip(gradients, sample, strict=False)]

    def score(size: float) -> float:
        moved = [x + size * step for step, x in zip(steps, sample, strict=False)]
        found = backward([*moved, *sample[len(steps) :]])[0]
        return sum(float((x * w).sum()) for x, w in zip(found, weights, strict=False))

    slope = sum(float((g * x).sum(dtype=float)) for g, x in zip(gradients, steps, strict=True))
    return any(abs((score(h) - score(-h)) / (2 * h) - slope) < TOLERANCE * slope for h in STEPS)


@dataclass(frozen=True)
class LayerProgram:
    """Runs a LayerGradient job. Each thread keeps its last picture's forward pass."""

    head: Head
    layers: Sequence[LayerInfo]
    backward: Backward
    around: Callable[[Floats], list[Floats]]  # the inputs that go around the layers
    _last: threading.local = field(default_factory=threading.local)
    batches = False

    def run(self, inputs: Sequence[Floats]) -> list[Floats]:
        image, weights, *maps = inputs
        seen = getattr(self._last, "seen", None)
        if seen is None or not all(map(np.array_equal, seen, [image, *maps])):
            self._last.seen = self._last.found = None
            given = [x.holding(own, None) for x, own in zip(self.layers, maps, strict=True)]
            self._last.found = self.backward([*given, *self.around(image)])
            self._last.seen = [image, *maps]
        outputs, pull_back = self._last.found
        gradients = pull_back([_at_scores(self.head, outputs[0], weights)])
        return [layer.maps(g) for layer, g in zip(self.layers, gradients, strict=True)]


@dataclass(frozen=True)
class PixelProgram:
    """Runs a PixelGradient job."""

    job: PixelGradient
    layer: LayerInfo | None  # unless the job is of a head
    backward: Backward
    feed: Feed
    gain: float  # with the offset, turns the scaled pixels into the real numbers that are fed
    offset: float
    is_activated: bool  # the pass begins before the layer's activation, and gives the layer second
    batches = False

    def run(self, inputs: Sequence[Floats]) -> list[Floats]:
        image, weights = inputs
        outputs, pull_back = self.backward([self.feed.arranged(image) * self.gain + self.offset])
        if self.layer:
            objective, maps = (self.layer.maps(outputs[n]) for n in (0, self.is_activated))
            cells = cell_axes(maps)
            spread = shares = cell_shares(self.job, maps.shape)
            if self.job.gates == "soft":
                fires = objective > MARGIN * objective.mean(cells, keepdims=True).clip(max=0)
                spread = shares * np.where(fires, np.float32(1), np.float32(LEAK))
            seed = self.layer.holding(weights.ravel() * spread, None)
            scores = [(values * shares).sum(cells) for values in (maps, objective)]
        else:
            assert isinstance(self.job.of, Head)
            seed = _at_scores(self.job.of, outputs[0], weights)
            scores = [logits_of(self.job.of, outputs[0])] * 2
        (found,) = pull_back([seed])
        gradient = np.empty(image.shape, np.float32)
        places = self.feed.arranged(np.arange(image.size).reshape(image.shape))
        gradient.reshape(-1)[places] = found * self.gain
        return [gradient, *scores]


# In doubles, and downwards, since a probability of 1 has no room to rise.
FIELD_STEP = -1e-9


def _at_scores(head: Head, values: Floats, weights: Floats) -> Floats:
    """Turns weights on a head's logits into weights on the tensor that those are made from."""
    spread = np.zeros(values.shape, np.float32)
    if head.detector:  # the weights are on one row of the table of candidates
        row = int(np.abs(weights[0]).sum(axis=1).argmax())
        fields = by_candidate(head, values)[0, row].astype(float).clip(min=1e-8)
        # A batch of the row alone: as it is, and then with each field perturbed in turn.
        rows = fields * (1 + FIELD_STEP * np.eye(len(fields) + 1, len(fields), -1))
        scores = class_scores(head, rows) @ weights[0, row, FIRST_SCORE:]
        by_candidate(head, spread)[0, row] = (scores[1:] - scores[0]) / (FIELD_STEP * fields)
        return spread
    shape, axis = [1, *head.grid], head.channel_axis if head.grid else 1
    own, chances = (
        np.moveaxis(x.reshape(*shape[:axis], head.units, *shape[axis:]), axis, -1)
        for x in (spread, values.astype(float))
    )
    if head.kind == "binary":
        weights = weights[..., 1:] - weights[..., :1]
    if head.has_logits or not head.has_probabilities:
        own[:] = weights
    elif head.kind == "softmax":  # the top class counts as 1 minus the others
        slopes = weights / (chances + TINY)
        own[:] = slopes - (slopes * (chances > 0.5)).sum(-1, keepdims=True)
    else:
        own[:] = weights * (1 / (chances + TINY) + 1 / (1 - chances + ROUNDING))
    return spread
