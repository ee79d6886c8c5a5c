"""Feature visualisation after Olah et al., 2017: Adam on a spectrum, under jitter."""

from collections.abc import Sequence

import numpy as np

from cnnviz_cli.arrays import Floats
from cnnviz_cli.engine.filters.jitter import Warp
from cnnviz_cli.engine.filters.objective import Objective
from cnnviz_cli.engine.filters.result import Pattern
from cnnviz_cli.engine.filters.spectrum import Spectrum

START_NOISE = 0.01
# Tried afresh at each step while closed ReLUs upstream let no gradient through.
WAKING_NOISE = 1.0
MOMENTUM, SQUARE_MOMENTUM = 0.9, 0.999


def ascend_spectrum(
    objective: Objective, indices: Sequence[int], steps: int, rate: float, seed: int
) -> list[Pattern]:
    spectrum = Spectrum(objective.size, objective.probe.model.description.channels)
    climbers = [_Climber(spectrum, np.random.default_rng([seed, index])) for index in indices]
    weights = objective.weights(indices)
    for step in range(steps):
        pictures = [spectrum.pixels(climber.parameters) for climber in climbers]
        warps = [Warp.random(objective.size, climber.rng) for climber in climbers]
        seen = np.stack([warp.apply(p) for warp, p in zip(warps, pictures, strict=True)])
        gradients = objective.gradient.run(seen, weights)[1]
        for climber, picture, warp, gradient in zip(
            climbers, pictures, warps, gradients, strict=True
        ):
            climber.climb(
                spectrum.pull_back(picture, warp.pull_back(gradient)), rate * schedule(step / steps)
            )
    finished = np.stack([spectrum.pixels(climber.parameters) for climber in climbers]).round()
    values = objective.values(finished, weights)
    return [
        Pattern(index, picture.astype(np.uint8), value, dead=not climber.steps)
        for index, picture, value, climber in zip(indices, finished, values, climbers, strict=True)
    ]


def schedule(done: float) -> float:
    """Smaller steps at the end let the last jitters' noise settle."""
    return min(1, 3 * (1 - done))


class _Climber:
    """One picture's parameters, random numbers and Adam state; nothing is shared across a batch."""

    def __init__(self, spectrum: Spectrum, rng: np.random.Generator) -> None:
        self.rng = rng
        self.parameters = START_NOISE * rng.standard_normal(spectrum.shape, np.float32)
        self.steps = 0
        self._mean = np.zeros(spectrum.shape, np.float32)
        self._square = np.zeros(spectrum.shape, np.float32)

    def climb(self, gradient: Floats, rate: float) -> None:
        if not gradient.any():
            if not self.steps:
                self.parameters = WAKING_NOISE * self.rng.standard_normal(
                    gradient.shape, np.float32
                )
            return
        # Normalised, so that neither the layer's scale nor one violent step matters.
        gradient = gradient / np.abs(gradient).max()
        gradient /= np.sqrt(np.square(gradient).mean())
        self.steps += 1
        self._mean += (1 - MOMENTUM) * (gradient - self._mean)
        self._square += (1 - SQUARE_MOMENTUM) * (np.square(gradient) - self._square)
        spread = np.sqrt(self._square / (1 - SQUARE_MOMENTUM**self.steps)) + 1e-8
        self.parameters += rate / (1 - MOMENTUM**self.steps) * self._mean / spread
