"""Sums the maps of a network's parallel branches into one."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from cnnviz_cli.explain.question import Question
from cnnviz_cli.images.geometry import Box, Placement, enlarge
from cnnviz_cli.support.arrays import Floats, Size


def summed(method: Callable[[Question], Floats], question: Question) -> tuple[Floats, Placement]:
    """Runs a method at each branch's layer, and returns the sum with its placement.

    Maps on different grids are first enlarged to one grid, as fine as the finest of them.
    """
    branches = [replace(question, branch=n) for n in range(len(question.subject.forward.layers))]
    maps, placements = list(map(method, branches)), [branch.placement for branch in branches]
    if len({(cells.shape, place) for cells, place in zip(maps, placements, strict=True)}) == 1:
        return np.sum(maps, axis=0), placements[0]
    view = Box.union(placement.view for placement in placements)
    sizes = [place.cell_size(cells.shape) for cells, place in zip(maps, placements, strict=True)]
    finest = np.maximum(np.min(sizes, axis=0), 1 / np.array(question.subject.size))
    grid = Size(*(math.ceil(side - 0.01) for side in (view.width, view.height) / finest))
    x, y = grid.width / view.width, grid.height / view.height
    on_grid = Placement((x, 0, -x * view.left, 0, y, -y * view.top))
    total = np.zeros(grid[::-1])
    for cells, placement, size in zip(maps, placements, sizes, strict=True):
        # A coarse cell's evidence is spread over all that it covers.
        largest = np.abs(cells).max() or 1  # keeps float32 in range while enlarging
        total += enlarge(cells / largest, placement.inside(on_grid), grid) * (largest / size.prod())
    return total, Placement.over(view)
