"""The geometry of a convolution or a pooling."""

from collections.abc import Sequence

import numpy as np

from cnnviz_cli.support.arrays import Floats


class Window:
    """The sliding window of a two-dimensional convolution or pooling.

    Each attribute but `channel_axis` has one value for the rows and one for the columns.

    Args:
        shapes: The input's shape and the output's, with the batch axis.
        channel_axis: The axis of those shapes that holds the channels.
        kernel: The window's size, in cells.
        strides: Its steps.
        dilations: The spacing of its cells.
        before: The padding above and on the left. By default, the smaller half of the padding that
            the shapes imply.
        transposed: Whether it is a transposed convolution.
    """

    def __init__(
        self,
        shapes: tuple[Sequence[int], Sequence[int]],
        channel_axis: int,
        kernel: Sequence[int],
        strides: Sequence[int],
        dilations: Sequence[int] = (1, 1),
        before: Sequence[int] | None = None,
        transposed: bool = False,
    ) -> None:
        self.channel_axis, self._transposed = channel_axis, transposed
        self.axes = [axis for axis in (1, 2, 3) if axis != channel_axis]
        self.input, self.output = ([shape[axis] for axis in self.axes] for shape in shapes)
        self.kernel, self.strides = list(kernel), list(strides)
        self.span = [(side - 1) * gap + 1 for side, gap in zip(kernel, dilations, strict=True)]
        fine, coarse = (self.output, self.input) if transposed else (self.input, self.output)
        self.padding = [
            max((coarse[i] - 1) * strides[i] + self.span[i] - fine[i], 0) for i in (0, 1)
        ]
        self.before = list(before or (cells // 2 for cells in self.padding))

    def centres(self) -> list[Floats]:
        """Returns, for each output row and column, the fractional input index at its middle."""
        centres = []
        for i in (0, 1):
            cells, first = np.arange(self.output[i]), (self.span[i] - 1) / 2 - self.before[i]
            step = self.strides[i]
            centres.append((cells - first) / step if self._transposed else first + cells * step)
        return centres
