from collections.abc import Iterator
from typing import Annotated

from cnnviz_cli.cli.options import Batch, Images, ModelOptions, number
from cnnviz_cli.cli.tables import class_cells
from cnnviz_cli.cli.terminal import Record, Terminal

EXAMPLE = "cnnviz predict photos/ --top 3"


def predict(
    terminal: Terminal,
    images: Images,
    model: ModelOptions,
    batch: Batch,
    top: Annotated[int, number("How many classes.", 1, 10**6)] = 5,
) -> None:
    """Name the likeliest classes of each image."""
    from cnnviz_cli.workflows.predict import predict

    found = batch.find(images)
    terminal.show(predict(batch.session(model, terminal), found, top), _rows)


def _rows(record: Record) -> Iterator[str]:
    yield record["image"]
    yield from map(class_cells, record["predictions"])
