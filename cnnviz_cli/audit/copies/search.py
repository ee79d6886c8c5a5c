"""Searching grey thumbnails for pairs that show the same picture.

An index of patches proposes likely pairs, and each pair is then aligned and compared.
"""

import math
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from cnnviz_cli.audit.copies.alignment import compare
from cnnviz_cli.audit.copies.index import Indices, Mapper, PatchIndex
from cnnviz_cli.audit.copies.keypoints import MIRRORED, PATCH_X, SIDE, find_keypoints
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.images.previews import is_photo, preview
from cnnviz_cli.render import exhibits
from cnnviz_cli.render.exhibits import Thumbnail
from cnnviz_cli.store.scores import PictureCache
from cnnviz_cli.support.arrays import Bytes, Floats, parts
from cnnviz_cli.support.errors import ImageError


class Effort(NamedTuple):
    """How hard each query is searched for."""

    scales: tuple[float, ...]  # of its patches
    probes: int  # the clusters that each patch visits
    sure_candidates: int  # a further one is compared only if the one before could be aligned


KEYPOINTS, QUERY_SCALES = 8, (1.0, 0.82, 1.22)
IN_A_LIBRARY = Effort(QUERY_SCALES, 4, 3)
# Among the queries, each pair has two chances, and one's zoom in is the other's zoom out.
AMONG_THEMSELVES = Effort(QUERY_SCALES[:2], 2, 1)
CANDIDATES, LEAST_PATCH_SIMILARITY = 3, 0.7
# Two photographs of one leaf, or neighbouring slices of one head, reach about 0.8.
LEAST_CORRELATION = 0.8
# Pictures with little detail, such as handwritten digits, can agree by chance. Such agreement gets
# e times rarer with every 12 nats of evidence, so the bar rises with the number of pairs.
LEAST_EVIDENCE, EVIDENCE_PER_LOG_PAIR = 60, 12
PICTURES_AT_ONCE = 128
# A batch of queries passes once over the index, so a large set takes them in large batches.
BATCHES, QUERIES_AT_ONCE = 24, (500, 4000)


class Match(NamedTuple):
    """A row of the queries, the row of the library that it is a copy of, and how alike they are."""

    query: int
    original: int
    correlation: float


class Described(NamedTuple):
    """Thumbnails with their keypoints, which are worth keeping for several searches."""

    pictures: Bytes
    patches: Floats
    frames: Floats

    def subset(self, rows: Indices | slice, scales: int | None = None) -> "Described":
        """Keep these pictures, with the keypoints of only so many scales."""
        kept = slice(scales and scales * KEYPOINTS)
        return Described(self.pictures[rows], self.patches[rows, kept], self.frames[rows, kept])


def described(
    pictures: Bytes | Described, each: Mapper, scales: Sequence[float] = QUERY_SCALES
) -> Described:
    if isinstance(pictures, Described):
        return pictures.subset(slice(None), len(scales))
    shape = len(pictures), len(scales) * KEYPOINTS
    patches, frames = (
        np.empty((*shape, len(PATCH_X)), np.float16),
        np.empty((*shape, 4), np.float32),
    )

    def work(rows: Indices) -> None:
        found = [find_keypoints(pictures[rows], KEYPOINTS, scale) for scale in scales]
        patches[rows] = np.hstack([own.patches for own in found])
        frames[rows] = np.hstack([own.frames for own in found])

    list(each(work, parts(np.arange(len(pictures)), PICTURES_AT_ONCE)))
    return Described(pictures, patches, frames)


