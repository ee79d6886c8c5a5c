"""The results of `check` as JUnit XML and as Markdown, which are written however a run ends."""

import html
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from cnnviz_cli.options.model import ModelOptions
from cnnviz_cli.options.review import CheckOptions
from cnnviz_cli.store.folder import append_text, require_replaceable, write_file
from cnnviz_cli.store.records import Record
from cnnviz_cli.support.errors import CnnvizError, explained
from cnnviz_cli.support.text import counted, printable

JUNIT_MARK = b'<testsuites name="cnnviz"'
# All that is used here of a record: single fields, and lists of pictures with their titles.
FIELDS = (
    "model",
    "image",
    "check",
    "summary",
    "passed",
    "failures",
    "mistakes",
    "error",
    "ledger_text",
)
LISTS = {"broken": "Broken", "fixed": "Fixed", "passed_over": "Passed over"}
GATES = {"against": "comparison"}
OUTCOMES = {True: "passed", False: "failed"}
MOST_LISTED = 30
MOST_SUMMARY_ROWS = 200  # CI services cut a job's summary at about a megabyte


def totals(records: Sequence[Record], model: str, is_whole: bool = True) -> str:
    """The last line of a run, which starts with its verdict unless the run was cut short."""
    gates = [
        f"the {GATES.get(record['check'], record['check'])} check {OUTCOMES[record['passed']]}"
        for record in sorted(records, key=lambda record: record["passed"])
        if "check" in record
    ]
    start = f"{OUTCOMES[all(r['passed'] for r in records)].upper()}: " if is_whole else ""
    images = [record for record in records if "check" not in record]
    missed = sum(record["passed"] and "mistakes" in record for record in images)
    passed = sum(record["passed"] for record in images) - missed
    errors = sum("error" in record for record in images)
    others = {"failed": len(images) - passed - missed - errors, "could not be used": errors}
    if gates:
        gates += [f"{counted(count, 'image')} {what}" for what, count in others.items() if count]
        return f"{start}with {model}, {'; '.join(gates)}."
    rest = "".join(f"; {n:,} {what}" for what, n in {"missed": missed, **others}.items() if n)
    return f"{start}{passed:,} of {counted(len(images), 'image')} passed with {model}{rest}."


def junit(records: Sequence[Record], model: str, stopped: str | None = None) -> bytes:
    """`stopped` is why the run ended early, if it did."""
    if stopped:
        run = {"model": model, "image": "the run", "passed": False}
        records = [*records, {**run, "failures": stopped.splitlines(), "error": stopped}]
    errors = sum("error" in record for record in records)
    counts = {
        "tests": str(len(records)),
        "failures": str(sum(not record["passed"] for record in records) - errors),
        "errors": str(errors),
    }
    root = ElementTree.Element("testsuites", {"name": "cnnviz", **counts})
    suite = ElementTree.SubElement(root, "testsuite", {"name": "cnnviz check", **counts})
    for record in records:
        case = ElementTree.SubElement(
            suite, "testcase", classname=printable(record["model"]), name=printable(_name(record))
        )
        if not record["passed"]:
            sentences = list(map(printable, record["failures"]))
            kind = "error" if "error" in record else "failure"
            ElementTree.SubElement(case, kind, message=" ".join(sentences)).text = "\n".join(
                sentences
            )
        if "check" in record:
            told = [record["summary"], *_lists(record)]
            ElementTree.SubElement(case, "system-out").text = "\n".join(map(printable, told))
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True)) + b"\n"


def markdown(records: Sequence[Record], model: str, stopped: str | None = None) -> str:
    failed = [record for record in records if not record["passed"]]
    failed.sort(key=lambda record: "check" not in record)  # the gates must not be cut off
    lines = ["", f"### cnnviz check: {'failed' if failed or stopped else 'passed'}"]
    if stopped:
        lines += ["", f"The run stopped: {_literal(' '.join(stopped.split()))}"]
    if records or not stopped:
        sentence = totals(records, _literal(model), not stopped)
        lines += ["", f"Until then, {sentence}" if stopped else sentence]
    for record in records[-1:]:
        lines += ["", _literal(record["ledger_text"])] if "ledger_text" in record else []
    if failed:
        lines += ["", "| Check or image | What failed |", "|---|---|"]
        lines += [
            f"| {_literal(_name(record))} | {_literal(' '.join(record['failures']))} |"
            for record in failed[:MOST_SUMMARY_ROWS]
        ]
    if len(failed) > MOST_SUMMARY_ROWS:
        lines += ["", f"{len(failed) - MOST_SUMMARY_ROWS} more failed; see the job's log."]
    for record in records:
        if "check" in record:
            is_told = any(record["summary"][:-1] in failure for failure in record["failures"])
            if not is_told:
                lines += ["", f"**{record['check']}**: {_literal(record['summary'])}"]
            lines += [f"\n- {_literal(line)}" for line in _lists(record)]
    return "\n".join(lines) + "\n"


def _lists(record: Record) -> Iterator[str]:
    for key, title in LISTS.items():
        if names := record.get(key):
            more = f" and {len(names) - MOST_LISTED:,} more" if names[MOST_LISTED:] else ""
            yield f"{title} ({len(names):,}): {', '.join(names[:MOST_LISTED])}{more}"


def _name(record: Record) -> str:
    """A check on the whole set has no image."""
    return str(record["check"] if "check" in record else record["image"])


def _literal(text: str) -> str:
    # Backslashes for Markdown's own syntax, mathematics, mentions, emoji and bare links.
    special = r"[\\`*_\[\]|!#$~@]|:(?=\S)|(?<=www)\."
    return html.escape(re.sub(special, r"\\\g<0>", printable(text)), quote=False)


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
            self._append_summary(markdown(self.verdicts, self.model))
        except BaseException as error:
            self.stopped(explained(error) if isinstance(error, Exception) else "Interrupted.")
            raise

    def noted(self, records: Iterable[Record]) -> Iterator[Record]:
        for record in records:
            self.model = record["model"]
            self.verdicts.append({key: record[key] for key in (*FIELDS, *LISTS) if key in record})
            yield record

    def stopped(self, cause: str) -> None:
        """Report that the run ended early. A write error is dropped, lest it hide the cause."""
        with suppress(CnnvizError):
            self._write_junit(cause)
        with suppress(CnnvizError):
            self._append_summary(markdown(self.verdicts, self.model, cause))

    def _write_junit(self, stopped: str | None = None) -> None:
        if not self.junit:
            return
        require_replaceable(self.junit, JUNIT_MARK)
        content = junit(self.verdicts, self.model, stopped)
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
