"""Insertion less deletion under fills that `refined` never sees, written apart from `--score`."""

import numpy as np
from PIL import Image

from cnnviz_cli.running.session import Session
from cnnviz_cli.runtime.opening import open_probe

SIDE, TILE = 224, 16


def mosaic(pixels):
    tiles = pixels.reshape(SIDE // TILE, TILE, SIDE // TILE, TILE, 3).mean(axis=(1, 3))
    return tiles.repeat(TILE, 0).repeat(TILE, 1)


FILLS = {"Flat grey": lambda pixels: np.full_like(pixels, 127.5), "Mosaic": mosaic}


def gains(records):
    """Records × fills, for records of ResNet-50 whose last output is the map as an array."""
    session = Session(open_probe("resnet50"))
    probe = session.probe

    def one(record):
        pixels = session.read(record["path"]).pixels
        cells = Image.fromarray(np.load(record["outputs"][-1]))
        heat = np.asarray(cells.resize((SIDE, SIDE), Image.Resampling.BILINEAR))
        ranks = (-heat).ravel().argsort(kind="stable").argsort().reshape(SIDE, SIDE, 1) / heat.size

        def area(start, end):
            logits = probe.logits(np.where(ranks < n / 10, end, start) for n in range(1, 10))
            return probe.model.head.probabilities(logits)[:, record["class"]["index"]].sum() / 10

        # Both curves have the same two ends, which cancel.
        return [area(fill(pixels), pixels) - area(pixels, fill(pixels)) for fill in FILLS.values()]

    return np.array(list(session.map("filling", one, records, 36 * len(records))))
