"""The audit's CSV, with a row for each picture."""

import csv
import io
from collections.abc import Mapping, Sequence

import numpy as np

from cnnviz_cli.audit.comparison import Contest
from cnnviz_cli.audit.context import Finding
from cnnviz_cli.audit.table import CheckRow
from cnnviz_cli.datasets.dataset import Problem
from cnnviz_cli.images.find import Found
from cnnviz_cli.support.text import printable
from cnnviz_cli.tasks.classes.evaluation import Scored


def spreadsheet(
    scored: Scored,
    problems: Sequence[Problem],
    findings: Mapping[CheckRow, Finding],
    contest: Contest | None,
) -> bytes:
    """Return the CSV. `scored` holds every split, and what was left out comes last."""
    dataset, answers, names = scored.dataset, scored.answers, scored.names
    changes = {}
    if contest:
        groups = contest.groups.items()
        changes = {contest.mine.images[row]: change for change, rows in groups for row in rows}

    def joined(numbers: Sequence[float]) -> str:
        return ";".join(f"{number:.6g}" for number in numbers)

    def about(image: Found) -> dict[str, str]:
        truth = dataset.truths.get(image)
        true = (
            joined(truth.values) or as_text(";".join(names[i] for i in truth.classes))
            if truth
            else ""
        )
        flags = {check.name: finding.flagged.get(image, "") for check, finding in findings.items()}
        texts = {"path": image.public_name, "split": dataset.splits.get(image, ""), **flags}
        change = {"against": changes.get(image, "")} if contest else {}
        return {"truth": true, **change, **{key: as_text(text) for key, text in texts.items()}}

    def answer(row: int) -> dict[str, str]:
        if scored.kind == "regression":
            return {"prediction": joined(scored.logits[row].tolist())}
        predicted = np.flatnonzero(answers.predicted[row])
        probabilities = answers.probabilities
        return {
            "prediction": as_text(";".join(names[index] for index in predicted)),
            "probability": ""
            if probabilities is None
            else joined(probabilities[row, predicted].tolist()),
            "correct": "" if scored.truth is None else str(int(scored.right[row])),
        }

    headings = ["path", "truth", "prediction", "probability", "correct", "split"]
    headings += [*(["against"] if contest else []), *(check.name for check in findings), "left_out"]
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, headings)
    writer.writeheader()
    writer.writerows(about(image) | answer(row) for row, image in enumerate(scored.images))
    writer.writerows(about(p.image) | {"left_out": as_text(p.message)} for p in problems)
    return buffer.getvalue().encode()


def as_text(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula, unless an apostrophe leads."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not text[1:].isdecimal()
    return printable(f"'{text}" if is_formula else text)
