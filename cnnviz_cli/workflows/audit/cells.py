"""What one cell of a truth table says."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from cnnviz_cli.models.labels import Labels
from cnnviz_cli.support.errors import CnnvizError

YES, NO = {"1", "1.0", "1,0", "true", "yes", "x"}, {"0", "0.0", "0,0", "false", "no", ""}


def class_finder(labels: Labels) -> Callable[[str], int]:
    """Keras names classes after their folders, so 10 is a label before it is an index."""

    @cache
    def attempt(text: str) -> int | str:
        text = text if text in labels.names else re.sub(r"^([0-9]+)[.,]0+$", r"\1", text)
        try:
            return labels.by_name(text) if text in labels.names else labels.resolve(text)
        except CnnvizError as error:
            return str(error)

    def find(text: str) -> int:
        if isinstance(found := attempt(text), str):
            raise CnnvizError(found)
        return found

    return find


def knows(find: Callable[[str], object], text: str) -> bool:
    with suppress(CnnvizError):
        return find(text) is not None
    return False


def pieces(cell: str) -> list[str]:
    """Of cat;dog, cat|dog, "cat, dog" or ['cat', 'dog']."""
    return [text for piece in re.split(r"[;|,\n]", cell) if (text := piece.strip(" \r[]'\""))]


def is_number(text: str) -> bool:
    with suppress(ValueError):
        return math.isfinite(float(text))
    return False


def is_ticked(cell: str) -> bool:
    if cell.lower() not in YES | NO:
        raise CnnvizError(f"'{cell}' under a class's name is neither 1 nor 0.")
    return cell.lower() in YES
