"""A detector's measures in plain sentences."""

from typing import Any

from cnnviz_cli.store.records import Record
from cnnviz_cli.support.text import counted
from cnnviz_cli.tasks.statistics import SIGNIFICANCE

KIND_WORDS = {
    "missed": "missed",
    "background": "on the background",
    "wrong_class": "of the wrong class",
    "badly_placed": "badly placed",
    "doubled": "doubled",
}


def precision_text(record: Record) -> str:
    objects, pictures = counted(record["objects"], "object"), counted(record["images"], "picture")
    return (
        f"Average precision is {record['map']:.3f}, and {record['map_50']:.3f} at an overlap of "
        f"0.5, for {objects} in {pictures}."
    )


def mistakes_text(record: Record) -> str:
    counts = ", ".join(
        f"{record['mistake_kinds'][kind]:,} {words}" for kind, words in KIND_WORDS.items()
    )
    return f"At --min-score {record['min_score']:g}, the mistakes are: {counts}."


def is_worse(own: float | None, other: dict[str, Any]) -> bool:
    """Whether this average precision is below the other model's, beyond chance."""
    return bool((own or 0) < (other["map"] or 0) and other["p_value"] < SIGNIFICANCE)


def comparison_text(own: float | None, other: dict[str, Any]) -> str:
    outcome = "within chance"
    if other["p_value"] < SIGNIFICANCE:
        outcome = f"{'worse' if is_worse(own, other) else 'better'} beyond chance"
    return (
        f"Average precision is {own or 0:.3f}, against {other['map'] or 0:.3f} for "
        f"{other['model']}: {outcome} (p = {other['p_value']:.2g})."
    )
