"""An audit's record in plain sentences, the most important first."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from cnnviz_cli.engine.audit.statistics import wilson_interval
from cnnviz_cli.output.stored import Record
from cnnviz_cli.support.text import counted

Level = Literal["fault", "warning", "note", "fine"]
MOST_SHORTCUTS = 3
SIGNIFICANCE = 0.05
LEAST_GAP = 0.1  # between two shares, for a sentence of its own
CAUSES = {
    "unreadable": "{} that could not be read",
    "unknown label": "{} with no usable label",
    "no row": "{} with no row",
    "no file": "{} with no file",
}


@dataclass(frozen=True)
class Finding:
    level: Level
    text: str
    section: str  # of the page, where the evidence is


def findings(record: Record) -> list[Finding]:
    parts = (
        _inputs,
        _shortcuts,
        _problems,
        _accuracy,
        _regression,
        _against,
        _weakest,
        _calibration,
        _search,
    )
    found = [one for part in parts for one in part(record)]
    return sorted(found, key=lambda one: one.level != "fault")


def shortcut_text(one: Record) -> str:
    label, pasted, erased = one["label"], one["pasted"], one["erased"]
    thing = "a mark" if one["same_pixels"] else "whatever is"
    measure = f"{label}'s recall" if one["among"] == "true" else f"the share still called {label}"
    change = (
        f"falls from {erased['before']:.0%} to {erased['after']:.0%}"
        if erased["after"] < erased["before"] - 0.005
        else f"is {erased['after']:.0%}, against {erased['before']:.0%}"
    )
    return (
        f"{label} relies on {thing} {one['where']}: pasted on other pictures it makes "
        f"{pasted['after']:.0%} of them {label}, from {pasted['before']:.0%}; "
        f"erased, {measure} {change}."
    )


def _shortcuts(record: Record) -> Iterator[Finding]:
    shortcuts = record["shortcuts"]
    for one in shortcuts[:MOST_SHORTCUTS]:
        yield Finding("fault", shortcut_text(one), "shortcuts")
    if more := len(shortcuts[MOST_SHORTCUTS:]):
        yield Finding("fault", f"The page has {counted(more, 'more shortcut')}.", "shortcuts")


def search_note(searched: int, present: int, found: bool) -> str:
    """How far the search for shortcuts went, in classes."""
    if not searched:
        return "Shortcuts were not looked for: that takes 8 pictures of a class, and 8 of others."
    start = "Shortcuts were sought" if found else "No shortcut was found"
    if searched < present:
        return (
            f"{start} in {searched} of the {present:,} classes. The rest have under 8 pictures, "
            "or lie beyond the sample."
        )
    return f"{start} in every class." if found else f"{start}: no stamp, sticker, border or corner."


def _search(record: Record) -> Iterator[Finding]:
    searched, present = len(record["searched"]), sum(bool(c["count"]) for c in record["classes"])
    whole, found = searched == present > 0, bool(record["shortcuts"])
    if record["kind"] != "regression" and not (whole and found):
        yield Finding("fine" if whole else "note", search_note(searched, present, found), "")


def _inputs(record: Record) -> Iterator[Finding]:
    if better := record["better_input"]:
        text = (
            f"The pictures are probably not fed as in training: with {better['options']}, accuracy "
            f"on {counted(better['pictures'], 'picture')} rises from {better['before']:.0%} to "
            f"{better['accuracy']:.0%}. Audit again with that."
        )
        yield Finding("fault", text, "")
    if order := record.get("better_order"):
        true, said = (record["classes"][index]["label"] for index in order["called"][0])
        text = (
            f"The labels may be in the wrong order: {true} is mostly called {said}, and reordered "
            f"the accuracy would be {order['accuracy']:.0%}. Check --labels."
        )
        yield Finding("fault", text, "confusions")


def _problems(record: Record) -> Iterator[Finding]:
    causes = Counter(one["cause"] for one in record["problems"])
    listed = [
        CAUSES[cause].format(counted(count, "row" if cause == "no file" else "picture"))
        for cause, count in causes.items()
        if cause in CAUSES
    ]
    for one in record["problems"]:
        if one["cause"] not in CAUSES:
            yield Finding("fault", one["message"], "")
    if listed:
        worst = record.get("accuracy_at_worst")
        bound = (
            "" if worst is None else f" Counted as mistakes, they make the accuracy {worst:.1%}."
        )
        yield Finding("fault", f"Left out: {', '.join(listed)}.{bound}", "problems")
    if record["truth"] and record["copies"] > record["images"] / 20:
        text = (
            f"{record['copies']:,} of the files are copies of others, so the figures are less sure "
            "than they look."
        )
        yield Finding("warning", text, "")


def _accuracy(record: Record) -> Iterator[Finding]:
    count = counted(record["images"], "picture")
    if not record["truth"]:
        ways = "--truth" if record["kind"] == "regression" else "class folders or --truth"
        yield Finding(
            "note", f"The {count} came with no truth. For errors, give {ways}.", "classes"
        )
    if record["accuracy"] is None:
        return
    (low, high), several = record["interval"], record["kind"] == "multilabel"
    text = (
        f"Accuracy is {record['accuracy']:.1%} on {count} (95% interval {low:.1%} to {high:.1%})"
        + ", counting a picture only when every label is right" * several
    )
    largest = max(record["classes"], key=lambda one: one["count"])
    guess = largest["count"] / record["images"]
    if not several and low <= guess < 1 and record["accuracy"] < 1:
        text += f", not clearly above the {guess:.1%} of always answering {largest['label']}."
        yield Finding("warning", text, "classes")
    else:
        yield Finding("note", f"{text}.", "classes")


def _regression(record: Record) -> Iterator[Finding]:
    for one in record.get("values", [])[:4] if record["truth"] else ():
        text = (
            f"{one['label']} is off by {one['mean_absolute_error']:.4g} on average, over "
            f"{counted(record['images'], 'picture')}"
        )
        poor = one["r2"] is not None and one["r2"] <= 0
        text += "" if one["r2"] is None else f" (R² {one['r2']:.2f})"
        text += ", no better than always answering the mean" * poor
        yield Finding("warning" if poor else "note", f"{text}.", "classes")


def _weakest(record: Record) -> Iterator[Finding]:
    def at_best(one: Record) -> float:
        return wilson_interval(round(one["recall"] * one["count"]), one["count"])[1]

    known = [one for one in record["classes"] if one["recall"] is not None]
    if len(known) < 2:
        return
    weakest = min(known, key=at_best)
    rest = [one for one in known if one is not weakest]
    usual = sum(one["recall"] * one["count"] for one in rest) / sum(one["count"] for one in rest)
    if at_best(weakest) < usual - LEAST_GAP / 2:
        text = (
            f"{weakest['label']} is the weakest class: {weakest['recall']:.0%} of its "
            f"{counted(weakest['count'], 'picture')} are found, against {usual:.0%} of the rest."
        )
        wrong = [
            c for c in record["confusions"] if c["truth"] == weakest["index"] != c["predicted"]
        ]
        if wrong and len(record["classes"]) > 2:
            usually = max(wrong, key=lambda one: one["count"])
            label = record["classes"][usually["predicted"]]["label"]
            text += f" Its commonest mistake is {label} ({usually['count']:,})."
        yield Finding("warning", text, "classes")


def _calibration(record: Record) -> Iterator[Finding]:
    if not record.get("calibration"):
        return
    bins = record["calibration"]["bins"]
    count = sum(one["count"] for one in bins)
    sure, right = (
        sum(one[key] * one["count"] for one in bins) / count for key in ("confidence", "accuracy")
    )
    low, high = wilson_interval(round(right * count), count)
    if abs(sure - right) > LEAST_GAP and not low < sure < high:
        text = (
            f"The probabilities are too {'high' if sure > right else 'low'}: the model is "
            f"{sure:.0%} sure on average, and right {right:.0%} of the time."
        )
        yield Finding("warning" if sure > right else "note", text, "calibration")


def _against(record: Record) -> Iterator[Finding]:
    if not (other := record.get("against")):
        return
    if "p_value" not in other:
        if "disagreements" in other:
            count = counted(other["disagreements"], "picture")
            yield Finding("note", f"{other['model']} answers differently on {count}.", "against")
        return
    if other["accuracy"] is None:
        wins, losses = other["closer"], other["further"]
        text = f"is closer on {counted(wins, 'picture')} and further on {losses:,}"
    else:
        wins, losses = other["fixed"], other["broken"]
        text = f"fixes {counted(wins, 'picture')} and breaks {losses:,}"
    theirs = "" if other["accuracy"] is None else f" ({other['accuracy']:.1%})"
    real, p = other["p_value"] < SIGNIFICANCE, other["p_value"]
    verdict = f"{'better' if wins > losses else 'worse'} beyond chance" if real else "within chance"
    chance = "p < 0.001" if p < 0.001 else f"p = {p:.2g}"
    level: Level = "note" if not real else "fine" if wins > losses else "warning"
    yield Finding(
        level, f"Against {other['model']}{theirs} it {text}: {verdict} ({chance}).", "against"
    )
