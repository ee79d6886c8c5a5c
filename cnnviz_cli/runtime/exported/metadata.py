"""What an exported file says about its own classes and pixels."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from cnnviz_cli.models.label_formats import parse_labels

Names = tuple[str, ...]


@dataclass(frozen=True)
class Metadata:
    """The labels, scaling and colour order in a file. The survey keeps what fits the network."""

    label_lists: tuple[Names, ...] = ()  # the likeliest first
    # The input is (pixel − mean) / std, with one value or one for each of red, green and blue.
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    bgr: bool = False
    detects: bool = False  # it calls itself a detector, as files that take 0-1 pixels do


def label_lists(text: str) -> Iterator[Names]:
    """Yields each way to read text as class names: a list, a mapping or a comma-separated line."""
    with suppress(ValueError):
        yield parse_labels(text)
    if "\n" not in text.strip() and not text.lstrip().startswith(("[", "{")):
        yield tuple(name.strip() for name in text.split(","))
