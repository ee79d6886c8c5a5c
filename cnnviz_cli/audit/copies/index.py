"""Finding the most alike of very many patches without comparing every pair."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cnnviz_cli.support.arrays import Floats

Indices = NDArray[np.intp]

DIMENSIONS, PROBES, ROUNDS = 32, 4, 3
MOST_SAMPLES, ROWS_AT_ONCE = 40_000, 512


class PatchIndex:
    """An inverted file (Sivic and Zisserman, 2003): a query visits only its nearest clusters.

    Patches are whitened first, so what all pictures of a set share, such as the outline of a leaf
    or a skull, counts for little.

    Args:
        patches: One in each row.
        owners: For each patch, the number of its picture.
    """

    def __init__(self, patches: Floats, owners: Indices) -> None:
        rng = np.random.default_rng(0)
        sample = patches[rng.permutation(len(patches))[:MOST_SAMPLES]].astype(np.float32)
        # Estimates from a few patches are noisy, so they are shrunk towards no whitening.
        self._mean = sample.sum(0) / (len(sample) + 100)
        centred = sample - self._mean
        variances, axes = np.linalg.eigh(centred.T @ centred / len(sample))
        spread = np.sqrt(variances[-DIMENSIONS:].clip(0) + 0.002 + 1 / len(sample))
        self._whitening = (axes[:, -DIMENSIONS:] / spread).astype(np.float32)
        self._centres = _cluster(self._whitened(sample), math.isqrt(2 * len(patches)))
        vectors = np.concatenate([self._whitened(part) for part in _parts(patches)])
        cells = _nearest(vectors, self._centres)
        self._order = np.argsort(cells, kind="stable")
        self._vectors, self._owners = vectors[self._order], owners[self._order]
        self._starts = np.searchsorted(cells[self._order], np.arange(len(self._centres) + 1))

    def search(self, patches: Floats, owners: Indices) -> tuple[Indices, Floats]:
        """Return the best patch in each of a query's nearest clusters, and its cosine similarity.

        Args:
            patches: The queries, one in each row.
            owners: For each query, a picture whose patches are passed over, or -1.
        """
        vectors = self._whitened(patches)
        cells = np.concatenate([self._probed(part) for part in _parts(vectors)]).ravel()
        found, similarity = np.zeros(len(cells), np.intp), np.full(len(cells), -1, np.float32)
        order = np.argsort(cells, kind="stable")
        visited, firsts = np.unique(cells[order], return_index=True)
        for cell, visits in zip(visited, np.split(order, firsts[1:]), strict=True):
            members = slice(*self._starts[cell : cell + 2])
            if members.start == members.stop:
                continue
            for part in _parts(visits):
                queries = part // PROBES
                cosines = vectors[queries] @ self._vectors[members].T
                if owners[0] >= 0:
                    np.putmask(cosines, owners[queries, None] == self._owners[members], -1)
                best = cosines.argmax(1)
                found[part] = self._order[members.start + best]
                similarity[part] = cosines[np.arange(len(part)), best]
        return found.reshape(-1, PROBES), similarity.reshape(-1, PROBES)

    def _probed(self, vectors: Floats) -> Indices:
        cosines, rows = vectors @ self._centres.T, np.arange(len(vectors))
        cells = np.empty((len(vectors), PROBES), np.intp)
        for probe in range(PROBES):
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
    return np.concatenate([(part @ centres.T).argmax(1) for part in _parts(vectors)])


def _unit(vectors: Floats) -> Floats:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-6))


def _parts(rows: NDArray[Any]) -> list[NDArray[Any]]:
    return [rows[start : start + ROWS_AT_ONCE] for start in range(0, len(rows), ROWS_AT_ONCE)]
