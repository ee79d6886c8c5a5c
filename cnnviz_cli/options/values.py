"""Converters from what users give, as text or as Python values, to an option's own value."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Set
from numbers import Real
from pathlib import Path
from typing import Any

from cnnviz_cli.support import parsing
from cnnviz_cli.support.errors import CnnvizError, brief


def plain(value: Any) -> Any:
    """An array or a tensor as Python's own numbers and lists. Anything else is left alone."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return value.__array__().tolist() if hasattr(value, "__array__") else value


def as_list(value: Any) -> list[Any]:
    """The items of a collection, or a lone value as a list of one."""
    value = plain(value)
    is_collection = isinstance(value, Iterable) and not isinstance(value, str | bytes)
    return list(value) if is_collection else [value]


def joined(value: Any, separator: str = ",") -> str:
    """Numbers as the command line writes them: (320, 240) is `320,240`."""
    items = as_list(value)
    if len(items) == 1 and not isinstance(items[0], list):
        return str(items[0])
    return separator.join(joined(item, separator) for item in items)


def model(value: Any) -> Any:
    """A name or a path as text. A live model stays as it is."""
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def models(value: Any) -> tuple[Any, ...]:
    return tuple(map(model, value if isinstance(value, list | tuple) else [value]))


def class_name(value: Any) -> str:
    """A class as `Labels.resolve` takes it. A number is an index, even if the labels are digits."""
    value = value.index if hasattr(value, "logit") else plain(value)
    while isinstance(value, list) and len(value) == 1:  # data sets give labels in a column
        value = value[0]
    is_index = isinstance(value, Real) and float(value).is_integer() and float(value) >= 0
    return f"index:{int(float(value))}" if is_index else str(value)


def class_names(value: Any) -> tuple[str, ...]:
    return tuple(map(class_name, as_list(value)))


def ranks(value: Any) -> tuple[int, ...]:
    """Reads `--box`: whole numbers from 1, each kept once."""
    texts = [str(item).strip() for item in as_list(value)]
    if wrong := [text for text in texts if not re.fullmatch(r"[1-9][0-9]{0,5}", text)]:
        raise CnnvizError(f"--box counts from 1, as `predict` lists them; not '{wrong[0]}'.")
    return tuple(dict.fromkeys(map(int, texts)))


def indices(value: Any) -> str:
    """Channels or filters in the command line's notation, such as `0-15,40`."""
    if isinstance(value, range) and value.step == 1 and len(value) > 1:
        return f"{value[0]}-{value[-1]}"
    return joined(value)


def labels(value: Any) -> Path | tuple[str, ...]:
    """A file or a folder, a list of names, or a mapping either way round."""
    if isinstance(value, str | os.PathLike):
        return Path(value)
    try:
        if isinstance(value, Set):
            raise ValueError("a set has no order")
        if isinstance(value, Mapping):
            from cnnviz_cli.models.label_formats import parse_labels

            return parse_labels(json.dumps(dict(value)), ".json")
        return tuple(map(str, value))
    except (TypeError, ValueError) as error:
        raise CnnvizError(f"Cannot use these labels: {brief(error)}. Pass a list.") from error


def named_inputs(value: Any) -> tuple[str, ...]:
    """Each as `NAME=NUMBERS` or `NAME=FILE`. A mapping gives the same."""
    if isinstance(value, Mapping):
        return tuple(f"{name}={joined(numbers)}" for name, numbers in value.items())
    return tuple(map(str, as_list(value)))


def size(value: Any) -> tuple[int, ...]:
    return parsing.parse_size(joined(value, "x"))


def frames(value: Any) -> tuple[int | None, int | None, int | None]:
    """Text as on the command line, a slice, a range, or the start, stop and step."""
    parts = (value.start, value.stop, value.step) if isinstance(value, slice | range) else value
    return parsing.parse_frames(":".join("" if x is None else str(x) for x in as_list(parts)))


def value_range(value: Any) -> tuple[float, float]:
    return parsing.parse_range(joined(value))


def region(value: Any) -> tuple[float, ...]:
    return parsing.parse_region(joined(value))


def shard(value: Any) -> tuple[int, int]:
    return parsing.parse_shard(joined(value, "/"))
