"""The pictures behind the numbers: mistakes with their maps, and a few for each cell."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from cnnviz_cli.engine.audit.measures import Mistake
from cnnviz_cli.models.predictions import best, prediction
from cnnviz_cli.models.targets import Target
from cnnviz_cli.output.audit import pictures
from cnnviz_cli.output.audit.pictures import Figure, Group, Strip
from cnnviz_cli.support.text import score_text
from cnnviz_cli.workflows.audit.scoring import Scored
from cnnviz_cli.workflows.audit.viewer import heatmap_of, kind_of, read_again

MOST_DRAWN = 60
MOST_THUMBNAILS, THUMBNAILS_EACH = 600, 48
MOST_NAMES = 20_000


def mistake_strips(scored: Scored, mistakes: Sequence[Mistake]) -> list[Strip]:
    session, model = scored.session, scored.session.model

    def said(row: int, index: int) -> str:
        one = prediction(model, scored.logits[row], index)
        return f"{one.label} {score_text(one.probability, one.logit)}"

    def work(mistake: Mistake) -> Strip:
        row, true, wrong = mistake.picture, mistake.truth, mistake.predicted
        image, names = scored.images[row], model.labels.names
        index = next(one for one in (wrong, true) if one is not None)
        target, why = Target(index), f"Evidence for {names[index]}"
        if kind_of(session) == "regression":
            title = f"{said(row, index)}, but it is {scored.known.answers[image][index]:.4g}"
        elif kind_of(session) == "classes":
            assert true is not None
            title = f"{said(row, index)}, but labelled {names[true]}"
            target, why = Target(index, true), f"Why {names[index]} rather than {names[true]}"
        else:
            faults = zip(("Added", "Missed"), (wrong, true), strict=True)
            title = ". ".join(f"{verb} {said(row, one)}" for verb, one in faults if one is not None)
        photo = read_again(session, image)
        heatmap = heatmap_of(session, photo, target)
        figures = [
            Figure(pictures.plain(photo), scored.caption(row)),
            Figure(pictures.mapped(photo, heatmap), "No evidence to map" if heatmap.empty else why),
        ]
        return Strip(title, figures)

    drawn = mistakes[:MOST_DRAWN]
    return list(session.map("drawing mistakes", work, drawn, len(drawn)))


def cell_rows(scored: Scored) -> dict[str, list[int]]:
    """The pictures of each cell of the page's tables, the surest first. Errors come first."""
    answers, truth = scored.answers, scored.truth
    cells: dict[str, list[int]] = defaultdict(list)
    scores = scored.logits if answers.probabilities is None else answers.probabilities
    order = np.argsort(-scores.max(1), kind="stable").tolist()
    if truth is not None:
        order.sort(key=answers.right(truth).tolist().__getitem__)
    for row in order:
        called = answers.called[row]
        if truth is None:
            keys = [f"called-{index}" for index in np.flatnonzero(called)]
        elif answers.several:
            kinds = {
                "missed": ~called & truth[row],
                "added": called & ~truth[row],
                "found": called & truth[row],
            }
            keys = [f"{kind}-{i}" for kind, which in kinds.items() for i in np.flatnonzero(which)]
        else:
            true, said = truth[row].argmax(), answers.top[row]
            keys = [f"{true}-{said}", *[f"missed-{true}"] * int(true != said)]
        for key in keys:
            cells[key].append(row)
    return cells


def groups_of(
    scored: Scored, cells: dict[str, list[int]], budget: int
) -> tuple[dict[str, Group], dict[int, list[str]]]:
    """Each cell's rows, and each row's name, answer and, within `budget` bytes, its thumbnail."""
    session, each = scored.session, max(MOST_NAMES // max(len(cells), 1), 4)
    groups = {key: Group(len(rows), rows[:each]) for key, rows in cells.items()}
    turns = itertools.zip_longest(*(group.rows[:THUMBNAILS_EACH] for group in groups.values()))
    drawn = list(dict.fromkeys(row for turn in turns for row in turn if row is not None))
    drawn = drawn[:MOST_THUMBNAILS]

    def work(row: int) -> str:
        return pictures.thumbnail(read_again(session, scored.images[row]).picture)

    listed = {}
    for row in {row for group in groups.values() for row in group.rows}:
        (top,) = best(session.model, scored.logits[row], 1)
        listed[row] = [
            scored.caption(row),
            f"{top.label} {score_text(top.probability, top.logit)}",
        ]
    for row, thumbnail in zip(drawn, session.map("drawing", work, drawn, len(drawn)), strict=True):
        if (budget := budget - len(thumbnail)) > 0:
            listed[row].append(thumbnail)
    return groups, listed
