"""The user's own first step for every picture: `--transform`."""

from collections.abc import Callable
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cnnviz_cli.images.arrays import as_array, from_array, from_pillow, preview_of
from cnnviz_cli.images.geometry import Placement
from cnnviz_cli.models.normalization import MeanStd
from cnnviz_cli.models.user_code import find_named, named_in, running
from cnnviz_cli.support.errors import CnnvizError, ImageError, brief
from cnnviz_cli.support.files import digest_of

OPTION = "--transform"
TO_UNIT_RANGE = ("ToTensor", "MaybeToTensor")  # torchvision's and timm's


class Transform:
    """A function from a PIL image to a picture, or from a volume's array to another.

    A torchvision pipeline may go on to make a tensor and to normalise it. That is undone to get the
    picture, and `scaling` holds it, so that the model is fed what the pipeline gave.
    """

    def __init__(self, given: str | Callable[[Image.Image], Any]) -> None:
        """`given` is `FILE.py:NAME`, which is run, or the function itself."""
        self._code_digest = None
        if isinstance(given, str):
            code = find_named(OPTION, given)
            with running(OPTION, code) as names:
                self._function = named_in(names, OPTION, code)
            self.name, self._code_digest = f"{Path(code.target).name}:{code.builder}", code.digest
        else:
            self._function = given
            self.name = str(getattr(given, "__name__", type(given).__name__))
        self.scaling = _final_scaling(self._function)
        self.placements: dict[object, Placement] = {}  # of its results on volumes, by their shapes

    def __call__(self, picture: Image.Image) -> Image.Image:
        """The function's result as 8-bit RGB."""
        result = self._called(picture)
        if isinstance(result, Image.Image):
            return preview_of(from_pillow(result, None))
        if not hasattr(result, "__array__"):
            raise CnnvizError(
                f"{OPTION} {self.name} returned {type(result).__name__}. "
                "It must return a PIL image."
            )
        values = np.asarray(result)
        if self.scaling and values.ndim == 3:
            mean, std = (np.reshape(numbers, (-1, 1, 1)) for numbers in self.scaling)
            values = (values * std + mean).clip(0, 1)
        if values.dtype.kind == "f" and values.size and values.min() < -0.01:
            raise CnnvizError(
                f"{OPTION} {self.name} returned normalised numbers, not a picture. "
                "Leave that step out, and give it with --mean and --std."
            )
        pictures, _ = from_array(values, None)
        if len(pictures) > 1:
            raise CnnvizError(f"{OPTION} {self.name} returned several pictures. Return one.")
        return pictures[0]

    def of_volume(self, values: NDArray[Any], channels: int) -> NDArray[Any]:
        """The function's result for a volume. It gets floats, with no axis for a lone channel."""
        from cnnviz_cli.images.array_files import Stored, with_channels_last

        given = values[..., 0] if values.shape[3] == 1 else values
        result = as_array(self._called(given.astype(np.float32)))
        if result.dtype.kind not in "buif" or not result.size:
            raise CnnvizError(f"{OPTION} {self.name} must return an array of numbers for a volume.")
        if values.dtype == np.uint8 and 1 < result.max() <= 255 and result.min() >= 0:
            result = result.astype(np.uint8) if (result == result.round()).all() else result
        try:
            return with_channels_last(Stored(result), 3, channels)
        except ImageError as error:
            raise ImageError(f"after {OPTION} {self.name}, {error}") from error

    def _called(self, given: Any) -> Any:
        try:
            return self._function(given)
        except Exception as error:  # the user's code raises every kind
            raise ImageError(
                f"{OPTION} {self.name} failed with {type(error).__name__}: {brief(error)}."
            ) from error

    def __getstate__(self) -> dict[str, Any]:
        """Pickle only what a stored result needs, since the function may be a lambda."""
        return {"name": self.name, "scaling": self.scaling, "stored": self.stored}

    @cached_property
    def stored(self) -> dict[str, str]:
        """The transform's name and digest, as records store them.

        A function can depend on anything, so the digest covers its results on two test pictures.
        """
        code = getattr(self._function, "__code__", None)
        source = self._code_digest or (code and code.co_code.hex())
        return {"name": self.name, "digest": digest_of(source, self._trials)}

    @property
    def fixed_size(self) -> tuple[int, int] | None:
        """The width and height of its results, if they do not depend on the picture."""
        (first, _), (second, _) = self._trials
        return first if first == second else None

    @cached_property
    def _trials(self) -> list[tuple[tuple[int, int] | None, str]]:
        """The size and digest of its result on two test pictures, one wide and one tall."""
        trials: list[tuple[tuple[int, int] | None, str]] = []
        for shape in ((301, 403), (523, 257)):
            values = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
            try:
                result = self(Image.fromarray(np.pad(values, ((20, 40), (50, 10), (0, 0)))))
            except CnnvizError as error:  # it may need the user's own kind of picture, or a volume
                trials.append((None, str(error)))
            else:
                trials.append((result.size, sha256(result.tobytes()).hexdigest()))
        return trials


def _final_scaling(function: Any) -> MeanStd | None:
    """The mean and deviation that a torchvision pipeline ends with, if it makes a tensor."""
    steps = _steps(function)
    last = steps[-1] if steps else None
    is_torchvision = type(last).__module__.startswith("torchvision.")
    if is_torchvision and hasattr(last, "mean") and hasattr(last, "std"):
        mean, std = (np.ravel(np.asarray(getattr(last, key), float)) for key in ("mean", "std"))
        return MeanStd(tuple(mean.round(7).tolist()), tuple(std.round(7).tolist()))
    for step in steps:
        name = type(step).__name__
        if name in TO_UNIT_RANGE or (name == "ToDtype" and step.scale):
            return MeanStd((0,), (1,))
    return None


def _steps(function: Any) -> list[Any]:
    """The steps of a `Compose`, nested ones included, or else the function alone."""
    if type(function).__name__ != "Compose":
        return [function]
    return [inner for step in function.transforms for inner in _steps(step)]
