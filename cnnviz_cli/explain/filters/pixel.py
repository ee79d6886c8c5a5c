"""The classic recipe: normalised gradient steps on the pixels themselves."""

from collections.abc import Sequence

import numpy as np

from cnnviz_cli.explain.activations import standardised
from cnnviz_cli.explain.filters.result import Pattern
from cnnviz_cli.models.model import Model
from cnnviz_cli.models.targets import Target
from cnnviz_cli.runtime.probe import Probe
from cnnviz_cli.support.arrays import Floats, Size

CROP_SHARE = 25 / 200
# The recipe's noise and step suit a network whose inputs span about this much from black to white.
SENSIBLE_SPANS = (0.5, 10)


def ascend_pixels(
    probe: Probe, targets: Sequence[Target], size: Size, steps: int, rate: float, seed: int
) -> list[Pattern]:
    (width, height), indices = size, [target.index for target in targets]
    shape = (height, width, probe.model.description.channels)
    # Spelt out in full: NumPy is several times slower along an axis of three channels.
    centre, spread = (np.broadcast_to(part, shape).copy() for part in _units(probe.model))
    noise = [np.random.default_rng([seed, index]).uniform(0.4, 0.6, shape) for index in indices]
    images = np.array(noise, np.float32)
    moved = np.zeros(len(indices), bool)
    for _ in range(steps):
        gradients = probe.pixel_gradient(images * spread + centre, targets).at_pixels * spread
        for number, gradient in enumerate(gradients):
            # Scaled first, or the squares of a deep layer's small gradients would underflow.
            if largest := np.abs(gradient).max():
                gradient /= largest
                images[number] += gradient * (rate / np.sqrt(np.square(gradient).sum()))
                moved[number] = True
    values = probe.pixel_gradient(images * spread + centre, targets).scores
    top, left = int(height * CROP_SHARE), int(width * CROP_SHARE)
    return [
        Pattern(
            index, standardised(image)[top : height - top, left : width - left], value, not alive
        )
        for index, image, value, alive in zip(indices, images, values, moved, strict=True)
    ]


def _units(model: Model) -> tuple[Floats, Floats]:
    """pixel = unit × spread + centre, in the units that the first convolution receives.

    Where those are unscaled, as VGG's are, −1…1 stands in.
    """
    normalization, stem = model.normalization, model.description.stem
    centre, spread = (
        np.array(normalization.mean, np.float32),
        np.array(normalization.std, np.float32),
    )
    if not SENSIBLE_SPANS[0] <= 255 * stem.gain / spread.mean() <= SENSIBLE_SPANS[1]:
        return np.array([127.5], np.float32), np.array([127.5], np.float32)
    return centre - spread * (stem.offset / stem.gain), spread / stem.gain
