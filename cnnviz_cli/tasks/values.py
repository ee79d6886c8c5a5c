"""Scores a regression by its mean absolute error."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Self

import numpy as np

from cnnviz_cli.images.find import InputFile
from cnnviz_cli.models.model import Model
from cnnviz_cli.models.predictions import prediction
from cnnviz_cli.models.targets import Target
from cnnviz_cli.render.exhibits import Exhibit, Grid
from cnnviz_cli.store.records import Record
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.text import counted, numbers_text
from cnnviz_cli.tasks.evaluation import Evaluation, Measure, Mistake, Outputs, Remark

MOST_REMARKS = 4
HEADINGS = {
    "least": "Least",
    "greatest": "Greatest",
    "mean_absolute_error": "Mean absolute error",
    "root_mean_squared_error": "Root mean squared error",
    "bias": "Mean error",
    "r2": "R²",
}


def regression_errors(values: Floats, truth: Floats) -> dict[str, float | None]:
    """The errors of one output."""
    errors = values.astype(np.float64) - truth
    return {
        "mean_absolute_error": float(np.abs(errors).mean()),
        "root_mean_squared_error": float(np.sqrt(np.mean(errors**2))),
        "bias": float(errors.mean()),
        "r2": float(1 - np.mean(errors**2) / truth.var()) if truth.var() else None,
    }


class ValueEvaluation(Evaluation):
    kind = "regression"
    measure = Measure("mean_absolute_error", "mean absolute error", ".4g", is_error=True)
    mistakes_title = "The largest errors"

    @classmethod
    def refuse(cls, option: str, model: Model) -> CnnvizError:
        model.require_probabilities(option)  # its numbers may be class scores after all
        return super().refuse(option, model)

    @cached_property
    def values(self) -> Floats:
        """The true values, as pictures × outputs."""
        return np.array([self.dataset.truths[image].values for image in self.images])

    def merits_of(self, outputs: Outputs, rows: Sequence[int]) -> Floats:
        return np.asarray(-np.abs(outputs - self.values[list(rows)]).mean(1))

    @property
    def baseline(self) -> tuple[float, str] | None:
        error = float(np.abs(self.values - np.median(self.values, 0)).mean())
        return (error, "always answering the median") if error else None

    def summary(self) -> Record:
        rows = [
            {
                "index": index,
                "label": self.names[index],
                "least": float(column.min()),
                "greatest": float(column.max()),
                **(regression_errors(column, self.values[:, index]) if self.has_truth else {}),
            }
            for index, column in enumerate(self.outputs.T)
        ]
        return {**super().summary(), "values": rows}

    def remarks(self, record: Record) -> Iterator[Remark]:
        def is_useless(row: Record) -> bool:
            return row["r2"] is not None and row["r2"] <= 0

        for row in sorted(record["values"], key=is_useless, reverse=True)[:MOST_REMARKS]:
            text = (
                f"{row['label']} is off by {row['mean_absolute_error']:.4g} on average, over "
                f"{counted(len(self.images), 'picture')}"
            )
            text += "" if row["r2"] is None else f" (R² {row['r2']:.2f})"
            text += ", no better than always answering the mean." if is_useless(row) else "."
            yield Remark("problem" if is_useless(row) else "note", "the errors", text)

    def mistakes(self, most: int) -> list[Mistake]:
        # Against each output's own spread, as one may be in metres and another in degrees.
        spread = self.values.std(0)
        errors = np.abs(self.outputs - self.values) / np.where(spread > 0, spread, 1)

        def mistake(row: int) -> Mistake:
            index, output, values = int(errors[row].argmax()), self.outputs[row], self.values[row]
            answer = prediction(self.session.model, output, index).record
            return Mistake(
                row,
                f"{self.class_text(output, index)}, but it is {values[index]:.4g}",
                Target(index),
                f"Evidence for {self.names[index]}",
                {"truth": None, "predicted": answer, "expected": values.tolist()},
            )

        return list(map(mistake, np.argsort(-errors.max(1), kind="stable")[:most].tolist()))

    def truth_text(self, image: InputFile) -> str:
        truth = self.dataset.truths.get(image)
        return numbers_text(truth.values) if truth else ""

    def cells(self, row: int) -> dict[str, str | int]:
        return {"prediction": numbers_text(self.outputs[row]), "probability": "", "correct": ""}

    def tables(self, record: Record) -> list[Exhibit]:
        keys = [key for key in HEADINGS if key in record["values"][0]]
        rows = [
            [row["label"], *("–" if row[key] is None else f"{row[key]:.4g}" for key in keys)]
            for row in record["values"]
        ]
        return [Grid("By output", ["Output", *(HEADINGS[key] for key in keys)], rows)]

    def comparison_fields(self, other: Self) -> Record:
        changes = self.changes(other)
        if not changes:
            return {}
        return {"closer": len(changes["fixed"]), "further": len(changes["broken"])}

    def regressions(self, other: Self, has_limit: bool) -> list[str]:
        """A few wild answers can ruin a regression, and yet be too few to be significant."""
        ours, theirs = self.figure or 0, other.figure or 0
        # Errors that are tiny beside the values' spread double by rounding alone.
        if has_limit or ours <= max(2 * theirs, 0.01 * (self.baseline or (0,))[0]):
            return []
        return [
            f"The mean absolute error has more than doubled, from {theirs:.4g} to {ours:.4g}. "
            "If that is down to a few pictures, and acceptable, set your own limit with --max-drop."
        ]
