"""Which pictures a model was trained on, as far as the names of folders and splits say."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Literal

from cnnviz_cli.images.find import InputFile
from cnnviz_cli.models.labels import SPLIT
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.tables import words

Side = Literal["training", "held out"]

SET_ASIDE = "set-aside"  # a table's word for pictures that are on neither side
_ENDING = r"(set|data|images?|imgs?|dir|aug)?[0-9]*\b"
TRAINING = re.compile(rf"\b(pre|re)?train(ing|val)?{_ENDING}")
HELD_OUT = re.compile(rf"\b(test(ing)?|val(id(ation)?)?|dev|eval(uation)?|h(o|e)ld ?out){_ENDING}")
NEGATION = re.compile(r"\b(no[nt]?|without)\b")


@cache
def side_of(name: str) -> Side | None:
    """Returns the side that a name such as `train_aug` or `val2017` is on, if that is clear."""
    text = words(name)
    is_training, is_held_out = bool(TRAINING.search(text)), bool(HELD_OUT.search(text))
    if is_training == is_held_out or NEGATION.search(text):
        return None
    return "training" if is_training else "held out"


def is_split_name(name: str) -> bool:
    """Whether the name can only be a split's, unlike `test tube` or `bullet_train`."""
    return bool(SPLIT.fullmatch(re.sub(rf"(?i)[ _-]?{_ENDING}$", "", name)))


def are_splits(names: set[str]) -> bool:
    """Whether these are splits by their names alone. One `train` among others may be a class."""
    plain = sum(map(is_split_name, names))
    return plain > 1 or (plain == 1 and all(is_split_name(n) or side_of(n) for n in names))


def folders_of(file: InputFile) -> list[str]:
    """Returns the name of the folder that was searched, and of those down to the file."""
    searched = _name_of(file.root, os.getcwd()) if file.root or file.row is None else ""
    return [searched, *file.relative.split("/")[:-1]]


@cache
def _name_of(folder: str, current: str) -> str:
    return os.path.basename(os.path.normpath(os.path.join(current, folder)))


class FolderSplits:
    """Reads each file's split from its folders, for class folders, tables and boxes alike.

    A folder such as `train` may also be a class. It is a split if it holds class folders, or
    stands beside other splits. Beside class folders it is a class.

    Attributes:
        splits: The split of each file that has one.
        others: Each file's folders under the one searched, without the splits.
    """

    def __init__(self, files: Sequence[InputFile], is_class: Callable[[str], bool]) -> None:
        self._is_class = cache(is_class)
        paths = {file: tuple(folders_of(file)) for file in files}
        self._inside: dict[tuple[str, ...], set[str]] = defaultdict(set)
        for path in set(paths.values()):
            for depth, name in enumerate(path):
                self._inside[path[:depth]].add(name)
        self._sided = {above: set(filter(side_of, names)) for above, names in self._inside.items()}
        self._kind = cache(self._kind_of)
        self.splits: dict[InputFile, str] = {}
        self.others: dict[InputFile, list[str]] = {}
        self._unclear: dict[InputFile, str] = {}
        for file, path in paths.items():
            kinds = [self._kind(path[: depth + 1]) for depth in range(len(path))]
            root, *inner = zip(path, kinds, strict=True)
            self.others[file] = [name for name, kind in inner if kind != "split"]
            named = [name for name, kind in inner if kind == "split"]
            # The folder that was searched may hold both sides, whatever it is called.
            sided = list(filter(side_of, named)) or [path[0]] * (root[1] == "split")
            if sided or named:
                self.splits[file] = (sided or named)[0]
            if len(set(map(side_of, sided))) > 1:
                self._unclear[file] = "/".join(sided)
            elif not any(map(side_of, named)) and (doubt := self._doubt(path, kinds)):
                self._unclear[file] = doubt

    def of_others(self, files: Iterable[InputFile]) -> dict[InputFile, str]:
        """Returns the splits of files that are no pictures, such as labels and missing ones."""
        known = set(self.splits.values())
        return {
            file: name
            for file in files
            for name in folders_of(file)
            if name in known or (is_split_name(name) and not self._is_class(name))
            if file not in self.others
        }

    def require_clear(self, judged: Iterable[InputFile]) -> None:
        """Raises an error if any of these files may or may not have been trained on."""
        if folder := next(filter(None, map(self._unclear.get, judged)), None):
            raise CnnvizError(
                f"It is not clear whether the model was trained on the folder '{folder}'. Give "
                "the held-out folder alone, with the other as --train, or put `train` or `test` "
                "in its name."
            )

    def _kind_of(self, path: tuple[str, ...]) -> Literal["class", "split", "other"]:
        """What the last folder of this path is."""
        name = path[-1]
        if not (side_of(name) or is_split_name(name)):
            return "class" if self._is_class(name) else "other"
        if any(
            self._is_class(inner) and not side_of(inner) for inner in self._inside.get(path, ())
        ):
            return "split"
        beside = self._inside[path[:-1]] - {name}
        others = (other for other in beside if side_of(other) and is_split_name(other))
        if not all(map(self._is_class, others)):
            return "split"
        if any(map(self._is_class, beside)):
            return "class" if self._is_class(name) else "other"
        return "class" if self._is_class(name) and not beside else "split"

    def _doubt(self, path: tuple[str, ...], kinds: Sequence[str]) -> str | None:
        """Returns the first folder that stands among splits, and does not say its own side."""
        for depth, (name, kind) in enumerate(zip(path, kinds, strict=True)):
            if kind == "other" and side_of(name) == "training":
                return name
            if kind != "class" and not side_of(name) and self._has_splits(path[:depth]):
                return name
        return None

    def _has_splits(self, parent: tuple[str, ...]) -> bool:
        # Of the folders that the user named, only one for training casts doubt on the others.
        return any(
            self._kind((*parent, name)) == "split"
            for name in self._sided[parent]
            if side_of(name) == "training" or (parent and is_split_name(name))
        )
