"""`cnnviz split`: a split with no copy and no group on two sides. It needs no model."""

import csv
import functools
import io
import json
import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from cnnviz_cli.audit.checks.duplicates import labels_differ
from cnnviz_cli.audit.copies.search import copy_groups, search
from cnnviz_cli.audit.grouping import named_groups, proposed_groups
from cnnviz_cli.datasets.dataset import Dataset, Truth
from cnnviz_cli.datasets.split_table import HEADINGS
from cnnviz_cli.datasets.splits import SET_ASIDE
from cnnviz_cli.datasets.without_model import read_without_model
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.options.review import SplitOptions
from cnnviz_cli.running.session import Session, find_inputs
from cnnviz_cli.store.folder import OutputFolder, relative_to, write_file
from cnnviz_cli.store.records import Record
from cnnviz_cli.store.scores import Computed, PictureCache
from cnnviz_cli.support.errors import CnnvizError, brief
from cnnviz_cli.support.text import as_cell, counted, file_name_part, joined_by_and, printable

PARTS = ("train", "val", "test")
SHARES = (70, 15, 15)
TABLE = "split.csv"
LARGEST_PROPOSED = 0.3  # of the pictures; with a larger group, no fair split is left
MOST_NAMED, VALUE_BINS, MOST_ROUNDS = 5, 10, 6
Pairs = list[tuple[int, int]]


def split(session: Session, paths: Sequence[str], options: SplitOptions) -> Iterator[Record]:
    """Yields a record for each picture that cannot be used, and then the split's own."""
    out = options.out
    for path in map(Path, paths):
        if options.copy and path.is_dir() and out.resolve().is_relative_to(path.resolve()):
            raise CnnvizError(f"-o {out} lies inside {path}, so the copies would join the data.")
    dataset = read_without_model(find_inputs(paths), options, options.labels, pools_splits=True)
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
    copies += [(match.query, match.original) for match in search(cache, found.values)]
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
        # A picture with many copies is paired with only a few, so the sides are searched again.
        new = _copies_of_held_out(cache, found, places)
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
    files = _copies(dataset, parts, options) if options.copy else {}
    _write(out, _table(dataset, parts, groups, options), files)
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
        "outputs": [str(out / TABLE), *sorted({str(out / path.parts[0]) for path in files})],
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


def _copies_of_held_out(cache: PictureCache, found: Computed, places: np.ndarray) -> Pairs:
    """The pairs that the checks `leaks` and `duplicates` would find."""
    held_out, training, pairs = np.flatnonzero(places > 0), np.flatnonzero(places == 0), Pairs()
    queries = found.values[held_out]
    for rows, library in ((training, found.values[training]), (held_out, None)):
        matches = search(cache, queries, library)
        pairs += [(int(held_out[match.query]), int(rows[match.original])) for match in matches]
    return pairs


def _classes(dataset: Dataset, image: InputFile) -> list[str]:
    indices = sorted(set(getattr(dataset.truths.get(image), "classes", ())))
    return [dataset.labels.names[index] for index in indices] if dataset.labels else []


def _label(dataset: Dataset, image: InputFile) -> str:
    return ";".join(_classes(dataset, image))


def _labels(dataset: Dataset, images: Sequence[InputFile], rows: Sequence[int]) -> str:
    return joined_by_and(sorted({_label(dataset, images[row]) or "none" for row in rows}))


def _truth_cells(dataset: Dataset, image: InputFile) -> list[str]:
    """The picture's `label`, and then its cell under each of the data set's own headings.

    `label` is blank where it would change the truth: for a doubt, for several values, and for a
    1 or 0 that means nothing without its heading.
    """
    truth, count = dataset.truths.get(image), len(dataset.headings)
    if not isinstance(truth, Truth):
        return [_label(dataset, image), *[""] * count]
    if truth.values:
        return [""] * bool(count) + list(map(repr, truth.values))
    if count < 2:
        return [""] * count + [_label(dataset, image)]
    ticks = [(index in truth.classes) - (index in truth.uncertain) for index in range(count)]
    return [_label(dataset, image), *map(str, ticks)]


def _truth_table(dataset: Dataset, images: Sequence[InputFile]) -> list[list[str]]:
    has_doubts = any(getattr(truth, "uncertain", ()) for truth in dataset.truths.values())
    rows = (_truth_cells(dataset, image) for image in images)
    return [[as_cell(label) * (not has_doubts), *map(as_cell, own)] for label, *own in rows]


def _strata(
    dataset: Dataset, images: Sequence[InputFile], least: float
) -> list[Sequence[Hashable]]:
    """What to spread: each picture's classes, or the quantile that its first value lies in."""
    values = [getattr(dataset.truths.get(image), "values", ())[:1] for image in images]
    if not all(values):
        return [_classes(dataset, image) or [""] for image in images]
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
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for unit in units:
        own = [(name, places[row]) for row in unit for name in _classes(dataset, images[row])]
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


