"""Splits a class's evidence into a few concepts, by non-negative matrix factorisation.

Each cell of a feature map is a row of relu(activation × gradient). The rows of many pictures are
factorised into a few parts, after Collins et al., 2018, "Deep Feature Factorization", and Fel et
al., 2023, "CRAFT". A cell's evidence, which is its HiResCAM, is shared among the parts by their
strengths there. Parts that would show the same crops are then joined into one concept.

The pictures at even positions propose the concepts. The others are left to test them, and are
also factorised by themselves, to see whether they give the same.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from cnnviz_cli.explain.cams import hirescam
from cnnviz_cli.explain.explain import Heatmap, normalised
from cnnviz_cli.explain.question import Question, Subject
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.images.geometry import Box, Placement, within
from cnnviz_cli.models.targets import Target
from cnnviz_cli.support.arrays import Floats, Size, unit

FEWEST, MOST, PICTURES_EACH = 2, 5, 8  # parts, where no count is given
AGREES = 0.75
FEW_CLASSES = 10  # so few that what they all share can outweigh what tells them apart
FINEST_GRID = 14  # finer cells are pooled, since a crop could not tell them apart
MOST_ROWS, ROUNDS, SHARING_ROUNDS = 1500, 40, 15
LEAST_SHARE = 0.05
PURE = 3  # a map has each cell's evidence times this power of the concept's share of it
CROP = 1 / 3  # of the picture's shorter side
# Two parts are one concept if their features have this cosine, or if their peaks are NEAR in this
# share of the pictures.
SAME_FEATURES, SAME_PLACES, NEAR = 0.8, 0.65, 0.7 * CROP


@dataclass(frozen=True)
class Evidence:
    """What speaks for a class in one picture, cell by cell."""

    features: Floats  # cells × channels
    cells: Floats  # rows × columns; never negative
    placement: Placement  # in fractions of the input
    seen: Placement  # where the input lies on the picture
    size: Size  # of the picture

    def crop(self, cell: int) -> tuple[int, int, int, int]:
        """Returns a square around a cell, cut off at the picture's edge.

        Moved inside, it would show the subject for a cell that lies on the background.
        """
        placement, shape = self.placement.inside(self.seen), self.cells.shape
        side = min(max(placement.cell_size(shape).max(), CROP * min(self.size)), *self.size)
        centre = placement.points(shape).reshape(2, -1)[:, cell].clip(0, self.size)
        left, top = (centre - side / 2).tolist()
        return Box(left, top, left + side, top + side).pixels_within(self.size)


@dataclass(frozen=True)
class Concept:
    """One thing that a class is recognised by. Pictures are named by their positions."""

    share: float  # of the evidence in all of the pictures
    maps: list[Floats]  # its evidence in each picture, where it is not mixed with the others'
    crops: list[tuple[int, tuple[int, int, int, int]]]  # one to a picture, the clearest first
    agreement: float  # the cosine between its maps and those that the other half gives for it

    def heatmap(self, picture: int, evidence: Evidence) -> Heatmap:
        return Heatmap(normalised(self.maps[picture]), evidence.placement)


def target_in(subject: Subject, index: int, versus: int | None = None) -> Target:
    """Returns the class as a target. Among few classes, it is set against its strongest rival."""
    logits = subject.forward.logits
    if versus is None and subject.probe.task.has_rivals and len(logits) <= FEW_CLASSES:
        versus = int(np.where(np.arange(len(logits)) == index, -np.inf, logits).argmax())
    return Target(index, versus)


def evidence_in(question: Question, photo: Photo) -> Evidence:
    """Gathers a picture's evidence on one grid. Each branch has its own stretch of the features."""
    layers = question.subject.forward.layers
    placement = question.placement if len(layers) == 1 else Placement()
    shape = within(Size(*max(layer.shape[:2] for layer in layers)[::-1]), FINEST_GRID)[::-1]
    features, cells = [], np.zeros(shape[0] * shape[1])
    for branch in (replace(question, branch=number) for number in range(len(layers))):
        parts = np.maximum(branch.activation * branch.cell_gradient, 0).astype(np.float32)
        pooling = _pooling(branch.placement, parts.shape[:2], placement, shape)
        features.append(pooling @ parts.reshape(-1, parts.shape[2]))
        cells += pooling @ hirescam(branch).ravel()
    positive = np.maximum(cells, 0).reshape(shape)
    return Evidence(np.hstack(features), positive, placement, photo.seen, photo.size)


