"""What is known of a detector: how its outputs hold candidates, and how boxes are picked from them.

Whatever the layout, a detector's raw output is a table with a row for each candidate. A row has the
box's left, top, right and bottom in fractions of the input, then the class that the candidate
stands for, and then each class's log-odds.
"""

from dataclasses import dataclass
from typing import Any, Literal

from cnnviz_cli.support.arrays import Size

# How the model's own outputs are laid out:
#   scores      one output: a box, and each class's probability
#   objectness  one output: a box, the chance of an object, and each class's chance given that
#   undecided   one of those two, and only the user can say which
#   list        one output that is suppressed already: corners, score and class
#   lists       the same as three outputs: top, left, bottom and right; classes; scores
#   offsets     LiteRT's SSD before its last operation: offsets from anchors; probabilities
#   table       the raw output itself
Layout = Literal["scores", "objectness", "undecided", "list", "lists", "offsets", "table"]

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
    fields_first: bool = False  # the candidates lie along the output's last axis
    corners: bool = False  # or else a box is its centre, width and height
    unit: Size = Size(1, 1)  # noqa: RUF009 - the input's width and height, in the boxes' numbers
    anchors: tuple[float, ...] = ()  # each one's centre y and x, height and width
    offset_scales: tuple[float, ...] = ()

    @property
    def is_list(self) -> bool:
        """Whether the model picks its own boxes, and gives each only one class's score."""
        return self.layout in ("list", "lists")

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
