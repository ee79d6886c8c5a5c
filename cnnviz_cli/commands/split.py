"""`cnnviz split`: a split with no copy and no group on two sides. It needs no model."""

import os
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

from cnnviz_cli.audit.checks.duplicates import labels_differ
from cnnviz_cli.audit.copies.search import Described, copy_groups, described, on_every_core, search
from cnnviz_cli.audit.grouping import named_groups, proposed_groups
from cnnviz_cli.commands.split_files import (
    PARTS,
    TABLE,
    class_names,
    copies_of,
    fits_class_folders,
    label_of,
    table_of,
    write_split,
)
from cnnviz_cli.datasets.dataset import Dataset
from cnnviz_cli.datasets.splits import SET_ASIDE
from cnnviz_cli.datasets.without_model import read_without_model
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.options.review import SplitOptions
from cnnviz_cli.running.session import NoModel, Session
from cnnviz_cli.store.folder import OutputFolder, make_class_folders
from cnnviz_cli.store.records import Record
from cnnviz_cli.store.scores import PictureCache
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.text import counted, joined_by_and

SHARES = (70, 15, 15)
LARGEST_PROPOSED = 0.3  # of the pictures; with a larger group, no fair split is left
MOST_NAMED, VALUE_BINS, MOST_ROUNDS = 5, 10, 6
Pairs = list[tuple[int, int]]


def split(session: Session, paths: Sequence[str], options: SplitOptions) -> Iterator[Record]:
    """Yields a record for each picture that cannot be used, and then the split's own."""
    out = options.out
    for path in map(Path, paths):
        if options.copy and path.is_dir() and out.resolve().is_relative_to(path.resolve()):
            raise CnnvizError(f"-o {out} lies inside {path}, so the copies would join the data.")
    if options.stacks:
        session = replace(cast(NoModel, session), assumed="stacks")
    given, typed = session.find(paths), set(paths)
    if missing := [x.given for x in given if x.given in typed and not os.path.lexists(x.path)]:
        raise CnnvizError(f"{missing[0]} does not exist, and a split without it would be wrong.")
    dataset = read_without_model(given, options, options.labels, pools_splits=True)
    problems = [problem for problem in dataset.problems if problem.cause != "not asked for"]
    unusable, cache = {problem.image for problem in problems}, PictureCache(session)
    found = cache.thumbnails([image for image in dataset.images if image not in unusable])
    problems = [*found.problems, *problems]
    for problem in problems:
        if problem.is_fault:
            error = f"{problem.image.given}: {problem.message}"
            yield {**session.new_record("split"), "image": problem.image.given, "error": error}
    if not (images := found.images):
        cause = "".join(f" {p.image.given}: {p.message}" for p in problems[:1])
        raise CnnvizError(f"No picture could be split.{cause}")
    OutputFolder(out).check_writable()

    first = {digest: row for row, digest in reversed(list(enumerate(found.digests)))}
    copies = [
        (row, first[digest]) for row, digest in enumerate(found.digests) if first[digest] != row
    ]
    thumbnails = described(found.values, on_every_core(cache))
    copies += [(match.query, match.original) for match in search(cache, thumbnails)]
    distinct = [images[row] for row in sorted(first.values())]
    together, names, notices = _groups(dataset, images, distinct, copies, session, options)
    shares = np.array(options.shares or SHARES, float)
    strata = _strata(dataset, images, shares[shares > 0].min() / shares.sum())
    places = np.full(len(images), -1)
    for _ in range(MOST_ROUNDS):
        conflicts = [
            rows
            for rows in copy_groups(len(images), copies)
            if labels_differ([dataset.truths.get(images[row]) for row in rows])
        ]
        units = _units(len(images), copies + together, {row for rows in conflicts for row in rows})
        units.sort(key=lambda unit: min(found.digests[row] for row in unit))
        places = assign(units, strata, shares / shares.sum(), options.seed, places)
        # The audit looks harder than the first search did, so its own searches end each round.
        new = _copies_of_held_out(cache, thumbnails, places)
        copies += new
        truths = [dataset.truths.get(image) for image in images]
        faults = [
            (a, b)
            for a, b in new
            if places[a] != places[b] or labels_differ([truths[a], truths[b]])
        ]
        if not faults:
            break
    else:
        places[[row for row, _ in faults]] = -1

    parts = {
        x: PARTS[place] if place >= 0 else SET_ASIDE
        for x, place in zip(images, places, strict=True)
    }
    groups = _group_names(images, _units(len(images), copies + together, set()), names)
    counts = _counts(dataset, images, units, places)
    notices += _shortfalls(counts, shares.tolist())
    if not dataset.source:
        notices.append("The pictures have no labels, so no class was spread.")
    for notice in notices:
        session.say_once(notice)
    files = copies_of(dataset, parts, options) if options.copy else {}
    write_split(out, table_of(dataset, parts, groups, options), files)
    folders = sorted({out / path.parts[0] for path in files})
    if fits_class_folders(dataset):
        for folder in folders:
            make_class_folders(folder, (row["label"] for row in counts if row["groups"]))
    aside = [
        {
            "image": images[row].given,
            "reason": f"its copies have different labels: {_labels(dataset, images, rows)}",
        }
        for rows in conflicts
        for row in rows
    ]
    yield {
        **session.new_record("split"),
        "images": len(images),
        "groups": len(units),
        "splits": {part: int((places == at).sum()) for at, part in enumerate(PARTS)},
        "classes": counts,
        "set_aside": aside + [{"image": p.image.given, "reason": p.message} for p in problems],
        "notices": notices,
        "outputs": [str(path) for path in (out / TABLE, *folders)],
    }


