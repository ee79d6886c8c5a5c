"""Puts a record's faithfulness scores into words."""

from cnnviz_cli.store.records import Record

TOO_CLOSE = 0.01  # a smaller lead does not show in two decimals, and is no win


def gain(scores: Record, prefix: str = "") -> float | None:
    """Returns insertion minus deletion, or None for an empty map."""
    insertion, deletion = scores[f"{prefix}insertion"], scores[f"{prefix}deletion"]
    return None if insertion is None else round(insertion - deletion, 4)


def verdict(scores: Record) -> str:
    """Says whether the map scores better than one that simply favours the centre."""
    own, centre = gain(scores), gain(scores, "centre_")
    if own is None or centre is None:
        return "not scored: the map is empty"
    words = "beats" if own - centre >= TOO_CLOSE else "does not beat"
    return (
        f"insertion {scores['insertion']:.2f}, deletion {scores['deletion']:.2f}: "
        f"{words} the centre ({own:.2f} against {centre:.2f})"
    )
