"""The geometry of a TensorFlow convolution or pooling."""

from collections.abc import Sequence
from typing import Any

from cnnviz_cli.runtime.survey import windows


class KerasWindow(windows.Window):
    def __init__(self, op: Any, source: Sequence[int], result: Sequence[int]) -> None:
        """`source` and `result` are the shapes of the operation's input and output."""
        channel_axis = 1 if op.get_attr("data_format") == b"NCHW" else 3

        def spatial(attribute: str, step: int = 1) -> list[int]:
            return [op.get_attr(attribute)[step * a] for a in (1, 2, 3) if a != channel_axis]

        is_pooling = op.type.endswith("Pool")
        super().__init__(
            (source, result),
            channel_axis,
            spatial("ksize") if is_pooling else op.inputs[1].shape[:2],
            spatial("strides"),
            [1, 1] if is_pooling else spatial("dilations"),
            spatial("explicit_paddings", 2) if op.get_attr("padding") == b"EXPLICIT" else None,
            transposed=op.type == "Conv2DBackpropInput",
        )