def assign(
    units: Sequence[Sequence[int]],
    strata: Sequence[Sequence[Hashable]],
    shares: np.ndarray,
    seed: int,
    earlier: np.ndarray | None = None,
) -> np.ndarray:
    """Returns each picture's part, or −1 if it is in no unit.

    The largest units go first, each to the part that most lacks its classes. This is the iterative
    stratification of Sechidis et al., 2011, over groups.

    Args:
        units: The rows that must stay together.
        strata: Each picture's classes.
        shares: Of the parts. They sum to 1.
        seed: Orders the units of one size.
        earlier: Parts that units keep, if all of their pictures had the same one.
    """
    contents = [Counter(stratum for row in unit for stratum in strata[row]) for unit in units]
    totals, left = Counter[Hashable](), Counter(stratum for own in contents for stratum in own)
    for own in contents:
        totals.update(own)
    parts, places = np.flatnonzero(shares).tolist(), np.full(len(strata), -1)
    placed, wanted = [Counter[Hashable]() for _ in shares], shares.tolist()

    def kept(at: int) -> int:
        before = {-1} if earlier is None else set(earlier[list(units[at])].tolist())
        return before.pop() if len(before) == 1 else -1

    def cost(own: Counter[Hashable], part: int) -> tuple[int, float]:
        """A class's last units go to the parts that have none of it. Then the shares count."""
        empty = sum(
            not placed[part][c] and left[c] <= sum(not placed[p][c] for p in parts) for c in own
        )
        fills = (
            n * (placed[part][c] + n / 2) / (wanted[part] * totals[c] ** 2) for c, n in own.items()
        )
        return -empty, sum(fills)

    order = np.random.default_rng(seed).permutation(len(units)).tolist()
    keeps = list(map(kept, range(len(units))))
    for at in sorted(order, key=lambda at: (keeps[at] < 0, -len(units[at]))):
        own = contents[at]
        # With too few units for every part, training comes first.
        rare = [c for c in own if left[c] == 1 and not placed[parts[0]][c]]
        part = parts[0] if rare else min(parts, key=lambda part: cost(own, part))
        part = keeps[at] if keeps[at] >= 0 else part
        places[list(units[at])] = part
        placed[part].update(own)
        left.subtract(own.keys())
    return places


def _groups(
    dataset: Dataset,
    images: Sequence[InputFile],
    distinct: Sequence[InputFile],
    copies: Pairs,
    session: Session,
    options: SplitOptions,
) -> tuple[Pairs, Mapping[InputFile, str], list[str]]:
    """Returns pairs of rows that share a group, the groups' names, and what to tell the user."""

    def pairs_of(names: Mapping[InputFile, str]) -> Pairs:
        first: dict[str, int] = {}
        return [(r, first.setdefault(names[x], r)) for r, x in enumerate(images) if x in names]

    if options.group:
        names = named_groups(dataset, images, options.group).names
        if unnamed := [image for image in images if image not in names]:
            raise CnnvizError(
                f"--group gives no group to {counted(len(unnamed), 'picture')}, such as "
                f"{unnamed[0].given}, so they could leak. Give every picture one."
            )
        return pairs_of(names), names, []
    together, notices, names = Pairs(), [], dict[InputFile, str]()
    for found in proposed_groups(dataset, distinct, session):
        joined = together + pairs_of(found.names)
        if len(copy_groups(len(images), copies + joined)[0]) > LARGEST_PROPOSED * len(images):
            notices.append(
                f"Pictures that share {found.by} are alike, but such groups are too large to keep "
                f"whole. To keep them all the same, pass --group '{found.option}'."
            )
        else:
            together, names = joined, {**names, **found.names}
            notices.append(f"Pictures that share {found.by} are alike, so they stay together.")
    return together, names, notices


