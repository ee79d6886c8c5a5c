"""A close look at a sample of each class: its mean map, its concepts and its marks."""

import base64
import io
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
from PIL import Image

from cnnviz_cli.audit.maps import evidence_for
from cnnviz_cli.audit.marks import regions
from cnnviz_cli.audit.marks.regions import ClassSample, as_bytes, search_size
from cnnviz_cli.audit.marks.search import LEAST_PICTURES, Shortcut, erased, find_shortcuts, pasted
from cnnviz_cli.explain.concepts import Evidence, find_concepts
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.images.geometry import Box, Placement
from cnnviz_cli.models.predictions import prediction
from cnnviz_cli.render import exhibits
from cnnviz_cli.render.exhibits import Exhibit, Grid, Strip, Thumbnail
from cnnviz_cli.support.arrays import Bytes, Floats, Mask, Size
from cnnviz_cli.support.text import score_text
from cnnviz_cli.tasks.classes.evaluation import ClassEvaluation

SAMPLE = 960
# With fewer, the held-out half is too small for McNemar's test to confirm a mark that is there.
ENOUGH_PICTURES = 20
MOST_EACH = 96
POOL = 2 * MOST_EACH  # pictures from all classes, which marks are pasted on
EXAMPLES, CROPS = 6, 4


class MarkExample(TypedDict):
    image: InputFile
    box: list[float]


ShortcutRecord = TypedDict(
    "ShortcutRecord",
    {
        "class": int,
        "label": str,
        "where": str,
        "same_pixels": bool,
        "among": str,
        "examples": list[MarkExample],
        "template": dict[str, int | str],
        "pasted": dict[str, float],
        "erased": dict[str, float],
    },
)


@dataclass(frozen=True)
class Mark:
    record: ShortcutRecord
    exhibits: list[Exhibit]


@dataclass(frozen=True)
class ClassView:
    index: int
    pictures: int
    mean_map: str | None  # None if every map was empty
    concepts: list[tuple[float, list[Thumbnail]]]  # each with its share of the evidence


@dataclass(frozen=True)
class Study:
    index: int
    conclusive: bool  # there were enough pictures for finding no mark to mean something
    view: ClassView
    marks: list[Mark]


@dataclass(frozen=True)
class _Member:
    row: int
    pixels: Bytes
    picture: Image.Image  # shrunk
    size: Size  # of the original
    seen: Placement
    heat: Floats
    evidence: Evidence | None

    def box_of(self, region: np.ndarray) -> Box:
        in_input = regions.bounds(region).rescaled(Size(*region.shape[::-1]), Size(1, 1))
        return Box(*Placement.over(in_input).inside(self.seen).view.pixels_within(self.size))

    def on_picture(self, box: Box) -> Box:
        return box.rescaled(self.size, Size(*self.picture.size))


def follows_truth(scored: ClassEvaluation) -> Mask:
    """For each class, False if the model gives it far more readily to others' pictures.

    That happens when a mark has changed sides, or the labels are in the wrong order.
    """
    predicted, truth = scored.answers.predicted, scored.truth
    if not scored.has_truth:
        return np.zeros(predicted.shape[1], bool)
    own, others = (
        (predicted & rows).sum(0) / np.maximum(rows.sum(0), 1) for rows in (truth, ~truth)
    )
    too_few = np.minimum(truth.sum(0), predicted.sum(0)) < LEAST_PICTURES
    return np.asarray((2 * own >= others) | too_few)


def study_classes(scored: ClassEvaluation, sample: int = SAMPLE) -> list[Study]:
    """Study as many classes as `sample` pictures cover."""
    # The pictures that show what the model takes for each class.
    members = np.where(follows_truth(scored), scored.truth, scored.answers.predicted)
    order, present = np.array(scored.shuffled), np.flatnonzero(members.any(0)).tolist()
    by_class = {index: order[members[order, index]].tolist() for index in present}
    session, chosen = scored.session, _chosen(scored, by_class, sample)
    turns = itertools.zip_longest(*by_class.values())
    rows = list(dict.fromkeys(row for turn in turns for row in turn if row is not None))[:POOL]
    if scored.kind == "multilabel":  # a picture may have no label at all
        rows = scored.balanced(POOL)
    # The pool's halves should not split along the order of the classes.
    rows.sort(key=scored.digests.__getitem__)
    read = session.map("sampling", lambda row: as_bytes(scored.photo(row).pixels), rows, len(rows))
    pool = dict(zip(rows, read, strict=True))

    def work(index: int) -> Study:
        others = [pixels for row, pixels in pool.items() if not members[row, index]]
        return _study(scored, index, chosen[index], others[:MOST_EACH])

    return list(session.map("studying", work, list(chosen), sum(map(len, chosen.values()))))


