"""The table of checks. A new check is one file with a `run` function, and one row here."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from cnnviz_cli.audit.checks import (
    background,
    duplicates,
    groups,
    labels,
    leaks,
    marks,
    preprocessing,
    properties,
    robustness,
    slices,
)
from cnnviz_cli.audit.context import Context, Finding
from cnnviz_cli.options.review import AuditOptions
from cnnviz_cli.support.errors import CnnvizError, NotFiniteError, require_choice
from cnnviz_cli.tasks.classes.evaluation import ClassEvaluation

FOR_CLASSIFIERS, NOT_CHOSEN = "This check is for classifiers.", "It was not chosen."
FOR_PHOTOS = "The model takes volumes, clips or bands, and this check edits grey or RGB pictures."
Gate = Literal["shortcuts", "leaks"]


@dataclass(frozen=True)
class CheckRow:
    """One row of the table.

    Attributes:
        name: Its name in the record, the CSV and the terminal.
        question: What it answers, as the page's heading.
        run: The check itself.
        gate: The option of `cnnviz check` that a `problem` fails: --no-shortcuts or --no-leaks.
        must_clear: The gate also fails on a `caution`, and cannot pass without this check.
        uses_model: It tries the model, so it clears nothing if the model is fed wrongly.
        needs_classes: It applies only to a classifier.
        needs_truth: It cannot go by the model's own answers.
        blank: Its fields of the record, where it has found nothing.
    """

    name: str
    question: str
    run: Callable[[Context], Finding]
    gate: Gate | None = None
    must_clear: bool = False
    uses_model: bool = True
    needs_classes: bool = False
    needs_truth: bool = False
    blank: Mapping[str, Any] = field(default_factory=dict, compare=False)

    def finding(self, context: Context) -> Finding:
        """Runs the check, or says why it cannot run."""
        scored = context.scored
        has_classes, advice = isinstance(scored, ClassEvaluation), f"Give {scored.truth_advice}."
        if self.uses_model and scored.session.takes != "photos":
            return Finding("not_run", FOR_PHOTOS)
        if self.needs_classes and not has_classes:
            return Finding("not_run", FOR_CLASSIFIERS)
        if self.uses_model and scored.measure.is_error:
            return Finding("not_run", "It needs right and wrong answers, and these are values.")
        if not scored.has_truth and (self.needs_truth or (self.uses_model and not has_classes)):
            return Finding("not_run", "It needs the truth.", advice)
        try:
            return self.run(context)
        except NotFiniteError:
            summary = "The model gave NaN or infinity for a picture that this check had changed."
            return Finding("not_run", summary, "Look at the model's weights and --preprocess.")


INPUT = CheckRow(
    "input",
    "Are the pictures fed as in training?",
    preprocessing.run,
    needs_truth=True,
    blank={"better_input": None, "better_order": None},
)
CHECKS = [
    INPUT,
    CheckRow(
        "leaks",
        "Were any of these pictures trained on?",
        leaks.run,
        "leaks",
        must_clear=True,
        uses_model=False,
        blank={"leaks": [], "accuracy_without_leaks": None, "leaks_with_another_label": []},
    ),
    CheckRow(
        "groups",
        "Is one patient, slide or recording on both sides?",
        groups.run,
        "leaks",
        uses_model=False,
        blank={"groups": None},
    ),
    CheckRow(
        "duplicates",
        "Do pictures repeat each other?",
        duplicates.run,
        uses_model=False,
        blank={"duplicates": []},
    ),
    CheckRow(
        "marks",
        "Does a stamp or border decide a class?",
        marks.run,
        "shortcuts",
        must_clear=True,
        needs_classes=True,
        blank={"shortcuts": [], "searched": []},
    ),
    CheckRow(
        "background",
        "Does the answer follow the background?",
        background.run,
        "shortcuts",
        needs_classes=True,
        blank={"background": None},
    ),
    CheckRow(
        "properties",
        "Does size, shape or light give the class away?",
        properties.run,
        "shortcuts",
        needs_classes=True,
        needs_truth=True,
        blank={"properties": []},
    ),
    CheckRow(
        "robustness", "What is left under mild changes?", robustness.run, blank={"robustness": []}
    ),
    CheckRow(
        "labels",
        "Are any labels wrong?",
        labels.run,
        needs_classes=True,
        needs_truth=True,
        blank={"suspect_labels": []},
    ),
    CheckRow(
        "slices",
        "Which kind of picture does it fail on?",
        slices.run,
        needs_classes=True,
        needs_truth=True,
        blank={"slices": []},
    ),
]


def chosen_checks(options: AuditOptions) -> list[CheckRow]:
    """The checks that --only and --skip leave."""
    names = [check.name for check in CHECKS]
    only, skip = (
        {require_choice(flag, name, names) for name in given or ()}
        for flag, given in (("--only", options.only), ("--skip", options.skip))
    )
    if not (chosen := [x for x in CHECKS if x.name in (only or names) and x.name not in skip]):
        raise CnnvizError("--only and --skip leave no check to run.")
    return chosen


def needs_model(options: AuditOptions) -> bool:
    has_other = options.against is not None or options.against_config
    return bool(has_other) or any(check.uses_model for check in chosen_checks(options))


def run_checks(
    context: Context, names: Collection[str], known: Mapping[CheckRow, Finding] | None = None
) -> dict[CheckRow, Finding]:
    """Runs the checks that are named, but for those whose findings are `known`."""
    findings: dict[CheckRow, Finding] = {}
    for check in CHECKS:
        if check.name not in names:
            findings[check] = Finding("not_run", NOT_CHOSEN, fields=check.blank)
            continue
        finding = (known or {}).get(check) or check.finding(context)
        is_misfed = INPUT in findings and findings[INPUT].status == "problem"
        if is_misfed and check.uses_model and finding.status == "clear":
            summary = "Nothing was found, which means nothing while the model is fed wrongly."
            advice = "Put the input right, and run again."
            finding = replace(finding, status="not_run", summary=summary, advice=advice)
        findings[check] = replace(finding, fields={**check.blank, **finding.fields})
    return findings
