"""What `audit` and `check` start from, whether it came from the command line or from Python."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from cnnviz_cli.audit.comparison import OtherModel
from cnnviz_cli.audit.context import Context
from cnnviz_cli.audit.grouping import named_groups
from cnnviz_cli.datasets.dataset import Dataset
from cnnviz_cli.datasets.split_table import read_split_table
from cnnviz_cli.datasets.without_model import read_without_model
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.options.review import ReviewOptions
from cnnviz_cli.running.session import Session
from cnnviz_cli.store.scores import PictureCache
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.tasks.evaluation import Evaluation
from cnnviz_cli.tasks.pictures_only import PicturesOnly


@dataclass(frozen=True)
class Inputs:
    """A model and its pictures.

    Attributes:
        session: The model.
        images: Files as they were found, or a data set from memory. Every shard gets all of them,
            so that all read the truth alike.
        training: The pictures given as --train.
        other: The model given as --against.
        resized: Opens the model for another input size, if the user had to choose one.
        labels: The value of --labels, for a session without a model.
    """

    session: Session
    images: Sequence[InputFile] | Dataset
    training: Sequence[InputFile] = ()
    other: OtherModel | None = None
    resized: Callable[[Size], Session] | None = None
    labels: Path | Sequence[str] | None = None

    @property
    def evaluation(self) -> type[Evaluation]:
        return self.session.probe.task.evaluation if self.session.has_model else PicturesOnly

    def read(self, options: ReviewOptions) -> tuple[Session, Dataset]:
        """Reads the truth. The session comes back with any class names that the data gave it."""
        session = self.session
        dataset = self._truth(self.images, options)
        if dataset.labels and session.has_model:
            session = session.with_choices(chosen_labels=dataset.labels)
        for notice in dataset.notices:
            session.say_once(notice)
        if options.group:  # a wrong one is refused before the long work
            named_groups(dataset, dataset.images, options.group)
        return session, dataset

    def _truth(self, images: Sequence[InputFile] | Dataset, options: ReviewOptions) -> Dataset:
        """A table of `cnnviz split` gives only the splits, where the truth lies in label files."""
        session, evaluation = self.session, self.evaluation
        if not session.has_model:
            assert not isinstance(images, Dataset)
            return read_without_model(images, options, self.labels)
        is_apart = evaluation.has_label_files and not isinstance(images, Dataset)
        if not (table := read_split_table(options.table) if is_apart else None):
            return evaluation.read_truth(images, session.model, options)
        truth = replace(options, truth=table.truth)
        return table.applied_to(evaluation.read_truth(images, session.model, truth))

    def context(
        self, scored: Evaluation, cache: PictureCache, sample: int, options: ReviewOptions
    ) -> Context:
        """What the checks are given."""
        dataset = scored.dataset

        def with_training() -> Dataset:
            # The table may not list them, and they may have no labels at all.
            for chosen in (options, ReviewOptions()) if self.training else ():
                with suppress(CnnvizError):
                    own = self._truth(self.training, chosen)
                    columns = {
                        k: {**own.columns.get(k, {}), **v} for k, v in dataset.columns.items()
                    }
                    is_alike = not own.labels or own.labels.names == scored.names
                    truths = {**(own.truths if is_alike else {}), **dataset.truths}
                    return replace(dataset, truths=truths, columns=columns)
            return dataset

        training = self.all_training(dataset)
        return Context(scored, cache, training, sample, self.resized, options.group, with_training)

    def for_session(self, session: Session, options: ReviewOptions) -> "Inputs":
        """Takes the session that `read` gave, and refuses what it cannot do before any work."""
        if options.threshold is not None and session.has_model:
            session.probe.task.evaluation.require_threshold(session.model)
        return replace(self, session=session, other=self.other and self.other.matched_to(session))

    def announce(self, dataset: Dataset) -> list[str]:
        """Says what was assumed of the models and the data, and returns those notices."""
        notices = [*self.session.announce(), *dataset.notices]
        for notice in notices:
            self.session.say_once(notice)
        return notices

    def all_training(self, dataset: Dataset) -> list[InputFile]:
        """The pictures of --train, and those that the set itself lists for training."""
        own = dataset.training() | dataset.also_trained
        both = [*self.training, *(image for image in dataset.images if image in own)]
        return list({image.path.absolute(): image for image in both}.values())
