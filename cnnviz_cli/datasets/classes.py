"""Matching the words and numbers of a data set to a model's classes."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from cnnviz_cli.models.labels import Labels
from cnnviz_cli.models.model import Model
from cnnviz_cli.support.errors import CnnvizError

NAME_THEM = "Name the classes with --labels."
PLACEHOLDER = re.compile(r"(class |output |LABEL_)\d+")


def has_names(model: Model) -> bool:
    """Whether the classes have real names, from the user or the model's own files."""
    return not all(map(PLACEHOLDER.fullmatch, model.labels.names))


def is_regression(model: Model) -> bool:
    """Several bare outputs count as class scores until the user says that they are values."""
    return model.head.kind == "regression" or model.head.class_count == 1


def as_labels(model: Model, names: Sequence[str]) -> Labels | None:
    """Return `names` as the model's labels, or None if it has its own or the count differs."""
    if has_names(model):
        return None
    named = replace(model, chosen_labels=Labels(tuple(names)))
    fits = named.head.class_count == len(names) and not is_regression(named)
    return named.chosen_labels if fits else None


def naming_notice(labels: Labels, source: str) -> str:
    listed = ", ".join(labels.names[:6] if len(labels.names) < 7 else [*labels.names[:6], "…"])
    return (
        f"The classes are named after {source}, in this order: {listed}. "
        "If the model was trained in another order, give --labels."
    )


def whole_number(text: str) -> int | None:
    """Read 3, or 3.0 as pandas writes it in a column with gaps."""
    match = re.fullmatch(r"([-+]?[0-9]{1,9})([.,]0+)?", text)
    if not match and re.fullmatch(r"-?[0-9](\.[0-9]+)?[eE][-+]?0?[0-9]", text):  # NumPy's savetxt
        return int(number) if (number := float(text)).is_integer() else None
    return int(match[1]) if match else None


def classes_of(texts: Collection[str], labels: Labels) -> dict[str, int]:
    """Return the class of each text that has one.

    The numbers of one data set are all names or all indices, never some of each. They are names
    if every one of them is a label, as when Keras has named classes after numbered folders.
    """
    found = {text: index for text in texts if (index := labels.find(text)) is not None}
    numbers = {text: number for text in texts if (number := whole_number(text)) is not None}
    as_names = {text: found.get(text, labels.find(str(n))) for text, n in numbers.items()}
    named = {text: index for text, index in as_names.items() if index is not None}
    indexed = {text: n for text, n in numbers.items() if 0 <= n < len(labels.names)}
    words = {text: index for text, index in found.items() if text not in numbers}
    if len(named) >= len(indexed):
        return words | named
    counts_from_one = 0 not in numbers.values() and len(labels.names) in numbers.values()
    return words if counts_from_one else words | indexed


def why_unknown(text: str, labels: Labels) -> str:
    """Say why a text is no class, with near matches."""
    try:
        labels.by_name(text)
    except CnnvizError as error:
        return str(error)
    return f"'{text}' is the name of a class, but the other numbers are indices."