def _chosen(
    scored: ClassEvaluation, by_class: dict[int, list[int]], sample: int
) -> dict[int, list[int]]:
    """If the sample cannot cover every class, take the easiest: a shortcut makes a class easy."""
    by_class = {index: rows for index, rows in by_class.items() if rows}
    each = min(max(sample // max(len(by_class), 1), ENOUGH_PICTURES), MOST_EACH)

    def ease(index: int) -> tuple[int, float]:
        margins = scored.answers_to(scored.outputs[by_class[index]]).margin(index)
        return min(len(margins), ENOUGH_PICTURES), float(np.median(margins))

    easiest = sorted(by_class, key=ease, reverse=True)[: max(sample // each, 1)]
    return {index: by_class[index][:each] for index in sorted(easiest)}


def _study(
    scored: ClassEvaluation, index: int, rows: Sequence[int], others: Sequence[Bytes]
) -> Study:
    session, members = scored.session, []
    for row in rows:
        photo = scored.photo(row)
        heatmap, evidence = evidence_for(session, photo, index)
        pixels = as_bytes(photo.pixels)
        small = search_size(pixels)
        heat = heatmap.on(small, Placement.over(Box.around(small)))
        kept = photo.shrunk(exhibits.LARGE)
        members.append(_Member(row, pixels, kept, photo.size, photo.seen, heat, evidence))
    mean = np.mean([member.heat for member in members], axis=0)
    mean_map = exhibits.mean_map(mean) if mean.any() else None
    view = ClassView(index, len(members), mean_map, _concepts(scored, members))
    fewest = min(len(members), len(others))
    if fewest < LEAST_PICTURES:
        return Study(index, False, view, [])

    def judge(variants: Iterable[Floats]) -> Floats:
        return scored.answers_to(session.probe.logits(variants)).margin(index)

    # A mark is likeliest where the model is surest, and the search starts from the first members.
    margins = scored.answers_to(scored.outputs[rows[::2]]).margin(index)
    first, held_out = [members[2 * at] for at in np.argsort(-margins)], members[1::2]
    found = find_shortcuts(
        ClassSample([member.pixels for member in first], others[::2]),
        np.stack([member.heat for member in first]),
        ClassSample([member.pixels for member in held_out], others[1::2]),
        judge,
    )
    marks = [_mark(scored, index, shortcut, held_out, others[1::2]) for shortcut in found]
    return Study(index, fewest >= ENOUGH_PICTURES, view, marks)


def _concepts(
    scored: ClassEvaluation, members: Sequence[_Member]
) -> list[tuple[float, list[Thumbnail]]]:
    usable = [(member, member.evidence) for member in members if member.evidence]

    def crop(at: int, box: Sequence[int]) -> Thumbnail:
        member = usable[at][0]
        jpeg = exhibits.crop(member.picture, member.on_picture(Box(*box)))
        return Thumbnail(jpeg, scored.caption(member.row))

    found = find_concepts([evidence for _, evidence in usable])
    return [(concept.share, [crop(*pair) for pair in concept.crops[:CROPS]]) for concept in found]


def _template(member: _Member, region: np.ndarray) -> dict[str, int | str]:
    """The mark alone, as a PNG, and its place on a picture stretched to the search's square."""
    square = Size(regions.SEARCH_SIDE, regions.SEARCH_SIDE)
    box = member.box_of(region).rescaled(member.size, square).pixels_within(square)
    patch = member.picture.convert("RGB").resize(square.plane).crop(box)
    inside = regions.bounds(region).pixels_within(Size(*region.shape[::-1]))
    mask = Image.fromarray(region).crop(inside).resize(patch.size, Image.Resampling.NEAREST)
    template = Image.new("RGBA", patch.size)
    template.paste(patch, mask=mask)
    template.save(buffer := io.BytesIO(), "PNG")
    return {"left": box[0], "top": box[1], "png": base64.b64encode(buffer.getvalue()).decode()}


def _mark(
    scored: ClassEvaluation,
    index: int,
    found: Shortcut,
    members: Sequence[_Member],
    others: Sequence[Bytes],
) -> Mark:
    session, clearest = scored.session, list(found.regions.items())[:EXAMPLES]
    examples = [(members[at], members[at].box_of(region)) for at, region in clearest]
    label = scored.names[index]
    record: ShortcutRecord = {
        "class": index,
        "label": label,
        "where": found.where,
        "same_pixels": found.recurs,
        "among": "true" if follows_truth(scored)[index] else "predicted",
        "examples": [{"image": scored.images[m.row], "box": list(box)} for m, box in examples],
        "template": _template(members[clearest[0][0]], clearest[0][1]),
        "pasted": {**found.pasted.shares, "pictures": len(others)},
        "erased": {**found.erased.shares, "pictures": len(members)},
    }

    def shown(pixels: Floats | Bytes, caption: str) -> Thumbnail:
        (logits,) = session.probe.logits([pixels.astype(np.float32)])
        predicted = prediction(session.model, logits, index)
        score = score_text(predicted.probability, predicted.logit)
        return Thumbnail(exhibits.as_shown(pixels), f"{caption}: {label} {score}")

    boxed = [
        Thumbnail(
            exhibits.boxed(member.picture, member.on_picture(box)), scored.caption(member.row)
        )
        for member, box in examples
    ]
    at, region = clearest[0]
    carrier = members[at].pixels
    turned = int(np.minimum(found.pasted.after, -found.pasted.before).argmax())
    other, donor = others[turned], found.donors[turned]
    experiments = [
        shown(other, "Another picture"),
        shown(pasted(other, members[donor].pixels, found.regions[donor]), "With the mark"),
        shown(carrier, "One of its own"),
        shown(erased(carrier, region), "Mark erased"),
    ]
    shares: list[list[str | float]] = [
        [f"Pasted on {len(others)} other pictures", *found.pasted.shares.values()],
        [f"Erased from {len(members)} of its own", *found.erased.shares.values()],
    ]
    note = (
        "The mark was proposed on one half of a sample, and tried on the other. The control is a "
        "patch of the same shape from elsewhere in the same picture."
    )
    headings = ["Experiment", "As they are", "With the mark changed", "With the control"]
    return Mark(
        record,
        [
            Strip(f"{label}: a {'mark' if found.recurs else 'region'} {found.where}", boxed),
            Strip("Pasted, and erased", experiments),
            Grid(f"The share called {label}", headings, shares, note),
        ],
    )
