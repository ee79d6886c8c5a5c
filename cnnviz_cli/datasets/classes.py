"""Matching the words and numbers of a data set to a model's classes."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from cnnviz_cli.models.labels import Labels
from cnnviz_cli.models.model import Model
from cnnviz_cli.support.errors import CnnvizError

NAME_THEM = "Name the classes with --labels."


@dataclass(frozen=True)
class Classes:
    """All that the readers of truth need to know of a model.

    Attributes:
        owner: The model's name, for messages.
        labels: Its classes' names, which may be placeholders such as `class 0`.
        is_multilabel: A picture may have any number of the classes.
        is_regression: The outputs are values, and `labels` names those.
        is_bare: Nothing says whether the outputs are class scores or values.
        is_built_in: The model is one of the catalogue's, so the data may not be meant for it.
        names_wanted: How many class names the data may give it; 0 if it has its own.
    """

    owner: str
    labels: Labels
    is_multilabel: bool = False
    is_regression: bool = False
    is_bare: bool = False
    is_built_in: bool = False
    names_wanted: int = 0

    @classmethod
    def of(cls, model: "Model | Classes") -> "Classes":
        if isinstance(model, Classes):
            return model
        # A lone bare output becomes a binary classifier once it has two names.
        named = replace(model, chosen_labels=Labels(("a", "b")))
        wanted = 0 if has_names(model) or is_regression(named) else named.head.class_count
        return cls(
            model.name,
            model.labels,
            is_multilabel=model.head.kind == "multilabel",
            is_regression=is_regression(model),
            is_bare=model.head.kind == "values",
            is_built_in=bool(model.source.entry),
            names_wanted=wanted,
        )

    @property
    def count(self) -> int:
        return len(self.labels.names)

    def has(self, name: str) -> bool:
        return self.labels.find(name) is not None

    def as_labels(self, names: Sequence[str]) -> Labels | None:
        """Returns `names` as the labels, if the model wants that many names."""
        return Labels(tuple(names)) if names and len(names) == self.names_wanted else None

    def named(self, labels: Labels) -> "Classes":
        return replace(self, labels=labels, is_regression=False, names_wanted=0)


def has_names(model: Model) -> bool:
    """Whether the classes have real names, from the user or the model's own files."""
    return not model.labels.are_placeholders


def is_regression(model: Model) -> bool:
    """Whether the outputs are values. Several bare ones are class scores until told otherwise."""
    return model.head.kind == "regression" or model.head.class_count == 1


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
