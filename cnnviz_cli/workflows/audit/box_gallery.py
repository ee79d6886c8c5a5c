"""The tables and pictures on a detector's page."""

from collections.abc import Mapping, Sequence

from cnnviz_cli.checks.detected import Detected
from cnnviz_cli.checks.finding import Finding
from cnnviz_cli.checks.table import CheckRow
from cnnviz_cli.engine.audit.box_mistakes import BoxMistake
from cnnviz_cli.engine.audit.precision import CLASS, SCORE
from cnnviz_cli.engine.explain import default_method, explain
from cnnviz_cli.engine.question import Question, Subject
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.images.geometry import Box
from cnnviz_cli.models.layers import cam_layers
from cnnviz_cli.models.targets import Target
from cnnviz_cli.output.audit import pictures
from cnnviz_cli.output.audit.box_remarks import KINDS
from cnnviz_cli.output.audit.exhibits import Grid, Illustrations, Section, Strip, Thumbnail
from cnnviz_cli.output.stored import Record
from cnnviz_cli.support.errors import ImageError
from cnnviz_cli.tasks.regions import on_input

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


def described(detected: Detected, row: int, mistake: BoxMistake) -> str:
    """A mistake in a few words, such as "dog 81.0%, of the wrong class: it is cat"."""
    names, truth = detected.session.model.labels.names, detected.truths[row]
    if mistake.detection is None:
        return f"{names[truth.classes[mistake.object]]}, missed"
    found = detected.boxes[row][mistake.detection]
    text = f"{names[int(found[CLASS])]} {found[SCORE]:.1%}, {KINDS[mistake.kind]}"
    is_other = mistake.kind == "wrong_class"
    return f"{text}: it is labelled {names[truth.classes[mistake.object]]}" if is_other else text


def target_of(detected: Detected, row: int, mistake: BoxMistake, photo: Photo) -> Target:
    """The wrong box or, for a miss, the best candidate where the object is."""
    if mistake.detection is None:
        truth = detected.truths[row]
        index, box = truth.classes[mistake.object], truth.boxes[mistake.object]
    else:
        found = detected.boxes[row][mistake.detection]
        index, box = found[CLASS], found[:4]
    try:
        return Target(int(index), region=on_input(box.tolist(), photo))
    except ImageError:  # a box in the padding around the picture
        return Target(int(index))


def _strip(detected: Detected, row: int, mistake: BoxMistake, with_map: bool) -> Strip:
    session, photo = detected.session, detected.scored.photo(row)
    if mistake.object is None:
        box, caption = detected.boxes[row][mistake.detection, :4], "The model's box"
    else:
        box, caption = detected.truths[row].boxes[mistake.object], "The label"
    first = pictures.boxed(photo.picture, Box(*box.tolist()))
    figures, note = [Thumbnail(first, f"{caption} in {detected.scored.caption(row)}")], ""
    if with_map:
        subject = Subject(session.probe, photo.pixels, cam_layers(session.model, None))
        heatmap = explain(Question(subject, target_of(detected, row, mistake, photo)))
        is_miss = mistake.kind == "missed"
        what = "The best candidate there" if is_miss else "The model's box"
        figures.append(Thumbnail(pictures.mapped(photo, heatmap), f"{what}, and its evidence"))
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
            [(KINDS[kind].capitalize(), count) for kind, count in record["mistake_kinds"].items()],
        ),
        Grid(
            "By class, the weakest first",
            ["Class", "Objects", "Boxes", "AP", "AP at 0.5", "Recall", "Precision"],
            [[row[key] for key in keys] for row in classes],
        ),
    ]
