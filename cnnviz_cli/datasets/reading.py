"""The one way that `audit` and `check` get their truth."""

from collections.abc import Sequence
from pathlib import Path

from cnnviz_cli.datasets.dataset import Dataset
from cnnviz_cli.datasets.folders import from_folders
from cnnviz_cli.datasets.rows import from_table
from cnnviz_cli.images.find import Found, distinct
from cnnviz_cli.models.model import Model
from cnnviz_cli.support.errors import CnnvizError


def read_dataset(
    images: Sequence[Found] | Dataset,
    model: Model,
    table: Path | None = None,
    truth_columns: Sequence[str] = (),
    path_column: str | None = None,
) -> Dataset:
    """Return the pictures with their truth, from a table or else from their folders.

    Args:
        images: Files as they were found, or a data set that came from memory with its truth.
        model: The model whose classes the truth should name.
        table: The file given as --truth.
        truth_columns: The table's headings of the truth, if the user gave them.
        path_column: The table's heading of the paths, if the user gave it.
    """
    if (truth_columns or path_column) and not table:
        raise CnnvizError("--truth-column and --path-column need a table. Give it with --truth.")
    if isinstance(images, Dataset):
        return images
    if table:
        return from_table(distinct(images), model, table, truth_columns, path_column)
    return from_folders(distinct(images), model)
