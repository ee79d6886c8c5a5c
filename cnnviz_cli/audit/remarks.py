"""An audit's record in plain sentences: the verdict, and remarks on the measures."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from cnnviz_cli.audit import old_box_remarks as box_remarks
from cnnviz_cli.audit.record import CheckSummary, Status
from cnnviz_cli.store.records import Record
from cnnviz_cli.support.text import counted
from cnnviz_cli.tasks.statistics import SIGNIFICANCE, wilson_interval

Level = Literal["problem", "caution", "note"]
LEAST_GAP = 0.1  # between two shares, for a sentence of its own
LEAST_IN_WEAKEST = 5  # pictures
CAUSES = {
    "unreadable": ("picture", "that could not be read"),
    "unknown label": ("picture", "with no usable label"),
    "no row": ("picture", "with no row"),
    "no file": ("row", "with no file"),
    "passed over": ("file", "with a label that cnnviz cannot read as pictures"),
}


@dataclass(frozen=True)
class Remark:
    level: Level
    topic: str  # as the verdict names it
    text: str
    section: str  # of the page, where the evidence is


def worst_first(checks: Sequence[CheckSummary]) -> list[CheckSummary]:
    return sorted(checks, key=lambda check: get_args(Status).index(check["status"]))


def remarks(record: Record) -> list[Remark]:
    if record["kind"] == "boxes":
        return [*_left_out(record), *_boxes(record)]
    parts = (_left_out, _accuracy, _splits, _regression, _against, _weakest, _calibration)
    return [remark for part in parts for remark in part(record)]


def findings_text(record: Record) -> list[str]:
    """Every sentence of the audit, the problems first."""
    checks = [(c["status"], c["summary"]) for c in worst_first(record["checks"])]
    said = [(remark.level, remark.text) for remark in remarks(record)]
    first = [text for level, text in [*checks, *said] if level == "problem"]
    return first + [text for level, text in [*said, *checks] if level != "problem"]


def verdict(record: Record) -> str:
    """The answer to "can I ship this?". It claims nothing beyond the checks that ran."""
    entries = [(check["status"], check["name"]) for check in record["checks"]]
    entries += [(remark.level, remark.topic) for remark in remarks(record)]
    problems, cautions, not_run = (
        list(dict.fromkeys(name for status, name in entries if status == wanted))
        for wanted in ("problem", "caution", "not_run")
    )
    if problems:
        count = "is a problem" if len(problems) == 1 else "are problems"
        return f"Do not ship this model yet: there {count} with {_listed(problems)}."
    if not record["truth"]:
        return "This audit cannot say whether to ship: the pictures came with no truth."
    ran, skipped = len(record["checks"]) - len(not_run), counted(len(not_run), "check")
    if ran < len(not_run):
        return f"This audit cannot say whether to ship: {skipped} could not run."
    ending = f" {skipped} could not run." if not_run else ""
    if cautions:
        read = "the caution" if len(cautions) == 1 else f"the {len(cautions)} cautions"
        return f"No problem was found, but read {read} before you ship.{ending}"
    return f"{ran} checks found nothing against shipping, for pictures like these.{ending}"


def comparison_text(other: Mapping[str, Any], name: str) -> str:
    """How a model did against the one called `name`, for a comparison with a p-value."""
    if other["accuracy"] is None:
        wins, losses = other["closer"], other["further"]
        text = f"it is closer on {counted(wins, 'picture')} and further on {losses:,}"
    else:
        wins, losses = other["fixed"], other["broken"]
        text = (
            f"({other['accuracy']:.1%}) it fixes {counted(wins, 'picture')} and breaks {losses:,}"
        )
    outcome = "within chance"
    if other["p_value"] < SIGNIFICANCE:
        outcome = f"{'better' if wins > losses else 'worse'} beyond chance"
    sentence = f"Against {name} {text}: {outcome} ({_chance(other['p_value'])})."
    if other["unanswered"]:
        unanswered = counted(other["unanswered"], "picture")
        sentence += f" {name} gave no usable answer for {unanswered}, which counts against it."
    return sentence


def is_worse(other: Mapping[str, Any]) -> bool:
    """Whether the model is worse than the other overall, beyond chance."""
    wins, losses = ("closer", "further") if other["accuracy"] is None else ("fixed", "broken")
    return bool(other["p_value"] < SIGNIFICANCE and other[losses] > other[wins])


def class_change_text(change: Mapping[str, Any]) -> str:
    return (
        f"{change['label']} is worse beyond chance: {counted(change['broken'], 'picture')} broken "
        f"and {change['fixed']:,} fixed ({_chance(change['p_value'])})."
    )


def _chance(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _left_out(record: Record) -> Iterator[Remark]:
    for problem in record["problems"]:
        if problem["cause"] not in CAUSES:
            yield Remark("problem", "the truth", problem["message"], "problems")
    counts = Counter(problem["cause"] for problem in record["problems"])
    parts = [f"{counted(counts[c], noun)} {why}" for c, (noun, why) in CAUSES.items() if counts[c]]
    if parts:
        text = f"Left out: {', '.join(parts)}."
        if (worst := record.get("accuracy_at_worst")) is not None:
            text += f" Counted as mistakes, they make the accuracy {worst:.1%}."
        level: Level = "problem" if counts.total() > record["images"] / 20 else "caution"
        yield Remark(level, "what was left out", text, "problems")


def _accuracy(record: Record) -> Iterator[Remark]:
    count = counted(record["images"], "picture")
    if not record["truth"]:
        ways = "--truth" if record["kind"] == "regression" else "class folders or --truth"
        text = f"The {count} came with no truth. For errors, give {ways}."
        yield Remark("note", "accuracy", text, "classes")
    if record["accuracy"] is None:
        return
    (low, high), guess = record["interval"], record["commonest_accuracy"]
    if not all(split["held_out"] for split in record["splits"]):
        count = counted(record["images"], "held-out picture")
    text = f"Accuracy is {record['accuracy']:.1%} on {count} (95% interval {low:.1%} to {high:.1%})"
    answer = max(record["classes"], key=lambda row: row["count"])["label"]
    if record["kind"] == "multilabel":
        text += ", counting a picture only when every label is right"
        answer = "with the commonest set of labels"
    if record["threshold"] is not None:
        text += f", at a threshold of {record['threshold']:g}"
    level: Level = "note"
    if low <= guess < 1 and record["accuracy"] < 1:
        text += f", not clearly above the {guess:.1%} of always answering {answer}"
        level = "problem" if record["accuracy"] <= guess else "caution"
    yield Remark(level, "accuracy", f"{text}.", "classes")
    if absent := [row["label"] for row in record["classes"] if not row["count"]]:
        others = f", or of {counted(len(absent) - 1, 'other')}" if absent[1:] else ""
        text = f"There is no picture of the class {absent[0]}{others}, so that is untested."
        yield Remark("caution", "absent classes", text, "classes")


def _boxes(record: Record) -> Iterator[Remark]:
    if record["map"] is None:
        ways = "YOLO's labels beside them, or COCO's JSON as --truth"
        text = f"No object is labelled in these pictures. For errors, give {ways}."
        yield Remark("caution" if record["truth"] else "note", "the labels", text, "classes")
        return
    text, kinds = box_remarks.precision_text(record), record["mistake_kinds"]
    if record["map_50"] >= LEAST_GAP:
        yield Remark("note", "average precision", text, "classes")
    else:
        is_renumbered = 3 * kinds["wrong_class"] > record["objects"]
        hint = "Are the classes in the labels' order?" if is_renumbered else "Check --preprocess."
        yield Remark("problem", "average precision", f"{text} {hint}", "classes")
    yield Remark("note", "the mistakes", box_remarks.mistakes_text(record), "mistakes")
    lost = [r for r in record["classes"] if r["count"] >= LEAST_IN_WEAKEST and not r["recall"]]
    if lost and record["map_50"] >= LEAST_GAP:
        text = f"No object of {_listed([row['label'] for row in lost[:10]])} is found."
        yield Remark("caution", "the weakest class", text, "classes")
    if other := record.get("against"):
        level: Level = "problem" if box_remarks.is_worse(record["map"], other) else "note"
        yield Remark(
            level, "the comparison", box_remarks.comparison_text(record["map"], other), "classes"
        )


def _splits(record: Record) -> Iterator[Remark]:
    splits = [split for split in record["splits"] if split["accuracy"] is not None]
    if len(splits) > 1:
        figures = (f"{s['name']} {s['accuracy']:.1%} of {s['images']:,}" for s in splits[:10])
        yield Remark("note", "splits", f"By split: {', '.join(figures)}.", "classes")
    elif splits and splits[0]["name"].lower().startswith("train") and splits[0]["held_out"]:
        text = f"These pictures are in {splits[0]['name']}, and a model does best on its own."
        yield Remark("caution", "the split", text, "classes")


def _regression(record: Record) -> Iterator[Remark]:
    for row in record["values"][:4] if record["truth"] else ():
        text = (
            f"{row['label']} is off by {row['mean_absolute_error']:.4g} on average, over "
            f"{counted(record['images'], 'picture')}"
        )
        if row["r2"] is not None:
            text += f" (R² {row['r2']:.2f})"
        if row["r2"] is not None and row["r2"] <= 0:
            text += ", no better than always answering the mean."
            yield Remark("problem", "the errors", text, "classes")
        else:
            yield Remark("note", "the errors", f"{text}.", "classes")


def _against(record: Record) -> Iterator[Remark]:
    other, topic = record.get("against", {}), "the comparison"
    if "p_value" in other:
        level: Level = "problem" if is_worse(other) else "note"
        yield Remark(level, topic, comparison_text(other, other["model"]), "against")
        for change in other.get("worse_classes", [])[:3]:
            yield Remark("problem", topic, class_change_text(change), "against")
    elif "disagreements" in other:
        count = counted(other["disagreements"], "picture")
        yield Remark("note", topic, f"{other['model']} answers differently on {count}.", "against")


def _weakest(record: Record) -> Iterator[Remark]:
    """Name a class only if it stands out beyond chance, given the number of classes."""

    def at_best(row: Record) -> float:
        hits = round(row["recall"] * row["count"])
        return wilson_interval(hits, row["count"], SIGNIFICANCE / (len(known) - 1))[1]

    known = [row for row in record["classes"] if row["recall"] is not None]
    large = [row for row in known if row["count"] >= LEAST_IN_WEAKEST]
    if len(known) < 2 or not large:
        return
    weakest = min(large, key=at_best)
    rest = [row for row in known if row is not weakest]
    usual = sum(row["recall"] * row["count"] for row in rest) / sum(row["count"] for row in rest)
    if at_best(weakest) < usual - LEAST_GAP / 2:
        text = (
            f"{weakest['label']} is the weakest class: {weakest['recall']:.0%} of its "
            f"{counted(weakest['count'], 'picture')} are found, against {usual:.0%} of the rest."
        )
        wrong = [
            c for c in record["confusions"] if c["truth"] == weakest["index"] != c["predicted"]
        ]
        if wrong and len(record["classes"]) > 2:
            usually = max(wrong, key=lambda cell: cell["count"])
            label = record["classes"][usually["predicted"]]["label"]
            text += f" Its commonest mistake is {label} ({usually['count']:,})."
        yield Remark("caution", "the weakest class", text, "classes")


def _calibration(record: Record) -> Iterator[Remark]:
    if not record.get("calibration"):
        return
    bins = record["calibration"]["bins"]
    count = sum(part["count"] for part in bins)
    sure, right = (
        sum(part[key] * part["count"] for part in bins) / count
        for key in ("confidence", "accuracy")
    )
    low, high = wilson_interval(round(right * count), count)
    if abs(sure - right) > LEAST_GAP and not low < sure < high:
        text = (
            f"The probabilities are too {'high' if sure > right else 'low'}: the model is "
            f"{sure:.0%} sure on average, and right {right:.0%} of the time."
        )
        yield Remark("caution" if sure > right else "note", "calibration", text, "calibration")
