"""The right answer for each picture, from class folders or from a table."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from cnnviz_cli.images.find import Found
from cnnviz_cli.models.labels import SPLIT, Labels, read_labels
from cnnviz_cli.output.stored import Record
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.text import counted
from cnnviz_cli.workflows.audit import readers
from cnnviz_cli.workflows.audit.cells import class_finder, knows
from cnnviz_cli.workflows.audit.columns import Columns
from cnnviz_cli.workflows.audit.readers import Answer
from cnnviz_cli.workflows.audit.table import Row, read_table
from cnnviz_cli.workflows.audit.viewer import has_names, kind_of, with_names
from cnnviz_cli.workflows.session import Session

Cause = Literal["unreadable", "unknown label", "no row", "no file", "no truth"]


@dataclass(frozen=True)
class Problem:
    cause: Cause
    image: Found
    message: str

    def record(self, session: Session, command: str) -> Record:
        given = self.image.given
        return {**session.new_record(command), "image": given, "error": f"{given}: {self.message}"}


@dataclass
class Truth:
    source: str | None = None  # None where there is none
    answers: dict[Found, Answer] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


def read_truth(
    session: Session, images: Sequence[Found], file: Path | None
) -> tuple[Session, Truth]:
    """The session comes back with its classes named, if it had no names and the truth's fit."""
    pictures = [image for image in images if not image.error]
    truth = Truth()
    if file:
        return _from_table(session, pictures, file, truth), truth
    return _from_folders(session, pictures, truth), truth


def _folders(images: Sequence[Found]) -> list[list[str]]:
    """Each image's, from the one searched down. Splits above the classes are left out."""
    paths = [image.relative.split("/")[:-1] for image in images]
    while True:
        tops = {folders[0] for folders in paths if folders}
        splits = set(filter(SPLIT.fullmatch, tops))
        if len(splits) == 1 < len(tops):  # beside other classes, a lone `train` is one too
            return paths
        below = [one[1:] if one[1:] and one[0] in splits else one for one in paths]
        if below == paths:
            return paths
        paths = below


def _class_folders(images: Sequence[Found]) -> set[str]:
    """As Keras has them: the first under the folder searched."""
    return {folders[0] for folders in _folders(images) if folders}


def _searched(image: Found) -> str:
    return Path(os.path.abspath(image.given.removesuffix(image.relative))).name


def _parent(image: Found) -> str:
    return Path(os.path.abspath(image.path)).parent.name


def _folder_namings(images: Sequence[Found]) -> list[list[str]]:
    roots = {image.given.removesuffix(image.relative) for image in images if "/" in image.relative}
    # Keras counts a folder with no picture in it, too.
    on_disk = set[str]()
    for root in roots:
        with suppress(CnnvizError):
            on_disk.update(read_labels(Path(root)).names)
    used = _class_folders(images)
    found = [used, on_disk if used <= on_disk else set(), set(map(_parent, images))]
    return [sorted(names) for names in found if len(names) > 1]


def _named(session: Session, namings: Iterable[list[str]], where: str, truth: Truth) -> Session:
    if has_names(session):
        return session
    for names in namings:
        if named := with_names(session, names):
            listed = ", ".join(names[:6]) + ", …" * (len(names) > 6)
            truth.notices.append(
                f"The classes are named after {where}, in this order: {listed}. "
                "If the model was trained in another order, give --labels."
            )
            return named
    return session


def _from_folders(session: Session, images: Sequence[Found], truth: Truth) -> Session:
    session = _named(session, _folder_namings(images), "their folders", truth)
    if kind_of(session) == "regression":
        return session
    find = class_finder(session.model.labels)
    hint = "" if has_names(session) else " Name the classes with --labels."
    for image, name in zip(images, _class_names(images, session.model.labels), strict=True):
        try:
            truth.answers[image] = (find(name),)
        except CnnvizError as error:
            cause = f"its folder should name its class. {error}{hint}"
            truth.problems.append(Problem("unknown label", image, cause))
    if truth.answers:
        truth.source = "class folders"
        return session
    truth.problems.clear()
    if len(folders := _class_folders(images)) > 1:
        classes = len(session.model.labels.names)
        cause = f"None of the {len(folders)} folders names one of the {classes:,} classes.{hint}"
        if session.model.source.entry:  # they may be only somebody's albums
            truth.notices.append(cause)
        else:
            root = images[0].given.removesuffix(images[0].relative)
            truth.problems.append(Problem("no truth", Found(root, Path(root).name), cause))
    return session


