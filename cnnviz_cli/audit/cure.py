"""Runs the experiments on the other model too, and compares fairly where it has a shortcut.

A held-out set shares the training set's bias, so a model that cheats does better on it than its
cure does. The two are then compared on copies of the pictures in which the cue is random.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
from PIL import Image

from cnnviz_cli.audit import table
from cnnviz_cli.audit.augmentation import Augmenter, Marks
from cnnviz_cli.audit.comparison import Comparison, in_order
from cnnviz_cli.audit.context import Context, Finding
from cnnviz_cli.audit.marks.regions import as_bytes
from cnnviz_cli.datasets.dataset import Truth
from cnnviz_cli.models.labels import Labels
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.errors import CnnvizError, ImageError
from cnnviz_cli.tasks.classes.evaluation import ClassEvaluation

SAMPLE, LEAST_PICTURES = 1000, 40
FIELDS = {"marks": "shortcuts", "background": "background", "properties": "properties"}


def with_experiments(
    comparison: Comparison,
    context: Context,
    findings: Mapping[table.CheckRow, Finding],
    names: Collection[str],
) -> Comparison:
    """Returns the comparison with the other model's findings, and a fair trial if it needs one.

    Args:
        comparison: On the plain pictures.
        context: The first model's.
        findings: The first model's.
        names: The checks that were chosen. Those that try a model are run on the other one.
    """
    ours, theirs = comparison.ours, comparison.theirs
    tried = [
        x.name
        for x in table.CHECKS
        if x.name in names and (x.gate == "shortcuts" or x.name == "robustness")
    ]
    if not (tried and ours.has_truth) or theirs.unanswered:
        return comparison
    if not isinstance(ours, ClassEvaluation) or not isinstance(theirs, ClassEvaluation):
        tried = [name for name in tried if name not in FIELDS]
    else:
        theirs = _in_its_own_order(theirs)
    other = Context(theirs, replace(context.cache, session=theirs.session), sample=context.sample)
    known = {table.INPUT: comparison.input_finding} if comparison.input_finding else {}
    found = table.run_checks(other, [table.INPUT.name, *tried], known)
    before = {
        check.name: finding
        for check, finding in found.items()
        if finding.summary != table.NOT_CHOSEN
    }
    comparison = replace(comparison, before=before)
    after = {check.name: finding.status for check, finding in findings.items()}
    cured = [
        name
        for name in FIELDS
        if name in before
        and before[name].status == "problem"
        and after[name] in ("clear", "caution")
    ]
    if not cured or not isinstance(ours, ClassEvaluation) or before["input"].status == "problem":
        return comparison
    record = {FIELDS[name]: before[name].fields[FIELDS[name]] for name in cured}
    labels = {
        ours.images[row]: tuple(ours.names[i] for i in np.flatnonzero(ours.truth[row]))
        for row in ours.shuffled
    }
    try:
        augmenter = Augmenter(record, labels, ours.session)
    except CnnvizError:  # the cue cannot be moved, so the plain pictures decide
        return comparison
    return _fair_trial(comparison, augmenter, cured)


def _fair_trial(comparison: Comparison, augmenter: Augmenter, cured: list[str]) -> Comparison:
    sides = comparison.ours, comparison.theirs
    marks = [edit for edit in augmenter.edits if isinstance(edit, Marks)]

    def work(row: int) -> list[Floats] | None:
        own, random = augmenter.read(sides[0].images[row], None), np.random.default_rng(row)
        if (pixels := augmenter.neutral(own, random)) is None:
            return None
        # `augment` teaches a mark only in its own place, so it is tried elsewhere too.
        if marks and random.random() < 0.25:
            pixels = as_bytes(marks[0].elsewhere(replace(own, pixels=pixels), random))
        picture = Image.fromarray(pixels)
        try:
            return [side.run([side.session.fitted(picture)])[0] for side in sides]
        except ImageError:
            return None

    rows = sides[0].shuffled[:SAMPLE]
    results = sides[0].session.map("removing the shortcut", work, rows, 2 * len(rows))
    outputs = {row: pair for row, pair in zip(rows, results, strict=True) if pair}
    if len(outputs) < max(LEAST_PICTURES, len(rows) / 2):
        return comparison
    ours, theirs = (
        replace(
            side.subset(list(outputs)), outputs=np.array([pair[at] for pair in outputs.values()])
        )
        for at, side in enumerate(sides)
    )
    return replace(comparison, cured=cured, fair=Comparison(ours, theirs, comparison.name, ""))


def _in_its_own_order(theirs: ClassEvaluation) -> ClassEvaluation:
    """The experiments take gradients by a class's index, so they need the model's own numbering."""
    order = [index or 0 for index in theirs.order or range(len(theirs.names))]
    back = np.argsort(order)

    def renumbered(truth: Truth) -> Truth:
        return Truth(*(tuple(sorted(order[i] for i in some)) for some in truth[:2]))

    truths = {image: renumbered(theirs.dataset.truths[image]) for image in theirs.images}
    labels = Labels(tuple(theirs.names[index] for index in back))
    return replace(
        theirs,
        session=theirs.session.with_choices(chosen_labels=labels),
        dataset=replace(theirs.dataset, truths=truths),
        outputs=theirs.outputs[:, back],
        order=None,
        threshold=in_order(theirs.threshold, order, theirs.session),
    )
