"""The pictures behind the numbers: mistakes with their maps, and a few for each cell."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from cnnviz_cli.audit.comparison import Comparison
from cnnviz_cli.audit.context import Context, Finding
from cnnviz_cli.audit.maps import heatmap_of, maps_cheaply
from cnnviz_cli.audit.marks.study import ClassView
from cnnviz_cli.audit.table import NOT_CHOSEN, CheckRow
from cnnviz_cli.explain.explain import shift
from cnnviz_cli.images.geometry import within
from cnnviz_cli.models.layers import cam_layers
from cnnviz_cli.models.targets import Target
from cnnviz_cli.render import exhibits
from cnnviz_cli.render.exhibits import Exhibit, Grid, Strip, Thumbnail
from cnnviz_cli.store.records import Record
from cnnviz_cli.tasks.evaluation import Evaluation, Mistake, Remark

PAGE_BYTES = 11_000_000  # for pictures; tables and names may add three million more
MOST_DRAWN, MOST_CHANGES_DRAWN = 60, 6
MOST_THUMBNAILS, THUMBNAILS_EACH = 400, 48
MOST_NAMES = 20_000
MOST_COMPARED, COMPARED_SIDE = 48, 32


@dataclass(frozen=True)
class Illustrations:
    """What the page shows besides the record.

    Attributes:
        checks: Each check's question and evidence, by its name.
        figures: The comparison's numbers, each with its name and the key of its pictures.
        changes: Pictures that were fixed or broken since the other model.
        moved: Both models' maps, where they differ most.
        map_cells: The rows and columns of the maps.
        measures: The task's tables, or None for those of a classifier.
        groups: For each number that opens its pictures, their count and the rows that are listed.
        listed: Each such row's name, its answer and perhaps its picture.
    """

    remarks: Sequence[Remark]
    checks: Mapping[str, tuple[str, Sequence[Exhibit]]]
    mistakes_title: str
    mistakes: Sequence[Strip]
    classes: Sequence[ClassView]
    map_cells: tuple[int, ...]
    measures: Sequence[Exhibit] | None
    figures: Sequence[tuple[str, str, str]] = ()
    changes: Sequence[Exhibit] = ()
    moved: Sequence[Strip] = ()
    groups: Mapping[str, tuple[int, list[int]]] = field(default_factory=dict)
    listed: Mapping[int, Sequence[str]] = field(default_factory=dict)


def illustrate(
    context: Context,
    record: Record,
    remarks: Sequence[Remark],
    findings: Mapping[CheckRow, Finding],
    mistakes: Sequence[Mistake],
    comparison: Comparison | None,
) -> Illustrations:
    """Draws all that the page shows, within its budget of bytes."""
    scored, session = context.scored, context.scored.session
    layers = cam_layers(session.model, None) if session.has_model else []
    has_studies = any(x.name == "marks" and y.summary != NOT_CHOSEN for x, y in findings.items())
    shown = Illustrations(
        remarks,
        {check.name: (check.question, finding.exhibits) for check, finding in findings.items()},
        scored.mistakes_title,
        _mistake_strips(scored, _without_copies(scored, mistakes, findings)),
        [study.view for study in context.studies] if has_studies and maps_cheaply(session) else [],
        max((layer.grid for layer in layers), default=()),
        scored.tables(record),
    )
    lists = scored.picture_lists()
    if comparison:
        lists = comparison.changes | lists
        changes, moved = _change_strips(comparison), _moved_evidence(comparison)
        now = {check.name: finding for check, finding in findings.items()}
        table = [
            (
                name,
                *(f"{x.status.replace('_', ' ').upper()}: {x.summary}" for x in (old, now[name])),
            )
            for name, old in comparison.before.items()
        ]
        changes = [Grid("Each check", ["Check", "Before", "After"], table)] * bool(table) + changes
        shown = replace(shown, figures=_figures(comparison), changes=changes, moved=moved)
    each = max(MOST_NAMES // max(len(lists), 1), 4)
    groups = {key: (len(rows), rows[:each]) for key, rows in lists.items()}
    listed = _listed(scored, [rows for _, rows in groups.values()], PAGE_BYTES - len(repr(shown)))
    return replace(shown, groups=groups, listed=listed)


def _without_copies(
    scored: Evaluation, mistakes: Sequence[Mistake], findings: Mapping[CheckRow, Finding]
) -> list[Mistake]:
    """As many mistakes as were listed, of which none is on a copy of another's picture."""
    groups = [group for found in findings.values() for group in found.fields.get("duplicates", ())]
    first = {image: group[0] for group in groups for image in group}
    count, rows, kept = min(len(mistakes), MOST_DRAWN), dict[object, int](), []
    for mistake in scored.mistakes(count + len(first)) if count and first else mistakes:
        picture = first.get(scored.images[mistake.row], scored.digests[mistake.row])
        if rows.setdefault(picture, mistake.row) == mistake.row:
            kept.append(mistake)
    return kept[:count]


