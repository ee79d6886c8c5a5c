"""Prints results to standard output, and notices, errors and progress to standard error."""

import json
import os
import sys
import threading
import time
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import TYPE_CHECKING, Any, TextIO

from cnnviz_cli.support.errors import CnnvizError, brief
from cnnviz_cli.support.text import printable, score_text

if TYPE_CHECKING:
    from rich.progress import Progress

Record = dict[str, Any]
Rows = Callable[[Record], Iterable[str]]

# The bar starts late, so a quick run never imports Rich. Without a terminal, lines replace it.
SECONDS_BEFORE_BAR, SECONDS_BETWEEN_LINES = 0.5, 15


class Terminal:
    """A command's two output streams. It also tracks the exit code that its records call for."""

    def __init__(self, out: TextIO, err: TextIO, as_json: bool, quiet: bool) -> None:
        self._out, self._err = out, err
        self._as_json, self._quiet = as_json, quiet
        self._lock = threading.RLock()
        self._bar: Progress | None = None
        self._started: float | None = None
        self._last_line = 0.0
        self.exit_code = 0

    def show(
        self, records: Iterable[Record], rows: Rows | None, heading: str | None = None
    ) -> None:
        """Prints each record as it arrives, and raises the exit code for errors and failed checks.

        Args:
            records: The results.
            rows: Gives a record's lines when --json is off. With None, only errors are printed.
            heading: A line to print before the first rows.
        """
        for record in records:
            failed = "error" in record
            self.exit_code = max(self.exit_code, 2 if failed else record.get("passed") is False)
            if failed:
                self.error(printable(record["error"]))
            if rows is None:
                continue
            if self._as_json:
                self._result(json.dumps(record, ensure_ascii=False, allow_nan=False))
            elif not failed and (lines := [*filter(None, [heading]), *rows(record)]):
                self._result("\n".join(printable(line).rstrip() for line in lines))
                heading = None

    def conclude(self, totals: str) -> None:
        """Prints the last line of a table. With --json it goes to standard error."""
        if self._as_json:
            self.notice(totals)
        else:
            with suppress(BrokenPipeError):
                self._result(printable(totals))

    def notice(self, message: str) -> None:
        if not self._quiet:
            self._say(printable(message), "2")

    def error(self, message: str) -> None:
        self._say("Error: " + "\n".join(map(printable, message.split("\n"))), "31")

    def progress(self, label: str, share_done: float) -> None:
        """Shows progress, from any thread. A share of 1 ends the bar."""
        with self._lock:
            now = time.monotonic()
            if share_done >= 1 or self._quiet:
                self.end_progress()
            elif self._started is None:
                self._started = self._last_line = now
            elif self._err.isatty() and now - self._started > SECONDS_BEFORE_BAR:
                self._bar = self._bar or self._new_bar(label)
                self._bar.update(self._bar.task_ids[0], completed=share_done)
            elif now - self._last_line > SECONDS_BETWEEN_LINES:
                self._last_line = now
                left = (now - self._started) * (1 - share_done) / share_done
                self.notice(f"{label}: {share_done:.0%} done, about {left:.0f} s left")

    def end_progress(self) -> None:
        with self._lock:
            if self._bar:
                self._bar.stop()
            self._bar = self._started = None

    def _new_bar(self, label: str) -> "Progress":
        from rich.console import Console
        from rich.progress import Progress

        bar = Progress(
            *Progress.get_default_columns(),
            "left",
            console=Console(file=self._err),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        bar.add_task(label, total=1)
        bar.start()
        return bar

    def _result(self, text: str) -> None:
        try:
            self._write(self._out, text)
        except BrokenPipeError:
            raise
        except OSError as error:
            raise CnnvizError(f"Cannot write to standard output: {brief(error)}.") from error

    def _say(self, text: str, style: str) -> None:
        coloured = self._err.isatty() and not os.environ.get("NO_COLOR")
        with suppress(OSError):  # nobody is listening, which is no reason to stop
            self._write(self._err, f"\x1b[{style}m{text}\x1b[0m" if coloured else text)

    def _write(self, stream: TextIO, text: str) -> None:
        with self._lock:
            bar = self._bar if stream.isatty() else None
            if bar:
                bar.stop()
            print(text, file=stream, flush=True)
            if bar:
                bar.start()


@contextmanager
def open_terminal(as_json: bool, quiet: bool, debug: bool) -> Iterator[Terminal]:
    """Opens a Terminal, and silences all other output unless `debug` is set.

    It redirects the file descriptors, since TensorFlow and LiteRT also print from C.
    """
    with (
        open(os.devnull, "w", encoding="utf-8") as nowhere,
        _taken(1, 2 if debug else nowhere.fileno()) as out,
        _taken(2, 2 if debug else nowhere.fileno()) as err,
        redirect_stdout(sys.stderr if debug else nowhere),
        redirect_stderr(sys.stderr if debug else nowhere),
    ):
        terminal = Terminal(out, err, as_json, quiet)
        try:
            yield terminal
        finally:
            terminal.end_progress()


@contextmanager
def _taken(descriptor: int, others_go_to: int) -> Iterator[TextIO]:
    """Yields a private copy of a file descriptor, and points the original at `others_go_to`."""
    stream = os.fdopen(os.dup(descriptor), "w", encoding="utf-8", errors="backslashreplace")
    os.dup2(others_go_to, descriptor)
    try:
        yield stream
    finally:
        os.dup2(stream.fileno(), descriptor)
        with suppress(OSError):  # a failed write has been reported already
            stream.close()


def padded(text: str, width: int) -> str:
    """Pads text to a width in terminal cells, where an East Asian character takes two."""
    cells = sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text)
    return text + " " * (width - cells)


def class_cells(entry: Record, label_width: int = 24) -> str:
    """Formats a class of a record as its score, index and label."""
    score = score_text(entry["probability"], entry["logit"])
    return f"  {score:>7}  {entry['index']:>4}  {padded(entry['label'], label_width)}"


def shape_text(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape))


def written(record: Record) -> list[str]:
    """Returns a line for each of the record's output files."""
    verb = "kept" if record.get("skipped") else "wrote"
    return [f"    {verb} {path}" for path in record.get("outputs", ())]


def show_table(
    terminal: Terminal,
    records: Iterable[Record],
    heading: list[str],
    cells: Callable[[Record], list[str]],
) -> None:
    """Shows a short list of records in aligned columns. `cells` gives one record's row."""
    records = list(records)
    widths = [max(map(len, column)) for column in zip(heading, *map(cells, records), strict=True)]

    def line(row: list[str]) -> str:
        return "  ".join(map(padded, row, widths))

    terminal.show(records, lambda record: [line(cells(record))], line(heading))
