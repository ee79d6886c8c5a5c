"""`cnnviz report`."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from cnnviz_cli.images.decode import decode
from cnnviz_cli.images.find import Found
from cnnviz_cli.output.folder import require_replaceable, write_file
from cnnviz_cli.output.report import REPORT_MARK, Card, card, page
from cnnviz_cli.output.stored import Record, new_record
from cnnviz_cli.support import machine
from cnnviz_cli.support.errors import CnnvizError, ImageError
from cnnviz_cli.workflows.parallel import ordered_map
from cnnviz_cli.workflows.results import stored_results

COMMANDS = ("gradcam", "activations", "filters")


def report(
    folder: Path,
    out: Path | None,
    progress: Callable[[str, float], None] = lambda label, done: None,
) -> Iterator[Record]:
    """A record for each picture that cannot be read, then one for the report."""
    results = [result for result in stored_results(folder) if result[1]["command"] in COMMANDS]
    if not results:
        raise CnnvizError(
            f"{folder} holds no picture from gradcam, activations or filters. "
            "Give the folder that they wrote to."
        )
    path = out or folder / "report.html"
    require_replaceable(path, REPORT_MARK)
    start = new_record("report", None)

    def work(result: tuple[Found, Record]) -> Card | Record:
        file, record = result
        try:
            return card(file.relative, record, decode(file.path), len(results))
        except ImageError as error:
            return {**start, "image": file.given, "error": f"{file.given}: {error}"}

    cards = []
    for count, made in enumerate(ordered_map(work, results, machine.cores()), 1):
        progress("report", count / len(results))
        if isinstance(made, Card):
            cards.append(made)
        else:
            yield made
    write_file(path, page(Path(os.path.abspath(folder)).name, cards))
    yield {**start, "results": len(cards), "outputs": [str(path)]}
