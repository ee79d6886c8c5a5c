"""Convolutions in under half the multiplications (Lavin and Gray, 2016), which XNNPACK lacks.

Five output rows of a 3×3 convolution come from seven 1×3 convolutions instead of fifteen, with
cheap sums of rows before and after. Doing the same to columns copies more than it saves.

The result is the same to float32 rounding, but that rounding differs from row to row, and so
breaks the exact ties that a flat patch of a photo has. It is for drawing, not for explaining.
"""

import math
from typing import Any

import numpy as np
from tensorflow.lite.python.schema_py_generated import Padding

from cnnviz_cli.runtime.graph.lite import LiteGraph
from cnnviz_cli.support.arrays import Floats

# Where the polynomials are evaluated, besides at infinity. More points would round too coarsely.
POINTS = (0, 1, -1, 2, -0.5, 0.5, -2)
TILES = (3, 4, 5)
# What the sums cost for each channel of a cell, in multiplications of a convolution.
INPUT_COST, OUTPUT_COST = 40, 100
# The kernels grow, and with fewer cells to each of them fetching them takes what was saved.
FEWEST_CELLS = 48


def with_fewer_products(flatbuffer: bytes) -> bytes:
    graph = LiteGraph(flatbuffer)
    graph.replace("CONV_2D", _convolution)
    return graph.flatbuffer()


def _convolution(graph: LiteGraph, operation: Any) -> int | None:
    maps, options = operation.inputs[0], operation.builtinOptions
    kernel, bias = map(graph.value, operation.inputs[1:])
    steps = (options.strideH, options.strideW, options.dilationHFactor, options.dilationWFactor)
    if kernel is None or bias is None or max(steps) > 1 or kernel.shape[3] != graph.shape(maps)[3]:
        return None
    batch, rows, columns, channels = shape = graph.shape(operation.outputs[0])
    tile, taps = _best_tile(kernel.shape, rows, columns), kernel.shape[1]
    if tile is None or batch != 1:
        return None
    tiles = math.ceil(rows / tile)
    above = (taps - 1) // 2 if options.padding == Padding.SAME else 0
    maps = graph.pad_rows(maps, above, tiles * tile + taps - 1 - above - graph.shape(maps)[1])
    before, on_kernel, after = _transforms(tile, taps)
    products = []
    for mix, share in zip(before, on_kernel, strict=True):
        flat = np.einsum("h,ohwi->owi", share, kernel)[:, None]
        products.append(graph.convolve(graph.mix_rows(maps, mix, tile), flat, options.padding))
    joined = graph.side_by_side(products)
    outputs = [graph.mix_parts(joined, mix, bias, options.fusedActivationFunction) for mix in after]
    whole = graph.reshape(graph.side_by_side(outputs), (1, tiles * tile, columns, channels))
    return graph.crop(whole, shape)


def _best_tile(kernel: tuple[int, ...], rows: int, columns: int) -> int | None:
    """How many output rows to compute together, if any number pays."""
    outputs, taps, width, inputs = kernel
    products = {
        tile: math.ceil(rows / tile) * (tile + taps - 1)
        for tile in TILES
        if tile + taps - 2 <= len(POINTS) and math.ceil(rows / tile) * columns >= FEWEST_CELLS
    }
    if not products:
        return None
    tile = min(products, key=products.__getitem__)
    saved = (taps - products[tile] / rows) * width * inputs * outputs
    return tile if saved > INPUT_COST * inputs + OUTPUT_COST * outputs else None


def _transforms(tile: int, taps: int) -> tuple[Floats, Floats, Floats]:
    """Toom–Cook's matrices for the input, the kernel and the output: Bᵀ, G and Aᵀ."""
    size = tile + taps - 1

    def evaluation(terms: int) -> Floats:
        return np.vstack([np.vander(POINTS[: size - 1], terms, increasing=True), np.eye(terms)[-1]])

    return np.linalg.inv(evaluation(size)).T, evaluation(taps), evaluation(tile).T
