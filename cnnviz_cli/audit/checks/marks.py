"""`marks`: does a stamp, sticker, border or corner decide a class?"""

import numpy as np

from cnnviz_cli.audit.context import Context, Finding
from cnnviz_cli.audit.marks.study import ENOUGH_PICTURES, ShortcutRecord
from cnnviz_cli.support.text import counted

MOST_TOLD, MOST_SHOWN = 3, 12


def run(context: Context) -> Finding:
    scored = context.classified
    found = [mark for study in context.studies for mark in study.marks]
    found.sort(key=lambda mark: mark.record["pasted"]["before"] - mark.record["pasted"]["after"])
    searched = [study.index for study in context.studies if study.conclusive]
    fields = {"shortcuts": [mark.record for mark in found], "searched": searched}
    if found:
        sentences = [_sentence(mark.record) for mark in found[:MOST_TOLD]]
        if more := len(found[MOST_TOLD:]):
            sentences.append(f"The record has {counted(more, 'more mark')}.")
        return Finding(
            "problem",
            " ".join(sentences),
            "Retrain with `cnnviz augment`, which gives it to every class."
            if any(mark.record["same_pixels"] for mark in found)
            else "Look at what differs there. If it is how the pictures were taken, collect every "
            "class in the same way.",
            fields,
            {
                example["image"]: f"a shortcut to {mark.record['label']} {mark.record['where']}"
                for mark in found
                for example in mark.record["examples"]
            },
            [exhibit for mark in found[:MOST_SHOWN] for exhibit in mark.exhibits],
        )
    needs = f"{ENOUGH_PICTURES} different pictures of a class, and {ENOUGH_PICTURES} of others"
    if not searched:
        summary = f"Marks were not ruled out: that takes {needs}."
        return Finding("not_run", summary, "Add pictures.", fields)
    present = np.asarray(scored.truth.any(0))
    if missed := [i for i in present.nonzero()[0].tolist() if i not in searched]:
        summary = (
            f"No mark was found in {len(searched):,} of the {present.sum():,} classes. The rest, "
            f"such as {scored.names[missed[0]]}, have too few pictures or lie beyond the sample."
        )
        return Finding("caution", summary, f"Give {needs}, and raise --sample.", fields)
    summary = "No stamp, sticker, border or corner was found to decide"
    where = "a class" if present.all() else f"one of the {len(searched):,} classes with pictures"
    return Finding("clear", f"{summary} {where}.", fields=fields)


def _sentence(mark: ShortcutRecord) -> str:
    label, pasted, erased = mark["label"], mark["pasted"], mark["erased"]
    thing = "a mark" if mark["same_pixels"] else "a region"
    measure = f"{label}'s recall" if mark["among"] == "true" else f"the share still called {label}"
    change = f"is {erased['after']:.0%}, against {erased['before']:.0%}"
    verb = "relies on" if erased["after"] <= erased["before"] - 0.1 else "can be set off by"
    if erased["after"] < erased["before"] - 0.005:
        change = f"falls from {erased['before']:.0%} to {erased['after']:.0%}"
    return (
        f"{label} {verb} {thing} {mark['where']}: pasted on other pictures it makes "
        f"{pasted['after']:.0%} of them {label}, from {pasted['before']:.0%}; "
        f"erased, {measure} {change}."
    )
