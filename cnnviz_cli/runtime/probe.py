"""The engine's only view of a network: 0–255 RGB or grey pixels in, NumPy arrays out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from cnnviz_cli.models.model import Model
from cnnviz_cli.runtime.backend import Backend
from cnnviz_cli.runtime.jobs import (
    Activations,
    Ascent,
    InputGradient,
    Job,
    LayerGradient,
    Program,
    Scores,
)
from cnnviz_cli.support import machine
from cnnviz_cli.support.arrays import Floats, Size
from cnnviz_cli.support.errors import NotFiniteError

LARGEST_BATCH = 32


@dataclass(frozen=True)
class LayerPass:
    """One image's trip through the network, from which any class's gradient is cheap."""

    logits: Floats
    activation: Floats
    gradient: Callable[[int], Floats]


@dataclass(frozen=True)
class Slope:
    units: Floats
    gradient: Floats  # of Σ weights × units, at the pixels


@dataclass(frozen=True)
class PixelGradient:
    """`run` takes a batch of pixels, and weights on the head's units."""

    batch_size: int
    run: Callable[[Floats, Floats], Slope]


@dataclass(frozen=True)
class Landscape:
    """A target to climb, `batch_size` pictures at most at a time.

    `towards` takes each picture's weights on the target, and gives a function of their pixels:
    the gradient of Σ weights × target and, if soft, the target and the drive behind its activation.
    """

    shape: tuple[int, ...]  # of the target, for one picture
    batch_size: int
    towards: Callable[[Floats], Callable[[Floats], list[Floats]]]
    target: Callable[[Floats], Floats]  # unless soft


class Probe:
    """Safe to share between threads."""

    def __init__(self, model: Model, backend: Backend) -> None:
        self.model = model
        self.backend = backend
        self.on_passes: Callable[[int], None] = lambda count: None
        self._scoring_layer: str | None = None

    def logits(self, pixels: Floats) -> Floats:
        """Batch × classes."""
        head = self.model.head
        # Scores come from Grad-CAM's program: one conversion and one cache entry serve both.
        layer = self._scoring_layer or head.default_layer
        shared = (
            self.backend.compiled(LayerGradient(head.name, layer), self._sample) if layer else None
        )
        program = shared or self._program(Scores(head.name))
        (units,) = self._run(program, [self.model.recipe.apply(pixels)], wanted=1)
        return head.logits(_finite(units))

    def activations(self, image: Floats, layers: Sequence[str]) -> list[Floats]:
        program = self._program(Activations(tuple(layers)))
        return [
            _finite(maps[0]) for maps in self._run(program, [self.model.recipe.apply(image[None])])
        ]

    def through(self, image: Floats, layer: str) -> LayerPass:
        head = self.model.head
        program = self._program(LayerGradient(head.name, layer))
        self._scoring_layer = layer
        units, activation, *state = self._run(program, [self.model.recipe.apply(image[None])])

        def gradient(index: int) -> Floats:
            return _finite(program.run(1, [head.direction(index)[None], *state])[0][0])

        return LayerPass(head.logits(_finite(units))[0], _finite(activation[0]), gradient)

    def pixel_gradient(self, *, guided: bool = False) -> PixelGradient:
        program = self._program(InputGradient(self.model.head.name, guided))
        recipe = self.model.recipe

        def run(pixels: Floats, weights: Floats) -> Slope:
            inputs = [recipe.apply(pixels), np.ascontiguousarray(weights, np.float32)]
            units, gradient = self._run(program, inputs)
            return Slope(units, recipe.pull_back(_finite(gradient)))

        return PixelGradient(self._batch_size(program), run)

    def landscape(self, size: Size, layer: str | None, *, soft: bool = False) -> Landscape:
        """Of a layer's output or, without one, the head's units."""
        program = self._program(Ascent(size, None if layer else self.model.head.name, layer, soft))
        recipe = self.model.recipe

        def run(stage: int, pixels: Floats, *state: Floats) -> list[Floats]:
            outputs = program.run(stage, [recipe.apply(pixels), *state])
            self.on_passes(len(pixels))
            return list(map(_finite, outputs))

        def towards(weights: Floats) -> Callable[[Floats], list[Floats]]:
            state = program.run(0, [np.ascontiguousarray(weights, np.float32)])

            def step(pixels: Floats) -> list[Floats]:
                gradient, *values = run(1, pixels, *state)
                return [recipe.pull_back(gradient), *values]

            return step

        shape, batch_size = program.input_shapes[0], self._batch_size(program, size)
        return Landscape(shape, batch_size, towards, lambda pixels: run(2, pixels)[0])

    def _program(self, job: Job) -> Program:
        return self.backend.program(job, self._sample)

    def _sample(self, shape: tuple[int, ...]) -> Floats:
        return self.model.recipe.apply(np.random.default_rng(0).uniform(0, 255, (1, *shape)))

    def _run(
        self, program: Program, inputs: list[Floats], wanted: int | None = None
    ) -> list[Floats]:
        step, parts = self._batch_size(program), []
        for start in range(0, len(inputs[0]), step):
            batch = [array[start : start + step] for array in inputs]
            parts.append(program.run(0, batch, wanted))
            self.on_passes(len(batch[0]))
        return (
            parts[0]
            if len(parts) == 1
            else [np.concatenate(part) for part in zip(*parts, strict=True)]
        )

    def _batch_size(self, program: Program, size: Size | None = None) -> int:
        """As many images as fit in half the free memory, with a batch under way on every core."""
        if not program.batches:
            return 1
        per_image = self.model.working_bytes(size or self.model.description.input_size)
        fitting = machine.available_memory() // (2 * machine.cores() * per_image)
        return max(1, min(LARGEST_BATCH, fitting))


def _finite(values: Floats) -> Floats:
    if not np.isfinite(values).all():
        raise NotFiniteError(
            "the model gives NaN or infinite values. Check its weights and --preprocess."
        )
    return values
