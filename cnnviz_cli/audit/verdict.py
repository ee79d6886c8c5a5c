"""An audit in plain sentences: the verdict, and the remarks that every task shares."""

from collections.abc import Iterator, Sequence
from typing import get_args

from cnnviz_cli.audit.comparison import UNCOMPARED, WORSE
from cnnviz_cli.audit.context import Status
from cnnviz_cli.audit.ledger import CAUSES, Ledger, causes_text
from cnnviz_cli.audit.table import FOR_CLASSIFIERS, NOT_CHOSEN
from cnnviz_cli.store.records import Record
from cnnviz_cli.support.text import counted, joined_by_and
from cnnviz_cli.tasks.evaluation import Evaluation, Level, Remark

MOST_SPLITS_NAMED = 10


def worst_first(checks: Sequence[Record]) -> list[Record]:
    return sorted(checks, key=lambda check: get_args(Status).index(check["status"]))


def folded(checks: Sequence[Record]) -> tuple[list[Record], list[str]]:
    """The checks that deserve a row, the worst first, and a sentence for each set of the others."""
    words = {FOR_CLASSIFIERS: "Only for classifiers", NOT_CHOSEN: "Not chosen"}
    names = {why: [x["name"] for x in checks if x["summary"] == why] for why in words}
    sentences = [f"{words[why]}: {joined_by_and(own)}." for why, own in names.items() if own]
    return worst_first([check for check in checks if check["summary"] not in words]), sentences


def remarks(scored: Evaluation, record: Record, ledger: Ledger) -> Iterator[Remark]:
    for problem in record["problems"]:
        if problem["cause"] not in CAUSES:
            yield Remark("problem", "the truth", problem["message"], "problems")
    if faults := ledger.faults:
        text = f"Left out: {causes_text(faults)}."
        if (worst := record.get("accuracy_at_worst")) is not None:
            text += f" Counted as mistakes, they make the accuracy {worst:.1%}."
        level: Level = "problem" if len(faults) > ledger.judged / 20 else "caution"
        yield Remark(level, "what was left out", text, "problems")
    if not scored.has_truth:
        count = counted(len(scored.images), "picture")
        text = f"The {count} came with no truth. For errors, give {scored.truth_advice}."
        yield Remark("note", "the truth", text)
        return
    yield from scored.remarks(record)
    if scored.absent_classes:
        yield Remark("caution", "absent classes", absent_text(scored))
    measure = scored.measure
    splits = [split for split in record["splits"] if split[measure.key] is not None]
    if len(splits) > 1:
        figures = (
            f"{split['name']} {measure.text(split[measure.key])} of "
            + (f"a sample of {split['scored']:,}" if "scored" in split else f"{split['images']:,}")
            for split in splits[:MOST_SPLITS_NAMED]
        )
        yield Remark("note", "splits", f"By split: {', '.join(figures)}.")
    elif splits and splits[0]["name"].lower().startswith("train") and splits[0]["held_out"]:
        text = f"These pictures are in {splits[0]['name']}, and a model does best on its own."
        yield Remark("caution", "the split", text)


def absent_text(scored: Evaluation) -> str:
    first, *rest = scored.absent_classes
    others = f" and {counted(len(rest), 'other')}" if rest else ""
    return f"There is no picture of {scored.names[first]}{others}, so that is untested."


def findings_text(record: Record, remarks: Sequence[Remark]) -> list[str]:
    """Every sentence of the audit, the problems first."""
    checks = [(check["status"], check["summary"]) for check in worst_first(record["checks"])]
    others = [(remark.level, remark.text) for remark in remarks]
    first = [text for level, text in [*checks, *others] if level == "problem"]
    return first + [text for level, text in [*others, *checks] if level != "problem"]


def verdict(record: Record, remarks: Sequence[Remark]) -> str:
    """The answer to "can I ship this?". It claims nothing beyond the checks that ran."""
    entries = [(check["status"], check["name"]) for check in record["checks"]]
    entries += [(remark.level, remark.topic) for remark in remarks]
    problems, cautions, not_run = (
        list(dict.fromkeys(name for status, name in entries if status == wanted))
        for wanted in ("problem", "caution", "not_run")
    )
    if problems and record["model"] is None:
        return f"Mend this data before you train on it: see {joined_by_and(problems)}."
    if problems:
        other = record.get("against", {}).get("model")
        own = {
            WORSE: f"it is worse than {other}",
            UNCOMPARED: f"it could not be compared with {other}",
        }
        reasons = [own[topic] for topic in problems if topic in own]
        if rest := [topic for topic in problems if topic not in own]:
            count = "are problems" if rest[1:] else "is a problem"
            reasons.append(f"there {count} with {joined_by_and(rest)}")
        return f"Do not ship this model yet: {', and '.join(reasons)}."
    if record["model"] is None:
        found = (
            f"Read the caution on {joined_by_and(cautions)}" if cautions else "Nothing was found"
        )
        return f"{found}. Only the data was checked, so this says nothing of a model."
    if not record["truth"]:
        return "This audit cannot say whether to ship: the pictures came with no truth."
    ran, skipped = len(record["checks"]) - len(not_run), counted(len(not_run), "check")
    if ran < len(not_run):
        return f"This audit cannot say whether to ship: {skipped} did not run."
    ending = f" {skipped} did not run." if not_run else ""
    if cautions:
        read = "the caution" if len(cautions) == 1 else f"the {len(cautions)} cautions"
        return f"No problem was found, but read {read} before you ship.{ending}"
    return f"{ran} checks found nothing against shipping, for pictures like these.{ending}"
