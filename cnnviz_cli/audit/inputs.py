"""What `audit` and `check` start from, whether it came from the command line or from Python."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from cnnviz_cli.audit.comparison import OtherModel
from cnnviz_cli.datasets.dataset import Dataset
from cnnviz_cli.images.find import Found
from cnnviz_cli.options.review import ReviewOptions
from cnnviz_cli.running.session import Session
from cnnviz_cli.support.arrays import Size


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
    """

    session: Session
    images: Sequence[Found] | Dataset
    training: Sequence[Found] = ()
    other: OtherModel | None = None
    resized: Callable[[Size], Session] | None = None

    def read(self, options: ReviewOptions) -> tuple[Session, Dataset]:
        """Reads the truth. The session comes back with any class names that the data gave it."""
        session = self.session
        dataset = session.probe.task.evaluation.read_truth(self.images, session.model, options)
        if dataset.labels:
            session = session.with_choices(chosen_labels=dataset.labels)
        for notice in dataset.notices:
            session.say_once(notice)
        return session, dataset

    def for_session(self, session: Session, options: ReviewOptions) -> "Inputs":
        """Takes the session that `read` gave, and refuses what it cannot do before any work."""
        if options.threshold is not None:
            session.probe.task.evaluation.require_threshold(session.model)
        return replace(self, session=session, other=self.other and self.other.matched_to(session))

    def announce(self, dataset: Dataset) -> list[str]:
        """Says what was assumed of the models and the data, and returns those notices."""
        notices = [*self.session.announce(), *dataset.notices]
        for notice in notices:
            self.session.say_once(notice)
        return notices

    def all_training(self, dataset: Dataset) -> list[Found]:
        """The pictures of --train, and those that the set itself lists for training."""
        own = dataset.training() | dataset.also_trained
        both = [*self.training, *(image for image in dataset.images if image in own)]
        return list({image.path.absolute(): image for image in both}.values())
