"""The geometry of a convolution or a pooling."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cnnviz_cli.support.arrays import Floats


class Window:
    """Each attribute but `channel_axis` has a value for the rows and one for the columns."""

    def __init__(self, op: Any, source: Sequence[int], result: Sequence[int]) -> None:
        """`source` and `result` are the shapes of the operation's input and output."""

        def spatial(attribute: str) -> list[int]:
            return [op.get_attr(attribute)[axis] for axis in self.axes]

        self.channel_axis = 1 if op.get_attr("data_format") == b"NCHW" else 3
        self.axes = [axis for axis in (1, 2, 3) if axis != self.channel_axis]
        self.input, self.output = ([shape[a] for a in self.axes] for shape in (source, result))
        is_pooling, self._transposed = op.type.endswith("Pool"), op.type == "Conv2DBackpropInput"
        self.kernel = spatial("ksize") if is_pooling else list(op.inputs[1].shape[:2])
        self.strides = spatial("strides")
        dilations = [1, 1] if is_pooling else spatial("dilations")
        self.span = [(side - 1) * gap + 1 for side, gap in zip(self.kernel, dilations, strict=True)]
        fine, coarse = (self.output, self.input) if self._transposed else (self.input, self.output)
        reach = [(coarse[i] - 1) * self.strides[i] + self.span[i] for i in (0, 1)]
        self.before = [max(reach[i] - fine[i], 0) // 2 for i in (0, 1)]  # cells of padding
        if op.get_attr("padding") == b"EXPLICIT":
            self.before = [op.get_attr("explicit_paddings")[2 * axis] for axis in self.axes]

    def centres(self) -> list[Floats]:
        """For each output cell, the fractional index of the input that is at its middle."""
        centres = []
        for i in (0, 1):
            cells, first = np.arange(self.output[i]), (self.span[i] - 1) / 2 - self.before[i]
            step = self.strides[i]
            centres.append((cells - first) / step if self._transposed else first + cells * step)
        return centres
