import os
from collections.abc import Iterator
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

from cnnviz_cli.cli.command import Images, StrictCommand, open_lens, paths_of
from cnnviz_cli.cli.terminal import Record, Terminal, written
from cnnviz_cli.options.model import ModelOptions
from cnnviz_cli.options.review import CheckOptions
from cnnviz_cli.support.text import score_text

EXAMPLE = "cnnviz check val/ -m model.keras --against old.keras --min-accuracy 0.9"
MOST_FILES_NAMED = 3


class CheckCommand(StrictCommand):
    def on_wrong_usage(self, ctx: Any, message: str) -> None:
        from cnnviz_cli.render.ci import CiFiles

        def paths(name: str, *more: str) -> list[Path]:
            return [
                Path(value)
                for value in dict.fromkeys([*ctx.meta["typed"].get(name, []), *more])
                if value
            ]

        inputs = [
            *paths("labels", os.environ.get("CNNVIZ_LABELS", "")),
            *paths("junit"),
            *paths("truth"),
        ]
        for junit, summary in zip_longest(paths("junit"), paths("summary")):
            CiFiles(junit, summary, "cnnviz", inputs).stopped(message)


def check(terminal: Terminal, images: Images, options: CheckOptions, model: ModelOptions) -> None:
    """Fail a build when the model is wrong, or looks at the wrong thing."""
    from cnnviz_cli.render.ci import CiFiles, totals

    files = CiFiles.of(options, model)
    with files.telling():
        paths = paths_of(images)
        records = files.noted(open_lens(model, terminal).run(options, paths))
        try:
            terminal.show(records, partial(_rows, options.on_whole_set))
        except BrokenPipeError:  # the exit code is the verdict, so finish even with nobody reading
            terminal.show(records, rows=None)
        for record in files.verdicts[-1:]:
            terminal.conclude(record["ledger_text"])
        terminal.conclude(totals(files.verdicts, files.model))


def _rows(has_gates: bool, record: Record) -> Iterator[str]:
    if has_gates and record["passed"] and not {"check", "mistakes"} & record.keys():
        return  # a row for each good picture would bury the gates' verdicts
    top = [
        f"{predicted['label']} {score_text(predicted['probability'], predicted['logit'])}"
        for predicted in record["predictions"][:1]
    ]
    verdict = "FAIL" if not record["passed"] else "miss" if "mistakes" in record else "pass"
    yield "  ".join([verdict, record.get("image") or record["check"], *top])
    if "summary" in record and not any(
        record["summary"][:-1] in text for text in record["failures"]
    ):
        yield f"    {record['summary']}"
    yield from (f"    {failure}" for failure in record.get("mistakes", []) + record["failures"])
    if len(outputs := record.get("outputs", [])) > MOST_FILES_NAMED:
        yield f"    wrote {len(outputs)} pictures under {os.path.commonpath(outputs)}"
    else:
        yield from written(record)