def _mistake_strips(scored: Evaluation, mistakes: Sequence[Mistake]) -> list[Strip]:
    session, mapped = scored.session, scored.most_drawn(len(mistakes))

    def work(place: int) -> Strip:
        mistake = mistakes[place]
        photo = scored.photo(mistake.row)
        figures, note = [scored.mistake_picture(mistake, photo)], ""
        if place < mapped:
            heatmap = heatmap_of(session, photo, mistake.target_in(photo))
            caption = mistake.map_caption
            if heatmap.empty:
                caption = (
                    f"The map is empty: no place speaks for {scored.names[mistake.target.index]}"
                )
            figures.append(Thumbnail(exhibits.mapped(photo, heatmap), caption, is_map=True))
            note = " ".join(heatmap.notices[:1]) if mistake.fields.get("kind") == "missed" else ""
        return Strip(mistake.text, figures, note)

    return list(session.map("drawing mistakes", work, range(len(mistakes)), len(mistakes)))


def _figures(comparison: Comparison) -> list[tuple[str, str, str]]:
    ours, record = comparison.ours, comparison.record
    titles = {"fixed": "Fixed", "broken": "Broken", "differ": "Different answers"}
    counts = [(titles[key], f"{len(rows):,}", key) for key, rows in comparison.changes.items()]
    if "p_value" not in record:
        return counts
    sides = {ours.session.model.source.short_name: ours, comparison.name: comparison.theirs}
    figures = [(name, ours.measure.text(side.figure or 0), "") for name, side in sides.items()]
    chance = "< 0.001" if record["p_value"] < 0.001 else f"{record['p_value']:.2g}"
    if fair := comparison.fair:
        figures += [
            (f"{name}, with no shortcut to use", ours.measure.text(side.figure or 0), "")
            for name, side in zip(sides, (fair.ours, fair.theirs), strict=True)
        ]
    return [*figures, *counts, ("The paired test's p", chance, "")]


def _change_strips(comparison: Comparison) -> list[Exhibit]:
    """The first few pictures that were broken and fixed, with both models' answers."""
    ours, theirs, strips = comparison.ours, comparison.theirs, list[Exhibit]()
    titles = {"broken": "Broken", "fixed": "Fixed", "differ": "Answered differently"}
    for key, title in titles.items():
        rows = comparison.changes.get(key, [])
        figures = [
            Thumbnail(
                exhibits.thumbnail(ours.photo(row).picture),
                f"{ours.caption(row)}: was {_answer(theirs, row)}, is {_answer(ours, row)}",
            )
            for row in rows[:MOST_CHANGES_DRAWN]
        ]
        if figures:
            strips.append(Strip(f"{title}: {len(figures)} of {len(rows):,}", figures))
    return strips


def _answer(scored: Evaluation, row: int) -> str:
    return scored.answer_text(scored.outputs[row]) if scored.answered[row] else "no answer"


def _moved_evidence(comparison: Comparison) -> list[Strip]:
    """Both models' maps for a picture's own class, where they differ most."""
    ours, theirs = comparison.ours, comparison.theirs
    most = min(side.most_drawn(MOST_COMPARED) for side in (ours, theirs))
    changed = {row for rows in comparison.changes.values() for row in rows}
    usable = [row for row in ours.shuffled if theirs.answered[row]]
    first = [row for row in usable if row in changed][: most * 2 // 3]
    rows = list(dict.fromkeys([*first, *usable]))[:most]

    def work(row: int) -> tuple[float, Strip]:
        index = ours.main_class(row)
        sides = [
            (ours, index, ours.session.model.source.short_name),
            (theirs, theirs.order[index] or 0 if theirs.order else index, comparison.name),
        ]
        figures, heats = [], []
        for scored, own_index, name in sides:
            photo = scored.photo(row)
            heatmap = heatmap_of(scored.session, photo, Target(own_index))
            small = within(photo.size, COMPARED_SIDE)
            heats.append(heatmap.on(small, photo.seen.rescaled(photo.size, small)))
            caption = f"{name}: {_answer(scored, row)}"
            figures.append(Thumbnail(exhibits.mapped(photo, heatmap), caption, is_map=True))
        # An empty map has moved nowhere, and two transforms' crops cannot be laid over each other.
        is_comparable = all(heat.any() and heat.shape == heats[0].shape for heat in heats)
        moved = shift(*heats) if is_comparable else 0
        title = f"Evidence for {ours.names[index]}: {moved:.0%} moved"
        return moved, Strip(title, figures, ours.caption(row))

    strips = ours.session.map("comparing", work, rows, len(rows))
    ranked = sorted(strips, key=lambda pair: -pair[0])[:MOST_CHANGES_DRAWN]
    return [strip for moved, strip in ranked if moved > 0.005]


def _listed(scored: Evaluation, lists: Sequence[list[int]], budget: int) -> dict[int, list[str]]:
    """Each listed row's name and answer and, within `budget` bytes, its thumbnail."""
    turns = itertools.zip_longest(*(rows[:THUMBNAILS_EACH] for rows in lists))
    drawn = list(dict.fromkeys(row for turn in turns for row in turn if row is not None))
    drawn = drawn[:MOST_THUMBNAILS]

    def work(row: int) -> str:
        return exhibits.thumbnail(scored.photo(row).picture)

    listed = {row: [scored.caption(row), _answer(scored, row)] for rows in lists for row in rows}
    thumbnails = scored.session.map("drawing", work, drawn, len(drawn))
    for row, thumbnail in zip(drawn, thumbnails, strict=True):
        if (budget := budget - len(thumbnail)) > 0:
            listed[row].append(thumbnail)
    return listed
