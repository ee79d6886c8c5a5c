"""Makes users' text safe for terminals and file names, and formats small values."""

import re
import unicodedata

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


def counted(count: int, noun: str, plural: str = "") -> str:
    """Returns a count with its noun, such as "1 image" or "2,000 images"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def score_text(probability: float | None, logit: float) -> str:
    """Formats a class's probability, or the value of an output that has none."""
    return f"{logit:.4g}" if probability is None else f"{probability:.1%}"
