"""A close look at a sample of each class: its mean map, its concepts and its shortcuts."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image
from threadpoolctl import threadpool_limits

from cnnviz_cli.engine.audit import regions
from cnnviz_cli.engine.audit.concepts import concepts
from cnnviz_cli.engine.audit.sample import Sample, search_size
from cnnviz_cli.engine.audit.shortcuts import (
    LEAST_PICTURES,
    Shortcut,
    erased,
    find_shortcuts,
    pasted,
)
from cnnviz_cli.images.geometry import Box, Placement
from cnnviz_cli.models.predictions import prediction
from cnnviz_cli.output.audit import pictures
from cnnviz_cli.output.audit.pictures import ClassView, Figure, Strip
from cnnviz_cli.output.stored import Record
from cnnviz_cli.support.arrays import Bytes, Floats, Size
from cnnviz_cli.support.text import score_text
from cnnviz_cli.workflows.audit.scoring import Scored
from cnnviz_cli.workflows.audit.viewer import HotCell, answers_of, evidence_for, read_again

SAMPLE = 960
FEWEST_EACH, MOST_EACH = 16, 96
POOL = 2 * MOST_EACH  # pictures from all classes, which marks are pasted on
EXAMPLES, CROPS = 6, 4
KEPT_SIDE = 256


@dataclass(frozen=True)
class Study:
    index: int
    searched: bool  # whether there were enough pictures to look for shortcuts
    view: ClassView
    shortcuts: list[tuple[Record, list[Strip]]]


@dataclass(frozen=True)
class _Member:
    row: int
    pixels: Bytes
    picture: Image.Image  # shrunk
    size: Size  # of the original
    seen: Placement
    heat: Floats
    cells: list[HotCell]

    def box_of(self, region: np.ndarray) -> Box:
        in_input = regions.bounds(region).rescaled(Size(*region.shape[::-1]), Size(1, 1))
        return Box(*Placement.over(in_input).inside(self.seen).view.pixels_within(self.size))

    def on_picture(self, box: Box) -> Box:
        return box.rescaled(self.size, Size(*self.picture.size))


def study_classes(scored: Scored, sample: int = SAMPLE) -> list[Study]:
    session, chosen = scored.session, _chosen(scored, sample)
    turns = itertools.zip_longest(*_by_class(scored).values())
    rows = list(dict.fromkeys(row for turn in turns for row in turn if row is not None))[:POOL]

    def pixels(row: int) -> Bytes:
        return _bytes(read_again(session, scored.images[row]).pixels)

    pool = dict(zip(rows, session.map("sampling", pixels, rows, len(rows)), strict=True))
    # The pool takes each class in turn, and its halves should not split along that order.
    pool = {row: pool[row] for row in sorted(rows, key=scored.digests.__getitem__)}

    def work(index: int) -> Study:
        others = [one for row, one in pool.items() if not scored.members[row, index]]
        return _study(scored, index, chosen[index], others[:MOST_EACH])

    # On products this small, BLAS's threads spend far longer waiting for each other than working.
    with threadpool_limits(1, "blas"):
        return list(session.map("studying", work, list(chosen), sum(map(len, chosen.values()))))


def _by_class(scored: Scored) -> dict[int, list[int]]:
    order = np.array(scored.shuffled)
    present = np.flatnonzero(scored.members.any(0)).tolist()
    return {index: order[scored.members[order, index]].tolist() for index in present}


def _chosen(scored: Scored, sample: int) -> dict[int, list[int]]:
    """Where the sample cannot cover every class, the easiest: a shortcut makes a class easy."""
    by_class = {index: rows for index, rows in _by_class(scored).items() if rows}
    each = min(max(sample // max(len(by_class), 1), FEWEST_EACH), MOST_EACH)

    def ease(index: int) -> tuple[int, float]:
        leads = answers_of(scored.session, scored.logits[by_class[index]]).lead(index)
        return min(len(leads), LEAST_PICTURES), float(np.median(leads))

    easiest = sorted(by_class, key=ease, reverse=True)[: max(sample // each, 1)]
    return {index: by_class[index][:each] for index in sorted(easiest)}


def _bytes(pixels: Floats) -> Bytes:
    return np.clip(pixels.round(), 0, 255).astype(np.uint8)


def _study(scored: Scored, index: int, rows: Sequence[int], others: Sequence[Bytes]) -> Study:
    session, members = scored.session, []
    for row in rows:
        photo = read_again(session, scored.images[row])
        heatmap, cells = evidence_for(session, photo, index)
        pixels = _bytes(photo.pixels)
        small = search_size(pixels)
        heat = heatmap.on(small, Placement.over(Box.around(small)))
        kept = photo.shrunk(KEPT_SIDE)
        members.append(_Member(row, pixels, kept, photo.size, photo.seen, heat, cells))
    mean_map = np.mean([one.heat for one in members], axis=0)
    view = ClassView(index, len(members), pictures.mean_map(mean_map), _concepts(scored, members))
    if min(len(members), len(others)) < LEAST_PICTURES:
        return Study(index, False, view, [])

    def judge(variants: Iterable[Floats]) -> Floats:
        return answers_of(session, session.probe.logits(variants)).lead(index)

    # A mark is likeliest where the model is surest, and the search starts from the first members.
    leads = answers_of(session, scored.logits[rows[::2]]).lead(index)
    first, held_out = [members[2 * at] for at in np.argsort(-leads)], members[1::2]
    found = find_shortcuts(
        Sample([one.pixels for one in first], others[::2]),
        np.stack([one.heat for one in first]),
        Sample([one.pixels for one in held_out], others[1::2]),
        judge,
    )
    shortcuts = [_shortcut(scored, index, one, held_out, others[1::2]) for one in found]
    return Study(index, True, view, shortcuts)


def _concepts(scored: Scored, members: Sequence[_Member]) -> list[tuple[float, list[Figure]]]:
    cells = [(member, cell) for member in members for cell in member.cells]
    if not cells:
        return []
    features = np.stack([cell.features for _, cell in cells])
    shown = []
    for concept in concepts(features, np.array([cell.evidence for _, cell in cells])):
        crops: dict[int, Figure] = {}
        for member, cell in (cells[at] for at in concept.cells):
            if member.row not in crops and len(crops) < CROPS:
                (x, y), reach = cell.centre, max(cell.side, min(member.size) / 6)
                box = member.on_picture(Box(x - reach, y - reach, x + reach, y + reach))
                crops[member.row] = Figure(
                    pictures.crop(member.picture, box), scored.caption(member.row)
                )
        shown.append((concept.share, list(crops.values())))
    return shown


def _shortcut(
    scored: Scored, index: int, found: Shortcut, members: Sequence[_Member], others: Sequence[Bytes]
) -> tuple[Record, list[Strip]]:
    session, clearest = scored.session, list(found.regions.items())[:EXAMPLES]
    examples = [(members[at], members[at].box_of(region)) for at, region in clearest]
    label = session.model.labels.names[index]
    record = {
        "class": index,
        "label": label,
        "where": found.where,
        "same_pixels": found.recurs,
        "among": "true" if scored.follows_truth[index] else "predicted",
        "examples": [{"image": scored.images[one.row], "box": list(box)} for one, box in examples],
        "pasted": {**found.pasted.shares, "pictures": len(others)},
        "erased": {**found.erased.shares, "pictures": len(members)},
    }

    def shown(pixels: Floats | Bytes, caption: str) -> Figure:
        said = prediction(
            session.model, session.probe.logits([pixels.astype(np.float32)])[0], index
        )
        score = score_text(said.probability, said.logit)
        return Figure(
            pictures.as_shown(_bytes(pixels.astype(np.float32))), f"{caption}: {label} {score}"
        )

    marked = [
        Figure(pictures.boxed(one.picture, one.on_picture(box)), scored.caption(one.row))
        for one, box in examples
    ]
    crops = [
        Figure(pictures.crop(one.picture, one.on_picture(box)), scored.caption(one.row))
        for one, box in examples
    ]
    at, region = clearest[0]
    donor = members[at].pixels
    turned = int(np.minimum(found.pasted.after, -found.pasted.before).argmax())
    other, giver = others[turned], found.donors[turned]
    return record, [
        Strip("Where it is", marked),
        Strip("Close up", crops),
        Strip(
            "Pasted on another picture",
            [
                shown(other, "Before"),
                shown(pasted(other, members[giver].pixels, found.regions[giver]), "After"),
            ],
        ),
        Strip("Erased", [shown(donor, "Before"), shown(erased(donor, region), "After")]),
    ]
