"""Names for the array and size types that every package passes around."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Bytes = NDArray[np.uint8]
Mask = NDArray[np.bool_]


class Size(NamedTuple):
    """Width first, as Pillow has it; arrays are height first."""

    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}×{self.height}"
