import shutil
import textwrap
from collections.abc import Iterator

from cnnviz_cli.cli.command import Images, open_lens, paths_of
from cnnviz_cli.cli.terminal import Record, Terminal, padded, written
from cnnviz_cli.options.model import ModelOptions
from cnnviz_cli.options.review import AuditOptions
from cnnviz_cli.support.text import counted

EXAMPLE = "cnnviz audit val/ -m model.keras --train train/"
MOST_CLASSES, WIDEST = 6, 100


def audit(terminal: Terminal, images: Images, options: AuditOptions, model: ModelOptions) -> None:
    """Find what is wrong with a model and its data: shortcuts, leaks, mistakes."""
    from cnnviz_cli.api.auditing import run_audit_without_model
    from cnnviz_cli.audit.table import needs_model
    from cnnviz_cli.running.session import NoModel

    paths = paths_of(images)
    if needs_model(options):
        records = open_lens(model, terminal).run(options, paths)
    else:
        session = NoModel.of(model.range, terminal.notice, terminal.progress)
        records = run_audit_without_model(session, paths, options, model.labels)
    terminal.show(records, _rows)


def _rows(record: Record) -> Iterator[str]:
    from cnnviz_cli.audit.verdict import folded

    if "shard" in record:
        yield f"Shard {record['shard']} has scored {counted(record['images'], 'picture')}."
        yield "When all have, run once more with --skip-existing in place of --shard."
        return
    checks, idle = folded(record["checks"])
    of_checks = {check["summary"] for check in record["checks"]}
    before = {
        check["name"]: check["status"] for check in record.get("against", {}).get("checks", ())
    }
    yield f"Audit of {record['model'] or 'the data'}"
    yield from _wrapped("", record["ledger_text"])
    yield ""
    yield from _wrapped("", record["verdict"])
    for finding in record["findings"]:
        if finding not in of_checks:
            yield from _wrapped("- ", finding)
    yield ""
    width = max(len(check["name"]) for check in record["checks"])
    for check in checks:
        status = {"problem": "PROBLEM", "not_run": "not run"}.get(check["status"], check["status"])
        text = f"{check['summary']} {check['advice']}"
        if check["name"] in before:
            text = f"[before: {before[check['name']].replace('_', ' ')}] {text}"
        yield from _wrapped(f"{status:7}  {check['name']:{width}}  ", text)
    for sentence in idle:
        yield from _wrapped("not run  ", sentence)
    yield from _class_rows([row for row in record["classes"] if row["count"]])
    yield ""
    yield from (line.strip() for line in written(record))


def _wrapped(start: str, text: str) -> list[str]:
    return textwrap.wrap(
        text,
        max(min(shutil.get_terminal_size().columns, WIDEST), 50),
        initial_indent=start,
        subsequent_indent=" " * len(start),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _class_rows(classes: list[Record]) -> Iterator[str]:
    if not classes:
        return
    more = len(classes[MOST_CLASSES:])
    measures = [] if classes[0]["recall"] is None else ["recall", "precision"]
    measures += [key for key in ("iou", "dice") if key in classes[0]]
    if more:
        classes = sorted(classes, key=lambda row: (row["recall"] or 0, -row["count"]))
    width = max(5, *(len(row["label"]) for row in classes[:MOST_CLASSES]))
    yield ""
    yield "  ".join(["", padded("class", width), "count".rjust(8), *(m.rjust(6) for m in measures)])
    for row in classes[:MOST_CLASSES]:
        shares = [
            ("-" if row[m] is None else f"{row[m]:.1%}").rjust(max(len(m), 6)) for m in measures
        ]
        yield "  ".join(["", padded(row["label"], width), f"{row['count']:>8,}", *shares])
    if more:
        yield f"  and {more:,} more, which {'do no worse' if measures else 'are no commoner'}"
