"""Insertion less deletion under fills that no method sees, written apart from `--score`."""

import numpy as np
from PIL import Image

from cnnviz_cli.running.session import Session
from cnnviz_cli.runtime.opening import open_probe

SIDE, TILE = 224, 16


def mosaic(pixels):
    tiles = pixels.reshape(SIDE // TILE, TILE, SIDE // TILE, TILE, 3).mean(axis=(1, 3))
    return tiles.repeat(TILE, 0).repeat(TILE, 1)


FILLS = {"Flat grey": lambda pixels: np.full_like(pixels, 127.5), "Mosaic": mosaic}


def gains(model, maps):
    """Maps × fills, for a model of 224 pixels. A map is a photo's path, a class and the cells."""
    session = Session(open_probe(model))
    probe = session.probe

    def one(explained):
        path, index, values = explained
        pixels, cells = session.read(path).pixels, Image.fromarray(values)
        heat = np.asarray(cells.resize((SIDE, SIDE), Image.Resampling.BILINEAR))
        ranks = (-heat).ravel().argsort(kind="stable").argsort().reshape(SIDE, SIDE, 1) / heat.size

        def area(start, end):
            logits = probe.logits(np.where(ranks < n / 10, end, start) for n in range(1, 10))
            return probe.model.head.probabilities(logits)[:, index].sum() / 10

        # Both curves have the same two ends, which cancel.
        return [area(fill(pixels), pixels) - area(pixels, fill(pixels)) for fill in FILLS.values()]

    return np.array(list(session.map("filling", one, maps, 36 * len(maps))))
