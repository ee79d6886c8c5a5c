"""Reads a detector's data, and runs those of the audit's checks that apply to it."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from cnnviz_cli.audit import box_robustness
from cnnviz_cli.audit.context import Context, Finding
from cnnviz_cli.audit.inputs import Inputs
from cnnviz_cli.audit.table import CHECKS, CheckRow
from cnnviz_cli.datasets.boxes import read_objects
from cnnviz_cli.datasets.dataset import Dataset
from cnnviz_cli.datasets.objects import Objects
from cnnviz_cli.images.find import Found
from cnnviz_cli.options.review import ReviewOptions
from cnnviz_cli.running.session import Session
from cnnviz_cli.store.scores import PictureCache
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.tasks.boxes.evaluation import Detected


def read(inputs: Inputs, options: ReviewOptions) -> tuple[Session, Dataset, dict[Found, Objects]]:
    """Reads the truth. The session comes back with any class names that the data gave it."""
    session = inputs.session
    if options.threshold is not None or options.truth_column or options.path_column:
        raise CnnvizError(
            "--threshold, --truth-column and --path-column are for classifiers. "
            "A detector takes --min-score, and COCO's JSON as --truth."
        )
    dataset = read_objects(inputs.images, session.model, options.table)
    objects = dict(dataset.truths)
    if session.model.transform and dataset.source:
        notice = "The labels are taken to fit the pictures as --transform leaves them."
        dataset = replace(dataset, notices=[*dataset.notices, notice])
    if dataset.labels:
        session = session.with_choices(chosen_labels=dataset.labels)
    return session, dataset, objects


def run_checks(
    detected: Detected,
    cache: PictureCache,
    training: Sequence[Found],
    names: Collection[str] | None = None,
) -> dict[CheckRow, Finding]:
    """Runs every check, or those that are named. Most need one answer for a picture, and say so."""
    context = Context(detected.scored, cache, training)

    def run(check: CheckRow) -> Finding:
        if check.name == "robustness":
            return box_robustness.run(detected)
        if check.uses_model:
            return Finding("not_run", "This check is for classifiers.")
        return check.run(context)

    return {check: run(check) for check in CHECKS if names is None or check.name in names}
