"""The JUnit file and the summary, which tell of this run however it ends."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from cnnviz_cli.options.model import ModelOptions
from cnnviz_cli.options.review import CheckOptions
from cnnviz_cli.output import ci
from cnnviz_cli.output.folder import append_text, require_replaceable, write_file
from cnnviz_cli.output.stored import Record
from cnnviz_cli.support.errors import CnnvizError, explained

UNFINISHED = "The run has not finished: it is still going, or it was killed."


@dataclass
class CiFiles:
    junit: Path | None
    summary: Path | None
    model: str
    inputs: Sequence[Path] = ()  # text files that a slip must not append to
    verdicts: list[Record] = field(default_factory=list)

    @classmethod
    def of(cls, options: CheckOptions, model: ModelOptions) -> "CiFiles":
        name = Path(model.model).name if isinstance(model.model, str) else "the model"
        inputs = [path for path in (model.labels, options.truth) if isinstance(path, Path)]
        return cls(options.junit, options.summary, name, inputs)

    @contextmanager
    def telling(self) -> Iterator[None]:
        """Report on the run inside the block, with the verdicts that pass through `noted`."""
        try:
            self._write_junit(UNFINISHED)  # a killed process gets no last word
            self._append_summary("")
            yield
            self._write_junit()
            self._append_summary(ci.markdown(self.verdicts, self.model))
        except BaseException as error:
            self.stopped(explained(error) if isinstance(error, Exception) else "Interrupted.")
            raise

    def noted(self, records: Iterable[Record]) -> Iterator[Record]:
        for record in records:
            self.model = record["model"]
            self.verdicts.append(
                {key: record[key] for key in (*ci.FIELDS, *ci.LISTS) if key in record}
            )
            yield record

    def stopped(self, cause: str) -> None:
        """Report that the run ended early. A write error is dropped, lest it hide the cause."""
        with suppress(CnnvizError):
            self._write_junit(cause)
        with suppress(CnnvizError):
            self._append_summary(ci.markdown(self.verdicts, self.model, cause))

    def _write_junit(self, stopped: str | None = None) -> None:
        if not self.junit:
            return
        require_replaceable(self.junit, ci.JUNIT_MARK)
        content = ci.junit(self.verdicts, self.model, stopped)
        try:
            write_file(self.junit, content)
        except CnnvizError as error:
            try:  # a read-only or full folder takes no new file, but the old one must not stand
                self.junit.write_bytes(content)
            except OSError:
                with suppress(OSError):  # nor may part of the new one
                    os.truncate(self.junit, 0)
                    self.junit.unlink()
                raise error from None

    def _append_summary(self, text: str) -> None:
        if self.summary:
            append_text(self.summary, text, [*self.inputs, *filter(None, [self.junit])])
