"""What is known of a detector: how its outputs hold candidates, and how boxes are picked from them.

Whatever the layout, a detector's raw output is a table with a row for each candidate. A row has the
box's left, top, right and bottom in fractions of the input, then the class that the candidate
stands for, and then each class's log-odds.
"""

from dataclasses import dataclass
from typing import Any, Literal

from cnnviz_cli.support.arrays import Size

# How the model's own outputs are laid out:
#   scores      a box and each class's probability, in one output or two
#   objectness  one output: a box, the chance of an object, and each class's chance given that
#   undecided   one of those two, and only the user can say which
#   queries     as `scores`, but a row keeps to no place, and nothing needs suppressing
#   list        one output that is suppressed already: corners, score and class
#   lists       the same as several outputs: corners; classes; scores; perhaps their count
#   offsets     LiteRT's SSD before its last operation: offsets from anchors; probabilities
#   table       the raw output itself
Layout = Literal[
    "scores", "objectness", "undecided", "queries", "list", "lists", "offsets", "table"
]
Axes = Literal["xy", "yx"]  # the order of a point's two numbers

OWN_CLASS, FIRST_SCORE = 4, 5  # columns of the raw output
ANY_CLASS = -1  # the candidate stands for every class that scores high enough
NO_SCORE = -40.0  # log-odds, for a class that a candidate says nothing about
MOST_LISTED_CLASSES = 1000  # a list of boxes does not say how many classes there are
USUAL_IOU = 0.45
BACKGROUND_NAMES = ("???", "background", "__background__")


@dataclass(frozen=True)
class Detector:
    """Describes a detector's outputs, and the post-processing that its own library applies."""

    layout: Layout
    outputs: tuple[str, ...]
    iou: float | None = USUAL_IOU  # the overlap that suppresses a box; None if nothing does
    across_classes: bool = False  # a box suppresses those of other classes too
    most: int = 300  # boxes in a picture
    clips: bool = False  # boxes are cut at the picture's edge
    # Class 0 is the background, or the model has a background that its numbering leaves out.
    background: Literal["none", "first", "left out"] = "none"
    best_class_only: bool = True
    is_softmax: bool = False  # the background is among its classes' probabilities
    least_score: float = 0  # it gives no weaker box, whatever is asked for
    extra: int = 0  # numbers after the classes, such as keypoints, which are not read
    axes: Axes | None = "xy"  # None if only the user can say
    strides: tuple[int, ...] = ()  # of the grids, if a box is an offset from its cell
    corners: bool = False  # or else a box is its centre, width and height
    unit: Size = Size(1, 1)  # noqa: RUF009 - the input's width and height, in the boxes' numbers
    anchors: tuple[float, ...] = ()  # each one's centre y and x, height and width
    offset_scales: tuple[float, ...] = ()

    @property
    def is_list(self) -> bool:
        """Whether the model picks its own boxes, and gives each only one class's score."""
        return self.layout in ("list", "lists")

    @property
    def scaling_hint(self) -> str | None:
        if self.strides:
            return "YOLOX has this layout. It takes raw, with --loader opencv."
        is_usual = self.clips and not self.is_softmax
        return "Most detectors with this layout take unit." if is_usual else None

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Detector":
        fields: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in data.items()
        }
        fields["unit"] = Size(*data["unit"])
        return cls(**fields)

    def fitted_names(self, names: tuple[str, ...], count: int) -> tuple[str, ...]:
        """Adapts a list of labels to the model's numbering, with or without the background."""
        starts_with_background = bool(names) and names[0].lower() in BACKGROUND_NAMES
        if self.background == "first" and len(names) == count - 1 and not starts_with_background:
            return ("background", *names)
        if self.background == "left out" and starts_with_background and len(names) != count:
            names = names[1:]
        if self.is_list and names:
            return (*names, *(f"class {index}" for index in range(len(names), count)))
        return names
