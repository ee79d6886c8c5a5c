"""`robustness` of a detector: how many objects are still found under mild changes?"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cnnviz_cli.audit.checks.robustness import (
    GRAVE_LOSS,
    LEAST_LOSS,
    VIEWS,
    RobustnessRow,
    corrupted,
    corruptions_for,
)
from cnnviz_cli.audit.context import Finding
from cnnviz_cli.images.geometry import Placement
from cnnviz_cli.render.exhibits import Grid
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.tasks.boxes.evaluation import Detected, detections_in
from cnnviz_cli.tasks.boxes.precision import match
from cnnviz_cli.tasks.statistics import SIGNIFICANCE, mcnemar

PROPOSING, CONFIRMING, LEAST_PICTURES, FINALISTS = 16, 48, 24, 2


def run(detected: Detected) -> Finding:
    """Every change is tried on a few pictures, and the worst again on others."""
    sample = [row for row in detected.scored.shuffled if detected.matches[row].counted.any()]
    if len(sample) < LEAST_PICTURES:
        summary = f"It takes {LEAST_PICTURES} labelled pictures to tell a loss from chance."
        return Finding("not_run", summary, "Add pictures.", {"robustness": []})
    split = min(PROPOSING, len(sample) // 3)
    names = corruptions_for(detected.session.model.description.channels)
    tried = _tried(detected, sample[:split], names)
    suspects = sorted(names, key=lambda name: _loss(tried[name]), reverse=True)[:FINALISTS]
    suspects = [name for name in suspects if _loss(tried[name]) > LEAST_LOSS / 3]
    tried |= _tried(detected, sample[split:][:CONFIRMING], suspects)
    rows = [
        RobustnessRow(
            change=name,
            pictures=len(counts),
            before=float(counts[:, 1].sum() / counts[:, 0].sum()),
            after=float(counts[:, 2].sum() / counts[:, 0].sum()),
            confirmed=name in suspects and _is_sure(counts),
        )
        for name, counts in sorted(tried.items(), key=lambda pair: -_loss(pair[1]))
    ]
    table = [(row["change"], row["pictures"], row["before"], row["after"]) for row in rows]
    grid = Grid("Objects found", ["Under", "Pictures", "As they are", "Changed"], table)
    fields = {"robustness": rows}
    if not any(row["before"] >= 2 * LEAST_LOSS for row in rows):
        return Finding("not_run", "Too few objects are found to lose any.", fields=fields)
    if not (worst := next((row for row in rows if row["confirmed"]), None)):
        summary = (
            f"None of {len(names)} mild changes of blur, JPEG, noise, light, shift or scale was "
            f"shown to lose {LEAST_LOSS:.0%} of the objects that are found."
        )
        return Finding("clear", summary, fields=fields, exhibits=[grid])
    return Finding(
        "problem" if _loss(tried[worst["change"]]) >= 2 * GRAVE_LOSS else "caution",
        f"Under {worst['change']}, the share of objects that are found falls from "
        f"{worst['before']:.0%} to {worst['after']:.0%}.",
        "Add such changes to the training's augmentation, unless they cannot happen in use.",
        fields,
        exhibits=[grid],
    )


def _tried(detected: Detected, rows: Sequence[int], names: Sequence[str]) -> dict[str, Floats]:
    """For each change and picture: its objects, and how many are found before and after."""
    session = detected.session

    def work(row: int) -> list[tuple[int, int, int]]:
        photo, truth = detected.scored.photo(row), detected.truths[row]

        def found(boxes: Floats) -> int:
            matches = match(boxes, truth)
            return int(((matches.objects >= 0) & ~matches.ignored)[:, 0, 0].sum())

        def under(name: str) -> Floats:
            seen = Placement.over(VIEWS[name]).inside(photo.seen) if name in VIEWS else photo.seen
            changed = replace(photo, levels=corrupted(photo.pixels, name), seen=seen)
            return detections_in(session, changed, detected.min_score)

        count, before = int(detected.matches[row].counted[:, 0].sum()), found(detected.boxes[row])
        return [(count, before, found(under(name))) for name in names]

    if not names:
        return {}
    counts = np.array(list(session.map("trying mild changes", work, rows, len(rows) * len(names))))
    return dict(zip(names, counts.swapaxes(0, 1), strict=True))


def _loss(counts: Floats) -> float:
    """The share of the objects that were found, and no longer are."""
    return float((counts[:, 1] - counts[:, 2]).sum() / max(counts[:, 1].sum(), 1))


def _is_sure(counts: Floats) -> bool:
    """The test counts pictures, since the objects in one picture fail together."""
    chance = mcnemar(counts[:, 1] > counts[:, 2], counts[:, 1] < counts[:, 2])
    return _loss(counts) >= LEAST_LOSS and chance < SIGNIFICANCE / FINALISTS
