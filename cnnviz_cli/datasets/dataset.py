"""A set of pictures with the right answer for each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from cnnviz_cli.datasets.splits import side_of
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.models.labels import Labels

Cause = Literal[
    "unreadable",
    "unknown label",
    "no row",
    "no file",
    "no truth",
    "passed over",
    "not asked for",
    "set aside",
]


class Truth(NamedTuple):
    """The right answer for one picture."""

    classes: tuple[int, ...] = ()
    uncertain: tuple[int, ...] = ()  # labels that count neither as present nor as absent
    values: tuple[float, ...] = ()  # a regression's


@dataclass(frozen=True)
class Problem:
    """A picture, file or row that is left out, and why."""

    cause: Cause
    image: InputFile
    message: str

    @property
    def is_fault(self) -> bool:
        """False if leaving it out is what the user wants, so that no gate need fail for it."""
        return self.cause not in ("not asked for", "set aside")


@dataclass(frozen=True)
class Dataset:
    """Pictures with their truth.

    Attributes:
        images: Every picture that was asked for, usable or not.
        source: Where the truth came from, or None if there is none.
        truths: The right answer for each picture that has one, in the form that its task reads.
        labels: Class names that the data gave to a model without any.
        splits: The split, such as "val", of each picture or problem that has one.
        columns: The table's other columns by heading, with each picture's cell.
        also_trained: Held-out pictures that are listed for training as well.
        headings: Those of the truth's columns, where its cells mean nothing without them.
        is_fitted: The pictures came from a data loader, which has resized and cropped them.
    """

    images: Sequence[InputFile]
    source: str | None = None
    truths: Mapping[InputFile, Any] = field(default_factory=dict)
    labels: Labels | None = None
    splits: Mapping[InputFile, str] = field(default_factory=dict)
    columns: Mapping[str, Mapping[InputFile, str]] = field(default_factory=dict)
    problems: Sequence[Problem] = ()
    notices: Sequence[str] = ()
    is_fitted: bool = False
    also_trained: frozenset[InputFile] = frozenset()
    headings: Sequence[str] = ()

    def training(self) -> set[InputFile]:
        """The pictures of the training split, if there are others to judge the model by."""
        training = {image for image, split in self.splits.items() if side_of(split) == "training"}
        has_others = any(image not in training and not image.error for image in self.images)
        return training if has_others else set()
