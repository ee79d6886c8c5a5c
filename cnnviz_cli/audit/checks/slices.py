"""`slices`: which kind of picture does the model fail on?

A slice is compared with the other pictures of the same classes, so a hard class is no slice.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import scipy  # which loads each part when it is first used

from cnnviz_cli.audit.checks.labels import features_of
from cnnviz_cli.audit.checks.properties import clusters, measured
from cnnviz_cli.audit.context import Context, Finding
from cnnviz_cli.datasets.columns import as_number
from cnnviz_cli.render import exhibits
from cnnviz_cli.render.exhibits import Grid, Strip, Thumbnail
from cnnviz_cli.support.arrays import Floats, Mask, unit
from cnnviz_cli.tasks.classes.evaluation import ClassEvaluation
from cnnviz_cli.tasks.classes.measures import Indices, class_ids
from cnnviz_cli.tasks.statistics import SIGNIFICANCE

LEAST_PICTURES, LEAST_MISTAKES, LEAST_IN_SLICE = 60, 8, 10
FINALISTS, MOST_VALUES, EXAMPLES = 3, 50, 6
LEAST_GAP, GRAVE_GAP = 0.08, 0.3
TAIL, MOST_CLUSTERED = 0.2, 2000
ENDS = {
    "brightness": ("darkest", "brightest"),
    "contrast": ("flattest", "most contrasty"),
    "sharpness": ("blurriest", "sharpest"),
    "size": ("smallest", "largest"),
    "shape": ("tallest", "widest"),
}


@dataclass(frozen=True, eq=False)
class Slice:
    name: str
    rows: Indices  # the pictures of which it is known, in random order
    inside: Mask  # for each of those
    is_cluster: bool = False


class SliceRow(TypedDict):
    slice: str
    pictures: int
    accuracy: float
    others: float  # the accuracy on other pictures of the same classes


def run(context: Context) -> Finding:
    scored = context.classified
    count, mistakes = len(scored.shuffled), int((~scored.right[scored.shuffled]).sum())
    if count < LEAST_PICTURES:
        summary = f"It takes {LEAST_PICTURES} different pictures to compare kinds of picture."
        return Finding("not_run", summary, "Add pictures.")
    if mistakes < LEAST_MISTAKES:
        summary = "There are too few mistakes for any kind of picture to stand out."
        return Finding("clear", summary)
    classes, half = class_ids(scored.truth), np.zeros(len(scored.images), int)
    half[scored.shuffled[1::2]] = 1
    slices = [s for s in _slices(context) if LEAST_IN_SLICE <= s.inside.sum() <= 0.7 * len(s.rows)]

    def p_value(part: Slice, which: int) -> float:
        chosen = half[part.rows] == which
        rows = part.rows[chosen]
        return _excess_p_value(~scored.right[rows], part.inside[chosen], classes[rows])

    proposed = {part: p for part in slices if (p := p_value(part, 0)) < 2 * SIGNIFICANCE}
    finalists = sorted(proposed, key=lambda part: (part.is_cluster, proposed[part]))[:FINALISTS]
    rows = {
        s: _row(scored, s, classes)
        for s in finalists
        if p_value(s, 1) < SIGNIFICANCE / len(finalists)
    }
    gaps = {part: row["others"] - row["accuracy"] for part, row in rows.items()}
    # Mistakes always gather somewhere in the model's own features, so a cluster needs more.
    found = [
        s for s in sorted(gaps, key=lambda s: -gaps[s]) if gaps[s] >= LEAST_GAP * (1 + s.is_cluster)
    ]
    if not found:
        summary = (
            f"None of {len(slices)} kinds of picture, such as the dark, blurred or small, was "
            "shown to do clearly worse."
        )
        return Finding("clear", summary)
    sentences = [
        f"On {row['slice']} ({row['pictures']:,}), accuracy is {row['accuracy']:.0%}, against "
        f"{row['others']:.0%} on others of the same classes."
        for row in map(rows.__getitem__, found)
    ]
    headings = ["Slice", "Pictures", "Accuracy", "Others of the same classes"]
    table = [
        (r["slice"], r["pictures"], r["accuracy"], r["others"])
        for r in map(rows.__getitem__, found)
    ]
    note = f"Of {len(slices)} slices, these were proposed on one half, and confirmed on the other."
    is_grave = any(gaps[part] >= GRAVE_GAP and not part.is_cluster for part in found)
    return Finding(
        "problem" if is_grave else "caution",
        " ".join(sentences),
        "Train on more pictures of that kind, or keep them from the model.",
        {"slices": [rows[part] for part in found]},
        {scored.images[row]: s.name for s in reversed(found) for row in s.rows[s.inside]},
        [Grid("Where it fails", headings, table, note), *(_strip(scored, s) for s in found)],
    )


def _slices(context: Context) -> Iterator[Slice]:
    scored, sample = context.classified, context.once(measured)
    rows = np.array(sample.rows)
    for trait, ends in ENDS.items():
        yield from _tails(rows, sample.column(trait), *(f"the {end} pictures" for end in ends))
    grey, formats = sample.column("grey"), sample.column("format")
    yield Slice("grey pictures", rows, grey.astype(bool))
    yield Slice("colour pictures", rows, ~grey.astype(bool))
    yield from (Slice(f"{kind} files", rows, formats == kind) for kind in np.unique(formats))
    for heading, by_image in scored.dataset.columns.items():
        rows = np.array([row for row in scored.shuffled if by_image.get(scored.images[row])], int)
        cells = [by_image[scored.images[row]] for row in rows]
        counts = Counter(cells)
        if len(counts) > LEAST_IN_SLICE and None not in map(as_number, counts):
            names = (f"pictures with the {end} {heading}" for end in ("lowest", "highest"))
            yield from _tails(rows, np.array(cells, float), *names)
            continue
        for cell, _ in counts.most_common(MOST_VALUES):
            if "/" not in cell and "\\" not in cell:  # a path must not reach the page
                inside = np.array([other == cell for other in cells])
                yield Slice(f"pictures whose {heading} is {cell}", rows, inside)
    rows = np.array(scored.shuffled[:MOST_CLUSTERED])
    count = int(np.clip(len(rows) // 60, 3, 16))
    groups = clusters(unit(features_of(context, rows.tolist())), count)
    for number in np.unique(groups):
        name = f"pictures like {scored.caption(rows[np.argmax(groups == number)])}"
        yield Slice(name, rows, groups == number, is_cluster=True)


def _tails(rows: Indices, values: Floats, low: str, high: str) -> Iterator[Slice]:
    """The fifth at each end. Where ties would make that most of the pictures, those beyond them."""
    for name, signed in ((low, values), (high, -values)):
        limit = np.quantile(signed, TAIL)
        yield Slice(
            name, rows, signed <= limit if (signed <= limit).mean() <= 0.5 else signed < limit
        )


def _excess_p_value(wrong: Mask, inside: Mask, classes: Indices) -> float:
    """Cochran, Mantel and Haenszel's one-sided test for more mistakes inside, class by class."""
    total, errors, within = (np.bincount(classes, weights) for weights in (None, wrong, inside))
    share = within / np.maximum(total, 1)
    variance = errors * share * (1 - share) * (total - errors) / np.maximum(total - 1, 1)
    excess = (wrong & inside).sum() - errors @ share - 0.5
    return float(scipy.special.ndtr(-excess / np.sqrt(variance.sum()))) if variance.any() else 1.0


def _row(scored: ClassEvaluation, part: Slice, classes: Indices) -> SliceRow:
    right, ids, inside = scored.right[part.rows], classes[part.rows], part.inside
    others = np.bincount(ids, ~inside)
    expected = np.bincount(ids, right & ~inside) / np.maximum(others, 1)
    comparable = inside & (others[ids] > 0)
    return {
        "slice": part.name,
        "pictures": int(inside.sum()),
        "accuracy": float(right[inside].mean()),
        "others": float(expected[ids[comparable]].mean()),
    }


def _strip(scored: ClassEvaluation, part: Slice) -> Strip:
    wrong = [row for row in part.rows[part.inside].tolist() if not scored.right[row]]
    thumbnails = [
        Thumbnail(
            exhibits.thumbnail(scored.photo(row).picture),
            f"{scored.caption(row)}: {scored.answer_text(scored.outputs[row])}",
        )
        for row in wrong[:EXAMPLES]
    ]
    return Strip(f"Mistakes among {part.name}", thumbnails)