def find_copies(
    queries: Bytes | Described, library: Bytes | Described | None = None, each: Mapper = map
) -> list[Match]:
    """Return the pairs of thumbnails that show the same picture, the most alike first.

    A picture with many copies is paired with a few of them, and not with all. Among the queries,
    those pairs are enough to join them all into one group.

    Args:
        queries: A stack of grey thumbnails, `SIDE` pixels square.
        library: The thumbnails to search. By default the queries are searched for one another.
        each: Runs the batches of work.
    """
    effort = AMONG_THEMSELVES if library is None else IN_A_LIBRARY
    asked = described(queries, each, effort.scales)
    searched = described(asked if library is None else library, each, QUERY_SCALES[:1])
    count, size = len(asked.pictures), len(searched.pictures)
    if not count or not size:
        return []
    keys = [zlib.crc32(picture.tobytes()) for picture in searched.pictures]
    index, frames = PatchIndex(searched.patches, keys, each), np.ascontiguousarray(searched.frames)
    needed = LEAST_EVIDENCE + EVIDENCE_PER_LOG_PAIR * math.log(count * size)
    groups = np.arange(size)

    def match(rows: Indices) -> list[Match]:
        own = groups[rows] if library is None else np.full_like(rows, -1)
        patches = asked.patches[rows].astype(np.float32)
        patches = np.stack([patches, patches[..., MIRRORED]], 2).reshape(-1, len(PATCH_X))
        hits = index.search(patches, effort.probes, own.repeat(len(patches) // len(rows)), groups)
        firsts, seconds, warps = _propose(*hits, asked.frames[rows], frames)
        ranks = np.arange(len(firsts)) - np.searchsorted(firsts, firsts)
        found, due = list[Match](), np.flatnonzero(ranks < effort.sure_candidates)
        while len(due):
            ours, theirs = rows[firsts[due]], seconds[due]
            correlation, evidence = compare(
                asked.pictures[ours], searched.pictures[theirs], warps[due]
            )
            same = (correlation >= LEAST_CORRELATION) & (evidence >= needed)
            columns = (column[same].tolist() for column in (ours, theirs, correlation))
            found += map(Match, *columns)
            following = due[correlation > 0] + 1
            due = np.intersect1d(following, np.flatnonzero(ranks >= effort.sure_candidates))
        return found

    matches, rows = list[Match](), np.arange(count)
    while len(rows):
        batches = parts(rows, int(np.clip(len(rows) // BATCHES + 1, *QUERIES_AT_ONCE)))
        new = [pair for batch in each(match, batches) for pair in batch]
        matches += new
        if library is not None or not new:
            break
        # A picture's closest copies hide its others, so it is asked again without them.
        for group in copy_groups(count, [pair[:2] for pair in matches]):
            groups[group] = group[0]
        rows = np.unique([pair.query for pair in new])
    return sorted(matches, key=lambda pair: -pair.correlation)


def copy_groups(count: int, matches: Sequence[tuple[int, int]]) -> list[list[int]]:
    """Join pairs of rows into groups, and return those of two or more, the largest first.

    Args:
        count: The number of rows.
        matches: The pairs that are copies.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    ends = np.array(matches, int).reshape(-1, 2).T
    links = coo_array((np.ones(len(matches)), tuple(ends)), (count, count))
    groups: dict[int, list[int]] = {}
    for row, group in enumerate(connected_components(links, directed=False)[1].tolist()):
        groups.setdefault(group, []).append(row)
    return sorted((rows for rows in groups.values() if len(rows) > 1), key=lambda rows: -len(rows))


def _propose(
    nearest: Indices, similarity: Floats, own_frames: Floats, frames: Floats
) -> tuple[Indices, Indices, Floats]:
    """Return each query's likeliest library pictures, best first, with a rough warp for each.

    Args:
        nearest: The library's patches that were found for each patch, and for its mirror image.
        similarity: How alike those are.
        own_frames: The keypoints of the queries.
        frames: Those of the library.
    """
    owners = np.arange(len(own_frames)).repeat(own_frames.shape[1] * 2)
    hits = np.flatnonzero(similarity >= LEAST_PATCH_SIMILARITY)
    hits = hits[np.argsort(-similarity.flat[hits], kind="stable")]
    asked, answered = hits // nearest.shape[1], nearest.flat[hits]
    # Each pair of pictures gets the votes of its patches, and the warp of its best patch.
    pairs, best, members = np.unique(
        owners[asked] * len(frames) + answered // KEYPOINTS, return_index=True, return_inverse=True
    )
    votes = np.bincount(members, 1 / (1.02 - similarity.flat[hits]) ** 2)
    firsts, seconds = np.divmod(pairs, len(frames))
    order = np.lexsort((-votes, firsts))
    rank = np.arange(len(order)) - np.searchsorted(firsts, firsts[order])
    chosen = order[rank < CANDIDATES]
    asked, answered = asked[best[chosen]], answered[best[chosen]]
    ours = _from_patch(own_frames.reshape(-1, 4)[asked // 2])
    ours[asked % 2 == 1, :, 1] *= -1  # the mirrored patch matched
    theirs = _from_patch(frames.reshape(-1, 4)[answered])
    return firsts[chosen], seconds[chosen], theirs @ np.linalg.inv(ours)


def _from_patch(frames: Floats) -> Floats:
    """For each keypoint, the matrix from its patch to its thumbnail, which runs from -1 to 1."""
    x, y, cos, sin = frames.T
    x, y = ((value + 0.5) * 2 / SIDE - 1 for value in (x, y))
    zero, unit = np.zeros_like(x), np.ones_like(x)
    return np.array([[cos, -sin, x], [sin, cos, y], [zero, zero, unit]]).transpose(2, 0, 1)


EDITS = "resized, recompressed, flipped, turned, cropped or brightened"


def on_every_core(cache: PictureCache) -> Mapper:
    return lambda work, items: cache.session.map("finding copies", work, items, len(items))


def search(
    cache: PictureCache, queries: Bytes | Described, library: Bytes | Described | None = None
) -> list[Match]:
    """Run `find_copies` on every core, with a progress bar."""
    return find_copies(queries, library, on_every_core(cache))


def reach(cache: PictureCache, images: Iterable[InputFile]) -> str:
    """The end of a sentence that says how far the search for copies of these went."""
    if all(is_photo(image.path, cache.session.takes) for image in images):
        return f", even {EDITS}."
    return ". Only identical ones are looked for among volumes, clips and arrays."


def figures(cache: PictureCache, captioned: Iterable[tuple[InputFile, str]]) -> list[Thumbnail]:
    """Return pictures for the page, each under its name and a remark."""
    made = []
    for image, remark in captioned:
        try:
            picture = preview(image.path, cache.session.value_range, cache.session.takes)
        except ImageError:  # it has gone since it was fingerprinted
            continue
        made.append(Thumbnail(exhibits.thumbnail(picture), f"{remark}: {exhibits.caption(image)}"))
    return made
