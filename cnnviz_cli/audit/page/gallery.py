"""The pictures behind the numbers: mistakes with their maps, and a few for each cell."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from cnnviz_cli.audit.comparison import Contest
from cnnviz_cli.audit.context import Context, Finding
from cnnviz_cli.audit.maps import heatmap_of, maps_cheaply
from cnnviz_cli.audit.page.render import PAGE_BYTES
from cnnviz_cli.audit.table import CheckRow
from cnnviz_cli.models.layers import cam_layers
from cnnviz_cli.models.predictions import prediction
from cnnviz_cli.models.targets import Target
from cnnviz_cli.render import exhibits
from cnnviz_cli.render.exhibits import Group, Illustrations, Section, Strip, Thumbnail
from cnnviz_cli.support.text import score_text
from cnnviz_cli.tasks.classes.evaluation import Scored
from cnnviz_cli.tasks.classes.measures import Mistake

MOST_DRAWN, MOST_CHANGES_DRAWN = 60, 6
MOST_THUMBNAILS, THUMBNAILS_EACH = 400, 48
MOST_NAMES = 20_000


def illustrate(
    context: Context,
    findings: Mapping[CheckRow, Finding],
    mistakes: Sequence[Mistake],
    contest: Contest | None,
) -> Illustrations:
    """Draw all that the page shows, within its budget of bytes."""
    scored, session = context.scored, context.scored.session
    layers = cam_layers(session.model, None)
    shown = Illustrations(
        checks={c.name: Section(c.question, finding.exhibits) for c, finding in findings.items()},
        mistakes=_mistake_strips(scored, mistakes),
        classes=[study.view for study in context.studies] if maps_cheaply(session) else [],
        changes=_change_strips(contest) if contest else [],
        moved=contest.moved_evidence() if contest else [],
        map_cells=max((layer.shape[:2] for layer in layers), default=()),
    )
    cells = {} if scored.kind == "regression" else _cell_rows(scored)
    cells = {**(contest.groups if contest else {}), **cells}
    each = max(MOST_NAMES // max(len(cells), 1), 4)
    groups = {key: Group(len(rows), rows[:each]) for key, rows in cells.items()}
    listed = _listed(scored, groups, PAGE_BYTES - len(repr(shown)))
    return replace(shown, groups=groups, listed=listed)


def _mistake_strips(scored: Scored, mistakes: Sequence[Mistake]) -> list[Strip]:
    session, names = scored.session, scored.names

    def said(row: int, index: int) -> str:
        answer = prediction(session.model, scored.logits[row], index)
        return f"{answer.label} {score_text(answer.probability, answer.logit)}"

    def work(mistake: Mistake) -> Strip:
        row, true, wrong = mistake.picture, mistake.truth, mistake.predicted
        index = next(index for index in (wrong, true) if index is not None)
        target, why = Target(index), f"Evidence for {names[index]}"
        if scored.values is not None:
            title = f"{said(row, index)}, but it is {scored.values[row, index]:.4g}"
        elif scored.kind == "classes":
            assert true is not None
            title = f"{said(row, index)}, but labelled {names[true]}"
            target, why = Target(index, true), f"Why {names[index]} rather than {names[true]}"
        else:
            faults = zip(("Added", "Missed"), (wrong, true), strict=True)
            title = ". ".join(f"{verb} {said(row, i)}" for verb, i in faults if i is not None)
        photo = scored.photo(row)
        heatmap = heatmap_of(session, photo, target)
        if heatmap.empty:
            why = f"The map is empty: no place speaks for {names[index]}"
        figures = [
            Thumbnail(exhibits.plain(photo), scored.caption(row)),
            Thumbnail(exhibits.mapped(photo, heatmap), why),
        ]
        return Strip(title, figures)

    drawn = mistakes[:MOST_DRAWN]
    return list(session.map("drawing mistakes", work, drawn, len(drawn)))


def _change_strips(contest: Contest) -> list[Strip]:
    """The first few pictures that were broken and fixed, with both models' answers."""
    scored, strips = contest.mine, []
    titles = {"broken": "Broken", "fixed": "Fixed", "differ": "Answered differently"}
    for key, title in titles.items():
        rows = contest.groups.get(key, [])
        figures = [
            Thumbnail(
                exhibits.thumbnail(scored.photo(row).picture),
                f"{scored.caption(row)}: was {contest.answer_text(row)}, "
                f"is {scored.answer_text(scored.logits[row])}",
            )
            for row in rows[:MOST_CHANGES_DRAWN]
        ]
        if figures:
            strips.append(Strip(f"{title}: {len(figures)} of {len(rows):,}", figures))
    return strips


def _cell_rows(scored: Scored) -> dict[str, list[int]]:
    """The pictures of each cell of the page's tables: mistakes first, and the surest first."""
    answers, truth = scored.answers, scored.truth
    cells: dict[str, list[int]] = defaultdict(list)
    scores = scored.logits if answers.probabilities is None else answers.probabilities
    for row in np.lexsort((-scores.max(1), scored.right)).tolist():
        predicted = answers.predicted[row] & scored.known[row]
        if truth is None:
            keys = [f"called-{index}" for index in np.flatnonzero(predicted)]
        elif answers.multilabel:
            kinds = {
                "missed": ~predicted & truth[row],
                "added": predicted & ~truth[row],
                "found": predicted & truth[row],
            }
            keys = [f"{kind}-{i}" for kind, which in kinds.items() for i in np.flatnonzero(which)]
        else:
            true, said = truth[row].argmax(), answers.top[row]
            keys = [f"{true}-{said}"] if true == said else [f"{true}-{said}", f"missed-{true}"]
        for key in keys:
            cells[key].append(row)
    return cells


def _listed(scored: Scored, groups: Mapping[str, Group], budget: int) -> dict[int, list[str]]:
    """Each listed row's name and answer and, within `budget` bytes, its thumbnail."""
    turns = itertools.zip_longest(*(group.rows[:THUMBNAILS_EACH] for group in groups.values()))
    drawn = list(dict.fromkeys(row for turn in turns for row in turn if row is not None))
    drawn = drawn[:MOST_THUMBNAILS]

    def work(row: int) -> str:
        return exhibits.thumbnail(scored.photo(row).picture)

    rows = {row for group in groups.values() for row in group.rows}
    listed = {row: [scored.caption(row), scored.answer_text(scored.logits[row])] for row in rows}
    thumbnails = scored.session.map("drawing", work, drawn, len(drawn))
    for row, thumbnail in zip(drawn, thumbnails, strict=True):
        if (budget := budget - len(thumbnail)) > 0:
            listed[row].append(thumbnail)
    return listed