def _class_names(images: Sequence[Found], labels: Labels) -> list[str]:
    """Beside folders with a class's name, numbered ones are folds or cases, not indices."""
    find = class_finder(labels)

    def is_name(text: str) -> bool:
        return (text in labels.names or not text.isdecimal()) and knows(find, text)

    inner = [one or [_parent(image)] for image, one in zip(images, _folders(images), strict=True)]
    for paths in (inner, [[_searched(image)] for image in images]):
        if any(is_name(folder) for path in paths for folder in path):
            return [next(filter(is_name, path), f"label:{path[0]}") for path in paths]
    return [next((one for one in path if knows(find, one)), path[-1]) for path in inner]


def _from_table(session: Session, images: Sequence[Found], file: Path, truth: Truth) -> Session:
    if not images:
        return session
    columns = Columns(table := read_table(file, images))
    truth.source, several = file.name, kind_of(session) == "multilabel"
    find, namings = class_finder(session.model.labels), readers.namings(columns, several)
    # Indices stay indices, and other numbers are names only if they are whole.
    new = [names for names in namings if not all(knows(find, name) for name in names)]
    new = [names for names in new if not any(re.fullmatch(r"-?\d*[.,]\d+", n) for n in names)]
    session = _named(session, new, f"the labels in {file.name}", truth)
    if session.model.head.kind == "values" and readers.holds_values(columns, session.model.labels):
        session = session.with_choices(chosen_output="values")
    kind, labels = kind_of(session), session.model.labels
    read = (
        readers.value_reader(columns, labels)
        if kind == "regression"
        else readers.label_reader(columns, labels, several)
    )
    if table.header and set(columns.filled) - set(read.used):
        truth.notices.append(f"The truth is {columns.listed(read.used, ', ')} in {file.name}.")
    rows_of: dict[Found, list[Row]] = defaultdict(list)
    for row in table.rows:
        if len(row.pictures) == 1:
            rows_of[row.pictures[0]].append(row)
        elif not row.elsewhere:
            cause = (
                f"may mean any of {len(row.pictures)} pictures. Give more of its path."
                if row.pictures
                else "names no picture."
            )
            absent = Found(row.path, re.split(r"[/\\]", row.path)[-1])
            truth.problems.append(
                Problem("no file", absent, f"line {row.line} of {file.name} {cause}")
            )
    if elsewhere := sum(row.elsewhere for row in table.rows):
        truth.notices.append(
            f"{file.name} has {counted(elsewhere, 'row')} for files that were not asked for."
        )
    hint = "" if has_names(session) or kind == "regression" else " Name the classes with --labels."
    for image in images:
        if image not in rows_of:
            truth.problems.append(Problem("no row", image, f"{file.name} has no row for it."))
            continue
        try:
            truth.answers[image] = _agreed({read(row) for row in rows_of[image]}, kind)
        except CnnvizError as error:
            lines = " and ".join(str(row.line) for row in rows_of[image])
            cause = f"line {lines} of {file.name}: {error}{hint}"
            truth.problems.append(Problem("unknown label", image, cause))
    return session


def _agreed(answers: set[Answer], kind: str) -> Answer:
    """One answer from all of a picture's rows."""
    if kind == "multilabel":
        return tuple(sorted({index for answer in answers for index in answer}))
    if len(answers) > 1:
        raise CnnvizError("The rows disagree.")
    (answer,) = answers
    if kind != "regression" and len(answer) != 1:
        raise CnnvizError(f"The model gives one class, and the row has {len(answer) or 'none'}.")
    return answer
