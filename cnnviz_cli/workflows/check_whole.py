"""The checks on a whole set of pictures, made with the audit's own code."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cnnviz_cli.engine.audit.measures import mistakes
from cnnviz_cli.images.find import Found
from cnnviz_cli.models.targets import Target
from cnnviz_cli.output.audit.findings import search_note, shortcut_text
from cnnviz_cli.output.stored import Record
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.digests import file_digest
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.text import counted
from cnnviz_cli.workflows.audit.scoring import Scored
from cnnviz_cli.workflows.audit.study import study_classes
from cnnviz_cli.workflows.audit.truth import Truth
from cnnviz_cli.workflows.session import Session

MISTAKES_DRAWN, EXAMPLES_DRAWN = 24, 3


@dataclass(frozen=True)
class Verdict:
    record: Record
    to_draw: Sequence[tuple[Found, Target, str]]  # each with the failure that it shows


def gathered(session: Session, logits: Mapping[Found, Floats], truth: Truth) -> Scored:
    if not logits:
        raise CnnvizError("No picture could be checked.")
    digests = [file_digest(image.path) for image in logits]
    return Scored(session, list(logits), digests, np.stack(list(logits.values())), truth)


def accuracy_verdict(scored: Scored, least: float, left_out: int) -> Verdict:
    """What was left out counts as wrong, so that it cannot carry a model over the line."""
    assert scored.truth is not None
    wrong, count = mistakes(scored.answers, scored.truth), len(scored.images) + left_out
    right, names = len(scored.images) - len(wrong), scored.session.model.labels.names
    summary = f"Accuracy is {right / count:.1%} ({right:,} of {count:,})"
    summary += f", with {left_out:,} that could not be used counted as wrong" * bool(left_out)
    if not scored.answers.several and (absent := np.flatnonzero(~scored.truth.any(0)).tolist()):
        others = f" and {counted(len(absent) - 1, 'other')}" * (len(absent) > 1)
        summary += f", with no picture of {names[absent[0]]}{others}"
    failures = [f"{summary}, below --min-accuracy {least:g}."] * (right / count < least)
    to_draw = []
    for one in wrong[: MISTAKES_DRAWN * len(failures)]:
        index = next(index for index in (one.predicted, one.truth) if index is not None)
        cause = f"Called {names[index]}." if index == one.predicted else f"Missed {names[index]}."
        rival = one.truth if index == one.predicted and not scored.answers.several else None
        to_draw.append((scored.images[one.picture], Target(index, rival), cause))
    record = {"accuracy": right / count, "images": count, "summary": f"{summary}."}
    return Verdict(_record("accuracy", failures, record), to_draw)


def shortcuts_verdict(scored: Scored) -> Verdict:
    studies = study_classes(scored)
    searched, present = sum(one.searched for one in studies), int(scored.groups.any(0).sum())
    found = [record for study in studies for record, _ in study.shortcuts]
    summary = search_note(searched, present, bool(found))
    if not searched:  # a check that checks nothing must not pass
        raise CnnvizError(summary)
    failures = list(map(shortcut_text, found))
    to_draw = [
        (example["image"], Target(one["class"]), f"A shortcut to {one['label']} {one['where']}.")
        for one in found
        for example in one["examples"][:EXAMPLES_DRAWN]
    ]
    for example in (example for one in found for example in one["examples"]):
        example["image"] = example["image"].given
    return Verdict(
        _record("shortcuts", failures, {"shortcuts": found, "summary": summary}), to_draw
    )


def _record(check: str, failures: list[str], fields: Record) -> Record:
    return {
        "check": check,
        "passed": not failures,
        "failures": failures,
        "predictions": [],
        **fields,
    }
