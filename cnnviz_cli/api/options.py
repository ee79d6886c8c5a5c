"""From Python values to the command line's options of the same names."""

import functools
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Set
from numbers import Real
from pathlib import Path
from typing import (
    Any,
    Concatenate,
    Literal,
    ParamSpec,
    Protocol,
    TypeAlias,
    TypeVar,
    cast,
    get_args,
    get_origin,
    get_type_hints,
    overload,
)

import numpy as np

from cnnviz_cli.api.inputs import Picture
from cnnviz_cli.engine.predictions import Prediction
from cnnviz_cli.models.label_formats import parse_labels
from cnnviz_cli.models.labels import Labels
from cnnviz_cli.runtime.opening import open_probe
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError, brief, did_you_mean, require_choice
from cnnviz_cli.support.parsing import parse_size
from cnnviz_cli.support.text import counted
from cnnviz_cli.workflows.parallel import workers_joined

Class: TypeAlias = int | str | Prediction
Indices: TypeAlias = int | str | Iterable[int]
Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

KEYWORDS = {"class": "target"}
LISTINGS = {"`cnnviz layers`": "lens.layers", "`cnnviz classes`": "lens.labels"}


def model_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Checked against `open_probe`'s own signature, so that a new option needs nothing here."""
    hints, options = get_type_hints(open_probe), {}
    for name, value in given.items():
        if name not in hints:
            raise TypeError(f"load() has no option '{name}'.{did_you_mean(name, hints)}")
        if value is not None:
            options[name] = _converted(name, value, [hints[name], *get_args(hints[name])])
    return options


def _converted(name: str, value: Any, kinds: list[Any]) -> Any:
    if choices := [c for kind in kinds if get_origin(kind) is Literal for c in get_args(kind)]:
        return require_choice(name, str(value), choices)
    if Size in kinds:
        return Size(*parse_size(joined(value, "x")))
    if Labels in kinds:
        return Path(value) if isinstance(value, str | os.PathLike) else _labels(value)
    if any(get_origin(kind) and get_args(kind) == (str,) for kind in kinds):  # repeatable
        if isinstance(value, Mapping):
            return [f"{key}={joined(inner, ',')}" for key, inner in value.items()]
        return listed(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _labels(names: Any) -> Labels:
    """A list, or a mapping either way round such as `class_indices`."""
    try:
        if isinstance(names, Set):
            raise ValueError("a set has no order")
        if isinstance(names, Mapping):
            return Labels(parse_labels(json.dumps(dict(names)), ".json"))
        return Labels(tuple(map(str, names)))
    except (TypeError, ValueError) as error:
        raise CnnvizError(f"Cannot use these labels: {brief(error)}. Pass a list.") from error


def listed(value: Any) -> list[str]:
    if value is None:
        return []
    return [str(value)] if isinstance(value, str | os.PathLike) else list(map(str, value))


def names_of(option: str, value: Any, several: bool = False) -> list[str]:
    is_several = several and isinstance(value, Iterable) and not isinstance(value, str)
    return [name_of(option, one) for one in (value if is_several else [value]) if one is not None]


def joined(value: Any, separator: str) -> str:
    if isinstance(value, str) or not isinstance(value, Iterable):
        return str(value)
    return separator.join(
        map(str, np.asarray(value).flat if hasattr(value, "__array__") else value)
    )


def class_text(target: Class) -> str:
    """A number is always an index, even where the labels are digits."""
    index = target.index if isinstance(target, Prediction) else target
    if hasattr(index, "__array__") and np.size(array := np.asarray(index)) == 1:
        index = array.item()  # data sets give labels as floats, and in a column
    is_index = isinstance(index, Real) and float(index).is_integer() and float(index) >= 0
    return f"index:{int(index)}" if is_index else str(index)


def name_of(option: str, value: Any) -> str:
    """A Keras layer or a colour map may stand for its name."""
    if not isinstance(name := getattr(value, "name", value), str):
        hint = " `cnnviz layers` lists them." * (option == "layer")
        raise CnnvizError(f"{option} takes a name, not a {type(value).__name__}.{hint}")
    return name


def class_texts(targets: Any) -> list[str]:
    if targets is None:
        return []
    is_one = (
        isinstance(targets, str)
        or not isinstance(targets, Iterable)
        or getattr(targets, "ndim", 1) == 0
    )
    return [class_text(targets)] if is_one else list(map(class_text, targets))


def class_of_each(targets: Any, images: int) -> list[list[str]]:
    """For each image, a list of its one class, or an empty one."""
    classes = class_texts(targets)
    if len(classes) not in (0, 1, images):
        raise CnnvizError(
            f"target has {len(classes)} classes for {counted(images, 'image')}. "
            "Give one class, or one for each image."
        )
    return [classes[number : number + 1] or classes for number in range(images)]


def indices_text(indices: Indices | None) -> str | None:
    if isinstance(indices, range) and indices.step == 1 and len(indices) > 1:
        return f"{indices[0]}-{indices[-1]}"
    return None if indices is None else joined(indices, ",")


def require_between(low: float, high: float, **values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not low <= value <= high:
            raise CnnvizError(f"{name}={value} is not between {low} and {high}.")


class PerImage(Protocol[Arguments, Returned]):
    """An array may be one image or a batch, and only its shape says which."""

    @overload
    def __call__(
        self, images: Picture, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Returned: ...
    @overload
    def __call__(
        self, images: list[Any], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> list[Returned]: ...
    @overload
    def __call__(self, images: Any, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Any: ...


def per_image(
    method: Callable[Concatenate[Any, Any, Arguments], Returned],
) -> PerImage[Arguments, Returned]:
    return cast(PerImage[Arguments, Returned], in_python(method))


def in_python(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """A call leaves no thread at work. Its errors get a note with the options' names here."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        try:
            with workers_joined():
                return function(*args, **kwargs)
        except CnnvizError as error:
            flags = re.findall(r"(?<!\S)--(?!debug)([a-z][a-z-]+)", str(error))
            names = {f"--{x}": f"{KEYWORDS.get(x, x).replace('-', '_')}=" for x in flags}
            names |= {listing: name for listing, name in LISTINGS.items() if listing in str(error)}
            if names and not hasattr(error, "__notes__"):
                error.add_note(f"In Python, {'; '.join(map(' is '.join, names.items()))}")
            raise

    return call
