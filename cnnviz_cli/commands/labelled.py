"""What `why` and `concepts` share: the models that they take, and the classes of their pictures."""

from collections.abc import Sequence

from cnnviz_cli.datasets.dataset import Dataset
from cnnviz_cli.datasets.reading import read_dataset
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.options.looking import TruthOptions
from cnnviz_cli.running.session import Session
from cnnviz_cli.support.errors import CnnvizError


def require_whole_pictures(session: Session, command: str) -> None:
    """Refuses a detector or a segmenter."""
    if not session.probe.task.is_per_picture:
        raise CnnvizError(
            f"`{command}` needs one score for each class, and {session.model.name} scores boxes or "
            "pixels. `gradcam` explains those."
        )


def with_truth(
    session: Session, images: Sequence[InputFile], options: TruthOptions
) -> tuple[Session, Dataset]:
    """Reads the truth as the audit does. The session gets any class names that the data gave."""
    session.announce_passed_over(images)
    dataset = read_dataset(
        images, session.model, options.truth, options.truth_column, options.path_column
    )
    if dataset.labels:
        session = session.with_choices(chosen_labels=dataset.labels)
    return session, dataset
