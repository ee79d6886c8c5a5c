"""The commands split and augment, and their rows."""

from collections.abc import Iterator

from cnnviz_cli.cli.command import Images, paths_of
from cnnviz_cli.cli.terminal import Record, Terminal, padded, written
from cnnviz_cli.options.review import AugmentOptions, SplitOptions
from cnnviz_cli.support.text import counted

SPLIT_EXAMPLE = "cnnviz split data/ --group patient --copy -o splits/"
AUGMENT_EXAMPLE = "cnnviz augment train/ --audit cnnviz-out/audit.model.1a2b3c4d.json -o extra/"
MOST_ROWS = 12


def split(terminal: Terminal, images: Images, options: SplitOptions) -> None:
    """Split a data set so that no copy and no group is on two sides."""
    from cnnviz_cli.commands.split import split
    from cnnviz_cli.images.decode import large_pictures
    from cnnviz_cli.running.session import NoModel

    session = NoModel.of(options.range, terminal.notice, terminal.progress)
    with large_pictures:
        terminal.show(split(session, paths_of(images), options), _split_rows)


def augment(terminal: Terminal, images: Images, options: AugmentOptions) -> None:
    """Write counter-examples for the shortcuts that an audit proved."""
    from cnnviz_cli.commands.augment import augment
    from cnnviz_cli.images.decode import large_pictures
    from cnnviz_cli.running.session import NoModel

    session = NoModel.of(options.range, terminal.notice, terminal.progress)
    with large_pictures:
        terminal.show(augment(session, paths_of(images), options), _augment_rows)


def _split_rows(record: Record) -> Iterator[str]:
    keys, aside = [*record["splits"], "groups"], record["set_aside"]
    rows = [
        *record["classes"][:MOST_ROWS],
        {"label": "all", **record["splits"], "groups": record["groups"]},
    ]
    width = max(5, *(len(row["label"]) for row in rows))
    yield padded("class", width) + "".join(f"{key:>9}" for key in keys)
    for row in rows:
        yield padded(row["label"], width) + "".join(f"{row[key]:>9,}" for key in keys)
    if more := len(record["classes"][MOST_ROWS:]):
        yield f"--json has {counted(more, 'more class', 'more classes')}."
    if aside:
        yield f"Set aside: {counted(len(aside), 'picture')}, which the table lists."
        yield from (f"    {one['image']}: {one['reason']}" for one in aside[:MOST_ROWS])
    yield from (line.strip() for line in written(record))


def _augment_rows(record: Record) -> Iterator[str]:
    edits = ", ".join(f"{count:,} {word}" for word, count in record["edits"].items())
    classes = counted(len(record["classes"]), "class folder")
    yield f"Made {counted(record['images'], 'picture')} in {classes}: {edits}."
    yield "Look at the sheet, add the folders to the training set, and train again."
    yield from (line.strip() for line in written(record))
