"""Checks a network's input: its size, and that it is a picture and not a signal."""

from cnnviz_cli.models.questions import size_is_missing
from cnnviz_cli.models.source import Source
from cnnviz_cli.runtime.survey.graph import Graph
from cnnviz_cli.runtime.survey.stem import first_inputs
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.parsing import LARGEST_SIDE

# Without a channel axis, anything smaller is a table or a series. scikit-learn's digits are 8×8.
SMALLEST_SIDE = 8
SIGNAL = "so it is a model of a one-dimensional signal, not of pictures."


def input_size(width: int | None, height: int | None, source: Source) -> Size:
    """Returns the size that the model declares, with `--input-size` for any side it leaves free."""
    asked = source.input_size
    if asked is None:
        if width is None or height is None:
            raise size_is_missing(source.name)
        if min(width, height) < 2:
            raise CnnvizError(f"{source.name} takes a {width}×{height} input, {SIGNAL}")
        if width * height > LARGEST_SIDE**2:
            raise CnnvizError(
                f"{source.name} takes {width}×{height} pictures, which is past the limit of "
                f"{LARGEST_SIDE}×{LARGEST_SIDE} pixels. Export it at its training size."
            )
        return Size(width, height)
    if width not in (None, asked.width) or height not in (None, asked.height):
        raise CnnvizError(
            f"{source.name} takes {width or 'any'}×{height or 'any'} pictures (width×height), "
            f"not {asked}. Leave out --input-size."
        )
    return asked


def refuse_signals(graph: Graph, name: str) -> None:
    """Refuses rows of samples, such as an ECG's leads, which would pass for a grey picture.

    Their first convolution slides along one axis only. A square may be a picture read by rows.
    """
    _, height, width, channels = graph.shape(graph.input)
    if channels != 1 or height == width:
        return
    for node in first_inputs(graph, "convolution"):
        reader = next(
            n for n in graph.nodes.values() if n.kind == "convolution" and node in n.sources
        )
        window = graph.window(reader.name)
        if window is None or min(window.input) == 1:
            raise CnnvizError(
                f"{name} convolves its {height}×{width} input along one axis, {SIGNAL}"
            )
