"""A picture held as a spectrum, so that a step changes shapes as much as it changes pixels."""

import numpy as np

from cnnviz_cli.support.arrays import Floats, Size

# A square root of the covariance of RGB in ImageNet, as measured for Olah et al., 2017.
_COLOUR_ROOT = np.array([[0.26, 0.09, 0.02], [0.27, 0.00, -0.05], [0.27, -0.09, 0.03]], np.float32)
COLOUR_MIX = _COLOUR_ROOT / np.linalg.norm(_COLOUR_ROOT, axis=0).max()
AMPLITUDE = 0.18
# Amplitudes in photos fall about as 1 / frequency; a little faster keeps grain down.
DECAY = 1.2
# Waves longer than this many cycles a picture get no further boost, and the overall colour gets
# more: otherwise long waves paint blotches before any pattern can form.
SLOWEST_CYCLES, FLAT_CYCLES = 2.0, 0.6


class Spectrum:
    """Parameters are real: channels × height × (width // 2 + 1) complex numbers, as pairs."""

    def __init__(self, size: Size, channels: int) -> None:
        self._size = (size.height, size.width)
        frequency = np.hypot(np.fft.fftfreq(size.height)[:, None], np.fft.rfftfreq(size.width))
        frequency = np.maximum(frequency, SLOWEST_CYCLES / max(size))
        frequency[0, 0] = FLAT_CYCLES / max(size)
        self._scale = (AMPLITUDE / frequency**DECAY).astype(np.float32)
        # The columns between the first and the Nyquist one stand for their mirror images too.
        columns = np.arange(frequency.shape[1])
        self._copies = np.where((columns > 0) & (2 * columns < size.width), 2, 1).astype(np.float32)
        self._mix = COLOUR_MIX if channels == 3 else np.ones((1, 1), np.float32)
        self.gains = self._scale.repeat(2, axis=1)  # how far each parameter moves the picture
        self.shape = (channels, size.height, 2 * frequency.shape[1])

    def pixels(self, parameters: Floats) -> Floats:
        """Height × width × channels, inside 0–255 by way of a sigmoid."""
        planes = np.fft.irfft2(
            parameters.view(np.complex64) * self._scale, self._size, norm="ortho"
        )
        mixed = np.einsum("ck,khw->chw", self._mix, planes)
        return np.ascontiguousarray(np.moveaxis(127.5 * (1 + np.tanh(mixed / 2)), 0, 2))

    def pull_back(self, pixels: Floats, gradient: Floats) -> Floats:
        """The gradient at the parameters, from the one at the pixels that they gave."""
        mixed = np.ascontiguousarray(np.moveaxis(gradient * pixels * (1 - pixels / 255), 2, 0))
        planes = np.einsum("ck,chw->khw", self._mix, mixed)
        waves = np.fft.rfft2(planes, norm="ortho") * (self._scale * self._copies)
        return np.ascontiguousarray(waves, np.complex64).view(np.float32)
