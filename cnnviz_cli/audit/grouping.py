"""Groups of pictures that belong together, such as those of one patient, slide or recording."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from cnnviz_cli.datasets.classes import whole_number
from cnnviz_cli.datasets.dataset import Dataset
from cnnviz_cli.images.decode import thumbnail
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.images.previews import is_photo, preview
from cnnviz_cli.running.session import Session
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.errors import CnnvizError, ImageError, did_you_mean
from cnnviz_cli.tasks.statistics import mcnemar

FEWEST_GROUPS, MOST_TRIALS, TRIALS_EACH, SIDE = 8, 200, 12, 8
# Cells that were cut from one photograph reach 0.87, and names that hold no groups about 0.5.
LEAST_LIKENESS, LARGEST_P = 0.7, 0.001
NO_GROUP = {"", "nan", "na", "n/a", "#n/a", "<na>", "null", "none", "unknown", "-", "?"}
NAME_PARTS = {
    "the file's name without its last number": r"^(.*)(?<!\d)\d+\D*$",
    "the first part of the file's name": r"^([^_ -]+)[_ -]",
    "the file's name up to its first number": r"^(\D*\d+)\D",
}


@dataclass(frozen=True)
class Grouping:
    """One way to sort the pictures into groups.

    Attributes:
        by: What names a group, in words.
        option: The value of --group that gives it.
        names: The group of each picture that has one.
        likeness: For a proposal, how often a picture is more like one of its group than like
            another of its class. None if the user named the groups.
    """

    by: str
    option: str
    names: Mapping[InputFile, str]
    likeness: float | None = None


def named_groups(dataset: Dataset, images: Sequence[InputFile], group: str) -> Grouping:
    """Returns the groups that `--group` names: by a column, by the folder, or by a pattern."""
    headings = [name for name in dataset.columns if name.casefold() == group.casefold()]
    if headings:
        found = _by_column(dataset, images, group if group in headings else headings[0])
    elif group == "folder":
        found = _by_folder(images)
        if _repeats_classes(found, dataset):
            raise CnnvizError(
                "--group folder needs a folder for each group, and these pictures lie directly in "
                "their class folders. Give a column or a pattern."
            )
    else:
        try:
            has_group = re.compile(group).groups > 0
        except (re.error, OverflowError, RecursionError) as error:
            raise CnnvizError(f"--group '{group}' is no regular expression: {error}.") from error
        if not has_group:
            raise CnnvizError(
                f"--group '{group}' is no column of the truth, nor `folder`, nor a pattern with "
                f"brackets such as '^(patient\\d+)'.{did_you_mean(group, dataset.columns)}"
            )
        found = _by_pattern(images, f"the pattern {group}", group)
    if not found.names:
        raise CnnvizError(f"--group '{group}' gives no picture a group.")
    return found


def proposed_groups(
    dataset: Dataset, images: Sequence[InputFile], session: Session
) -> list[Grouping]:
    """Returns the groupings whose pictures are more alike than others of their class.

    Args:
        dataset: The pictures' truth and columns.
        images: Distinct pictures.
        session: Runs the work.
    """

    @cache
    def colours(image: InputFile) -> Floats | None:
        try:
            if not is_photo(image.path, session.takes):
                middle = preview(image.path, session.value_range, session.takes)
                return np.asarray(middle.resize((SIDE, SIDE)), np.float32)
            return np.asarray(thumbnail(image.path, SIDE, "RGB", session.value_range), np.float32)
        except ImageError:
            return None

    @cache
    def label(image: InputFile) -> Hashable:
        return frozenset(getattr(dataset.truths.get(image), "classes", ()))

    kept, tried = [], set()
    for found in _candidates(dataset, images):
        numbers: dict[str, int] = {}
        shape = tuple(numbers.setdefault(found.names.get(x, ""), len(numbers)) for x in images)
        if shape in tried:
            continue
        tried.add(shape)
        if likeness := _likeness(_trials(found.names, label), colours, session):
            kept.append(Grouping(found.by, found.option, found.names, likeness))
    return sorted(kept, key=lambda found: -len(set(found.names.values())))


def _candidates(dataset: Dataset, images: Sequence[InputFile]) -> Iterator[Grouping]:
    yield from (_by_column(dataset, images, heading) for heading in dataset.columns)
    yield _by_folder(images)
    for by, pattern in NAME_PARTS.items():
        # An extension may have a digit too.
        yield _by_pattern(images, by, pattern.replace(r"\D*$", r"\D*\.\w+$"))


def _by_column(dataset: Dataset, images: Sequence[InputFile], heading: str) -> Grouping:
    cells = dataset.columns[heading]
    names = _spelt_alike({x: cells[x] for x in images if cells.get(x, "").lower() not in NO_GROUP})
    return Grouping(f"the column {heading}", heading, names)


def _spelt_alike(names: Mapping[InputFile, str]) -> dict[InputFile, str]:
    """`7`, `007` and `7.0` are one group, as are `p7` and `P7`. Each takes its first spelling."""
    first: dict[str | int, str] = {}

    @cache
    def spelling(name: str) -> str:
        number = whole_number(name)
        return first.setdefault(name.casefold() if number is None else number, name)

    return {image: spelling(name) for image, name in names.items()}


def _by_folder(images: Sequence[InputFile]) -> Grouping:
    name = cache(lambda folder: os.path.basename(os.path.abspath(folder)))
    return Grouping("the folder", "folder", {x: name(os.path.dirname(x.given)) for x in images})


def _by_pattern(images: Sequence[InputFile], by: str, pattern: str) -> Grouping:
    matches = ((image, re.search(pattern, os.path.basename(image.given))) for image in images)
    return Grouping(
        by, pattern, _spelt_alike({x: match[1] for x, match in matches if match and match[1]})
    )


def _repeats_classes(found: Grouping, dataset: Dataset) -> bool:
    """Whether each class is one group, and each group one class."""
    pairs = {
        (name, tuple(dataset.truths[image].classes))
        for image, name in found.names.items()
        if image in dataset.truths
    }
    return bool(pairs) and len(pairs) == len(dict(pairs)) == len({own for _, own in pairs})


def _trials(
    names: Mapping[InputFile, str], label: Callable[[InputFile], Hashable]
) -> list[list[tuple[InputFile, InputFile, InputFile]]]:
    """For some groups: pictures, each with one of its group and one of its class from another."""
    members, by_class = defaultdict(list), defaultdict(list)
    for image, name in names.items():
        members[label(image), name].append(image)
        by_class[label(image)].append(image)
    # What holds most of a class is a source or a kind of picture, and no patient.
    usable = [
        (own, by_class[key])
        for (key, _), own in members.items()
        if 2 <= len(own) <= len(by_class[key]) / 2
    ]
    large = Counter(names[own[0]] for own, _ in usable)
    if len(large) < FEWEST_GROUPS:
        return []
    random, trials = np.random.default_rng(0), []
    chosen = random.permutation(len(usable))[:MOST_TRIALS]
    for own, everyone in (usable[at] for at in chosen):
        count = min(len(own) // 2, TRIALS_EACH, MOST_TRIALS // len(chosen))
        pairs = random.permutation(len(own))[: 2 * count].reshape(-1, 2)
        others = (everyone[at] for at in random.integers(len(everyone), size=40 * count))
        strangers = (other for other in others if names[other] != names[own[0]])
        trials.append([(own[a], own[b], x) for (a, b), x in zip(pairs, strangers, strict=False)])
    return trials


def _likeness(
    trials: Sequence[Sequence[tuple[InputFile, InputFile, InputFile]]],
    colours: Callable[[InputFile], Floats | None],
    session: Session,
) -> float | None:
    """The share of trials in which the picture of the same group is nearer, if clearly high."""

    def outcomes(own: Sequence[tuple[InputFile, InputFile, InputFile]]) -> list[float]:
        signs = []
        for first, mate, stranger in (map(colours, trial) for trial in own):
            if first is not None and mate is not None and stranger is not None:
                signs.append(np.sign(np.abs(first - stranger).sum() - np.abs(first - mate).sum()))
        return signs

    by_group = [
        own for own in session.map("comparing groups", outcomes, trials, len(trials)) if own
    ]
    if not by_group:
        return None
    signs = np.concatenate(by_group)
    likeness = float(np.mean(list(map(np.mean, by_group))) + 1) / 2
    return (
        likeness
        if likeness >= LEAST_LIKENESS and mcnemar(signs > 0, signs < 0) < LARGEST_P
        else None
    )
