"""The values that `--input` gives to a model's inputs other than the image."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from cnnviz_cli.support.errors import CnnvizError, brief
from cnnviz_cli.support.files import digest_of, file_digest

TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".json")
MOST_NUMBERS_STORED = 32


@dataclass(frozen=True)
class FixedInput:
    """One value of `--input`: numbers, or a picture."""

    name: str
    numbers: tuple[float, ...] = ()
    shape: tuple[int, ...] = ()  # of an array, without its axes of length 1
    picture: Path | None = None

    @cached_property
    def stored(self) -> list[float] | str:
        """The value for a record or a cache key: a few numbers, or else a digest. Never a path."""
        if self.picture:
            return file_digest(self.picture)
        short = len(self.numbers) <= MOST_NUMBERS_STORED
        return list(self.numbers) if short else digest_of(self.numbers)


def read_inputs(typed: Sequence[str]) -> tuple[FixedInput, ...]:
    """Parse each NAME=NUMBERS or NAME=FILE, and return them in order of name."""
    inputs = sorted(map(_read, typed), key=lambda fixed: fixed.name)
    if len({fixed.name for fixed in inputs}) < len(inputs):
        raise CnnvizError("--input names the same input twice. Give each one value.")
    return tuple(inputs)


def _read(typed: str) -> FixedInput:
    name, _, value = (part.strip() for part in typed.partition("="))
    if not name or not value:
        raise CnnvizError(f"--input '{typed}' is not NAME=NUMBERS or NAME=FILE, such as facts=2,0.")
    try:
        values = _numbers(value)
    except ValueError:
        path = Path(value).expanduser()
        try:
            with path.open("rb") as file:
                if path.suffix.lower() == ".npy":
                    values = np.lib.format.read_array(file).astype(float).squeeze()
                elif path.suffix.lower() in TEXT_SUFFIXES:
                    values = _numbers(file.read().decode("utf-8-sig"))
                else:
                    return FixedInput(name, picture=path)
        except (OSError, ValueError, TypeError) as error:
            raise CnnvizError(
                f"--input {name}: '{value}' is not numbers, a picture, a .npy file or a UTF-8 "
                f"file of numbers alone ({brief(error)})."
            ) from error
    if not values.size or not (np.abs(values) <= np.finfo(np.float32).max).all():
        raise CnnvizError(f"--input {name} must hold finite numbers.")
    return FixedInput(name, tuple(values.ravel().tolist()), values.shape)


def _numbers(text: str) -> np.ndarray:
    """Parse a list of numbers, which may be in brackets. Empty fields and decimal commas raise."""
    bare = re.sub(r'[][()]|"([^",]*)"', r" \1 ", text).strip()
    separator = ";" if ";" in bare else ","
    fields = re.split(rf"\s*{separator}\s*|\s+", bare.removesuffix(separator).strip())
    return np.array(list(map(float, fields)))
