"""What `check` is asked to check, and the truth that it goes by."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cnnviz_cli.images.find import Found
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.workflows.audit.truth import Truth, read_truth
from cnnviz_cli.workflows.audit.viewer import kind_of, refuse_segmenters
from cnnviz_cli.workflows.session import Session


@dataclass(frozen=True)
class Request:
    expect: Sequence[str] = ()
    expect_folders: bool = False
    min_probability: float | None = None
    layer: str | None = None
    masks: Path | None = None
    baseline: Path | None = None
    min_focus: float = 0.5
    probability_tolerance: float = 0.1
    heatmap_tolerance: float = 0.2
    truth: Path | None = None
    min_accuracy: float | None = None
    no_shortcuts: bool = False
    shard: tuple[int, int] | None = None

    @property
    def expects_class(self) -> bool:
        return (
            bool(self.expect or self.expect_folders or self.truth) or self.min_accuracy is not None
        )

    @property
    def on_whole_set(self) -> bool:
        return self.no_shortcuts or self.min_accuracy is not None


def truth_for(session: Session, images: Sequence[Found], request: Request) -> tuple[Session, Truth]:
    """As `audit` reads it, for the options that the two share."""
    named = {
        "--expect": request.expect,
        "--expect-folders": request.expect_folders,
        "--truth": request.truth,
    }
    if len(given := [option for option, value in named.items() if value]) > 1:
        raise CnnvizError(f"{given[0]} and {given[1]} both name the class. Give one of them.")
    if request.on_whole_set and request.shard:
        raise CnnvizError(
            "--min-accuracy and --no-shortcuts need all of the pictures at once. Leave out --shard."
        )
    if request.truth or request.on_whole_set:
        refuse_segmenters(session, "Checking against the truth or for shortcuts")
    if request.expect or not (request.truth or request.on_whole_set):
        return session, Truth()
    session, truth = read_truth(session, images, request.truth)
    for notice in truth.notices:
        session.say_once(notice)
    if not truth.source and request.expects_class and kind_of(session) != "regression":
        raise CnnvizError(
            "No folder names a class of the model. Give class folders and --labels, or --truth."
        )
    return session, truth if truth.source else Truth()
