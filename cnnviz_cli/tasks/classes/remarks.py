"""A classifier's measures in plain sentences, from the audit's record."""

from collections.abc import Iterator

from cnnviz_cli.store.records import Record
from cnnviz_cli.support.text import counted
from cnnviz_cli.tasks.evaluation import Level, Remark
from cnnviz_cli.tasks.statistics import SIGNIFICANCE, wilson_interval

LEAST_GAP = 0.1  # between two shares, for a sentence of its own
LEAST_IN_WEAKEST = 5  # pictures
FEW_CLASSES = 10


def remarks(record: Record) -> Iterator[Remark]:
    for part in (_accuracy, _weakest, _calibration):
        yield from part(record)


def _accuracy(record: Record) -> Iterator[Remark]:
    count = counted(record["images"], "picture")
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
    yield Remark(level, "accuracy", f"{text}.")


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
    if len(known) <= FEW_CLASSES and min(row["recall"] for row in large) < 0.5 <= weakest["recall"]:
        weakest = min(large, key=lambda row: row["recall"])
    rest = [row for row in known if row is not weakest]
    usual = sum(row["recall"] * row["count"] for row in rest) / sum(row["count"] for row in rest)
    stands_out = at_best(weakest) < usual - LEAST_GAP / 2
    # Among many classes, some small one is below a half by chance.
    is_lost = weakest["recall"] < 0.5 and (stands_out or len(known) <= FEW_CLASSES)
    if stands_out or is_lost:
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
        if is_lost:
            text += " The model is wrong about it more often than right."
        yield Remark("problem" if is_lost else "caution", "the weakest class", text)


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
