import shutil
import textwrap
from collections.abc import Iterator

from cnnviz_cli.cli.command import Images, open_lens, paths_of
from cnnviz_cli.cli.tables import padded, written
from cnnviz_cli.cli.terminal import Record, Terminal
from cnnviz_cli.options.model import ModelOptions
from cnnviz_cli.options.review import AuditOptions
from cnnviz_cli.support.text import counted

EXAMPLE = "cnnviz audit val/ -m model.keras"
MOST_CLASSES, WIDEST = 6, 100


def audit(terminal: Terminal, images: Images, options: AuditOptions, model: ModelOptions) -> None:
    """Find what is wrong with a model: shortcuts, mistakes, inputs."""
    paths = paths_of(images)
    terminal.show(open_lens(model, terminal).run(options, paths), _rows)


def _rows(record: Record) -> Iterator[str]:
    count = counted(record["images"], "picture")
    if "shard" in record:
        yield f"Shard {record['shard']} has scored {count}."
        yield "When all have, run once more with --skip-existing in place of --shard."
        return
    width = min(shutil.get_terminal_size().columns, WIDEST)
    yield f"Audit of {record['model']}"
    yield ""
    for finding in record["findings"]:
        yield from textwrap.wrap(
            finding,
            width,
            initial_indent="- ",
            subsequent_indent="  ",
            break_long_words=False,
            break_on_hyphens=False,
        )
    yield from _class_rows([one for one in record["classes"] if one["count"]])
    yield ""
    yield from (line.strip() for line in written(record))


def _class_rows(classes: list[Record]) -> Iterator[str]:
    if not classes:
        return
    more = len(classes[MOST_CLASSES:])
    known = classes[0]["recall"] is not None
    if more:
        classes = sorted(classes, key=lambda one: (one["recall"] or 0, -one["count"]))[
            :MOST_CLASSES
        ]
    width = max(5, *(len(one["label"]) for one in classes))
    yield ""
    yield f"  {padded('class', width)}  pictures" + "  recall  precision" * known
    for one in classes:
        recall, precision = (
            "-" if one[key] is None else f"{one[key]:.1%}" for key in ("recall", "precision")
        )
        shares = f"  {recall:>6}  {precision:>9}" * known
        yield f"  {padded(one['label'], width)}  {one['count']:>8,}{shares}"
    if more:
        yield f"  and {more:,} more, which {'do no worse' if known else 'are no commoner'}"
