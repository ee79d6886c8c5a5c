"""What either kind of ascent gives back."""

from dataclasses import dataclass

from cnnviz_cli.support.arrays import Bytes


@dataclass(frozen=True)
class Pattern:
    index: int
    picture: Bytes  # height × width × 1 or 3, RGB
    activation: float
    dead: bool  # nothing that was tried moved the filter, so the picture is only noise
