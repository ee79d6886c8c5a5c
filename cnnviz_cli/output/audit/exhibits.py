"""What the audit's page shows besides its record: pictures as base64 JPEG, and small tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Thumbnail:
    jpeg: str
    caption: str


@dataclass(frozen=True)
class Strip:
    """A titled row of pictures."""

    title: str
    figures: Sequence[Thumbnail]
    note: str = ""


@dataclass(frozen=True)
class Grid:
    """A small table. A row starts with its name, and a float is a share, drawn as a bar."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str | int | float | None]]
    note: str = ""


Exhibit = Strip | Grid


@dataclass(frozen=True)
class Section:
    """One check's part of the page."""

    question: str
    exhibits: Sequence[Exhibit]


@dataclass(frozen=True)
class ClassView:
    index: int
    pictures: int
    mean_map: str | None  # None if every map was empty
    concepts: list[tuple[float, list[Thumbnail]]]  # each with its share of the evidence


@dataclass(frozen=True)
class Group:
    """The pictures behind one number of a table."""

    count: int
    rows: list[int]  # those that are listed


@dataclass(frozen=True)
class Illustrations:
    checks: Mapping[str, Section]
    mistakes: Sequence[Strip]
    classes: Sequence[ClassView]
    changes: Sequence[Strip]  # since the other model
    moved: Sequence[Strip]
    map_cells: tuple[int, ...]  # the rows and columns of the maps
    measures: Sequence[Exhibit] = ()  # a detector's, in place of the tables of accuracy
    groups: Mapping[str, Group] = field(default_factory=dict)
    # Each row's name, its answer and perhaps its picture.
    listed: Mapping[int, Sequence[str]] = field(default_factory=dict)