def _units(count: int, pairs: Pairs, without: set[int]) -> list[list[int]]:
    joined = copy_groups(count, pairs)
    alone = set(range(count)).difference(*joined)
    units = (
        [row for row in unit if row not in without]
        for unit in [*joined, *([r] for r in sorted(alone))]
    )
    return [unit for unit in units if unit]


def _copies_of_held_out(cache: PictureCache, thumbnails: Described, places: np.ndarray) -> Pairs:
    """The pairs that `leaks` would find between any two parts, and `duplicates` in the held-out."""
    training, val, test = (np.flatnonzero(places == at) for at in range(len(PARTS)))
    held_out, pairs = np.flatnonzero(places > 0), Pairs()
    for searched, askers in ((training, (val, test)), (val, (test,)), (held_out, (held_out,))):
        library = None if searched is held_out else thumbnails.subset(searched, scales=1)
        for asked in askers:
            matches = search(cache, thumbnails.subset(asked), library)
            pairs += [(int(asked[x.query]), int(searched[x.original])) for x in matches]
    return pairs


def _labels(dataset: Dataset, images: Sequence[InputFile], rows: Sequence[int]) -> str:
    return joined_by_and(sorted({label_of(dataset, images[row]) or "none" for row in rows}))


def _strata(
    dataset: Dataset, images: Sequence[InputFile], least: float
) -> list[Sequence[Hashable]]:
    """What to spread: each picture's classes, or the quantile that its first value lies in."""
    values = [getattr(dataset.truths.get(image), "values", ())[:1] for image in images]
    if not all(values):
        return [class_names(dataset, image) or [""] for image in images]
    # Every part gets some of each quantile, so the smallest share must have room for them.
    bins = int(np.clip(least * len(images) / 2, 1, VALUE_BINS))
    ranks = np.argsort(np.argsort(np.ravel(values)))
    return [[rank * bins // len(images)] for rank in ranks.tolist()]


def _counts(
    dataset: Dataset,
    images: Sequence[InputFile],
    units: Sequence[Sequence[int]],
    places: np.ndarray,
) -> list[Record]:
    counts = {name: Counter[str]() for x in images for name in class_names(dataset, x)}
    for unit in units:
        own = [(name, places[row]) for row in unit for name in class_names(dataset, images[row])]
        for name, place in own:
            counts[name][PARTS[place]] += int(place >= 0)
        for name in dict(own):
            counts[name]["groups"] += 1
    keys = (*PARTS, "groups")
    return [{"label": name, **{key: counts[name][key] for key in keys}} for name in sorted(counts)]


def _shortfalls(counts: Sequence[Record], shares: Sequence[float]) -> list[str]:
    notices = []
    for row in counts:
        if empty := [
            part for part, share in zip(PARTS, shares, strict=True) if share and not row[part]
        ]:
            notices.append(
                f"{row['label']} has too few groups to split ({row['groups']}), so it has no "
                f"picture in {joined_by_and(empty)}."
            )
    more = f"{len(notices) - MOST_NAMED:,} more classes have too few groups."
    return notices if len(notices) <= MOST_NAMED + 1 else [*notices[:MOST_NAMED], more]


def _group_names(
    images: Sequence[InputFile], units: Sequence[Sequence[int]], names: Mapping[InputFile, str]
) -> dict[InputFile, str]:
    """A unit takes the first of its groups' names, or else a number."""
    groups = dict[InputFile, str]()
    for number, unit in enumerate(units, 1):
        own = min(
            (names[images[row]] for row in unit if images[row] in names), default=f"#{number}"
        )
        groups |= dict.fromkeys((images[row] for row in unit), own)
    return groups
