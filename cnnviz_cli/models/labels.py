"""Class names: ImageNet's, a user's file, and finding the class that someone typed."""

import json
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from cnnviz_cli.support.errors import CnnvizError, brief, did_you_mean

MAX_LABELS_BYTES = 16 << 20


@dataclass(frozen=True)
class Labels:
    names: tuple[str, ...]
    wordnet_ids: tuple[str, ...] = ()
    synonyms: tuple[tuple[str, ...], ...] = ()
    file: Path | None = None

    def resolve(self, typed: str) -> int:
        """The class meant by an index, a label or a WordNet id."""
        text = typed.strip()
        if forced := re.fullmatch(r"index:([0-9]{1,9})", text):
            return self._in_range(int(forced[1]))
        if not re.fullmatch(r"[-+]?[0-9]{1,9}", text):
            return self.by_name(text if text in self.names else text.removeprefix("label:"))
        index = int(text)
        if text not in self.names:
            return self._in_range(index)
        labelled = self.by_name(text)
        if labelled != index and 0 <= index < len(self.names):
            raise CnnvizError(
                f"Class '{text}' is both an index and the label of class {labelled}. "
                f"Write index:{text} or label:{text}."
            )
        return labelled

    def by_name(self, text: str) -> int:
        folded = _fold(text)
        matches = (
            [i for i, name in enumerate(self.names) if name == text]
            or [i for i, name in enumerate(self.names) if _fold(name) == folded]
            or [i for i, name in enumerate(self.wordnet_ids) if name == folded]
            or [i for i, names in enumerate(self.synonyms) if folded in map(_fold, names)]
        )
        if len(matches) > 1:
            both = " and ".join(
                f"{i} ({self.wordnet_ids[i]})" if self.wordnet_ids else str(i) for i in matches
            )
            raise CnnvizError(f"'{text}' names classes {both}. Give the index instead.")
        if not matches:
            raise CnnvizError(
                f"Unknown class '{text}'.{did_you_mean(text, self.names)} "
                "`cnnviz classes` lists them."
            )
        return matches[0]

    def search(self, word: str) -> list[int]:
        def known_as(index: int) -> list[str]:
            others = [self.wordnet_ids[index], *self.synonyms[index]] if self.wordnet_ids else []
            return [self.names[index], *others]

        return [
            index
            for index in range(len(self.names))
            if word == str(index) or any(_fold(word) in _fold(name) for name in known_as(index))
        ]

    def _in_range(self, index: int) -> int:
        if not 0 <= index < len(self.names):
            raise CnnvizError(
                f"Class {index} is out of range: the model has classes 0 to {len(self.names) - 1}."
            )
        return index


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold().replace("_", " ")


def imagenet_labels() -> Labels:
    text = Path(__file__).with_name("imagenet.tsv").read_text(encoding="utf-8")
    rows = [line.split("\t") for line in text.splitlines()]
    lemmas = [tuple(names.split(", ")) for _, names in rows]
    return Labels(tuple(names[0] for names in lemmas), tuple(row[0] for row in rows), tuple(lemmas))


def read_labels(path: Path) -> Labels:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_LABELS_BYTES + 1)
        if len(text) > MAX_LABELS_BYTES:
            raise ValueError("it is larger than 16 MB")
        return Labels(parse_labels(text, is_json=path.suffix.lower() == ".json"), file=path)
    except UnicodeDecodeError as error:
        raise CnnvizError(f"Labels file {path} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, ValueError) as error:
        raise CnnvizError(f"Cannot use labels file {path}: {brief(error)}.") from error


def parse_labels(text: str, is_json: bool = False) -> tuple[str, ...]:
    if "\0" in text:
        raise ValueError("it is not UTF-8 text. Save it as UTF-8")
    text = text.strip()
    if not text:
        raise ValueError("it is empty")
    # A label may itself start with a bracket, as "[other]" does.
    if is_json or re.match(r"""[\[{]\s*["']|\[[\d\s,]*\]$""", text):
        try:
            return _from_json(json.loads(text))
        except json.JSONDecodeError as error:
            raise ValueError(f"it is not valid JSON ({error})") from error
    lines = [line.strip() for line in re.split(r"\r\n|\r|\n", text)]
    if "" in lines:
        raise ValueError(f"line {lines.index('') + 1} is blank. Remove it, or name that class")
    numbered = [match for line in lines if (match := re.fullmatch(r"([0-9]+)\s+(.+)", line))]
    by_index = {int(match[1]): match[2] for match in numbered}
    if sorted(by_index) == list(range(len(lines))):
        return _in_order(by_index)
    return tuple(lines)


def _from_json(data: object) -> tuple[str, ...]:
    if isinstance(data, list) and all(isinstance(name, str | int) for name in data):
        return tuple(map(str, data))
    if isinstance(data, dict):
        # Keys are indices only beside text: class_indices may well have digits for names.
        if all(key.isdecimal() and isinstance(name, str) for key, name in data.items()):
            return _in_order({int(key): name for key, name in data.items()}, len(data))
        if all(re.fullmatch(r"[0-9]{1,9}(\.0)?", str(index)) for index in data.values()):
            return _in_order({int(float(index)): name for name, index in data.items()}, len(data))
    raise ValueError('JSON labels must be ["cat", …], {"cat": 0, …} or {"0": "cat", …}')


def _in_order(by_index: dict[int, str], count: int | None = None) -> tuple[str, ...]:
    indices = range(count or len(by_index))
    if missing := [index for index in indices if index not in by_index]:
        raise ValueError(f"no label has index {missing[0]}; indices must run from 0 without gaps")
    return tuple(by_index[index] for index in indices)
