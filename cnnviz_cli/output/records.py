"""The fields that each command adds to a record. docs/records.md explains them."""

from typing import NotRequired, TypedDict

from cnnviz_cli.models.predictions import ClassRecord as ClassRecord


class Point(TypedDict):
    x: int
    y: int


class Faithfulness(TypedDict):
    insertion: float | None
    deletion: float | None
    centre_insertion: float
    centre_deletion: float


class Qualified(TypedDict):
    """A record with notices, which say why its result may need care."""

    notices: list[str]


class PredictRecord(Qualified):
    predictions: list[ClassRecord]


_OfClass = TypedDict("_OfClass", {"class": ClassRecord})


class GradcamRecord(_OfClass, PredictRecord):
    layer: str | None
    method: str
    empty: bool
    heatmap: list[list[float]]
    transform: list[list[float]]
    size: list[int]
    peak: Point | None
    region: NotRequired[list[int]]
    strength: float
    further_predictions: NotRequired[list[ClassRecord]]
    versus: NotRequired[ClassRecord]
    detection: NotRequired[ClassRecord | None]
    box_number: NotRequired[int]
    reason: NotRequired[str]
    faithfulness: NotRequired[Faithfulness]


class ActivationsRecord(Qualified):
    layer: str
    shape: list[int]
    channels: list[int]
    dead_channels: list[int]


class ExampleRecord(TypedDict):
    image: str
    box: list[int]
    activation: float


class TileRecord(TypedDict):
    index: int
    activation: float
    dead: bool
    box: list[int]
    label: NotRequired[str]
    examples: NotRequired[list[ExampleRecord]]


class FiltersRecord(Qualified):
    layer: str
    method: str
    size: list[int]
    filters: list[TileRecord]


class CheckRecord(PredictRecord):
    passed: bool
    failures: list[str]
