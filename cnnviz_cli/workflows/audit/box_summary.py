"""A detector's measures as fields of the audit's record, and as a CSV."""

import csv
import io
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import get_args

import numpy as np

from cnnviz_cli.checks.detected import Detected
from cnnviz_cli.checks.finding import Finding
from cnnviz_cli.checks.table import CheckRow
from cnnviz_cli.datasets.dataset import Problem
from cnnviz_cli.engine.audit.box_mistakes import BoxMistake, MistakeKind
from cnnviz_cli.engine.audit.measures import share
from cnnviz_cli.engine.audit.precision import AREAS, CLASS, SCORE, mean_precision
from cnnviz_cli.output.stored import Record
from cnnviz_cli.workflows.audit.spreadsheet import as_text

KINDS = get_args(MistakeKind)


def summarise(detected: Detected, problems: Sequence[Problem], most_mistakes: int) -> Record:
    """Returns the fields that follow from the boxes alone, as docs/detectors.md gives them."""
    ranking, least = detected.ranking, detected.min_score
    precisions = ranking.precisions(least)
    kinds = Counter(mistake.kind for own in detected.mistakes for mistake in own)
    return {
        "kind": "boxes",
        "truth": detected.dataset.source,
        "images": len(detected.images),
        "objects": sum(int(matches.counted[:, 0].sum()) for matches in detected.matches),
        "min_score": least,
        "accuracy": None,
        "map": detected.map,
        "map_50": mean_precision(precisions[:, 0]),
        "map_75": mean_precision(precisions[:, 5]),
        "map_of_all_boxes": mean_precision(ranking.precisions(0)),
        "map_by_size": {
            size: mean_precision(ranking.precisions(least, size)) for size in list(AREAS)[1:]
        },
        "classes": _classes(detected, dict(zip(ranking.classes, precisions.tolist(), strict=True))),
        "mistake_kinds": {kind: kinds[kind] for kind in KINDS},
        "mistake_count": kinds.total(),
        "mistakes": [_mistake(detected, *pair) for pair in clearest(detected, most_mistakes)],
        "problems": [{"cause": p.cause, "image": p.image, "message": p.message} for p in problems],
    }


def clearest(detected: Detected, count: int) -> list[tuple[int, BoxMistake]]:
    """Returns mistakes with their pictures' rows, taking the kinds in turn.

    Of each kind the surest boxes come first, or the largest objects that were missed.
    """

    def plainness(pair: tuple[int, BoxMistake]) -> float:
        row, mistake = pair
        if mistake.detection is not None:
            return float(detected.boxes[row][mistake.detection, SCORE])
        truth = detected.truths[row]
        return float(truth.areas[mistake.object] / np.prod(truth.size or 1))

    pairs = [(row, mistake) for row, own in enumerate(detected.mistakes) for mistake in own]
    turns, ranked = Counter[str](), []
    for pair in sorted(pairs, key=plainness, reverse=True):
        turns[pair[1].kind] += 1
        ranked.append((turns[pair[1].kind], pair))
    chosen = [pair for _, pair in sorted(ranked, key=lambda entry: entry[0])[:count]]
    return sorted(chosen, key=lambda pair: KINDS.index(pair[1].kind))


def _classes(detected: Detected, precisions: Mapping[int, list[float]]) -> list[Record]:
    """A row for each class that has an object or a box."""
    objects, boxes, hits = Counter[int](), Counter[int](), Counter[int]()
    for found, truth, matches in zip(
        detected.boxes, detected.truths, detected.matches, strict=True
    ):
        heeded = ~matches.ignored[: len(found), 0, 0]
        objects.update(truth.classes[matches.counted[:, 0]].tolist())
        boxes.update(found[heeded, CLASS].astype(int).tolist())
        hits.update(
            found[heeded & (matches.objects[: len(found), 0, 0] >= 0), CLASS].astype(int).tolist()
        )
    return [
        {
            "index": index,
            "label": detected.session.model.labels.names[index],
            "count": objects[index],
            "predicted": boxes[index],
            "recall": share(hits[index], objects[index]),
            "precision": share(hits[index], boxes[index]) if detected.dataset.source else None,
            "map": float(np.mean(precisions[index])) if index in precisions else None,
            "map_50": precisions[index][0] if index in precisions else None,
        }
        for index in sorted(objects | boxes)
    ]


def _mistake(detected: Detected, row: int, mistake: BoxMistake) -> Record:
    names, truth, fields = detected.session.model.labels.names, detected.truths[row], Record()
    if mistake.object is not None:
        index, box = int(truth.classes[mistake.object]), truth.boxes[mistake.object]
        fields["truth"] = {"index": index, "label": names[index], "box": box.round(2).tolist()}
    if mistake.detection is not None:
        *edges, score, index = detected.boxes[row][mistake.detection].tolist()
        said = {"index": int(index), "label": names[int(index)], "probability": score}
        fields["predicted"] = {**said, "box": edges}
    return {
        "image": detected.images[row],
        "kind": mistake.kind,
        "truth": None,
        "predicted": None,
    } | fields


def spreadsheet(
    detected: Detected, problems: Sequence[Problem], findings: Mapping[CheckRow, Finding]
) -> bytes:
    """Returns a CSV with each picture's counts. What was left out comes last."""
    buffer = io.StringIO()
    checks = [check.name for check in findings]
    writer = csv.DictWriter(buffer, ["path", "objects", "boxes", *KINDS, *checks, "left_out"])
    writer.writeheader()
    for row, image in enumerate(detected.images):
        kinds = Counter(mistake.kind for mistake in detected.mistakes[row])
        counts = {
            "objects": len(detected.truths[row].boxes),
            **{kind: kinds[kind] for kind in KINDS},
        }
        flags = {
            check.name: as_text(found.flagged.get(image, "")) for check, found in findings.items()
        }
        own = {"path": as_text(image.public_name), "boxes": len(detected.boxes[row])}
        writer.writerow({**own, **(counts if detected.dataset.source else {}), **flags})
    writer.writerows(
        {"path": as_text(p.image.public_name), "left_out": as_text(p.message)} for p in problems
    )
    return buffer.getvalue().encode()
