"""The table of checks. A new check is one file with a `run` function, and one row here."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from cnnviz_cli.audit.checks import (
    background,
    duplicates,
    labels,
    leaks,
    marks,
    preprocessing,
    properties,
    robustness,
    slices,
)
from cnnviz_cli.audit.context import Context, Finding
from cnnviz_cli.audit.copies.search import fingerprints
from cnnviz_cli.audit.record import CheckSummary
from cnnviz_cli.images.find import Found
from cnnviz_cli.store.scores import PictureCache
from cnnviz_cli.support.errors import NotFiniteError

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
        prepare: Work on single pictures that a shard can do ahead, and keep in the cache.
    """

    name: str
    question: str
    run: Callable[[Context], Finding]
    gate: Gate | None = None
    must_clear: bool = False
    uses_model: bool = True
    prepare: Callable[[PictureCache, Sequence[Found]], object] | None = None

    def summary(self, finding: Finding) -> CheckSummary:
        return {
            "name": self.name,
            "status": finding.status,
            "summary": finding.summary,
            "advice": finding.advice,
        }


INPUT = CheckRow("input", "Are the pictures fed as in training?", preprocessing.run)
CHECKS = [
    INPUT,
    CheckRow(
        "leaks",
        "Were any of these pictures trained on?",
        leaks.run,
        "leaks",
        must_clear=True,
        uses_model=False,
        prepare=fingerprints,
    ),
    CheckRow("duplicates", "Do pictures repeat each other?", duplicates.run, uses_model=False),
    CheckRow("marks", "Does a stamp or border decide a class?", marks.run, "shortcuts", True),
    CheckRow("background", "Does the answer follow the background?", background.run, "shortcuts"),
    CheckRow(
        "properties", "Does size, shape or light give the class away?", properties.run, "shortcuts"
    ),
    CheckRow("robustness", "What is left under mild changes?", robustness.run),
    CheckRow("labels", "Are any labels wrong?", labels.run),
    CheckRow("slices", "Which kind of picture does it fail on?", slices.run),
]


def run_checks(context: Context, gates: Collection[Gate] | None = None) -> dict[CheckRow, Finding]:
    """Run every check, or only those behind the given gates.

    Args:
        context: The model and pictures.
        gates: The gates whose checks to run. `input` is added if any of those tries the model.
    """
    chosen = [check for check in CHECKS if gates is None or check.gate in gates]
    if any(check.uses_model for check in chosen):
        chosen = list(dict.fromkeys([INPUT, *chosen]))
    findings: dict[CheckRow, Finding] = {}
    for check in chosen:
        try:
            finding = check.run(context)
        except NotFiniteError:
            summary = "The model gave NaN or infinity for a picture that this check had changed."
            finding = Finding("not_run", summary, "Look at the model's weights and --preprocess.")
        is_misfed = INPUT in findings and findings[INPUT].status == "problem"
        if is_misfed and check.uses_model and finding.status == "clear":
            summary = "Nothing was found, which means nothing while the model is fed wrongly."
            advice = "Put the input right, and run again."
            finding = replace(finding, status="not_run", summary=summary, advice=advice)
        findings[check] = finding
    return findings
