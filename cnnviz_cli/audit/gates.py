"""The gates on a whole set of pictures, made with the audit's own measures and checks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from cnnviz_cli.audit.comparison import Contest
from cnnviz_cli.audit.context import Context, Finding
from cnnviz_cli.audit.record import with_names
from cnnviz_cli.audit.remarks import class_change_text, comparison_text, is_worse
from cnnviz_cli.audit.table import INPUT, CheckRow, Gate, run_checks
from cnnviz_cli.datasets.dataset import Problem
from cnnviz_cli.images.find import Found
from cnnviz_cli.models.targets import Target
from cnnviz_cli.options.review import CheckOptions
from cnnviz_cli.store.records import Record
from cnnviz_cli.support.text import counted
from cnnviz_cli.tasks.classes.evaluation import Scored
from cnnviz_cli.tasks.classes.measures import Mistake, commonest_answer, mistakes

MISTAKES_DRAWN, EXAMPLES_DRAWN, CLASSES_NAMED = 24, 3, 10
ROUNDING = 1e-9
Drawing = tuple[Found, Target, str]  # with the failure that it shows


@dataclass(frozen=True)
class Verdict:
    """The outcome of one gate. It is one record, and one case in JUnit."""

    check: str
    summary: str
    failures: Sequence[str]
    fields: Record = field(default_factory=dict)
    to_draw: Sequence[Drawing] = ()

    @property
    def record(self) -> Record:
        return {
            "check": self.check,
            "passed": not self.failures,
            "failures": list(self.failures),
            "predictions": [],
            "summary": self.summary,
            **with_names(self.fields),
        }


def verdicts(
    context: Context, contest: Contest | None, left_out: Sequence[Problem], options: CheckOptions
) -> Iterator[Verdict]:
    """Yield a verdict for each gate that the options ask for.

    Args:
        context: The model and the pictures that it was run on.
        contest: The comparison with --against, if any.
        left_out: What could not be used. It counts as wrong, so that it cannot help a model pass.
        options: The limits.
    """
    scored = context.scored
    absent = [] if options.allow_absent_classes or options.expect else _absent_classes(scored)
    if options.min_accuracy is not None:
        yield _accuracy(scored, options.min_accuracy, left_out, absent)
    if options.min_recall is not None:
        yield _recall(scored, options.min_recall, left_out, absent)
    if contest:
        yield _comparison(contest, options.max_drop, absent)
    asked: dict[Gate, bool] = {"shortcuts": options.no_shortcuts, "leaks": options.no_leaks}
    gates = [gate for gate in asked if asked[gate]]
    findings = run_checks(context, gates)
    for gate in gates:
        yield _of_checks(scored, gate, findings, absent)


def _absent_classes(scored: Scored) -> list[str]:
    """A failure, if some class has no picture."""
    absent = [] if scored.kind == "regression" else np.flatnonzero(~scored.groups.any(0)).tolist()
    if not absent:
        return []
    others = f" and {counted(len(absent) - 1, 'other')}" if absent[1:] else ""
    return [
        f"There is no picture of {scored.names[absent[0]]}{others}, so that is untested. "
        "Add some, or pass --allow-absent-classes."
    ]


def _accuracy(
    scored: Scored, least: float, left_out: Sequence[Problem], absent: Sequence[str]
) -> Verdict:
    truth = scored.groups
    right, count = int(scored.right.sum()), len(scored.images) + len(left_out)
    passed_over = [problem.image for problem in left_out if problem.cause == "passed over"]
    summary = f"Accuracy is {right / count:.1%} ({right:,} of {count:,})"
    if left_out:
        summary += f", with {len(left_out):,} that could not be used counted as wrong"
    if passed_over:
        summary += (
            f" ({counted(len(passed_over), 'file')} passed over, as {passed_over[0].relative})"
        )
    failures = [f"{summary}, below --min-accuracy {least:g}."] if right / count < least else []
    answer, hits = commonest_answer(truth, scored.known)
    if right <= hits < len(scored.images):
        names = " and ".join(scored.names[index] for index in np.flatnonzero(answer)) or "no label"
        failures.append(
            f"The model is no better than always answering {names}, which is right for "
            f"{hits:,} of {len(scored.images):,}, against its {right:,}."
        )
    wrong = mistakes(scored.answers, truth, scored.known) if failures else []
    fields = {"accuracy": right / count, "images": count, "passed_over": passed_over}
    return Verdict("accuracy", f"{summary}.", [*failures, *absent], fields, _drawn(scored, wrong))


def _recall(
    scored: Scored, least: float, left_out: Sequence[Problem], absent: Sequence[str]
) -> Verdict:
    truth, truths = scored.groups, scored.dataset.truths
    hits, counts = (truth & scored.answers.predicted).sum(0), truth.sum(0)
    for problem in left_out:
        if problem.image in truths:
            counts[list(truths[problem.image].classes)] += 1
    recalls = {
        index: float(hits[index] / counts[index]) for index in np.flatnonzero(counts).tolist()
    }

    def text(index: int) -> str:
        return (
            f"{recalls[index]:.1%} for {scored.names[index]} ({hits[index]:,} of {counts[index]:,})"
        )

    ranked = sorted(recalls, key=recalls.__getitem__)
    low = [index for index in ranked if recalls[index] < least]
    failures = [f"Recall is {text(i)}, below --min-recall {least:g}." for i in low[:CLASSES_NAMED]]
    if more := len(low[CLASSES_NAMED:]):
        failures.append(f"So is the recall of {more:,} more.")
    summary = f"The lowest recall is {text(ranked[0])}." if ranked else "No picture has a label."
    wrong = [m for m in mistakes(scored.answers, truth, scored.known) if m.truth in low]
    rows = [{"index": i, "label": scored.names[i], "recall": recalls[i]} for i in ranked]
    return Verdict(
        "recall", summary, [*failures, *absent], {"classes": rows}, _drawn(scored, wrong)
    )


def _comparison(contest: Contest, max_drop: float | None, absent: Sequence[str]) -> Verdict:
    scored, record, name = contest.mine, contest.record, contest.rival.name
    if not contest.answered.any():
        cause = f"{name} gave no usable answer for any picture, so nothing was compared."
        return Verdict("against", cause, [cause], {"error": cause})
    summary, accuracy = comparison_text(record, name), None
    if record["accuracy"] is not None:
        accuracy = float(scored.right.mean())
        summary = f"Accuracy is {accuracy:.1%}. {summary}"
    failures = [summary] if is_worse(record) else []
    failures += map(class_change_text, record.get("worse_classes", [])[:CLASSES_NAMED])
    drop = (record["accuracy"] or 0) - (accuracy or 0)
    if max_drop is not None and drop > max_drop + ROUNDING:
        failures.append(
            f"Accuracy fell from {record['accuracy']:.1%} to {accuracy:.1%}, "
            f"by more than --max-drop {max_drop:g}."
        )
    groups, to_draw = contest.groups, []
    if scored.truth is not None:
        broken = set(groups["broken"])
        wrong = mistakes(scored.answers, scored.truth, scored.known)
        drawn = _drawn(scored, [mistake for mistake in wrong if mistake.picture in broken])
        to_draw = [(image, target, f"{text} {name} was right.") for image, target, text in drawn]
    changed = {key: [scored.images[row] for row in rows] for key, rows in groups.items()}
    fields = {"accuracy": accuracy, "against": record, **changed}
    return Verdict("against", summary, [*failures, *absent], fields, to_draw)


def _of_checks(
    scored: Scored, gate: Gate, findings: Mapping[CheckRow, Finding], absent: Sequence[str]
) -> Verdict:
    """The verdict of the checks behind one gate. Nothing passes that was not looked for."""
    own = {check: finding for check, finding in findings.items() if check.gate == gate}
    tries_model = any(check.uses_model for check in own)
    if tries_model and findings[INPUT].status == "problem":
        own = {INPUT: findings[INPUT], **own}
    failed = {
        check: finding
        for check, finding in own.items()
        if finding.status == "problem" or (check.must_clear and finding.status != "clear")
    }
    failures = [f"{finding.summary} {finding.advice}".strip() for finding in failed.values()]
    fields = {key: value for finding in own.values() for key, value in finding.fields.items()}
    fields["checks"] = [check.summary(finding) for check, finding in own.items()]
    if failed and all(finding.status == "not_run" for finding in failed.values()):
        fields["error"] = " ".join(failures)
    top = dict(zip(scored.images, scored.answers.top.tolist(), strict=True))
    to_draw = [
        (image, Target(top[image]), f"{check.name}: {text}.")
        for check, finding in failed.items()
        for image, text in [pair for pair in finding.flagged.items() if pair[0] in top][
            :EXAMPLES_DRAWN
        ]
    ]
    summary = " ".join(f"{check.name}: {finding.summary}" for check, finding in own.items())
    return Verdict(gate, summary, [*failures, *(absent if tries_model else ())], fields, to_draw)


def _drawn(scored: Scored, wrong: Sequence[Mistake]) -> list[Drawing]:
    drawings = []
    for mistake in wrong[:MISTAKES_DRAWN]:
        if mistake.predicted is not None:
            rival = None if scored.answers.multilabel else mistake.truth
            target, verb = Target(mistake.predicted, rival), "Called"
        else:
            target, verb = Target(mistake.truth or 0), "Missed"
        index = mistake.truth if mistake.predicted is None else mistake.predicted
        drawings.append(
            (scored.images[mistake.picture], target, f"{verb} {scored.names[index or 0]}.")
        )
    return drawings
