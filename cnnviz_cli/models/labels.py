"""Class names: ImageNet's, a user's file, and finding the class that someone typed."""

import os
import re
import unicodedata
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from cnnviz_cli.models.label_formats import parse_labels
from cnnviz_cli.support.errors import CnnvizError, brief, did_you_mean

MAX_LABELS_BYTES = 16 << 20
PLACEHOLDER = re.compile(r"(class |output |LABEL_)\d+")
SPLIT = re.compile(
    r"(?i)(seg_)?((train|test)(ing)?|val(id(ation)?)?|dev|eval|holdout|fold|split)[ _-]?(set|\d*)"
)


@dataclass(frozen=True)
class Labels:
    """A model's class names, with ImageNet's WordNet ids and synonyms if they are those classes."""

    names: tuple[str, ...]
    wordnet_ids: tuple[str, ...] = ()
    synonyms: tuple[tuple[str, ...], ...] = ()
    file: Path | None = None

    @property
    def are_placeholders(self) -> bool:
        return all(map(PLACEHOLDER.fullmatch, self.names))

    def resolve(self, typed: str) -> int:
        """Returns the class that an index, a label or a WordNet id means."""
        text = typed.strip()
        if forced := re.fullmatch(r"index:([0-9]{1,9})", text):
            return self._in_range(int(forced[1]))
        if not re.fullmatch(r"[-+]?[0-9]{1,9}", text):
            name = text if text in self.names else text.removeprefix("label:")
            if self.are_placeholders and self.find(name) is None:
                raise CnnvizError(
                    f"Unknown class '{text}': the model's classes have no names. "
                    "Give an index, or name them with --labels."
                )
            return self.by_name(name)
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

    def find(self, text: str) -> int | None:
        """Returns the one class with this name, synonym or WordNet id, or else None."""
        matches = self._matches(text)
        return matches[0] if len(matches) == 1 else None

    def by_name(self, text: str) -> int:
        """As `find`, but a name that fits no class, or several, is an error."""
        matches = self._matches(text)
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
        """Lists the classes that have the word in any of their names, or as their index."""

        def known_as(index: int) -> list[str]:
            others = [self.wordnet_ids[index], *self.synonyms[index]] if self.wordnet_ids else []
            return [self.names[index], *others]

        return [
            index
            for index in range(len(self.names))
            if word == str(index) or any(_fold(word) in _fold(name) for name in known_as(index))
        ]

    def _matches(self, text: str) -> list[int]:
        exact, *loose = self._lookups
        return exact.get(text) or next(filter(None, (by.get(_fold(text)) for by in loose)), [])

    @cached_property
    def _lookups(self) -> list[dict[str, list[int]]]:
        """The classes by exact name, folded name, WordNet id and synonym, tried in that order."""
        lookups: list[dict[str, list[int]]] = [{}, {}, {}, {}]
        for index, name in enumerate(self.names):
            # CUB's classes.txt counts its lines from 1, and its folders have no such number.
            keys = [{name}, {_fold(name), _fold(name.removeprefix(f"{index + 1} "))}]
            if self.wordnet_ids:
                keys += [{self.wordnet_ids[index]}, set(map(_fold, self.synonyms[index]))]
            for lookup, some in zip(lookups, keys, strict=False):
                for key in some:
                    lookup.setdefault(key, []).append(index)
        return lookups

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


def config_labels(names: tuple[str, ...]) -> Labels:
    """Labels with these names. If they are ImageNet's, its synonyms and ids are added."""
    if len(names) == 1000:
        known = imagenet_labels()
        pairs = zip(names, known.synonyms, strict=True)
        if sum(_fold(name.partition(",")[0]) in map(_fold, lemmas) for name, lemmas in pairs) > 900:
            return Labels(names, known.wordnet_ids, known.synonyms)
    return Labels(names)


def read_labels(path: Path) -> Labels:
    """Reads labels from a file, from a folder of class folders, or from `cat,dog` itself."""
    if is_list_of_names(path):
        return Labels(tuple(name.strip() for name in path.name.split(",")))
    try:
        names = _subfolders(path) if path.is_dir() else _listed_in(path)
        return replace(config_labels(names), file=path)
    except UnicodeDecodeError as error:
        raise CnnvizError(f"Labels file {path} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, ValueError) as error:
        raise CnnvizError(f"Cannot use the labels in {path}: {brief(error)}.") from error


def is_list_of_names(path: Path) -> bool:
    """Whether this is names with commas between them, and cannot be a mistyped path."""
    names = [name.strip() for name in str(path).split(",")]
    is_like_path = len(path.parts) > 1 or re.fullmatch(r"\.[a-zA-Z]{2,5}", path.suffix)
    return len(names) > 1 and all(names) and not (is_like_path or os.path.lexists(path))


def _subfolders(folder: Path) -> tuple[str, ...]:
    """List class folders as `image_dataset_from_directory` sorts them: Zebra, ant; and 10, 2."""
    names = sorted(sub.name for sub in folder.iterdir() if sub.is_dir() and sub.name[0] != ".")
    if not names:
        raise ValueError("it has no subfolders. Give the folder that holds one for each class")
    if len(names) > 1 and "train" in names and all(map(SPLIT.fullmatch, names)):
        raise ValueError(f"its subfolders are splits, not classes. Give {folder / 'train'}")
    return tuple(names)


def _listed_in(path: Path) -> tuple[str, ...]:
    with path.open(encoding="utf-8-sig") as file:
        text = file.read(MAX_LABELS_BYTES + 1)
    if len(text) > MAX_LABELS_BYTES:
        raise ValueError("it is larger than 16 MB")
    return parse_labels(text, path.suffix.lower())
