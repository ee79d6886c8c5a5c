"""The options of audit and check."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cnnviz_cli.options import values
from cnnviz_cli.options.common import DEFAULT_OUT, OUTPUT, Out, Shard, SkipExisting
from cnnviz_cli.options.declaration import Option, Options
from cnnviz_cli.support.choices import Preprocess
from cnnviz_cli.support.errors import CnnvizError

SHARE = (0, 1)
DATA, AGAINST, SET, EACH = "Data", "Another model", "The whole set", "Each picture"


def _path_or_list(value: Any) -> Path | tuple[Any, ...]:
    return Path(value) if isinstance(value, str | os.PathLike) else tuple(values.as_list(value))


def _path_or_data(value: Any) -> Any:
    return Path(value) if isinstance(value, str | os.PathLike) else value


def _columns(value: Any) -> tuple[str, ...]:
    return tuple(map(str, values.as_list(value)))


def _checks(value: Any) -> tuple[str, ...]:
    names = tuple(values.joined(value).replace(",", " ").split())
    if not names:
        raise CnnvizError("--only and --skip take names of checks, such as leaks,groups.")
    return names


def _shares(value: Any) -> tuple[float, ...]:
    text = values.joined(value)
    with suppress(ValueError):
        shares = tuple(map(float, re.split(r"[,/:\s]+", text.replace("%", "").strip())))
        is_whole = any(abs(sum(shares) - whole) < 0.011 * whole for whole in (1, 100))
        if len(shares) in (2, 3) and is_whole and min(shares) >= 0 and shares[0] > 0:
            return (*shares, 0)[:3]
    raise CnnvizError(
        f"--shares '{text}' is not TRAIN,VAL,TEST with a sum of 100, such as 70,15,15."
    )


Group = Annotated[
    str | None,
    Option("What names a picture's patient or recording.", "COLUMN|folder|PATTERN", DATA),
]
Seed = Annotated[int, Option("Another number gives another result.", between=(0, 2**32))]
Range = Annotated[
    tuple[float, float] | None,
    Option("Black and white, for 16-bit pictures.", "LOW,HIGH", DATA, convert=values.value_range),
]
ClassNames = Annotated[
    Path | tuple[str, ...] | None,
    Option(
        "The class folders, if unclear.", "FILE|A,B", DATA, convert=values.labels, own_meaning=True
    ),
]
NewFolder = Annotated[
    Path, Option("An empty folder.", "DIR", OUTPUT, short="-o", required=True, own_meaning=True)
]


@dataclass(frozen=True, kw_only=True)
class DataOptions(Options):
    """Where the truth is. In Python, `truth` may be a list."""

    truth: Annotated[
        Path | tuple[Any, ...] | None,
        Option("A table of labels, box labels, or masks.", "FILE|DIR", DATA, convert=_path_or_list),
    ] = None
    truth_column: Annotated[
        Sequence[str], Option("Its column of labels, if unclear.", "NAME", DATA, convert=_columns)
    ] = ()
    path_column: Annotated[
        str | None, Option("Its column of paths, if unclear.", "NAME", DATA, convert=str)
    ] = None

    @property
    def table(self) -> Path | None:
        return self.truth if isinstance(self.truth, Path) else None


@dataclass(frozen=True, kw_only=True)
class SplitOptions(DataOptions):
    group: Group = None
    labels: ClassNames = None
    range: Range = None
    shares: Annotated[
        tuple[float, ...] | None,
        Option("Of train, val and test; else 70,15,15.", "A,B,C", convert=_shares),
    ] = None
    seed: Seed = 0
    stacks: Annotated[bool, Option("Each folder of slices or frames is one sample.")] = False
    copy: Annotated[bool, Option("Also copy the pictures to folders to train on.")] = False
    out: NewFolder = DEFAULT_OUT


@dataclass(frozen=True, kw_only=True)
class AugmentOptions(DataOptions):
    audit: Annotated[
        Any, Option("The record of an audit.", "RECORD.json", convert=_path_or_data, required=True)
    ] = None
    labels: ClassNames = None
    range: Range = None
    seed: Seed = 0
    out: NewFolder = DEFAULT_OUT


@dataclass(frozen=True, kw_only=True)
class ReviewOptions(DataOptions):
    """What audit and check share. In Python, `train` may be a data set."""

    group: Group = None
    train: Annotated[
        Path | None,
        Option("The training pictures, to find leaks.", "DIR", DATA, convert=_path_or_data),
    ] = None
    threshold: Annotated[
        float | None,
        Option("Probability that counts as a yes; else 0.5.", "P", DATA, between=SHARE),
    ] = None
    against: Annotated[
        Any,
        Option(
            "A model to compare with.", "MODEL", AGAINST, convert=values.model, may_be_path=True
        ),
    ] = None
    against_config: Annotated[
        Path | None, Option("Its own settings, as in cnnviz.toml.", "FILE", AGAINST, runs_code=True)
    ] = None
    against_preprocess: Annotated[
        Preprocess | None, Option("Its pixel scaling, if that differs.", panel=AGAINST)
    ] = None
    against_code: Annotated[
        Sequence[str],
        Option("Its own layers; it is run.", "FILE.py", AGAINST, may_be_path=True, runs_code=True),
    ] = ()


@dataclass(frozen=True, kw_only=True)
class AuditOptions(ReviewOptions):
    only: Annotated[
        tuple[str, ...] | None, Option("Run just these checks.", "CHECK,...", convert=_checks)
    ] = None
    skip: Annotated[
        tuple[str, ...] | None, Option("Run all but these.", "CHECK,...", convert=_checks)
    ] = None
    mistakes: Annotated[
        int, Option("How many of the surest mistakes to list.", between=(0, 10**6))
    ] = 24
    sample: Annotated[int, Option("Most pictures to search for marks.", between=(16, 10**6))] = 960
    shard: Shard = None
    skip_existing: SkipExisting = False
    out: Out = DEFAULT_OUT


@dataclass(frozen=True, kw_only=True)
class CheckOptions(ReviewOptions):
    max_drop: Annotated[
        float | None,
        Option("Fail if the main figure worsens by more.", panel=AGAINST, between=(0, 1e18)),
    ] = None
    min_accuracy: Annotated[
        float | None, Option("Fail below this, not for each mistake.", panel=SET, between=SHARE)
    ] = None
    min_recall: Annotated[
        float | None, Option("Fail if any class is below this.", panel=SET, between=SHARE)
    ] = None
    min_map: Annotated[
        float | None,
        Option("Fail if a detector's COCO AP is below this.", panel=SET, between=SHARE),
    ] = None
    min_iou: Annotated[
        float | None,
        Option("Fail if a segmenter's mean IoU is below this.", panel=SET, between=SHARE),
    ] = None
    no_shortcuts: Annotated[
        bool, Option("Fail if a mark or background decides a class.", panel=SET)
    ] = False
    no_leaks: Annotated[bool, Option("Fail on copies or groups on both sides.", panel=SET)] = False
    allow_absent_classes: Annotated[
        bool, Option("Pass though a class has no picture.", panel=SET)
    ] = False
    expect: Annotated[
        Sequence[str], Option("The class of every image.", "C", EACH, convert=values.class_names)
    ] = ()
    expect_folders: Annotated[bool, Option("Each image's folder names its class.", panel=EACH)] = (
        False
    )
    min_probability: Annotated[
        float | None, Option("For that class, or the top one.", "P", EACH, between=SHARE)
    ] = None
    layer: Annotated[str | None, Option("Else as in gradcam.", "L", EACH)] = None
    masks: Annotated[
        Path | None, Option("A mask per image, or one for all; 0 off the object.", "DIR|FILE", EACH)
    ] = None
    min_focus: Annotated[
        float | None, Option("Share of the heat on the mask; else 0.5.", panel=EACH, between=SHARE)
    ] = None
    baseline: Annotated[Path | None, Option("An earlier gradcam output folder.", "DIR", EACH)] = (
        None
    )
    probability_tolerance: Annotated[
        float | None, Option("How far a probability may move; else 0.1.", panel=EACH, between=SHARE)
    ] = None
    heatmap_tolerance: Annotated[
        float | None,
        Option("Share of the heat that may move; else 0.2.", panel=EACH, between=SHARE),
    ] = None
    junit: Annotated[Path | None, Option("Write JUnit XML.", "FILE", OUTPUT, writes=True)] = None
    summary: Annotated[
        Path | None, Option("Append a Markdown summary.", "FILE", OUTPUT, writes=True)
    ] = None
    shard: Shard = None
    out: Out = DEFAULT_OUT

    @property
    def limits(self) -> dict[str, float]:
        """The floors that were given for the measures of the whole set, by their options' names."""
        names = ("min_accuracy", "min_recall", "min_map", "min_iou")
        return {name: least for name in names if (least := getattr(self, name)) is not None}

    @property
    def counts_mistakes(self) -> bool:
        """Whether the set as a whole answers for a wrong class, and not each picture."""
        return bool(self.limits or self.against is not None or self.against_config)

    @property
    def expects_class(self) -> bool:
        return bool(self.expect or self.expect_folders or self.truth or self.counts_mistakes)

    @property
    def on_whole_set(self) -> bool:
        return self.no_shortcuts or self.no_leaks or self.counts_mistakes
