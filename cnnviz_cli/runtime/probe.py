"""Runs any network in one way: RGB or grey pixels from 0 to 255 in, NumPy arrays out."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from cnnviz_cli.images.fit import Levels
from cnnviz_cli.models.description import LayerInfo
from cnnviz_cli.models.heads import Head
from cnnviz_cli.models.likeness import Likeness
from cnnviz_cli.models.model import Model
from cnnviz_cli.models.targets import Target
from cnnviz_cli.runtime.backend import Backend
from cnnviz_cli.runtime.jobs import (
    AttentionGradient,
    Forward,
    Gates,
    Job,
    LayerGradient,
    OpenPass,
    OutOfMemoryError,
    PixelGradient,
)
from cnnviz_cli.support import machine
from cnnviz_cli.support.arrays import Floats, Size
from cnnviz_cli.support.errors import NotFiniteError
from cnnviz_cli.tasks.table import task_of
from cnnviz_cli.tasks.task import Focus, Task

Item = TypeVar("Item")
Result = TypeVar("Result")
LARGEST_BATCH_PER_CORE = 32
# For one layer's output. Larger arrays get fresh pages at every call, and so cost more per picture.
CPU_BATCH_BYTES = 16 << 20

# Called with the size of each finished batch. A call sets it in its threads, to show progress.
on_passes: ContextVar[Callable[[int], None]] = ContextVar("on_passes", default=lambda count: None)


@dataclass(frozen=True)
class Pass:
    """The results of one image's forward pass."""

    pixels: Floats
    layers: tuple[LayerInfo, ...]
    maps: list[Floats]  # for each layer
    logits: Floats  # one for each class
    raw: Floats  # the head's whole output, which the task decodes


@dataclass(frozen=True)
class Gradient:
    """The gradient at the pixels and the scores, with a row for each image of a batch."""

    at_pixels: Floats
    outputs: Floats  # every class's logit, or every channel's mean
    scores: list[float]  # the target's
    preactivations: list[float]  # with soft gates, the target's before the layer's activation


