"""`split` and `augment` from Python. Neither loads a model."""

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from cnnviz_cli.api.calls import takes
from cnnviz_cli.api.lens import LOG, File, Notify, Progress, with_settings
from cnnviz_cli.options.review import AugmentOptions, SplitOptions
from cnnviz_cli.options.settings import read_settings
from cnnviz_cli.running.session import NoModel
from cnnviz_cli.store.records import Record
from cnnviz_cli.support.errors import CnnvizError

if TYPE_CHECKING:
    from cnnviz_cli.audit.augmentation import Augmenter

Data = File | Sequence[File]


@takes(SplitOptions)
def split(
    data: Data,
    out: File | None = None,
    *,
    notify: Notify = LOG.info,
    progress: Progress | None = None,
    **options: Any,
) -> Record:
    """Writes a split with no copy and no group on two sides, and gives its record.

    Args:
        data: Folders or files. Any splits that they have are pooled.
        out: The folder for `split.csv`, and for the copies.

    Example:
        cnnviz.split("data/", "splits/", group="patient", copy=True)
    """
    from cnnviz_cli.commands.split import split

    if out is None:
        raise CnnvizError("split needs --out, the folder for the table.")
    chosen = with_settings(SplitOptions, {"out": out, **options}, read_settings(None), notify)
    return _last(split(NoModel.of(chosen.range, notify, progress), _paths(data), chosen))


@takes(AugmentOptions)
def augment(
    train: Data,
    audit: Any = None,
    out: File | None = None,
    *,
    notify: Notify = LOG.info,
    progress: Progress | None = None,
    **options: Any,
) -> Record:
    """Writes counter-examples for the shortcuts that an audit proved, and gives its record.

    Args:
        train: The training pictures.
        audit: An audit's result, its record, or its .json file.
        out: The folder for the new class folders.
    """
    from cnnviz_cli.commands.augment import augment

    if out is None:
        raise CnnvizError("augment needs --out, the folder for the new pictures.")
    given = {"audit": audit, "out": out, **options}
    chosen = with_settings(AugmentOptions, given, read_settings(None), notify)
    return _last(augment(NoModel.of(chosen.range, notify, progress), _paths(train), chosen))


@takes(AugmentOptions)
def augmenter(train: Data, audit: Any = None, **options: Any) -> "Augmenter":
    """Gives a function that makes the edits of `augment` at random, for a training pipeline.

    It takes a PIL image or a uint8 array, and returns one of the same kind and size.

    Args:
        train: The training pictures, which give the backgrounds and marks.
        audit: An audit's result, its record, or its .json file.

    Example:
        steps = Compose([cnnviz.augmenter("train/", "audit.json"), ToTensor()])
    """
    from cnnviz_cli.commands.augment import prepare

    chosen = with_settings(
        AugmentOptions, {"audit": audit, **options}, read_settings(None), LOG.info
    )
    return prepare(NoModel.of(chosen.range, LOG.info), _paths(train), chosen)[0]


def _paths(data: Data) -> list[str]:
    return (
        [os.fspath(data)] if isinstance(data, str | os.PathLike) else [os.fspath(x) for x in data]
    )


def _last(records: Iterator[Record]) -> Record:
    """The command's own record, with the messages of the pictures that it could not use."""
    *unusable, record = records
    return {**record, "errors": [one["error"] for one in unusable]}
