"""The audit's record, as docs/audit.md gives it. Each check adds its own fields."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NotRequired, TypedDict

from cnnviz_cli.images.find import Found
from cnnviz_cli.store.records import ClassRecord
from cnnviz_cli.tasks.classes.measures import (
    AtThreshold,
    Calibration,
    ClassMeasures,
    Confusion,
    RegressionErrors,
)

Kind = Literal["classes", "multilabel", "regression"]
Status = Literal["problem", "caution", "not_run", "clear"]  # the worst first


class CheckSummary(TypedDict):
    name: str
    status: Status
    summary: str
    advice: str


class ClassRow(ClassMeasures):
    index: int
    label: str


class ValueRow(RegressionErrors):
    index: int
    label: str
    least: float
    greatest: float


class SplitRow(TypedDict):
    name: str
    images: int
    accuracy: float | None
    held_out: bool


class MistakeRow(TypedDict):
    image: Found
    truth: ClassRecord | None
    predicted: ClassRecord | None
    expected: NotRequired[list[float]]


class ProblemRow(TypedDict):
    cause: str
    image: Found
    message: str


class ClassChange(TypedDict):
    index: int
    label: str
    fixed: int
    broken: int
    p_value: float


class Comparison(TypedDict):
    model: str
    accuracy: float | None
    fixed: int | None
    broken: int | None
    unanswered: int
    disagreements: NotRequired[int]
    p_value: NotRequired[float]
    worse_classes: NotRequired[list[ClassChange]]
    mean_absolute_error: NotRequired[float]
    closer: NotRequired[int]
    further: NotRequired[int]


class AgainstTruth(TypedDict, total=False):
    """The fields of a classifier that has a truth."""

    interval: list[float]
    accuracy_at_worst: float
    commonest_accuracy: float
    measures: dict[str, float | None]
    calibration: Calibration | None
    thresholds: list[AtThreshold]
    mistake_count: int


class Summary(AgainstTruth):
    """All that follows from the logits alone."""

    kind: Kind
    truth: str | None
    images: int
    copies: int
    accuracy: float | None
    threshold: float | None
    classes: list[ClassRow]
    confusions: list[Confusion]
    values: list[ValueRow]
    splits: list[SplitRow]
    mistakes: list[MistakeRow]
    problems: list[ProblemRow]


def with_names(value: Any, name: Callable[[Found], str] = lambda image: image.given) -> Any:
    """Return a copy in which every picture is replaced by its name."""
    if isinstance(value, Mapping):
        return {key: with_names(inner, name) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [with_names(inner, name) for inner in value]
    return name(value) if isinstance(value, Found) else value
