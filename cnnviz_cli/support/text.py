"""Makes users' text safe for terminals and file names, and formats small values."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

# Controls, lone surrogates (undecodable file names), non-characters and direction overrides.
_UNPRINTABLE = re.compile(
    "[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """Escapes the characters that would control a terminal, start a new line or break XML."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def file_name_part(text: str, most_bytes: int) -> str:
    """Makes text safe for a file name. Letters of any script stay; special signs become `_`."""
    kept = (c if c in "._+-" or unicodedata.category(c)[0] in "LMN" else "_" for c in text)
    name = re.sub("_+", "_", re.sub(r"\.\.+", "_", "".join(kept))).strip("._-")
    return name.encode()[:most_bytes].decode(errors="ignore") or "_"


def class_folder(label: str) -> str:
    """A class's own name, so that training reads it back, unless that is no name for a folder."""
    is_plain = label == Path(label).name and label.strip(".") == label
    return label if is_plain else file_name_part(label, 200)


def shortened(name: str, longest: int = 40) -> str:
    """Cuts the middle out of a long name. More of its end stays, where numbers and suffixes are."""
    start = longest // 3
    return name if len(name) <= longest else f"{name[:start]}…{name[start + 1 - longest :]}"


def counted(count: int, noun: str, plural: str = "") -> str:
    """Returns a count with its noun, such as "1 image" or "2,000 images"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def score_text(probability: float | None, logit: float) -> str:
    """Formats a class's probability, or the value of an output that has none."""
    return f"{logit:.4g}" if probability is None else f"{probability:.1%}"


def capital(text: str) -> str:
    """Starts a sentence with the text. Unlike `str.capitalize`, it keeps a name such as IoU."""
    return text[:1].upper() + text[1:]


def joined_by_and(names: Sequence[str]) -> str:
    """Returns "a, b and c"."""
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def numbers_text(numbers: Iterable[float]) -> str:
    """Joins numbers for one cell of a table."""
    return ";".join(f"{number:.6g}" for number in numbers)


def as_cell(text: str) -> str:
    """Escape text for a CSV cell, with an apostrophe before what a spreadsheet would run."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@"))
    are_numbers = re.fullmatch(r"([-+]?[0-9.]+(e[-+][0-9]+)?(;|$))+", text)
    return printable(f"'{text}" if is_formula and not are_numbers else text)
