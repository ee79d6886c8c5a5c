"""How an option is declared, and how a value for it is checked.

An option is a dataclass field, annotated with its type and an `Option`:

    columns: Annotated[int, Option("Tiles in a row.", between=(1, 128))] = 16

That gives `--columns` on the command line, `columns=` in Python and `columns` in `cnnviz.toml`.
"""

import dataclasses
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Self, Union, get_args, get_origin

from cnnviz_cli.options.values import as_list, plain
from cnnviz_cli.support.errors import CnnvizError, did_you_mean, require_choice


@dataclass(frozen=True)
class Option:
    """What there is to say about an option besides its name, type and default."""

    help: str
    metavar: str | None = None
    panel: str | None = None  # its group in `--help`
    flag: str | None = None  # if that is not the field's name
    short: str | None = None
    between: tuple[float, float] | None = None
    # Makes the field's value from text or a Python value, and leaves its own result unchanged.
    convert: Callable[[Any], Any] | None = None
    shared: bool = False  # a CNNVIZ_ variable can set it
    required: bool = False  # on the command line
    rare: bool = False  # only `--help-all` lists it
    # The rest matters in a settings file.
    may_be_path: bool = False  # it is text, which may name a file
    writes: bool = False  # it is a place that is written to
    runs_code: bool | Callable[[Any], bool] = False
    own_meaning: bool = False  # other commands mean something else by this name


@dataclass(frozen=True)
class Field:
    """An option together with its name, type and default."""

    name: str
    kind: Any  # the type of one value
    repeatable: bool
    default: Any
    option: Option

    @property
    def key(self) -> str:
        """The name in a settings file, such as `input-size`."""
        return self.option.flag or self.name.replace("_", "-")

    @property
    def flag(self) -> str:
        return f"--{self.key}"

    def value_of(self, given: Any) -> Any:
        """Checks and converts what a user gave."""
        if self.option.convert:
            return self.option.convert(given)
        if self.repeatable:
            return tuple(map(self._single, as_list(given)))
        return self._single(given)

    def _single(self, given: Any) -> Any:
        value = plain(given)
        if get_origin(self.kind) is Literal:
            return require_choice(self.flag, str(value), get_args(self.kind))
        if self.kind is Path and isinstance(value, str | os.PathLike) and value != "":
            return Path(value)
        if self.kind is str:
            # A Keras layer or a colour map may stand for its name.
            name = os.fspath(value) if isinstance(value, os.PathLike) else value
            if isinstance(name := getattr(name, "name", name), str):
                return name
        if self.kind is bool and value in (True, False):
            return bool(value)
        is_number = isinstance(value, Integral if self.kind is int else Real)
        if self.kind in (int, float) and is_number and not isinstance(value, bool):
            return self._within_limits(self.kind(value))
        raise CnnvizError(f"{self.flag} takes {_EXPECTED[self.kind]}, not {value!r}.")

    def _within_limits(self, number: float) -> float:
        low, high = self.option.between or (-float("inf"), float("inf"))
        if not low <= number <= high:  # NaN fails too
            raise CnnvizError(f"{self.flag} {number} is not between {low} and {high}.")
        return number


_EXPECTED = {
    str: "a name",
    Path: "a path",
    bool: "true or false",
    int: "a whole number",
    float: "a number",
}


class Options:
    """The base of the dataclasses whose fields are options."""

    @classmethod
    def of(cls, **given: Any) -> Self:
        """Makes the options from values as users give them. None means the default."""
        fields = fields_of(cls)
        for name in given.keys() - fields.keys():
            raise TypeError(f"There is no option '{name}'.{did_you_mean(name, fields)}")
        values = {name: value for name, value in given.items() if value is not None}
        return cls(**{name: fields[name].value_of(value) for name, value in values.items()})


def fields_of(options: type[Any]) -> dict[str, Field]:
    """The options that a dataclass declares, by their names in Python."""
    found = {}
    for field in dataclasses.fields(options):
        assert get_origin(field.type) is Annotated
        kind, option = get_args(field.type)
        if get_origin(kind) in (Union, UnionType):
            kind = next(member for member in get_args(kind) if member is not NoneType)
        repeatable = get_origin(kind) is Sequence
        kind = get_args(kind)[0] if repeatable else kind
        found[field.name] = Field(field.name, kind, repeatable, field.default, option)
    return found
