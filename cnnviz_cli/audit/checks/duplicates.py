"""`duplicates`: which pictures repeat each other, and which of those have different labels?"""

from collections.abc import Sequence

from cnnviz_cli.audit.context import Context, Finding
from cnnviz_cli.audit.copies.search import (
    copy_groups,
    figures,
    reach,
    search,
)
from cnnviz_cli.datasets.dataset import Truth
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.render.exhibits import Strip, caption
from cnnviz_cli.support.text import counted
from cnnviz_cli.tasks.evaluation import Evaluation

MOST_GROUPS_SHOWN, MOST_OF_A_GROUP = 8, 6


def run(context: Context) -> Finding:
    scored, count = context.scored, len(context.scored.images)
    if count < 2:
        return Finding("not_run", "It needs two pictures or more.", "Add some.")
    groups = _groups(context)
    if not groups:
        how_far = reach(context.cache, scored.images)
        summary = f"None of the {count:,} pictures was found to repeat another{how_far}"
        return Finding("clear", summary)

    conflicts = [group for group in groups if _is_conflict(scored, group)]
    groups = conflicts + [group for group in groups if not _is_conflict(scored, group)]
    repeats = sum(len(group) - 1 for group in groups)
    summary = (
        f"{repeats:,} of the {count:,} pictures {'repeats' if repeats == 1 else 'repeat'} "
        f"another, which leaves {count - repeats:,} distinct."
    )
    advice = "Keep one picture of each group, so that none counts twice."
    if conflicts:
        summary += f" In {counted(len(conflicts), 'group')} the copies have different labels."
        advice = f"Give each group one label. {advice}"
    flagged: dict[InputFile, str] = {}
    strips = []
    for position, group in enumerate(groups):
        is_conflict = position < len(conflicts)
        first, second, *_ = images = [scored.images[row] for row in group]
        for image in images:
            words = f"a copy of {caption(second if image is first else first)}"
            flagged[image] = f"{words}; the labels in its group differ" if is_conflict else words
        if position < MOST_GROUPS_SHOWN:
            title = f"{len(group):,} copies" + (" with different labels" if is_conflict else "")
            shown = [
                (image, scored.truth_text(image) or "a copy") for image in images[:MOST_OF_A_GROUP]
            ]
            is_last = position == MOST_GROUPS_SHOWN - 1 and len(groups) > MOST_GROUPS_SHOWN
            note = f"The record and the CSV list all {len(groups):,} groups." if is_last else ""
            strips.append(Strip(title, figures(context.cache, shown), note))
    fields = {"duplicates": [[scored.images[row] for row in group] for group in groups]}
    return Finding("problem" if conflicts else "caution", summary, advice, fields, flagged, strips)


def _groups(context: Context) -> list[list[int]]:
    """Return the rows of the pictures that are copies of one another, the largest group first."""
    scored = context.scored
    distinct = {scored.digests[row]: row for row in scored.shuffled}
    found = context.cache.thumbnails([scored.images[row] for row in distinct.values()])
    row_of = {scored.images[row]: row for row in distinct.values()}
    rows = [row_of[image] for image in found.images]
    pairs = [(row, distinct[digest]) for row, digest in enumerate(scored.digests)]
    pairs += [(rows[m.query], rows[m.original]) for m in search(context.cache, found.values)]
    return copy_groups(len(scored.images), pairs)


def _is_conflict(scored: Evaluation, group: list[int]) -> bool:
    """Whether copies have different labels that the model cannot all meet.

    Where it meets them all, the edit is what the labels are about, as with a picture's orientation.
    """
    truths = [scored.dataset.truths.get(scored.images[row]) for row in group]
    return labels_differ(truths) and bool(scored.merits[group].min() < 1)


def labels_differ(truths: Sequence[object]) -> bool:
    """Whether some have a class that others surely lack. Values, boxes and masks never differ."""
    known = [truth for truth in truths if isinstance(truth, Truth)]
    uncertain = {index for truth in known for index in truth.uncertain}
    return len({frozenset(truth.classes) - uncertain for truth in known}) > 1
