"""The tables and pictures on a detector's page."""

from collections.abc import Mapping, Sequence

from cnnviz_cli.audit.box_summary import described, target_of
from cnnviz_cli.audit.context import Finding
from cnnviz_cli.audit.old_box_remarks import KIND_WORDS
from cnnviz_cli.audit.table import CheckRow
from cnnviz_cli.explain.explain import default_method, explain
from cnnviz_cli.explain.question import Question, Subject
from cnnviz_cli.images.geometry import Box
from cnnviz_cli.models.layers import cam_layers
from cnnviz_cli.render import exhibits
from cnnviz_cli.render.exhibits import Grid, Illustrations, Section, Strip, Thumbnail
from cnnviz_cli.store.records import Record
from cnnviz_cli.tasks.boxes.evaluation import Detected
from cnnviz_cli.tasks.boxes.precision import BoxMistake

MOST_DRAWN = 60


def illustrate(
    detected: Detected,
    record: Record,
    findings: Mapping[CheckRow, Finding],
    mistakes: Sequence[tuple[int, BoxMistake]],
) -> Illustrations:
    """Draws all that the page shows."""
    session = detected.session
    is_slow = default_method(session.model, cam_layers(session.model, None)) == "drise"
    firsts = {mistake.kind: (row, mistake) for row, mistake in reversed(mistakes)}
    mapped = set(firsts.values() if is_slow else mistakes)  # masks take a thousand passes each

    def work(pair: tuple[int, BoxMistake]) -> Strip:
        return _strip(detected, *pair, pair in mapped)

    drawn = mistakes[:MOST_DRAWN]
    return Illustrations(
        checks={c.name: Section(c.question, finding.exhibits) for c, finding in findings.items()},
        mistakes=list(session.map("drawing mistakes", work, drawn, len(drawn))),
        classes=[],
        changes=[],
        moved=[],
        map_cells=(),
        measures=_tables(record),
    )


def _strip(detected: Detected, row: int, mistake: BoxMistake, with_map: bool) -> Strip:
    session, photo = detected.session, detected.scored.photo(row)
    if mistake.object is None:
        box, caption = detected.boxes[row][mistake.detection, :4], "The model's box"
    else:
        box, caption = detected.truths[row].boxes[mistake.object], "The label"
    first = exhibits.boxed(photo.picture, Box(*box.tolist()))
    figures, note = [Thumbnail(first, f"{caption} in {detected.scored.caption(row)}")], ""
    if with_map:
        subject = Subject(session.probe, photo.pixels, cam_layers(session.model, None))
        heatmap = explain(Question(subject, target_of(detected, row, mistake, photo)))
        is_miss = mistake.kind == "missed"
        what = "The best candidate there" if is_miss else "The model's box"
        figures.append(Thumbnail(exhibits.mapped(photo, heatmap), f"{what}, and its evidence"))
        note = heatmap.notices[0] if is_miss else ""
    return Strip(described(detected, row, mistake), figures, note)


def _tables(record: Record) -> list[Grid]:
    classes = sorted(
        record["classes"], key=lambda row: (row["map"] is None, row["map"], -row["predicted"])
    )
    if record["map"] is None:
        return [
            Grid("Boxes", ["Class", "Boxes"], [(row["label"], row["predicted"]) for row in classes])
        ]
    least = f"{record['min_score']:g}"
    overall = [
        ("Overlaps from 0.5 to 0.95", record["map"]),
        ("An overlap of 0.5", record["map_50"]),
        ("An overlap of 0.75", record["map_75"]),
        *((f"{size.capitalize()} objects", value) for size, value in record["map_by_size"].items()),
        ("With the faint boxes too, as in papers", record["map_of_all_boxes"]),
    ]
    keys = ("label", "count", "predicted", "map", "map_50", "recall", "precision")
    return [
        Grid("Average precision", ["", "AP"], overall, f"Of the boxes that score {least} or more."),
        Grid(
            "Kinds of mistakes",
            ["Kind", "Count"],
            [
                (KIND_WORDS[kind].capitalize(), count)
                for kind, count in record["mistake_kinds"].items()
            ],
        ),
        Grid(
            "By class, the weakest first",
            ["Class", "Objects", "Boxes", "AP", "AP at 0.5", "Recall", "Precision"],
            [[row[key] for key in keys] for row in classes],
        ),
    ]
