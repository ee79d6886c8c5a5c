"""Feature visualisation after Olah et al., 2017: Adam on a spectrum, under jitter."""

from collections.abc import Sequence

import numpy as np

from cnnviz_cli.explain.filters.jitter import Warp
from cnnviz_cli.explain.filters.result import Pattern
from cnnviz_cli.explain.filters.spectrum import Spectrum
from cnnviz_cli.models.targets import Target
from cnnviz_cli.runtime.probe import Probe
from cnnviz_cli.support.arrays import Floats, Size

START_NOISE = 0.01
# Networks ignore contrast, and are content with faint marks unless these have to outshine noise.
PIXEL_NOISE = 25
# Whatever the gradient stops asking for fades, which clears the clutter of earlier steps.
FADING = 0.3
SQUARE_MOMENTUM = 0.999
# Momentum is 1 − this / steps: a short ascent cannot wait for a long memory to turn.
FORGETTING = 25
# Plain Adam moves every wave equally fast, however faint its gradient, and blotches simple filters.
FLOOR = 0.2
ROUNDING = 1e-6


def ascend_spectrum(
    probe: Probe, targets: Sequence[Target], size: Size, steps: int, rate: float, seed: int
) -> list[Pattern]:
    spectrum = Spectrum(size, probe.model.description.channels)
    indices = [target.index for target in targets]
    momentum = max(0, 1 - FORGETTING / steps)
    climbers = [_Climber(spectrum, np.random.default_rng([seed, i]), momentum) for i in indices]
    for step in range(steps):
        jittered = [climber.jittered() for climber in climbers]
        found = probe.pixel_gradient(jittered, targets, "soft", low_precision=step > 0)
        if step == 0:
            at_first = found.preactivations
        # Smaller steps at the end let the last jitters' noise settle.
        for climber, gradient in zip(climbers, found.at_pixels, strict=True):
            climber.climb(gradient, rate * min(1, 3 * (1 - step / steps)))
    finished = np.stack([climber.picture for climber in climbers]).round()
    found = probe.pixel_gradient(finished, targets, "soft")
    seen = np.array([at_first, found.preactivations])
    still = np.ptp(seen, axis=0) <= ROUNDING * np.abs(seen).max(axis=0)
    return list(map(Pattern, indices, finished.astype(np.uint8), found.scores, still.tolist()))


class _Climber:
    """One picture's parameters, random numbers and Adam state; a batch shares nothing."""

    def __init__(self, spectrum: Spectrum, rng: np.random.Generator, momentum: float) -> None:
        self._spectrum, self._rng, self._momentum = spectrum, rng, momentum
        self._parameters = START_NOISE * rng.standard_normal(spectrum.shape, np.float32)
        self._mean = np.zeros(spectrum.shape, np.float32)
        self._square = np.zeros(spectrum.shape, np.float32)
        self._steps = 0
        self.picture = spectrum.pixels(self._parameters)

    def jittered(self) -> Floats:
        height, width, _ = self.picture.shape
        self._warp = Warp.random(Size(width, height), self._rng)
        noise = PIXEL_NOISE * self._rng.standard_normal(self.picture.shape, np.float32)
        return (self._warp.apply(self.picture) + noise).clip(0, 255)

    def climb(self, gradient: Floats, rate: float) -> None:
        """`gradient` is at the pixels that `jittered` gave last."""
        if not gradient.any():
            return
        # Normalised, so that neither the layer's scale nor one violent step matters.
        pull = self._warp.pull_back(gradient / np.abs(gradient).max())
        pull = self._spectrum.pull_back(self.picture, pull) / self._spectrum.gains
        pull /= np.sqrt(np.square(pull).mean()) + 1e-20
        self._steps += 1
        self._mean += (1 - self._momentum) * (pull - self._mean)
        self._square += (1 - SQUARE_MOMENTUM) * (np.square(pull) - self._square)
        square = self._square + FLOOR * self._square.mean(axis=(1, 2), keepdims=True)
        spread = np.sqrt(square / (1 - SQUARE_MOMENTUM**self._steps)) + 1e-8
        agreement = self._mean / (1 - self._momentum**self._steps) / spread  # ±1 if all agree
        self._parameters *= 1 - min(1, rate * FADING) * np.maximum(1 - np.square(agreement), 0)
        self._parameters += rate * agreement
        self.picture = self._spectrum.pixels(self._parameters)
