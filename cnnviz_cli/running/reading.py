"""Makes a model's input of whatever it takes: a picture, some bands, a volume or a clip."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cnnviz_cli.images.arrays import flats_of
from cnnviz_cli.images.decode import decode_exactly, require_file, require_sample
from cnnviz_cli.images.depth import Bands, Flat, ValueRange
from cnnviz_cli.images.fit import LUMA, Framing, Photo, fit_photo
from cnnviz_cli.images.loaders import PIPELINES, load_photo
from cnnviz_cli.models.model import Model
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.choices import AnyFit, Loader
from cnnviz_cli.support.errors import CnnvizError, ImageError

if TYPE_CHECKING:
    from cnnviz_cli.images.array_files import Stored
    from cnnviz_cli.images.clips import Frames, Reel
    from cnnviz_cli.images.stacks import Volume


@dataclass(frozen=True)
class Reader:
    """A model with the options that say how its samples are read.

    The readers of volumes, clips and arrays are imported when needed, so no photo waits for them.
    """

    model: Model
    fit: AnyFit
    loader: Loader | None
    value_range: ValueRange | None
    frames: "Frames | None"

    def read(self, path: Path) -> Photo:
        """Decodes a file, or a folder of slices or frames, and makes the model's input of it."""
        description = self.model.description
        if description.rank == 3:
            return self._read_stack(path)
        if description.takes == "bands" or path.suffix.lower() == ".npy":
            return self._read_bands(path)
        if self.loader:
            return load_photo(
                path, description.channels, self.loader, self.value_range, self.fitted
            )
        return self.fitted(decode_exactly(path, self.value_range, still=True))

    def fitted(self, picture: Flat) -> Photo:
        """Makes the input of one picture or frame: the user's transform, and then the fit."""
        model, channels = self.model, self.model.description.channels
        if isinstance(picture, Bands) and model.transform and channels in (1, 3):
            picture = picture.preview  # a transform takes 8 bits
        own = picture.values.shape[2] if isinstance(picture, Bands) else 3
        if own != channels and {own, channels} != {1, 3}:
            raise ImageError(
                f"it has {own} channel{'s' * (own > 1)}, and the model takes {channels}. "
                "Give all of its bands in one TIFF or .npy file."
            )
        if not isinstance(picture, Bands):
            return self._framed(model.transform(picture) if model.transform else picture, channels)
        if model.transform:
            raise CnnvizError(
                "--transform takes grey or RGB pictures. Change the bands beforehand."
            )
        values = picture.values @ LUMA[:, None] if (own, channels) == (3, 1) else picture.values
        bands = [Image.fromarray(band) for band in np.moveaxis(values, 2, 0)]
        fitted = [self._framed(band, channels if len(bands) == 1 else len(bands)) for band in bands]
        levels = np.stack([fitted[n % len(bands)].levels[..., n] for n in range(channels)], axis=2)
        return Photo(picture.preview, levels.clip(0, 255), fitted[0].seen)

    def of_array(self, stored: "Stored") -> Photo:
        """Makes the model's input of bare numbers: bands, a volume or a clip's frames."""
        from cnnviz_cli.images import array_files, volumes

        description = self.model.description
        if description.rank == 2:
            bands = array_files.with_channels_last(stored, 2, description.channels)
            return self.fitted(flats_of(bands[None], self.value_range)[0])
        volume = volumes.of_array(stored, description.channels)
        return (
            self._as_frames(volume)
            if description.reads_frames or self.frames
            else self.of_volume(volume)
        )

    def of_volume(self, volume: "Volume") -> Photo:
        """Makes the input of a volume: the user's transform, the range, and then the resizing."""
        from cnnviz_cli.images import volumes
        from cnnviz_cli.images.stacks import Volume

        model, (size, channels) = self.model, self._input
        if self.fit != "stretch" or self.loader or self.frames:
            raise CnnvizError(
                "A volume is stretched whole to the model's size, so it takes no --fit, --crop, "
                "--loader or --frames. --transform can crop its array."
            )
        if not (transform := model.transform):
            return volumes.fit_volume(volume, size, channels, self.value_range, model.takes_values)

        def transformed(values: NDArray[Any]) -> NDArray[Any]:
            return transform.of_volume(values, channels)

        lost = "--transform moves its voxels in a way that cnnviz cannot follow"
        notice = f"{lost}, so the results are on the array that it returns."
        result = replace(volume, values=transformed(volume.values), stated_window=None)
        photo = volumes.fit_volume(result, size, channels, self.value_range, model.takes_values)
        assert isinstance(photo.stack, Volume)
        shapes = volume.values.shape, result.values.shape
        if (seen := transform.placements.get(shapes)) is None:
            seen = volumes.where_it_lies(transformed, volume.values, result.size)
        if seen is None:
            notices = (*photo.stack.notices, notice)
            alone = Volume(result.values, window=photo.stack.window, off_grid=lost, notices=notices)
            return replace(photo, picture=alone.preview, stack=alone)
        if seen.view.sides == volume.size:  # a crop may depend on the scan, and this is none
            transform.placements[shapes] = seen
        source = replace(volume, notices=photo.stack.notices, fed_window=photo.stack.window)
        return Photo(source.preview, photo.levels, seen, source)

    @property
    def _input(self) -> tuple[Size, int]:
        return self.model.description.input_size, self.model.description.channels

    def _framed(self, picture: Image.Image, channels: int) -> Photo:
        """Stretches, crops or pads a picture, or one band of floats, to the model's size."""
        model, fit, size = self.model, self.fit, Size(*self._input[0].plane)
        resampling = PIPELINES[self.loader].resampling if self.loader else model.resampling
        if fit == "config":
            if not (framing := model.description.config.framing):
                raise CnnvizError(f"{model.name} has no config that says how to crop.")
            # The transform may have done the cropping itself.
            if model.transform and Size(*picture.size) == size and not framing.keeps_shape:
                return fit_photo(picture, size, channels, "stretch", resampling)
            return framing.apply(picture, size, channels)
        if fit == "crop" and model.chosen_crop:
            if resampling == "bilinear" and not self.loader:
                resampling = "antialiased"  # as torchvision's Resize
            framing = Framing.of_crop(model.chosen_crop, size, resampling)
            return framing.apply(picture, size, channels)
        return fit_photo(picture, size, channels, fit, resampling)

    def _read_bands(self, path: Path) -> Photo:
        from cnnviz_cli.images.array_files import read_array

        require_file(path)
        if stored := read_array(path):
            return self.of_array(stored)
        return self.fitted(decode_exactly(path, self.value_range, still=True))

    def _read_stack(self, path: Path) -> Photo:
        from cnnviz_cli.images import clips, volumes
        from cnnviz_cli.images.stacks import Volume

        require_sample(path)
        if (found := volumes.read_volume(path)) is None:
            return self._of_reel(clips.open_reel(path, self.value_range))
        if not isinstance(found, Volume):
            return self.of_array(found)
        return self._as_frames(found) if found.rate else self.of_volume(found)

    def _as_frames(self, volume: "Volume") -> Photo:
        from cnnviz_cli.images.clips import of_pictures

        return self._of_reel(of_pictures(flats_of(volume.values, self.value_range), volume.rate))

    def _of_reel(self, reel: "Reel") -> Photo:
        from cnnviz_cli.images.clips import fit_clip

        return fit_clip(reel, self.frames, self._input[0][2], self.fitted)
