"""`cnnviz figure`."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

from cnnviz_cli.images.find import Found
from cnnviz_cli.models.model import Model
from cnnviz_cli.output.captions import RANDOM_WEIGHTS, font_for
from cnnviz_cli.output.explanations import Explanation
from cnnviz_cli.output.figure import INCH, TALLEST, Map, Row, cell_width, lay_out
from cnnviz_cli.output.figure_files import require_writable, write_figure
from cnnviz_cli.output.records import GradcamRecord
from cnnviz_cli.output.stored import Record
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.text import counted, score_text
from cnnviz_cli.workflows import explaining
from cnnviz_cli.workflows.session import Outcome, Session

MOST_ROWS = 40
MODEL_SUFFIX = re.compile(r"\.(keras|h5|hdf5|onnx|tflite)$")
PHOTO = "Image"
TITLES = {
    "gradcam": "Grad-CAM",
    "gradcam++": "Grad-CAM++",
    "hirescam": "HiResCAM",
    "layercam": "LayerCAM",
    "xgradcam": "XGrad-CAM",
    "scorecam": "Score-CAM",
    "guided": "Guided Grad-CAM",
    "integrated-gradients": "Integrated Gradients",
    "refined": "Refined Grad-CAM",
    "rollout": "Attention rollout",
}


@dataclass(frozen=True)
class Request:
    maps: explaining.Request
    width: float  # in points
    dpi: int = 300
    row_labels: Sequence[str] = ()
    column_labels: Sequence[str] = ()
    captions: bool = True


@dataclass(frozen=True)
class FigureCell:
    model: Model
    explanation: Explanation
    record: GradcamRecord


def figure(
    sessions: Sequence[Session], images: Sequence[Found], request: Request, out: Path
) -> Iterator[Record]:
    """A record for each picture that cannot be used, or else one for the figure."""
    require_writable(out, (image.path for image in images))
    sessions = _only_where_lacking(sessions, "chosen_preprocess", _has_scaling)
    sessions = _only_where_lacking(sessions, "chosen_labels", _has_labels)
    explainers = [explaining.Explainer(session, request.maps) for session in sessions]
    columns = sum(explainer.count for explainer in explainers)
    _refuse_the_impossible(request, len(images), columns)
    longest = round(TALLEST * cell_width(request.width, columns + 1) * request.dpi / INCH)
    made: dict[Found, tuple[Row, list[FigureCell]]] = {}

    def work(image: Found) -> Outcome:
        cells, maps = [], []
        for explainer in explainers:
            photo = explainer.session.read(image.path)
            for explanations, records in explainer.explain(photo):
                model = explainer.session.model
                cells += [
                    FigureCell(model, *pair) for pair in zip(explanations, records, strict=True)
                ]
                maps += [Map.on(photo, one.heatmap) for one in explanations]
        made[image] = Row(photo.shrunk(longest), maps, _captions(cells, request)), cells
        return Outcome([])

    passes = sum(explainer.passes for explainer in explainers)
    # The same bytes each time need the same runtime, so compiling does not wait for a second run.
    for session in sessions:
        session.probe.backend.compiles_at_once = True
    failures = list(sessions[0].each_image("figure", images, work, passes))
    yield from failures
    if failures:  # a row would be missing, and a good figure might be replaced
        raise CnnvizError(f"{out} was not written. Mend or leave out the images above.")
    rows, grid = zip(*(made[image] for image in images), strict=True)
    notices = list(dict.fromkeys(n for row in grid for one in row for n in one.record["notices"]))
    labels = request.row_labels or [""] * len(rows)
    labelled = [replace(row, label=label) for row, label in zip(rows, labels, strict=True)]
    headings = [PHOTO, *(request.column_labels or _headings(grid[0], request))][-columns - 1 :]
    random = RANDOM_WEIGHTS * any(session.model.source.is_random for session in sessions)
    page = lay_out(labelled, headings, request.maps.style, request.width, request.dpi, random)
    if any(font_for(line.text)[1].count("\\u") > line.text.count("\\u") for line in page.texts):
        notices.append(
            "No installed font has all of the labels' characters, so some stand as code points. "
            "Install one that has, such as Noto Sans CJK."
        )
    for notice in notices:
        sessions[0].say_once(notice)

    def record(public: bool) -> Record:
        def name(model: Model) -> str:
            return model.source.short_name if public else model.name

        results = [
            {"image": image.public_name if public else image.given, "model": name(cell.model)}
            | dict(cell.record)
            for image, row in zip(images, grid, strict=True)
            for cell in row
        ]
        return {
            **sessions[0].new_record("figure"),
            "model": name(sessions[0].model),
            "columns": headings[1:],
            "results": results,
            "notices": notices,
            "outputs": [out.name if public else str(out)],
        }

    write_figure(out, page, record(public=True))
    yield record(public=False)


def _only_where_lacking(
    sessions: Sequence[Session], choice: str, has_own: Callable[[Model], bool]
) -> list[Session]:
    """An option that some of the models need is not forced on those that bring their own."""
    without = [session.with_choices(**{choice: None}) for session in sessions]
    brought = [has_own(session.model) for session in without]
    if all(brought):
        return list(sessions)
    return [
        bare if own else given for given, bare, own in zip(sessions, without, brought, strict=True)
    ]


def _has_scaling(model: Model) -> bool:
    try:
        return bool(model.preprocess)
    except CnnvizError:
        return False


def _has_labels(model: Model) -> bool:
    return model.source.stock or bool(model.description.config.labels)


def _refuse_the_impossible(request: Request, rows: int, columns: int) -> None:
    if rows > MOST_ROWS:
        raise CnnvizError(
            f"A figure holds at most {MOST_ROWS} images, not {rows}. `gradcam` takes any number."
        )
    if len(request.row_labels) not in (0, rows):
        raise CnnvizError(
            f"{counted(len(request.row_labels), '--row-label')} for {counted(rows, 'image')}. "
            "Give one for each."
        )
    if len(request.column_labels) not in (0, columns, columns + 1):
        raise CnnvizError(
            f"{counted(len(request.column_labels), '--column-label')} for "
            f"{counted(columns, 'column')} of maps. Give one for each, or one more for the photo's."
        )


def _headings(cells: Sequence[FigureCell], request: Request) -> list[str]:
    """A line for each thing that tells the columns apart."""
    names = [MODEL_SUFFIX.sub("", cell.model.source.short_name) for cell in cells]
    if len(set(names)) < len({cell.model.name for cell in cells}):
        names = ["/".join(PurePath(cell.model.name).parts[-2:]) for cell in cells]
    methods = [TITLES.get(m := cell.explanation.method, m.capitalize()) for cell in cells]
    layers = [cell.record["layer"] or "" for cell in cells] * (len(request.maps.layers) > 1)
    classes = [cell.explanation.prediction.label for cell in cells] * bool(request.maps.classes)
    varying = [words for words in (names, layers, classes, methods) if len(set(words)) > 1]
    return list(map("\n".join, zip(*(varying or [methods]), strict=True)))


def _captions(cells: Sequence[FigureCell], request: Request) -> list[str]:
    """What each map explains, said once under the photo where it is the same for all."""
    said = [cell.explanation.prediction for cell in cells]
    is_in_heading = len(request.maps.classes) > 1 and not request.column_labels
    texts = [
        f"{one.label}, " * (not is_in_heading)
        + score_text(one.probability, one.logit)
        + " of pixels" * bool(cell.model.head.grid and one.probability is not None)
        for one, cell in zip(said, cells, strict=True)
    ]
    if not request.captions:
        return [""] * (len(cells) + 1)
    return [texts[0], *[""] * len(cells)] if len(set(said)) == 1 else ["", *texts]
