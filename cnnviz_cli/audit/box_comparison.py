"""Two detectors on the same pictures, for `--against`."""

from dataclasses import replace
from typing import TypedDict

import numpy as np

from cnnviz_cli.audit.comparison import Rival
from cnnviz_cli.datasets.classes import has_names
from cnnviz_cli.store.scores import PictureCache
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.tasks.boxes.evaluation import Detected, stored_boxes
from cnnviz_cli.tasks.boxes.precision import CLASS, mean_precision

RESAMPLES = 400


class BoxComparison(TypedDict):
    model: str
    map: float | None
    map_50: float | None
    p_value: float
    unanswered: int


def compare(mine: Detected, rival: Rival, cache: PictureCache, reuse: bool) -> BoxComparison:
    """Measures the other detector. Where it gives no usable answer, it has found nothing."""
    ours = mine.session.model
    session = rival.session.with_choices(min_score=ours.min_score, chosen_iou=ours.chosen_iou)
    model = session.model
    if not model.head.detector or not mine.dataset.source:
        raise CnnvizError("--against compares a detector with another, on labelled pictures.")
    if has_names(model) and has_names(ours):
        indices = [ours.labels.find(name) for name in model.labels.names]
    elif model.head.class_count == ours.head.class_count:
        indices = list(range(model.head.class_count))
    else:
        raise CnnvizError(f"--against needs the same classes, and {model.name} has others.")
    if lacking := set(mine.ranking.classes).difference(indices):
        name = ours.labels.names[min(lacking)]
        raise CnnvizError(f"--against needs the same classes, and {model.name} has no '{name}'.")
    order = np.array([-1 if index is None else index for index in indices])
    stored, problems = stored_boxes(session, mine.images, cache, reuse)
    faint = [
        stored[image][2].copy() if image in stored else np.empty((0, 6)) for image in mine.images
    ]
    for boxes in faint:
        boxes[:, CLASS] = order[boxes[:, CLASS].astype(int)]
    theirs = replace(mine, session=session, faint=faint)
    return {
        "model": model.source.short_name,
        "map": theirs.map,
        "map_50": mean_precision(theirs.ranking.precisions(ours.min_score)[:, 0]),
        "p_value": _p_value(mine, theirs),
        "unanswered": len(problems),
    }


def _p_value(mine: Detected, theirs: Detected) -> float:
    """The two-sided p-value of the difference in average precision, by a bootstrap of pictures."""
    rng, count, gaps = np.random.default_rng(0), len(mine.images), []
    for _ in range(RESAMPLES):
        weights = np.bincount(rng.integers(count, size=count), minlength=count).astype(float)
        ours, others = (
            mean_precision(side.ranking.precisions(side.min_score, weights=weights)) or 0
            for side in (mine, theirs)
        )
        gaps.append(ours - others)
    rarer = min(sum(gap <= 0 for gap in gaps), sum(gap >= 0 for gap in gaps))
    return min(1.0, 2 * (rarer + 1) / (RESAMPLES + 1))