def _table(
    dataset: Dataset,
    parts: Mapping[InputFile, str],
    groups: Mapping[InputFile, str],
    options: SplitOptions,
) -> bytes:
    folder = functools.cache(lambda path: relative_to(path.resolve(), options.out.resolve()))

    def path(file: Path) -> str:
        text = (folder(file.parent) / file.name).as_posix()
        return printable(text if as_cell(text) == text else f"./{text}")

    # Boxes and masks do not fit in a cell, so the table names the file or folder that has them.
    is_apart = options.table and not all(isinstance(x, Truth) for x in dataset.truths.values())
    more = [path(options.table)] if options.table and is_apart else []
    rows = [[*HEADINGS, *map(as_cell, dataset.headings), *(["truth"] if more else [])]]
    images = [image for image in dataset.images if not image.error]
    for image, (label, *own) in zip(images, _truth_table(dataset, images), strict=True):
        place = parts.get(image, SET_ASIDE), as_cell(groups.get(image, ""))
        rows.append([path(image.path), label, *place, *own, *more])
    return _csv(rows)


def _csv(rows: Sequence[Sequence[str]]) -> bytes:
    csv.writer(buffer := io.StringIO(), lineterminator="\n").writerows(rows)
    return buffer.getvalue().encode()


def _copies(
    dataset: Dataset, parts: Mapping[InputFile, str], options: SplitOptions
) -> dict[Path, Path | bytes]:
    """Returns the files of --copy, by their places under the output folder."""
    truths = list(dataset.truths.values())
    has_files = not all(isinstance(truth, Truth) for truth in truths)
    by_class = not has_files and all(len(x.classes) == 1 and not x.uncertain for x in truths)
    files: dict[Path, Path | bytes] = {}
    taken, listed = set[str](), defaultdict[str, dict[InputFile, str]](dict)
    for image, part in parts.items():
        if part == SET_ASIDE:
            continue
        label = _label(dataset, image)
        is_plain = label == Path(label).name and label.strip(".") == label
        folder = Path(
            part,
            "images"
            if has_files
            else (label if is_plain else file_name_part(label, 200)) * by_class,
        )
        stem, number = image.path.stem, 1
        while str(folder / stem).casefold() in taken:  # a label file goes by the stem alone
            stem = f"{image.path.stem}-{(number := number + 1)}"
        taken.add(str(folder / stem).casefold())
        files[folder / (stem + image.path.suffix)] = image.path
        listed[part][image] = stem + image.path.suffix
        if file := getattr(dataset.truths.get(image), "file", None):
            truth = dataset.truths[image]
            files[Path(part, truth.folder, stem + file.suffix)] = file
            files |= {Path(part, name): key for name, key in truth.keys.items()}
    for part, own in listed.items():
        if has_files and not any(truth.file for truth in truths):
            files[Path(part, "images", "_annotations.coco.json")] = _coco(dataset, own)
        elif has_files and dataset.labels and truths[0].folder == "labels":
            files[Path(part, "classes.txt")] = "\n".join([*dataset.labels.names, ""]).encode()
        elif truths and not (has_files or by_class):
            cells = zip(own.values(), _truth_table(dataset, list(own)), strict=True)
            headings = ["file_name", "label", *map(as_cell, dataset.headings)]
            files[Path(part, "metadata.csv")] = _csv([headings, *([x, *y] for x, y in cells)])
    return files


def _coco(dataset: Dataset, names: Mapping[InputFile, str]) -> bytes:
    """These pictures' boxes as COCO's JSON, under the data's own class numbers."""
    entries, annotations = [], list[Record]()
    for number, (image, name) in enumerate(names.items(), 1):
        objects = dataset.truths[image]
        entries.append(
            {"id": number, "file_name": name, **(objects.size._asdict() if objects.size else {})}
        )
        for box, label, crowd, area in zip(
            objects.boxes, objects.classes, objects.crowds, objects.areas, strict=True
        ):
            shape = {"bbox": [*box[:2], *(box[2:] - box[:2])], "area": area, "iscrowd": int(crowd)}
            ids = {"id": len(annotations) + 1, "image_id": number, "category_id": int(label)}
            annotations.append(ids | shape)
    labels = enumerate(dataset.labels.names if dataset.labels else ())
    used = {int(label) for objects in dataset.truths.values() for label in objects.classes}
    classes = [{"id": i, "name": name} for i, name in labels if name != str(i) or i in used]
    return json.dumps(
        {"images": entries, "annotations": annotations, "categories": classes}
    ).encode()


def _write(out: Path, table: bytes, files: Mapping[Path, Path | bytes]) -> None:
    """Writes into a folder that has no other split, since two splits in one folder would leak."""
    try:
        if os.path.lexists(out / TABLE) and (out / TABLE).read_bytes() != table:
            raise CnnvizError(
                f"{out / TABLE} holds another split. Remove it, or choose another -o."
            )
        for path in (
            x for part in PARTS if files for x in (out / part).rglob("*") if not x.is_dir()
        ):
            if (
                not path.name.startswith(".")
                and _content(files.get(path.relative_to(out))) != path.read_bytes()
            ):
                raise CnnvizError(f"{path} is not of this split. Choose an empty folder with -o.")
        write_file(out / TABLE, table)
        for path, source in files.items():
            if not os.path.lexists(out / path):
                write_file(out / path, _content(source) or b"")
    except OSError as error:
        raise CnnvizError(f"Cannot read {error.filename}: {brief(error)}.") from error


def _content(source: Path | bytes | None) -> bytes | None:
    return source.read_bytes() if isinstance(source, Path) else source
