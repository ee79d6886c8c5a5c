"""Accounts for everything that was found: each file, row and label is in exactly one place."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from cnnviz_cli.datasets.dataset import Problem
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.running.session import Session, pipeline_text
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.text import counted

# What was left out for each cause, as a noun and the words after it.
CAUSES = {
    "unreadable": ("picture", "that could not be read"),
    "unknown label": ("picture", "with no usable label"),
    "no row": ("picture", "with no row"),
    "no file": ("label", "with no file"),
    "passed over": ("file", "with a label that cnnviz cannot read as pictures"),
    "not asked for": ("label", "for files that were not asked for"),
    "set aside": ("picture", "that the table sets aside"),
}


@dataclass(frozen=True)
class Ledger:
    judged: int
    training: int
    left_out: Sequence[Problem]

    @classmethod
    def of(
        cls,
        pictures: Iterable[InputFile],
        judged: Collection[InputFile],
        training: Iterable[InputFile],
        problems: Sequence[Problem],
    ) -> "Ledger":
        """Sorts all that was found, and raises if anything has no place or has two.

        Args:
            pictures: Those that this run was given.
            judged: Those that its figures are about.
            training: Those that the model was trained on. One that is judged too counts as judged.
            problems: Why each of the others cannot be judged. A picture's first problem counts.
        """
        places = {image.path.absolute() for image in judged}
        trained_on = {image for image in training if image.path.absolute() not in places}
        left_out: dict[InputFile, Problem] = {}
        names = {image.path.name for image in trained_on}
        for problem in problems:
            # The table's rows for the pictures of --train are counted with those.
            is_theirs = problem.cause == "not asked for" and problem.image.path.name in names
            if problem.cause in CAUSES and problem.image not in trained_on and not is_theirs:
                left_out.setdefault(problem.image, problem)
        counts = Counter([*judged, *trained_on, *left_out])
        for image in [*pictures, *counts]:
            if counts[image] != 1:
                raise CnnvizError(
                    f"{image.given} was counted {counts[image]} times, so the figures cannot be "
                    "trusted. This is a fault in cnnviz; please report it."
                )
        return cls(len(judged), len(trained_on), list(left_out.values()))

    @property
    def faults(self) -> list[Problem]:
        """What should have been judged, and was not."""
        return [problem for problem in self.left_out if problem.is_fault]

    @property
    def record(self) -> dict[str, int]:
        counts = {"judged": self.judged, "training": self.training, "left_out": len(self.left_out)}
        return {"found": sum(counts.values()), **counts}

    def text(self, truth: str | None, session: Session) -> str:
        """The ledger in a line, with where the truth came from and how the pictures were fed."""
        causes = f" ({causes_text(self.left_out)})" if self.left_out else ""
        pipeline = f"Fed at {pipeline_text(session)}." if session.has_model else ""
        source = f"The truth is from {truth}" if truth else "There is no truth"
        return (
            f"Found {self.record['found']:,}: {self.judged:,} judged, {self.training:,} for "
            f"training, {len(self.left_out):,} left out{causes}. {source}. {pipeline}"
        ).strip()


def causes_text(problems: Iterable[Problem]) -> str:
    """Counts the problems by cause, such as "2 pictures with no row, 1 label with no file"."""
    counts = Counter[str](problem.cause for problem in problems)
    return ", ".join(
        f"{counted(counts[cause], noun)} {words}"
        for cause, (noun, words) in CAUSES.items()
        if counts[cause]
    )
