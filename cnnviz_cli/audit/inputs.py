"""What `audit` and `check` start from, whether it came from the command line or from Python."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cnnviz_cli.audit.comparison import MatchedRival, Rival
from cnnviz_cli.datasets.dataset import Dataset
from cnnviz_cli.datasets.reading import read_dataset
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
        rival: The model given as --against.
        resized: Opens the model for another input size, if the user had to choose one.
    """

    session: Session
    images: Sequence[Found] | Dataset
    training: Sequence[Found] = ()
    rival: Rival | None = None
    resized: Callable[[Size], Session] | None = None

    def read(self, options: ReviewOptions) -> tuple[Session, Dataset]:
        """Read the truth. The session comes back with any class names that the data gave it."""
        session = self.session
        dataset = read_dataset(
            self.images, session.model, options.table, options.truth_column, options.path_column
        )
        if dataset.labels:
            session = session.with_choices(chosen_labels=dataset.labels)
        for notice in dataset.notices:
            session.say_once(notice)
        return session, dataset

    @staticmethod
    def announce(
        session: Session, dataset: Dataset, rival: Rival | MatchedRival | None
    ) -> list[str]:
        """Say what was assumed of the models and the data, and return those notices."""
        notices = [*session.announce(), *dataset.notices, *(rival.notices if rival else ())]
        for notice in notices:
            session.say_once(notice)
        return notices

    def all_training(self, dataset: Dataset) -> list[Found]:
        """The pictures of --train, and those of the set's own training split."""
        own = dataset.training()
        both = [*self.training, *(image for image in dataset.images if image in own)]
        return list({image.path.absolute(): image for image in both}.values())
