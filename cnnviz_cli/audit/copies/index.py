"""An index of patches, which finds the most alike among millions without trying them all."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cnnviz_cli.support.arrays import Floats, parts

Indices = NDArray[np.intp]
# Calls a function on each item, perhaps on several threads, and gives the results in order.
Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]

DIMENSIONS, ROUNDS = 32, 3
MOST_SAMPLES, ROWS_AT_ONCE = 40_000, 512


class PatchIndex:
    """An inverted file (Sivic and Zisserman, 2003): a query visits only its nearest clusters.

    Patches are whitened first, so what all pictures of a set share, such as the outline of a leaf
    or a skull, counts for little.

    Args:
        library: Pictures × keypoints × points.
        keys: A number made from each picture's content. With it the pictures' order does not
            change the index, so `split` finds the same copies as a later audit of its parts.
        each: Runs the batches of work.
    """

    def __init__(self, library: Floats, keys: Sequence[int], each: Mapper) -> None:
        _, keypoints, points = library.shape
        patches = library.reshape(-1, points)
        drawn = np.random.default_rng(0).permutation(len(patches))[:MOST_SAMPLES]
        sample = library[np.argsort(keys)[drawn // keypoints], drawn % keypoints].astype(np.float32)
        # Estimates from a few patches are noisy, so they are shrunk towards no whitening.
        self._mean = sample.sum(0) / (len(sample) + 100)
        centred = sample - self._mean
        variances, axes = np.linalg.eigh(centred.T @ centred / len(sample))
        spread = np.sqrt(variances[-DIMENSIONS:].clip(0) + 0.002 + 1 / len(sample))
        self._whitening = (axes[:, -DIMENSIONS:] / spread).astype(np.float32)
        self._centres = _cluster(self._whitened(sample), math.isqrt(2 * len(patches)))

        def placed(part: Floats) -> tuple[Floats, Indices]:
            vectors = self._whitened(part)
            return vectors, _nearest(vectors, self._centres)

        found = each(placed, parts(patches, 16 * ROWS_AT_ONCE))
        vectors, cells = map(np.concatenate, zip(*found, strict=True))
        self._order = np.argsort(cells, kind="stable")
        self._vectors, self._owners = vectors[self._order], self._order // keypoints
        self._starts = np.searchsorted(cells[self._order], np.arange(len(self._centres) + 1))

    def search(
        self, patches: Floats, probes: int, passed_over: Indices, groups: Indices
    ) -> tuple[Indices, Floats]:
        """Return the best patch in each of a query's nearest clusters, and its cosine similarity.

        Args:
            patches: The queries, one in each row.
            probes: How many clusters each query visits.
            passed_over: For each query, a group whose patches do not count, or -1.
            groups: The group of each picture in the library.
        """
        vectors = self._whitened(patches)
        cells = np.concatenate(
            [self._probed(part, probes) for part in parts(vectors, ROWS_AT_ONCE)]
        ).ravel()
        found, similarity = np.zeros(len(cells), np.intp), np.full(len(cells), -1, np.float32)
        order = np.argsort(cells, kind="stable")
        visited, firsts = np.unique(cells[order], return_index=True)
        for cell, visits in zip(visited, np.split(order, firsts[1:]), strict=True):
            members = slice(*self._starts[cell : cell + 2])
            if members.start == members.stop:
                continue
            for part in parts(visits, ROWS_AT_ONCE):
                queries = part // probes
                cosines = vectors[queries] @ self._vectors[members].T
                best, theirs = cosines.argmax(1), groups[self._owners[members]]
                # Few queries find their own group, so only those are searched again.
                if len(own := np.flatnonzero(theirs[best] == passed_over[queries])):
                    cosines[own] = np.where(
                        passed_over[queries[own], None] == theirs, -1, cosines[own]
                    )
                    best[own] = cosines[own].argmax(1)
                found[part] = self._order[members.start + best]
                similarity[part] = cosines[np.arange(len(part)), best]
        return found.reshape(-1, probes), similarity.reshape(-1, probes)

    def _probed(self, vectors: Floats, probes: int) -> Indices:
        cosines, rows = vectors @ self._centres.T, np.arange(len(vectors))
        cells = np.empty((len(vectors), probes), np.intp)
        for probe in range(probes):
            cells[:, probe] = cosines.argmax(1)
            cosines[rows, cells[:, probe]] = -2
        return cells

    def _whitened(self, patches: Floats) -> Floats:
        """Return whitened unit vectors. A blank patch stays zero, and so matches nothing."""
        vectors = _unit((patches.astype(np.float32) - self._mean) @ self._whitening)
        return np.asarray(vectors * patches.any(1, keepdims=True))


def _cluster(vectors: Floats, count: int) -> Floats:
    """Return the centres of spherical k-means. The vectors are in random order."""
    centres = vectors[:count]
    for _ in range(ROUNDS):
        sums = centres.copy()
        np.add.at(sums, _nearest(vectors, centres), vectors)
        centres = _unit(sums)
    return centres


def _nearest(vectors: Floats, centres: Floats) -> Indices:
    return np.concatenate([(part @ centres.T).argmax(1) for part in parts(vectors, ROWS_AT_ONCE)])


def _unit(vectors: Floats) -> Floats:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-6))
