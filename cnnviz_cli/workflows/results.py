"""Reading back the results in an output folder."""

from collections.abc import Iterator
from pathlib import Path

from cnnviz_cli.images.find import Found, find_images
from cnnviz_cli.output.stored import SCHEMA, Record, read_record
from cnnviz_cli.support.errors import CnnvizError


def stored_results(folder: Path) -> Iterator[tuple[Found, Record]]:
    """Every PNG under the folder that has a record, in sorted order."""
    if not folder.is_dir():
        raise CnnvizError(f"{folder} is not a folder. Give one that cnnviz wrote with -o.")
    for file in find_images([str(folder)]):
        if record := read_record(file.path):
            if record["schema"] != SCHEMA:
                raise CnnvizError(
                    f"{file.given} was written by a newer cnnviz. Upgrade to read it."
                )
            yield file, record
