"""Reads the table of `cnnviz split` for a task whose truth lies in label files."""

import csv
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from cnnviz_cli.datasets.dataset import Dataset, Problem
from cnnviz_cli.datasets.paths import absent
from cnnviz_cli.datasets.splits import SET_ASIDE, side_of
from cnnviz_cli.support.errors import CnnvizError

HEADINGS = ["path", "label", "split", "group"]


@dataclass(frozen=True)
class SplitTable:
    """Each picture's row by its real path, and the labels' file or folder if the table names it."""

    name: str
    rows: Mapping[str, Mapping[str, str]]
    truth: Path | None

    def applied_to(self, dataset: Dataset) -> Dataset:
        """Returns the data set with the table's splits and groups in place of its own."""
        places = {image: _place(image.path) for image in dataset.images if not image.error}
        rows = {image: self.rows[place] for image, place in places.items() if place in self.rows}
        problems = [
            Problem("set aside", x, f"{self.name} sets it aside.")
            if x in rows
            else Problem("no row", x, f"{self.name} has no row for it.")
            for x in places
            if x not in rows or rows[x]["split"] == SET_ASIDE
        ]
        left_out, found = {problem.image for problem in problems}, set(places.values())
        problems += [problem for problem in dataset.problems if problem.image not in left_out]
        splits = {image: row["split"] for image, row in rows.items()}
        for number, (place, row) in enumerate(self.rows.items()):
            if place not in found:
                is_lost = row["split"] != SET_ASIDE and not os.path.exists(place)
                file, why = (
                    absent(row["path"], number),
                    f"{self.name} lists it, but it was not found.",
                )
                problems.append(Problem("no file" if is_lost else "not asked for", file, why))
                splits |= {file: row["split"]} if is_lost else {}
        return replace(
            dataset,
            truths={x: truth for x, truth in dataset.truths.items() if x not in left_out},
            splits=splits,
            columns={"group": {image: row["group"] for image, row in rows.items()}},
            problems=problems,
        )


def read_split_table(file: Path | None) -> SplitTable | None:
    """Returns None for anything but a CSV with the headings that `cnnviz split` writes."""
    if not file:
        return None
    try:
        with file.open(encoding="utf-8-sig", newline="") as stream:
            if not stream.readline(100).startswith(",".join(HEADINGS)):
                return None
            stream.seek(0)
            rows = [row for row in csv.DictReader(stream, restval="") if row["path"]]
    except (OSError, UnicodeError, csv.Error):  # the task's own reader says why
        return None
    by_place = {_place(file.parent / row["path"]): row for row in rows}
    if len(by_place) < len(rows) or not all(
        side_of(x["split"]) or x["split"] == SET_ASIDE for x in rows
    ):
        raise CnnvizError(
            f"{file} must list each picture once, under train, val, test or {SET_ASIDE}."
        )
    truth = rows[0].get("truth") if rows else None
    return SplitTable(file.name, by_place, file.parent / truth if truth else None)


def _place(path: Path) -> str:
    return os.path.join(os.path.realpath(path.parent), path.name)
