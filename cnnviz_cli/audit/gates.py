"""The gates on a whole set of pictures, made with the audit's own measures and checks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from cnnviz_cli.audit import table
from cnnviz_cli.audit.comparison import Comparison
from cnnviz_cli.audit.context import Context, Finding
from cnnviz_cli.audit.cure import with_experiments
from cnnviz_cli.audit.table import INPUT, CheckRow, Gate, run_checks
from cnnviz_cli.audit.verdict import absent_text
from cnnviz_cli.datasets.dataset import Problem
from cnnviz_cli.models.targets import Target
from cnnviz_cli.options.review import CheckOptions
from cnnviz_cli.running.session import Session
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.tasks.classes.evaluation import ClassEvaluation
from cnnviz_cli.tasks.evaluation import MISTAKES_DRAWN, Evaluation, Mistake, Verdict, unjudged

EXAMPLES_DRAWN = 3


def require_gates(session: Session, options: CheckOptions) -> None:
    """Refuses a gate that could not run on this model, so that none is skipped."""
    model, evaluation = session.model, session.probe.task.evaluation
    refused = [name for name in options.limits if name not in evaluation.limits]
    if not issubclass(evaluation, ClassEvaluation):
        refused += [n for n in ("no_shortcuts", "expect", "expect_folders") if getattr(options, n)]
        if options.truth and not options.on_whole_set:
            refused.append("truth")
    for name in refused:
        raise evaluation.refuse(f"--{name.replace('_', '-')}", model)
    if (options.max_drop or 0) > 1 and not evaluation.measure.is_error:
        raise CnnvizError(
            f"--max-drop {options.max_drop:g} is not between 0 and 1, as {evaluation.measure.name} "
            "is. For two points, give 0.02."
        )


def verdicts(
    context: Context,
    comparison: Comparison | None,
    left_out: Sequence[Problem],
    options: CheckOptions,
) -> list[Verdict]:
    """Returns a verdict for each gate that the options ask for.

    Args:
        context: The model and the pictures that it was run on.
        comparison: With the model of --against, if any.
        left_out: The held-out pictures and labels that could not be used.
        options: The gates and their limits.
    """
    scored = context.scored
    found = [scored.gate(name, least, left_out) for name, least in options.limits.items()]
    asked: dict[Gate, bool] = {"shortcuts": options.no_shortcuts, "leaks": options.no_leaks}
    gates = [gate for gate in asked if asked[gate]]
    names = [check.name for check in table.CHECKS if check.gate in gates]
    names += [
        INPUT.name
    ] * options.no_shortcuts  # a model that is fed wrongly is cleared of nothing
    findings = run_checks(context, names)
    if comparison and options.no_shortcuts:
        comparison = with_experiments(comparison, context, findings, names)
    unsure = [_of_comparison(comparison, options.max_drop)] if comparison else []
    unsure += [_of_checks(scored, gate, findings) for gate in gates]
    found += [_failing(verdict, unjudged(left_out)) for verdict in unsure]
    if options.allow_absent_classes or options.expect or not scored.absent_classes:
        return found
    absent = [f"{absent_text(scored)} Add some, or pass --allow-absent-classes."]
    return [x if x.check == "leaks" else _failing(x, absent) for x in found]


def _failing(verdict: Verdict, failures: Sequence[str]) -> Verdict:
    return replace(verdict, failures=[*verdict.failures, *failures])


def _of_comparison(comparison: Comparison, max_drop: float | None) -> Verdict:
    scored, failures = comparison.ours, comparison.failures(max_drop)
    fields: dict[str, object] = {
        "accuracy": None,
        scored.measure.key: scored.figure,
        "against": comparison.record,
    }
    if not failures and (cause := comparison.obstacle):
        return Verdict("against", cause, [cause], {**fields, "error": cause})
    changes = comparison.changes
    fields |= {key: [scored.images[row] for row in rows] for key, rows in changes.items()}
    broken = changes["broken"]
    mistakes = scored.subset(broken).mistakes(scored.most_drawn(MISTAKES_DRAWN)) if broken else []
    to_draw = [
        replace(x, row=broken[x.row], text=f"{x.text}. {comparison.name} did better")
        for x in mistakes
    ]
    return Verdict("against", comparison.whole_summary, failures, fields, to_draw)


def _of_checks(scored: Evaluation, gate: Gate, findings: Mapping[CheckRow, Finding]) -> Verdict:
    """The verdict of the checks behind one gate. Nothing passes that was not looked for."""
    own = {check: finding for check, finding in findings.items() if check.gate == gate}
    if any(check.uses_model for check in own) and findings[INPUT].status == "problem":
        own = {INPUT: findings[INPUT], **own}
    failed = {
        check: finding
        for check, finding in own.items()
        if finding.status == "problem"
        or finding.is_untested
        or (check.must_clear and finding.status != "clear")
    }
    failures = [f"{finding.summary} {finding.advice}".strip() for finding in failed.values()]
    fields = {key: value for finding in own.values() for key, value in finding.fields.items()}
    fields["checks"] = [finding.entry(check.name) for check, finding in own.items()]
    if failed and all(finding.status == "not_run" for finding in failed.values()):
        fields["error"] = " ".join(failures)
    rows = {image: row for row, image in enumerate(scored.images)}
    to_draw = [
        Mistake(row, f"{check.name}: {finding.flagged[image]}", Target(scored.main_class(row)), "")
        for check, finding in failed.items()
        for image, row in [(x, rows[x]) for x in finding.flagged if x in rows][:EXAMPLES_DRAWN]
    ]
    summary = " ".join(f"{check.name}: {finding.summary}" for check, finding in own.items())
    return Verdict(gate, summary, failures, fields, to_draw)
