"""Makes pictures of what a filter or a class looks for, and finds examples of it in photos."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cnnviz_cli.explain.activations import standardised
from cnnviz_cli.explain.explain import explain
from cnnviz_cli.explain.question import Question, Subject
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.images.geometry import Box, peak
from cnnviz_cli.models.description import LayerInfo
from cnnviz_cli.models.model import Model
from cnnviz_cli.models.predictions import prediction
from cnnviz_cli.models.targets import Target
from cnnviz_cli.runtime.jobs import UnsupportedSizeError
from cnnviz_cli.runtime.probe import Probe
from cnnviz_cli.support.arrays import Bytes, Floats, Size


@dataclass(frozen=True)
class Pattern:
    """The picture that an ascent made for one filter or class."""

    index: int
    picture: Bytes  # height × width × channels, after any slices or frames
    activation: float
    dead: bool  # nothing that was tried moved the filter, so the picture is only noise


SHIFT_SHARE = 1 / 7
ZOOM = 0.1
DEGREES = 10


class Warp:
    """A small shift, zoom and rotation, which a real feature survives and noise does not.

    It resamples bilinearly about the centre, and mirrors the picture at its edges. All slices or
    frames of a stack move alike.
    """

    def __init__(self, size: Size, shift: tuple[float, float], zoom: float, degrees: float) -> None:
        width, height = size.plane
        x = np.arange(width, dtype=np.float32) - (width - 1) / 2
        y = np.arange(height, dtype=np.float32)[:, None] - (height - 1) / 2
        cos, sin = math.cos(math.radians(degrees)) / zoom, math.sin(math.radians(degrees)) / zoom
        left, across = _neighbours(cos * x - sin * y + ((width - 1) / 2 - shift[0]), width)
        top, down = _neighbours(sin * x + cos * y + ((height - 1) / 2 - shift[1]), height)
        corner = top * width + left
        self._sources = np.stack([corner, corner + 1, corner + width, corner + width + 1])
        self._shares = np.stack(
            [(1 - down) * (1 - across), (1 - down) * across, down * (1 - across), down * across]
        )

    @classmethod
    def random(cls, size: Size, rng: np.random.Generator, strength: float = 1) -> "Warp":
        x, y, zoom, turn = map(float, rng.uniform(-strength, strength, 4))
        reach = SHIFT_SHARE * max(size.plane)
        return cls(size, (x * reach, y * reach), 1 + ZOOM * zoom, DEGREES * turn)

    def apply(self, pixels: Floats) -> Floats:
        return _by_plane(
            lambda plane: (plane.take(self._sources) * self._shares).sum(axis=0), pixels
        )

    def pull_back(self, gradient: Floats) -> Floats:
        """Returns the gradient before the warp, given the one after it."""
        sources = self._sources.ravel()
        return _by_plane(
            lambda x: np.bincount(sources, (x * self._shares).ravel(), x.size), gradient
        )


def _by_plane(function: Callable[[Floats], Any], pixels: Floats) -> Floats:
    """Applies a function to the flattened pixels of each channel of each slice."""
    planes = np.moveaxis(pixels, -1, 0).reshape(-1, math.prod(pixels.shape[-3:-1]))
    results = np.array(list(map(function, planes)), np.float32)
    return np.moveaxis(results.reshape(-1, *pixels.shape[:-1]), 0, -1)


def _neighbours(position: Floats, length: int) -> tuple[np.typing.NDArray[np.intp], Floats]:
    """The pixel before each position, and how far it is towards the next."""
    last = length - 1
    mirrored = np.clip(last - np.abs(last - np.abs(position.ravel())), 0, last)
    before = np.minimum(np.floor(mirrored), last - 1)
    return before.astype(np.intp), mirrored - before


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
    """A picture held as a Fourier spectrum, so that a step changes shapes as much as pixels.

    The parameters are channels × height × (width // 2 + 1) complex numbers, as pairs of reals.
    """

    def __init__(self, size: Size, channels: int) -> None:
        self._size, self._axes = size[::-1], range(1, len(size) + 1)
        waves = [*map(np.fft.fftfreq, size[:0:-1]), np.fft.rfftfreq(size.width)]
        frequency = np.linalg.norm(np.meshgrid(*waves, indexing="ij"), axis=0)
        frequency = np.maximum(frequency, SLOWEST_CYCLES / max(size))
        frequency.flat[0] = FLAT_CYCLES / max(size)
        self._scale = (AMPLITUDE / frequency**DECAY).astype(np.float32)
        # The columns between the first and the Nyquist one stand for their mirror images too.
        columns = np.arange(frequency.shape[-1])
        self._copies = np.where((columns > 0) & (2 * columns < size.width), 2, 1).astype(np.float32)
        self._mix = COLOUR_MIX if channels == 3 else np.eye(channels, dtype=np.float32)
        self.gains = self._scale.repeat(2, axis=-1)  # how far each parameter moves the picture
        self.shape = (channels, *self.gains.shape)

    def pixels(self, parameters: Floats) -> Floats:
        """Returns the picture, height × width × channels. A sigmoid keeps it within 0–255."""
        planes = np.fft.irfftn(
            parameters.view(np.complex64) * self._scale, self._size, self._axes, "ortho"
        )
        mixed = np.einsum("ck,k...->c...", self._mix, planes)
        return np.ascontiguousarray(np.moveaxis(127.5 * (1 + np.tanh(mixed / 2)), 0, -1))

    def pull_back(self, pixels: Floats, gradient: Floats) -> Floats:
        """The gradient at the parameters, from the one at the pixels that they gave."""
        mixed = np.ascontiguousarray(np.moveaxis(gradient * pixels * (1 - pixels / 255), -1, 0))
        planes = np.einsum("ck,c...->k...", self._mix, mixed)
        waves = np.fft.rfftn(planes, axes=self._axes, norm="ortho") * (self._scale * self._copies)
        return np.ascontiguousarray(waves, np.complex64).view(np.float32)

    def enlarged(self, parameters: Floats, smaller: "Spectrum") -> Floats:
        """Returns the parameters that give the same picture as those of a smaller spectrum do."""
        waves = parameters.view(np.complex64) * smaller._scale
        rows, columns = ((side + 1) // 2 for side in smaller._size)  # without the Nyquist waves
        kept = np.r_[:rows, 1 - rows : 0]
        wide = np.zeros((len(waves), *self._scale.shape), np.complex64)
        wide[:, kept, :columns] = waves[:, kept, :columns]
        wide *= math.sqrt(math.prod(self._size) / math.prod(smaller._size)) / self._scale
        return wide.view(np.float32)


START_NOISE = 0.01
# Added at each step. Networks respond to faint marks too, and only noise forces some contrast.
PIXEL_NOISE = 25
# Weight decay for the parameters whose gradients disagree, which clears earlier steps' clutter.
FADING = 0.3
SQUARE_MOMENTUM = 0.999
# Momentum is 1 − this / steps, so that a short ascent can still change direction.
FORGETTING = 25
# Added to Adam's second moment. Without it, waves with faint gradients blotch simple filters.
ADAM_FLOOR = 0.2
ROUNDING = 1e-6


class Stage(NamedTuple):
    """The settings of a run of steps. `jitter` scales the warps."""

    momentum: float
    noise: float = PIXEL_NOISE
    jitter: float = 1


# A sketch has settled the layout under full jitter, so the few steps after it need less.
SKETCHING, FINISHING = Stage(0.5), Stage(0.3, 12, 0.35)
SKETCH_CELLS = (7, 10)  # across the layer's map, for the picture at its full size
SKETCH_FIELD, SKETCH_FILTERS = 0.75, 4


def can_sketch(probe: Probe, layer: LayerInfo, size: Size) -> bool:
    """Whether the layer's pictures may be begun at half size.

    That suits filters that each see most of the picture, and draw one thing in it. A texture would
    come out too coarse, and a later layer has too few cells at half size.
    """
    description = probe.model.description
    if description.rank == 3:
        return False
    cells = np.divide(layer.shape[1::-1], description.input_size) * size
    if cells.min() < SKETCH_CELLS[0] or cells.max() > SKETCH_CELLS[1]:
        return False
    noise = np.random.default_rng(0).uniform(0, 255, (*size[::-1], description.channels))
    # The same filters whichever are drawn, so that no picture depends on the others.
    targets = [Target(i, layer=layer.name) for i in range(min(SKETCH_FILTERS, layer.channels))]
    found = probe.pixel_gradient([noise] * len(targets), targets, "soft")
    energy = np.square(found.at_pixels, dtype=np.float64).sum(axis=(0, 1, 3))
    if not energy.any() or _width(energy) < SKETCH_FIELD * size.width:
        return False
    try:
        probe.pixel_gradient([noise[1::2, 1::2]], targets[:1], "soft")
    except UnsupportedSizeError:
        return False
    return True


def ascend_spectrum(
    probe: Probe,
    targets: Sequence[Target],
    size: Size,
    steps: int,
    rate: float,
    seed: int,
    sketch_steps: int = 0,
) -> list[Pattern]:
    """Feature visualisation after Olah et al., 2017: Adam on a spectrum, under random warps.

    `sketch_steps` come before `steps`, on a picture of half the size.
    """
    channels, indices = probe.model.description.channels, [target.index for target in targets]
    generators = [np.random.default_rng([seed, index]) for index in indices]

    def climb(optimisers: Sequence[_SpectrumAdam], rate: float, exact: bool = False) -> list[float]:
        jittered = [optimiser.jittered() for optimiser in optimisers]
        found = probe.pixel_gradient(jittered, targets, "soft", low_precision=not exact)
        for optimiser, gradient in zip(optimisers, found.at_pixels, strict=True):
            optimiser.step(gradient, rate)
        return found.preactivations

    spectrum = Spectrum(size, channels)
    if sketch_steps:
        small = Spectrum(Size(size.width // 2, size.height // 2), channels)
        sketches = [_SpectrumAdam(small, rng, SKETCHING) for rng in generators]
        for _ in range(sketch_steps):
            climb(sketches, rate)
        optimisers = [
            _SpectrumAdam(spectrum, rng, FINISHING, spectrum.enlarged(sketch.parameters, small))
            for rng, sketch in zip(generators, sketches, strict=True)
        ]
    else:
        stage = Stage(max(0, 1 - FORGETTING / steps))
        optimisers = [_SpectrumAdam(spectrum, rng, stage) for rng in generators]
    at_first = climb(optimisers, rate, exact=True)
    for step in range(1, steps):
        # Smaller steps at the end let the last jitters' noise settle.
        climb(optimisers, rate * min(1, 3 * (1 - step / steps)))
    finished = np.stack([optimiser.picture for optimiser in optimisers]).round()
    found = probe.pixel_gradient(finished, targets, "soft")
    seen = np.array([at_first, found.preactivations])
    still = np.ptp(seen, axis=0) <= ROUNDING * np.abs(seen).max(axis=0)
    return list(map(Pattern, indices, finished.astype(np.uint8), found.scores, still.tolist()))


class _SpectrumAdam:
    """Optimises one picture. It has its own random numbers, so batching changes nothing."""

    def __init__(
        self, spectrum: Spectrum, rng: np.random.Generator, stage: Stage, start: Floats | float = 0
    ) -> None:
        self._spectrum, self._rng = spectrum, rng
        self._momentum, self._noise, self._jitter = stage
        self.parameters = start + START_NOISE * rng.standard_normal(spectrum.shape, np.float32)
        self._mean = np.zeros(spectrum.shape, np.float32)
        self._square = np.zeros(spectrum.shape, np.float32)
        self._steps = 0
        self.picture = spectrum.pixels(self.parameters)

    def jittered(self) -> Floats:
        """Returns the picture with a new random warp and noise."""
        self._warp = Warp.random(Size.of(self.picture), self._rng, self._jitter)
        noise = self._noise * self._rng.standard_normal(self.picture.shape, np.float32)
        return (self._warp.apply(self.picture) + noise).clip(0, 255)

    def step(self, gradient: Floats, rate: float) -> None:
        """Takes one step of ascent. `gradient` is at the pixels that `jittered` gave last."""
        if not gradient.any():
            return
        # Normalised, so that neither the layer's scale nor one very large gradient matters.
        ascent = self._warp.pull_back(gradient / np.abs(gradient).max())
        ascent = self._spectrum.pull_back(self.picture, ascent) / self._spectrum.gains
        ascent /= np.sqrt(np.square(ascent).mean()) + 1e-20
        self._steps += 1
        self._mean += (1 - self._momentum) * (ascent - self._mean)
        self._square += (1 - SQUARE_MOMENTUM) * (np.square(ascent) - self._square)
        square = self._square + ADAM_FLOOR * self._square.mean(
            tuple(range(1, ascent.ndim)), keepdims=True
        )
        spread = np.sqrt(square / (1 - SQUARE_MOMENTUM**self._steps)) + 1e-8
        agreement = self._mean / (1 - self._momentum**self._steps) / spread  # ±1 if all agree
        self.parameters *= 1 - min(1, rate * FADING) * np.maximum(1 - np.square(agreement), 0)
        self.parameters += rate * agreement
        self.picture = self._spectrum.pixels(self.parameters)


CROP_SHARE = 25 / 200
# The recipe's noise and step suit a network whose inputs span about this much from black to white.
SENSIBLE_SPANS = (0.5, 10)


def ascend_pixels(
    probe: Probe, targets: Sequence[Target], size: Size, steps: int, rate: float, seed: int
) -> list[Pattern]:
    """The classic recipe: normalised gradient steps on the pixels themselves."""
    (width, height), indices = size.plane, [target.index for target in targets]
    shape = (*size[::-1], probe.model.description.channels)
    # Copied to full size, since NumPy broadcasts slowly along an axis of only three channels.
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
            index,
            standardised(image)[..., top : height - top, left : width - left, :],
            value,
            not alive,
        )
        for index, image, value, alive in zip(indices, images, values, moved, strict=True)
    ]


def _units(model: Model) -> tuple[Floats, Floats]:
    """Returns the centre and spread that turn the first convolution's input back into pixels.

    pixel = value × spread + centre. If that input is unscaled, as in VGG, −1 to 1 is used instead.
    """
    normalization, stem = model.normalization, model.description.stem
    centre, spread = (
        np.array(normalization.mean, np.float32),
        np.array(normalization.std, np.float32),
    )
    if not SENSIBLE_SPANS[0] <= 255 * stem.gain / spread.mean() <= SENSIBLE_SPANS[1]:
        return np.array([127.5], np.float32), np.array([127.5], np.float32)
    return centre - spread * (stem.offset / stem.gain), spread / stem.gain


# As shares of the input's side. Early filters see a few pixels, too few to recognise anything by.
SMALLEST_CROP = 1 / 8
CLASS_CROP = 1 / 2
FIELD_WEIGHT = 0.9
FIELD_FILTERS = 8


@dataclass(frozen=True)
class Response:
    """How strongly a filter responds to a photo, and where."""

    activation: float
    box: tuple[int, int, int, int]  # in pixels of the upright photo
    probability: float | None = None  # a class's


def filter_responses(
    probe: Probe, photo: Photo, layer: LayerInfo, indices: Sequence[int], field: float
) -> list[Response]:
    """Finds each filter's strongest cell, with a box `field` pixels wide on the model's input."""
    (maps,) = probe.activations(photo.pixels, [layer])
    assert layer.placement
    seen = layer.placement.inside(photo.seen)
    # Zero padding makes the outermost cells fire on the frame itself, in every photo alike.
    inner = np.full(maps.shape, -np.inf, np.float32)
    edge = 1 if min(maps.shape[:2]) > 4 else 0
    rows, columns = (slice(edge, length - edge) for length in maps.shape[:2])
    inner[rows, columns] = maps[rows, columns]
    return [
        Response(
            float(inner[..., i].max()), _box(photo, peak(inner[..., i], seen, photo.size), field)
        )
        for i in indices
    ]


def class_responses(
    probe: Probe, photo: Photo, layers: Sequence[LayerInfo], indices: Sequence[int]
) -> list[Response]:
    """Returns each class's logit, with a box around the peak of its map."""
    subject = Subject(probe, photo.pixels, layers)
    middle = (photo.size.width // 2, photo.size.height // 2)
    centres = [
        explain(Question(subject, Target(i))).peak(photo.size, photo.seen) or middle
        for i in indices
    ]
    predicted = (prediction(probe.model, subject.forward.logits, i) for i in indices)
    return [
        Response(one.logit, _box(photo, centre, CLASS_CROP * max(subject.size)), one.probability)
        for one, centre in zip(predicted, centres, strict=True)
    ]


def receptive_field(probe: Probe, layer: LayerInfo, indices: Sequence[int], size: Size) -> float:
    """The side, in pixels, of the square that holds nine tenths of a central cell's gradient."""
    description = probe.model.description
    noise = np.random.default_rng(0).uniform(0, 255, (*size[::-1], description.channels))
    targets = [Target(index, layer=layer.name) for index in indices[:FIELD_FILTERS]]
    found = probe.pixel_gradient([noise] * len(targets), targets, "soft", centre_only=True)
    energy = np.square(found.at_pixels, dtype=np.float64).sum(axis=(0, 3))
    side = max(_width(energy.sum(axis=0)), _width(energy.sum(axis=1))) if energy.any() else 0
    return max(side, SMALLEST_CROP * max(description.input_size))


def _width(profile: Floats) -> int:
    """Returns the length of the middle part of a profile that holds nearly all of its weight."""
    tail = (1 - FIELD_WEIGHT) / 4  # at each end of each axis
    start, end = np.searchsorted(np.cumsum(profile) / profile.sum(), [tail, 1 - tail])
    return int(end - start + 1)


def _box(photo: Photo, centre: Sequence[int], side: float) -> tuple[int, int, int, int]:
    """Returns a square of `side` input pixels around a point, shifted to lie inside the photo."""
    width, height = np.minimum(side * photo.seen.cell_size(photo.pixels.shape), photo.size)
    left = min(max(centre[0] - width / 2, 0), photo.size.width - width)
    top = min(max(centre[1] - height / 2, 0), photo.size.height - height)
    return Box(left, top, left + width, top + height).pixels_within(photo.size)