class Probe:
    """A model and its runtime. Threads may share it, as no call depends on an earlier one."""

    def __init__(self, model: Model, backend: Backend, fast: bool = False) -> None:
        self.model = model
        self.backend = backend
        self.fast = fast and bool(backend.low_precision)  # the numbers are approximate
        self.focus: Focus | None = None  # the part of the output that its logits are about

    @property
    def task(self) -> Task:
        return task_of(self.model)

    def focused(self, focus: Focus) -> "Probe":
        """The same network as a classifier of one part of its output, such as a region or a box."""
        probe = copy(self)
        probe.focus = focus
        return probe

    def forward(self, pixels: Floats, layers: Sequence[LayerInfo]) -> Pass:
        """Runs one image, and keeps the outputs of these layers."""
        outputs = self._run(Forward(self.model.head, _names(layers)), [[pixels]])
        *maps, raw, logits = (batch[0] for batch in outputs)
        old, new = self.model.description.input_size, Size.of(pixels)
        if new != old:
            layers = [x.resized(old, new, m.shape[:2]) for x, m in zip(layers, maps, strict=True)]
        return Pass(pixels, tuple(layers), maps, logits, raw)

    def logits(self, images: Iterable[Floats], layers: Sequence[LayerInfo] | None = None) -> Floats:
        """Returns images × classes. `layers` picks the program of `forward` that is reused."""
        head = self.model.head
        job = Forward(head, head.default_layers if layers is None else _names(layers))
        return self._run(job, ([pixels] for pixels in images), slice(-1, None))[0]

    def activations(self, pixels: Floats, layers: Sequence[LayerInfo]) -> list[Floats]:
        """Returns each layer's output for one image. The model needs no head for this."""
        return [maps[0] for maps in self._run(Forward(None, _names(layers)), [[pixels]])]

    def layer_gradients(
        self, forward: Pass, target: Target, per_cell: bool = False
    ) -> list[Floats]:
        """Returns the target's gradient at each layer of the pass, running only later layers."""
        job = LayerGradient(self.model.head, _names(forward.layers), per_cell)
        row = [forward.pixels, target.weights(len(forward.logits)), *forward.maps]
        return [gradient[0] for gradient in self._run(job, [row])]

    def weighted_attention(self, pixels: Floats, weights: Floats) -> Floats:
        """Returns attention × the gradient of the weighted logits: blocks × queries × keys."""
        return np.asarray(self._run(AttentionGradient(self.model.head), [[pixels, weights]])[0][0])

    def held_attention(self, pixels: Floats, weights: Floats) -> list[Floats]:
        """Returns the three outputs of a held `AttentionGradient`, for one image."""
        job = AttentionGradient(self.model.head, held=True)
        return [batch[0] for batch in self._run(job, [[pixels, weights]])]

    def pixel_gradient(
        self,
        images: Sequence[Floats] | Floats,
        targets: Sequence[Target],
        gates: Gates = "true",
        centre_only: bool = False,
        low_precision: bool = False,
    ) -> Gradient:
        """Returns the gradient of each image's target at its pixels. Images may have any size.

        The targets must all be in one layer, or all in the head.
        `low_precision` allows reduced precision, for a loop whose result is only a picture.
        """
        model, layer = self.model, targets[0].layer
        count = model.description.layer(layer).channels if layer else model.head.class_count
        job = PixelGradient(layer or model.head, Size.of(images[0]), gates, centre_only)
        rows = ([x, target.weights(count)] for x, target in zip(images, targets, strict=True))
        gradient, *scores = self._run(job, rows, low_precision=low_precision)
        after, before = (list(map(float, map(Target.score, targets, rows))) for rows in scores)
        return Gradient(model.normalization.pull_back(gradient), scores[0], after, before)

    @property
    def takes_batches(self) -> bool:
        """Whether a job's pictures should be gathered for `in_batches`."""
        gives_logits = self.task.is_per_picture and not self.model.likeness
        return self.backend.is_shared and self.backend.batches and gives_logits

    def in_batches(
        self,
        images: Sequence[Levels],
        layers: Sequence[LayerInfo],
        use: Callable[[range, OpenPass], list[Result]],
    ) -> list[Result]:
        """Run the images in as few calls as memory allows, and join what `use` makes of each.

        `use` gets the numbers of a call's images, and returns a result for each of them.
        """
        job, normalization = Forward(self.model.head, _names(layers)), self.model.normalization

        def run(rows: Sequence[int]) -> list[Result]:
            numbers = range(rows[0], rows[-1] + 1)
            pixels = [images[row] for row in rows]
            return self.backend.open_pass(job, pixels, normalization, partial(use, numbers))

        size = self.model.description.input_size
        parts = self._batched(run, range(len(images)), lambda: self.batch_size(size), True)
        return [result for part in parts for result in part]

    def batch_size(self, size: Size) -> int:
        """Returns how many images of this size fit in half of the free memory."""
        backend = self.backend
        if not backend.batches:
            return 1
        fitting = backend.free_memory() // (2 * self.model.working_bytes(size))
        if not backend.is_shared:  # a batch is then under way on every core
            fitting = min(fitting // machine.cores(), LARGEST_BATCH_PER_CORE)
        elif backend.device == "cpu":
            largest = max(math.prod(layer.shape) for layer in self.model.description.layers)
            fitting = min(fitting, CPU_BATCH_BYTES // (4 * largest))
        return max(1, min(backend.largest_batch, fitting))

    def _batched(
        self,
        run: Callable[[Sequence[Item]], Result],
        items: Iterable[Item],
        batch_size: Callable[[], int],
        counts: bool,
    ) -> Iterator[Result]:
        """What `run` gives for each batch of the items. Running out of memory halves a batch."""
        backend, waiting = self.backend, iter(items)
        first = list(itertools.islice(waiting, 2))
        step = batch_size() if len(first) > 1 else 1  # measuring the memory takes time
        waiting = itertools.chain(first, waiting)
        while batch := list(itertools.islice(waiting, step)):
            # One image may have been run together with other threads' images.
            size = len(batch) if len(batch) > 1 else backend.largest_batch
            try:
                yield run(batch)
            except OutOfMemoryError:
                if size == 1:
                    raise
                backend.largest_batch = min(backend.largest_batch, size // 2)
                step, waiting = min(step, size // 2), itertools.chain(batch, waiting)
            else:
                on_passes.get()(len(batch) if counts else 0)

    def _run(
        self,
        job: Job,
        rows: Iterable[Sequence[Floats]],
        wanted: slice = slice(None),
        low_precision: bool = False,
    ) -> list[Floats]:
        """Runs a job in batches. Each row is one image's pixels, and its other inputs."""
        preprocess = self.model.normalization.apply
        likeness = self.model.likeness if _head_of(job) else None
        if likeness:  # the runtime knows only the encoder
            own = likeness.encoder
            job = replace(job, of=own) if isinstance(job, PixelGradient) else replace(job, head=own)
        program = self.backend.program(job, preprocess)
        size = job.size if isinstance(job, PixelGradient) else self.model.description.input_size

        def run(inputs: Sequence[Floats]) -> list[Floats]:
            if low_precision or (self.fast and isinstance(job, Forward)):
                return self.backend.low_precision_program(job, preprocess, inputs).run(inputs)
            return program.run(inputs)

        def run_rows(batch: Sequence[Sequence[Floats]]) -> list[Floats]:
            pixels, *others = (np.array(column, np.float32) for column in zip(*batch, strict=True))
            by_class = partial(self._by_cosine, likeness) if likeness else self._by_class
            return by_class(run, job, [preprocess(pixels), *others])[wanted]

        def batch_size() -> int:
            return self.batch_size(size) if program.batches else 1

        parts = list(self._batched(run_rows, rows, batch_size, not isinstance(job, LayerGradient)))
        outputs = (
            parts[0] if len(parts) == 1 else list(map(np.concatenate, zip(*parts, strict=True)))
        )
        if not all(np.isfinite(values).all() for values in outputs):
            if self.model.chosen_output == "probabilities":
                raise NotFiniteError("the model's numbers are outside 0-1. Check --output.")
            raise NotFiniteError(
                "the model gives NaN or infinite values. Check its weights and --preprocess."
            )
        return outputs

    def _by_class(
        self, run: Callable[[Sequence[Floats]], list[Floats]], job: Job, inputs: Sequence[Floats]
    ) -> list[Floats]:
        """Runs a job whose weights and scores are by class, whatever shape the raw output has.

        A forward pass gives the raw output too, just before the classes' logits.
        """
        if not _head_of(job):
            return run(inputs)
        if isinstance(job, Forward):
            *maps, raw = run(inputs)
            logits = (self.focus or self.task).logits(raw)
            return [*maps, raw, logits if np.isfinite(raw).all() else logits * np.nan]
        if (focus := self.focus or self.task.focus(None, None)) is None:
            return run(inputs)
        images, weights, *held = inputs
        outputs = run([images, focus.weights(weights), *held])
        is_scored = isinstance(job, PixelGradient)
        return [outputs[0], *map(focus.scores, outputs[1:])] if is_scored else outputs

    def _by_cosine(
        self,
        likeness: Likeness,
        run: Callable[[Sequence[Floats]], list[Floats]],
        job: Job,
        inputs: Sequence[Floats],
    ) -> list[Floats]:
        """As `_by_class`, for a job of the encoder under a cosine head."""
        if isinstance(job, Forward):
            *maps, embeddings = run(inputs)
            return [*maps, *[likeness.logits(embeddings)] * 2]
        images, weights, *held = inputs
        # The gradient at an embedding depends on the embedding, so that takes a pass of its own.
        if isinstance(job, PixelGradient):
            embeddings = run([images, weights @ likeness.references])[1]
            gradient = run([images, likeness.pulled_back(weights, embeddings, exact=True)])[0]
            return [gradient, *[likeness.logits(embeddings)] * 2]
        layers = job.layers if isinstance(job, LayerGradient) else job.head.default_layers
        forward = self.backend.program(Forward(job.head, layers), self.model.normalization.apply)
        embeddings = np.concatenate([forward.run([image[None]])[-1] for image in images])
        return run([images, likeness.pulled_back(weights, embeddings, exact=False), *held])


def _head_of(job: Job) -> Head | None:
    of = job.of if isinstance(job, PixelGradient) else job.head
    return of if isinstance(of, Head) else None


def _names(layers: Sequence[LayerInfo]) -> tuple[str, ...]:
    return tuple(layer.name for layer in layers)
