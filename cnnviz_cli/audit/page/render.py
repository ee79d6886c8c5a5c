"""An audit as one self-contained HTML page."""

import re
from collections import Counter, defaultdict

from markupsafe import Markup

from cnnviz_cli.audit.page.gallery import Illustrations
from cnnviz_cli.audit.verdict import folded
from cnnviz_cli.render.colours import css_gradient
from cnnviz_cli.render.heatmaps import CLEAR
from cnnviz_cli.render.pages import render
from cnnviz_cli.store.records import Record
from cnnviz_cli.support.text import counted, printable

MOST_IN_MATRIX, MOST_IN_TABLE, MOST_CONFUSED_WITH, MOST_PROBLEMS = 16, 2000, 6, 2000
MEASURES = {
    "balanced_accuracy": "Mean recall",
    "top_5_accuracy": "Top-5 accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "label_accuracy": "Right per label",
    "roc_auc": "ROC AUC",
    "average_precision": "Average precision",
    "mean_average_precision": "Mean average precision",
    "micro_f1": "Micro F1",
    "macro_f1": "Macro F1",
}


def page(record: Record, shown: Illustrations, subject: str) -> bytes:
    """Render the page. `subject` is the name of the folder that was audited."""
    counts = {
        (cell["truth"], cell["predicted"]): cell["count"] for cell in record.get("confusions", ())
    }
    confused_with = defaultdict(list)
    for (true, predicted), count in Counter(counts).most_common():
        if true != predicted:
            confused_with[true].append((predicted, count))
    classes = record["classes"]
    if len(classes) > MOST_IN_MATRIX:
        present = (row for row in classes if row["count"])
        classes = sorted(present, key=lambda row: (row["recall"] or 0, -row["count"]))
    rows, columns = _matrix(counts)
    data = {
        "groups": shown.groups,
        "listed": {row: [*map(printable, about)] for row, about in shown.listed.items()},
    }
    pieces = render(
        "audit/page/page.html",
        record=record,
        shown=shown,
        subject=subject,
        data=data,
        checks=folded(record["checks"])[0],
        idle=folded(record["checks"])[1],
        remarks=shown.remarks,
        counted=counted,
        jointed=_jointed,
        percent=lambda value: "–" if value is None else f"{value:.1%}",
        gradient=css_gradient(CLEAR.colormap),
        names=[row["label"] for row in record["classes"]],
        classes=classes[:MOST_IN_TABLE],
        hidden_classes=len(classes[MOST_IN_TABLE:]),
        counts=counts,
        confused_with=confused_with,
        most_confused_with=MOST_CONFUSED_WITH,
        rows=rows,
        columns=columns,
        measures=MEASURES,
        most_problems=MOST_PROBLEMS,
    )
    return b"".join(pieces)


def _jointed(name: str) -> Markup:
    """Let a long name break after its underscores and slashes, and not within a word."""
    return Markup("<wbr>").join(re.split(r"(?<=[_/])(?=[^_/])", printable(name)))


def _matrix(counts: dict[tuple[int, int], int]) -> tuple[list[int], list[int]]:
    """The rows and columns: all classes that occur or, of too many, the most often confused."""
    true = {index for index, _ in counts}
    columns = sorted({index for pair in counts for index in pair}, key=lambda i: (i not in true, i))
    if len(columns) > MOST_IN_MATRIX:
        pairs = sorted(counts, key=lambda pair: (pair[0] == pair[1], -counts[pair]))
        columns = list(dict.fromkeys(index for pair in pairs for index in pair))[:MOST_IN_MATRIX]
        columns.sort(key=lambda index: index not in true)
    return [index for index in columns if index in true], columns
