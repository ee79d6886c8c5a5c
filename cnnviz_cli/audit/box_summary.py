"""A detector's measures as fields of the audit's record, and its clearest mistakes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import get_args

import numpy as np

from cnnviz_cli.audit.old_box_remarks import KIND_WORDS
from cnnviz_cli.datasets.dataset import Problem
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.models.targets import Target
from cnnviz_cli.store.records import Record
from cnnviz_cli.support.errors import ImageError
from cnnviz_cli.tasks.boxes.evaluation import Detected
from cnnviz_cli.tasks.boxes.precision import (
    AREAS,
    CLASS,
    SCORE,
    BoxMistake,
    MistakeKind,
    mean_precision,
)
from cnnviz_cli.tasks.classes.measures import share
from cnnviz_cli.tasks.task import on_input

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


def described(detected: Detected, row: int, mistake: BoxMistake) -> str:
    """A mistake in a few words, such as "dog 81.0%, of the wrong class: it is cat"."""
    names, truth = detected.session.model.labels.names, detected.truths[row]
    if mistake.detection is None:
        return f"{names[truth.classes[mistake.object]]}, missed"
    found = detected.boxes[row][mistake.detection]
    text = f"{names[int(found[CLASS])]} {found[SCORE]:.1%}, {KIND_WORDS[mistake.kind]}"
    is_other = mistake.kind == "wrong_class"
    return f"{text}: it is labelled {names[truth.classes[mistake.object]]}" if is_other else text


def target_of(detected: Detected, row: int, mistake: BoxMistake, photo: Photo) -> Target:
    """The wrong box or, for a miss, the best candidate where the object is."""
    if mistake.detection is None:
        truth = detected.truths[row]
        index, box = truth.classes[mistake.object], truth.boxes[mistake.object]
    else:
        found = detected.boxes[row][mistake.detection]
        index, box = found[CLASS], found[:4]
    try:
        return Target(int(index), region=on_input(box.tolist(), photo))
    except ImageError:  # a box in the padding around the picture
        return Target(int(index))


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
