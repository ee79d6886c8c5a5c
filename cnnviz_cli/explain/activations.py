"""Turns a layer's output into pictures of its channels."""

from collections.abc import Sequence

import numpy as np

from cnnviz_cli.support.arrays import Bytes, Floats
from cnnviz_cli.support.choices import Scale


def standardised(values: Floats, axes: tuple[int, ...] | None = None) -> Bytes:
    """Scales values to mean 128 and deviation 64, clipped to a byte. A constant becomes 128."""
    exact = values.astype(np.float64)
    varies = np.ptp(exact, axis=axes, keepdims=True) > 0
    centred = (exact - exact.mean(axis=axes, keepdims=True)) * varies
    deviation = np.where(varies, exact.std(axis=axes, keepdims=True), 1)
    levels: Bytes = np.clip(centred / deviation * 64 + 128, 0, 255).astype(np.uint8)
    return levels


def span(values: Floats) -> tuple[float, float]:
    """Returns the values that `standardised` maps to 0 and to 255: the mean ± 2 deviations."""
    mean, deviation = float(values.mean(dtype=np.float64)), float(values.std(dtype=np.float64))
    return mean - 2 * deviation, mean + 2 * deviation


def tiles(activation: Floats, scale: Scale = "channel") -> Bytes:
    """Returns colour-map levels, height × width × channels. A silent channel stays at 0.

    Args:
        activation: A layer's output for one image.
        scale: Whether each channel is standardised alone, or the whole layer together.
    """
    levels = standardised(activation, (0, 1) if scale == "channel" else None)
    levels[..., dead_channels(activation)] = 0
    return levels


def by_cell(activation: Floats) -> Floats:
    """Returns a layer's output for one image as cells × channels."""
    return activation.reshape(-1, activation.shape[-1])


def dead_channels(activation: Floats) -> list[int]:
    """Lists the channels that are zero everywhere for this one image."""
    return [int(channel) for channel in np.flatnonzero(~by_cell(activation).any(axis=0))]


def strongest(activation: Floats, among: Sequence[int], count: int) -> list[int]:
    """Returns the `count` channels of `among` with the highest mean, best first.

    Silent channels come last, since their 0 would beat a negative mean.
    """
    cells = by_cell(activation)
    means = np.where(cells.any(axis=0), cells.mean(axis=0), -np.inf)
    return sorted(among, key=lambda channel: -means[channel])[:count]
