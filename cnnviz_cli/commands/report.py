"""`cnnviz report`: gathers a folder of results into one HTML page."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from cnnviz_cli.images.decode import decode
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.render.pages import REPORT_MARK, Card, card, classes_in, page
from cnnviz_cli.running.parallel import ordered_map
from cnnviz_cli.store.folder import require_replaceable, write_file
from cnnviz_cli.store.records import Record, new_record
from cnnviz_cli.store.results import read_again, stored_results
from cnnviz_cli.support import machine
from cnnviz_cli.support.errors import CnnvizError, ImageError

COMMANDS = ("gradcam", "why", "concepts", "activations", "filters", "check")
SUFFIXES = (".html", ".htm", "")


def report(
    folder: Path,
    out: Path | None,
    progress: Callable[[str, float], None] = lambda label, done: None,
) -> Iterator[Record]:
    """Writes the page. Yields a record for each unreadable picture, and then one for the page."""
    path = out or folder / "report.html"
    if path.suffix.lower() not in SUFFIXES:
        raise CnnvizError(
            f"The report is an HTML page, so --out cannot end in {path.suffix}. "
            f"Give {path.with_suffix('.html')}; a browser can print it to PDF."
        )
    files, classes = [], set()
    for file, record in stored_results(folder):
        if record["command"] in COMMANDS and file.path.suffix.lower() == ".png":
            files.append(file)
            classes.update(classes_in(record))
    if not files:
        raise CnnvizError(
            f"{folder} holds no picture from {', '.join(COMMANDS)}. "
            "Give the folder that they wrote to."
        )
    require_replaceable(path, REPORT_MARK)
    start, unreadable = new_record("report", None), []

    def work(file: InputFile) -> Card | Record:
        try:
            return card(file.relative, read_again(file.given), decode(file.path), len(files))
        except ImageError as error:
            return {**start, "image": file.given, "error": f"{file.given}: {error}"}

    def cards() -> Iterator[Card]:
        for count, made in enumerate(ordered_map(work, files, machine.cores()), 1):
            progress("report", count / len(files))
            if isinstance(made, Card):
                yield made
            else:
                unreadable.append(made)

    write_file(path, page(Path(os.path.abspath(folder)).name, classes, cards()))
    yield from unreadable
    yield {**start, "results": len(files) - len(unreadable), "outputs": [str(path)]}