@lru_cache(maxsize=4)
def _pooling(
    old: Placement, old_shape: tuple[int, ...], new: Placement, new_shape: tuple[int, ...]
) -> Floats:
    """Returns new cells × old cells: how each old cell is shared among the new ones near it."""
    before, after = old.points(old_shape).reshape(2, 1, -1), new.points(new_shape).reshape(2, -1, 1)
    reach = np.maximum(old.cell_size(old_shape), new.cell_size(new_shape))[:, None, None]
    nearness = np.maximum(1 - np.abs(after - before) / reach, 0).prod(axis=0)
    return np.asarray(nearness / np.maximum(nearness.sum(axis=0), 1e-9), np.float32)


def find_concepts(
    pictures: Sequence[Evidence], count: int | None = None, seed: int = 0
) -> list[Concept]:
    """Returns up to `count` concepts, largest first.

    With no count, it is the largest for which both halves of the pictures give the same concepts.
    """
    most = min(max(len(pictures) // PICTURES_EACH, FEWEST), MOST)
    for tried in [count] if count else range(most, FEWEST - 1, -1):
        concepts = _concepts(pictures, tried, seed)
        if all(concept.agreement >= AGREES for concept in concepts):
            break
    return concepts


def _concepts(pictures: Sequence[Evidence], count: int, seed: int) -> list[Concept]:
    random = np.random.default_rng(seed)
    parts, others = (_factorised(pictures[half::2], count, random) for half in (0, 1))
    if not len(parts):
        return []
    shares = _shares(pictures, parts)
    other_shares = _shares(pictures, others) if len(others) else shares[:0]
    concepts = [
        _concept(pictures, shares[group].sum(axis=0), parts[group], other_shares)
        for group in _joined(pictures, shares, parts)
    ]
    concepts.sort(key=lambda concept: -concept.share)
    return concepts[:1] + [concept for concept in concepts[1:] if concept.share >= LEAST_SHARE]


def _strongest_rows(pictures: Sequence[Evidence]) -> Floats:
    rows = []
    for picture in pictures:
        cells = picture.cells.ravel()
        strongest = np.argsort(-cells, kind="stable")[: max(MOST_ROWS // len(pictures), 1)]
        rows.append(picture.features[strongest[cells[strongest] > 0]])
    stacked = np.vstack(rows)
    return np.asarray(stacked / stacked.max(), np.float32)


def _factorised(pictures: Sequence[Evidence], count: int, random: np.random.Generator) -> Floats:
    """Returns parts × channels, each of length 1, by hierarchical alternating least squares.

    It starts from the centres of a spherical k-means, whose seeds are drawn as in k-means++.
    """
    if not any(picture.cells.any() for picture in pictures):
        return np.zeros((0, 0), np.float32)
    rows = _strongest_rows(pictures)
    directions, weights = unit(rows), np.square(rows).sum(axis=1).astype(np.float64)
    parts = directions[:0]
    for _ in range(count):
        unexplained = weights * np.maximum(1 - (directions @ parts.T).max(1, initial=0) - 1e-4, 0)
        if unexplained.any():
            drawn = random.choice(len(rows), p=unexplained / unexplained.sum())
            parts = np.vstack([parts, directions[drawn]])
    for _ in range(SHARING_ROUNDS):
        belongs = (directions @ parts.T).argmax(1) == np.arange(len(parts))[:, None]
        parts = unit(belongs.astype(np.float32) @ rows)
    strengths = np.zeros((len(parts), len(rows)), np.float32)
    for _ in range(ROUNDS):
        _improve(strengths, parts @ parts.T, parts @ rows.T)
        _improve(parts, strengths @ strengths.T, strengths @ rows)
    return unit(parts[parts.any(axis=1) & strengths.any(axis=1)])


def _improve(factor: Floats, gram: Floats, products: Floats) -> None:
    """Sets each row of one factor, in turn, to its best values that are not negative."""
    for row in np.flatnonzero(gram.diagonal() > 0):
        step = (products[row] - gram[row] @ factor) / gram[row, row]
        factor[row] = np.maximum(factor[row] + step, 0)


def _shares(pictures: Sequence[Evidence], parts: Floats) -> Floats:
    """Returns parts × cells: how each cell of each picture divides among the parts."""
    products = np.hstack([parts @ unit(picture.features).T for picture in pictures])
    strengths, gram = np.zeros_like(products), parts @ parts.T
    for _ in range(SHARING_ROUNDS):
        _improve(strengths, gram, products)
    return np.asarray(strengths / np.maximum(strengths.sum(axis=0), 1e-12))


def _by_picture(pictures: Sequence[Evidence], values: Floats) -> Iterator[tuple[Evidence, Floats]]:
    """Pairs each picture with its own cells' values, which lie along the last axis."""
    ends = np.cumsum([picture.cells.size for picture in pictures])
    return zip(pictures, np.split(values, ends[:-1], axis=-1), strict=True)


def _joined(pictures: Sequence[Evidence], shares: Floats, parts: Floats) -> list[list[int]]:
    """Groups the parts that have the same features, or that mostly peak within one crop."""
    groups = [[part] for part in range(len(parts))]
    while len(groups) > 1:
        members = np.array([np.isin(range(len(parts)), group) for group in groups], np.float32)
        together, present = np.zeros((2, len(groups), len(groups)))
        for picture, share in _by_picture(pictures, shares):
            maps = (members @ share) ** PURE * picture.cells.ravel()
            peaks = picture.placement.points(picture.cells.shape).reshape(2, -1)[:, maps.argmax(1)]
            # A picture counts by how much it has of the lesser of the two.
            weights = np.minimum.outer(maps.max(1), maps.max(1))
            together += weights * (np.abs(peaks[:, None] - peaks[..., None]).max(0) < NEAR)
            present += weights
        features = unit(members @ parts)
        places = together / np.maximum(present, 1e-30)
        likeness = np.triu(
            np.maximum(places / SAME_PLACES, features @ features.T / SAME_FEATURES), 1
        )
        first, second = divmod(int(likeness.argmax()), len(groups))
        if likeness[first, second] < 1:
            break
        groups[first] += groups.pop(second)
    return groups


def _concept(pictures: Sequence[Evidence], share: Floats, parts: Floats, others: Floats) -> Concept:
    """Makes a concept of some parts.

    Args:
        pictures: All of them.
        share: The concept's share of each of their cells.
        parts: Its parts' features.
        others: The shares of the parts that the other half of the pictures gave.
    """
    evidence = np.concatenate([picture.cells for picture in pictures], axis=None)
    pure, maps, clarities = evidence * share**PURE, [], []
    for picture, own in _by_picture(pictures, pure):
        maps.append(own.reshape(picture.cells.shape))
        # A cell that is like no part still goes to one, so purity alone does not make it typical.
        clarities.append(own * (unit(picture.features) @ parts.T).max(axis=1) ** 4)
    clearest = np.argsort([-own.max() for own in clarities], kind="stable").tolist()
    crops = [
        (at, pictures[at].crop(int(clarities[at].argmax()))) for at in clearest if maps[at].any()
    ]
    # The other half may have split the concept, so its closest parts are added up one by one.
    closest = others[np.argsort(-unit(evidence * others**PURE) @ pure)]
    agreement = (unit(evidence * closest.cumsum(axis=0) ** PURE) @ unit(pure)).max(initial=0)
    return Concept(float(evidence @ share / evidence.sum()), maps, crops, float(agreement))
