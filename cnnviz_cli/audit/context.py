"""What a check is given, and what it returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeVar, cast

from cnnviz_cli.audit.marks.study import SAMPLE, Study, study_classes
from cnnviz_cli.datasets.dataset import Dataset, Problem
from cnnviz_cli.datasets.folders import NO_PICTURE, passed_over
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.render.exhibits import Exhibit
from cnnviz_cli.running.session import Session
from cnnviz_cli.store.scores import PictureCache
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.tasks.classes.evaluation import ClassEvaluation
from cnnviz_cli.tasks.evaluation import Evaluation

Status = Literal["problem", "caution", "not_run", "clear"]  # the worst first


@dataclass(frozen=True)
class Finding:
    """The result of one check. The terminal, page, record, CSV, JUnit and gate all show it.

    Attributes:
        status: `problem` was shown by experiment or is certain. `caution` is worth a look.
            `clear` holds only for what the summary says was tried. `not_run` says nothing.
        summary: One or two plain sentences with the numbers. If not run, the reason.
        advice: What to do next. If not run, what would let it run.
        fields: Added to the audit's record. Any `InputFile` in them is written as its name.
        flagged: A few words for each picture concerned, the clearest first. They fill the check's
            column of the CSV, and a failing gate draws the first few.
        exhibits: Tables and strips of pictures, for the page.
        is_untested: Part of what the user asked for could not be tested, so a gate fails.
    """

    status: Status
    summary: str
    advice: str = ""
    fields: Mapping[str, Any] = field(default_factory=dict)
    flagged: Mapping[InputFile, str] = field(default_factory=dict)
    exhibits: Sequence[Exhibit] = ()
    is_untested: bool = False

    def entry(self, name: str) -> dict[str, str]:
        """Its entry in a record's `checks`."""
        return {"name": name, "status": self.status, "summary": self.summary, "advice": self.advice}


Made = TypeVar("Made")


@dataclass(frozen=True)
class Context:
    """The model and pictures under audit.

    Attributes:
        scored: The held-out pictures with their truth, the model and its outputs.
        cache: Keeps an array for each picture between runs and shards.
        training: The training pictures, from --train or the set's own split. They may be none.
        sample: The most pictures to search for marks.
        resized: Opens the model for another input size, if the user had to choose one.
        group: The value of --group.
        read_training: Gives the data set with the truth and columns of --train added.
    """

    scored: Evaluation
    cache: PictureCache
    training: Sequence[InputFile] = ()
    sample: int = SAMPLE
    resized: Callable[[Size], Session] | None = None
    group: str | None = None
    read_training: Callable[[], Dataset] | None = None
    _made: dict[object, Any] = field(default_factory=dict, init=False)

    def once(self, function: Callable[["Context"], Made]) -> Made:
        """Return `function(self)`, which runs only for the first check that asks."""
        if function not in self._made:
            self._made[function] = function(self)
        return cast(Made, self._made[function])

    @cached_property
    def with_training(self) -> Dataset:
        return self.read_training() if self.read_training else self.scored.dataset

    @cached_property
    def lost_training(self) -> list[Problem]:
        """Training rows with no file, and training files that cannot be read as pictures."""
        dataset = self.scored.dataset
        trained_on, lost = dataset.training(), dict[InputFile, Problem]()
        for problem in dataset.problems:
            if problem.image in trained_on and problem.cause in ("no file", "passed over"):
                lost.setdefault(problem.image, problem)
        own = set(dataset.images)
        for file in passed_over([image for image in self.training if image not in own]):
            lost.setdefault(file, Problem("passed over", file, NO_PICTURE))
        return list(lost.values())

    @property
    def classified(self) -> ClassEvaluation:
        """`scored`, for a check whose row says that it needs classes."""
        assert isinstance(self.scored, ClassEvaluation)
        return self.scored

    @cached_property
    def studies(self) -> list[Study]:
        """Each class's maps and marks. The page shows the maps, so they are made only once."""
        has_classes = isinstance(self.scored, ClassEvaluation)
        return (
            study_classes(self.classified, self.sample)
            if has_classes and self.scored.session.takes == "photos"
            else []
        )
