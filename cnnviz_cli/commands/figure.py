"""`cnnviz figure`: compares maps of several photos in one figure for print."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath

from PIL import Image

from cnnviz_cli.commands.gradcam import Explainer
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.models.model import Model
from cnnviz_cli.options.looking import FigureOptions, GradcamOptions
from cnnviz_cli.render.captions import RANDOM_WEIGHTS, font_for
from cnnviz_cli.render.figure import (
    INCH,
    TALLEST,
    Map,
    Page,
    Row,
    cell_width,
    lay_out,
    picture_of,
    require_writable,
    write_figure,
)
from cnnviz_cli.render.heatmaps import Explanation
from cnnviz_cli.running.runner import UNNAMED, Picture, read
from cnnviz_cli.running.session import Outcome, Session
from cnnviz_cli.store.records import GradcamRecord, Record
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.parsing import parse_width
from cnnviz_cli.support.text import counted, joined_by_and, score_text, shortened
from cnnviz_cli.tasks.table import task_of

MOST_ROWS = 40
PAGE_HEIGHT, PAGE_SHAPE = parse_width("24cm"), 1.4  # a wide figure may be this many widths tall
MAP_OPTIONS = ("target", "box", "layer", "method", "style", "alpha", "colormap")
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
    "libra": "Libra",
    "libra-refined": "Refined Libra",
    "odam": "ODAM",
    "drise": "D-RISE",
}


@dataclass(frozen=True)
class FigureCell:
    """One map of the figure, with the model that made it."""

    model: Model
    explanation: Explanation
    record: GradcamRecord


@dataclass(frozen=True)
class Drawing:
    """A laid-out figure, or else the error records of the pictures that could not be used."""

    failures: list[Record]
    page: Page | None = None
    record: Record = field(default_factory=dict)
    stored: Record = field(default_factory=dict)  # the record without this machine's paths
    inputs: Sequence[Path] = ()

    def picture(self) -> Image.Image:
        assert self.page
        return picture_of(self.page)

    def save(self, out: Path) -> None:
        assert self.page
        require_writable(out, self.inputs)
        write_figure(out, self.page, {**self.stored, "outputs": [out.name]})


def figure(
    sessions: Sequence[Session], pictures: Sequence[Picture], options: FigureOptions
) -> Drawing:
    """Makes each model's maps of each picture, and lays them out. It writes `options.out`, if any.

    If a picture cannot be used nothing is written, since a good figure might be replaced.

    Args:
        sessions: One for each model.
        pictures: One for each row. Any that are already fitted were fitted for the first model.
        options: The command's options.
    """
    for session in sessions:
        session.require_photos("`figure`")
    images = [
        picture if isinstance(picture, InputFile) else replace(UNNAMED, relative=str(number))
        for number, picture in enumerate(pictures)
    ]
    by_row = dict(zip(images, pictures, strict=True))
    if options.out:
        require_writable(options.out, (image.path for image in images))

    def photo_for(session: Session, image: InputFile) -> Photo:
        picture = by_row[image]
        if isinstance(picture, Photo) and session is not sessions[0]:
            picture = picture.picture
        return read(picture, session).photo

    drawing = _draw(sessions, images, options, photo_for)
    if options.out and not drawing.failures:
        drawing.save(options.out)
    return drawing


def _draw(
    sessions: Sequence[Session],
    images: Sequence[InputFile],
    options: FigureOptions,
    photo_for: Callable[[Session, InputFile], Photo],
) -> Drawing:
    width = parse_width(options.width)
    tallest = (
        parse_width(options.height, "--height")
        if options.height
        else max(PAGE_HEIGHT, PAGE_SHAPE * width)
    )
    sessions = _only_where_lacking(sessions, "chosen_preprocess", _has_scaling)
    sessions = _only_where_lacking(sessions, "chosen_labels", lambda model: model.has_own_labels)
    shared = {name: getattr(options, name) for name in MAP_OPTIONS}
    explainers = [
        Explainer(session, GradcamOptions(**shared), one_each=True) for session in sessions
    ]
    columns = sum(explainer.count for explainer in explainers)
    _check_layout(options, len(images), columns)
    longest = round(TALLEST * cell_width(width, columns + 1) * options.dpi / INCH)
    truths = _truths(sessions[0].model, images, options)
    made: dict[InputFile, tuple[Row, list[FigureCell]]] = {}

    def work(image: InputFile) -> Outcome:
        cells, maps = [], []
        for explainer in explainers:
            photo, model = photo_for(explainer.session, image), explainer.session.model
            for explanations, records in explainer.explain(photo):
                pairs = zip(explanations, records, strict=True)
                cells += [FigureCell(model, *pair) for pair in pairs]
                maps += [Map.on(photo, explanation.heatmap) for explanation in explanations]
        mistake = _mistake(cells, truths.get(image, ()), sessions[0].model)
        made[image] = (
            Row(
                photo.shrunk(longest),
                maps,
                _captions(cells, options),
                "",
                mistake * (not options.no_captions),
            ),
            cells,
        )
        return Outcome([])

    passes = sum(explainer.passes for explainer in explainers)
    # The same bytes each time need the same runtime, so compiling does not wait for a second run.
    for session in sessions:
        session.probe.backend.compiles_at_once = True
    if failures := list(sessions[0].each_image("figure", images, work, passes)):
        return Drawing(failures)
    rows, grid = zip(*(made[image] for image in images), strict=True)
    notices = list(dict.fromkeys(n for row in grid for cell in row for n in cell.record["notices"]))
    labels = options.row_label or [""] * len(rows)
    labelled = [replace(row, label=label) for row, label in zip(rows, labels, strict=True)]
    headings = [PHOTO, *(options.column_label or _headings(grid[0], options))][-columns - 1 :]
    is_random = any(session.model.source.is_random for session in sessions)
    note = RANDOM_WEIGHTS if is_random else ""
    page = lay_out(labelled, headings, explainers[0].style, width, options.dpi, note, tallest)
    if page.height > tallest:
        notices.append(
            f"The figure is {page.height / INCH * 2.54:.0f} cm tall, as smaller pictures could not "
            "be read. Give fewer images or maps."
        )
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
        }

    inputs = [image.path.absolute() for image in images]
    return Drawing([], page, record(public=False), record(public=True), inputs)


def _truths(
    model: Model, images: Sequence[InputFile], options: FigureOptions
) -> dict[InputFile, Sequence[int]]:
    """Returns the classes of the pictures that `--truth` lists, or whose own folder names one."""
    if not task_of(model).is_per_picture or model.head.kind == "regression":
        return {}
    if options.truth or options.truth_column or options.path_column:
        from cnnviz_cli.datasets.reading import read_dataset

        dataset = read_dataset(
            images, model, options.truth, options.truth_column, options.path_column
        )
        if dataset.labels:
            raise CnnvizError(
                f"--truth needs the names of the classes of {model.name}. Give --labels."
            )
        return {image: truth.classes for image, truth in dataset.truths.items()}
    # A folder that was not typed, such as the current one, says nothing of the picture.
    found = {image: model.labels.find(PurePath(image.given).parent.name) for image in images}
    return {image: [index] for image, index in found.items() if index is not None}


def _mistake(cells: Sequence[FigureCell], truth: Sequence[int], first: Model) -> str:
    """Says which models' top class is not among the true ones, which are the first model's."""
    names = [first.labels.names[index] for index in truth]
    judged = {
        cell.model.source.short_name: cell.record["predictions"][0]["label"] in names
        for cell in cells
        if names and set(names) <= set(cell.model.labels.names)
    }
    wrong = [shortened(name) for name, is_right in judged.items() if not is_right]
    is_only = len({cell.model.name for cell in cells}) == 1
    who = "Wrong" if is_only else f"{joined_by_and(wrong or [''])} wrong"
    return f"{who}: it is {joined_by_and(names)}" if wrong else ""


def _only_where_lacking(
    sessions: Sequence[Session], choice: str, has_own: Callable[[Model], bool]
) -> list[Session]:
    """Drops an option for the models that bring their own value, if other models need it."""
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


def _check_layout(options: FigureOptions, rows: int, columns: int) -> None:
    """Raises if there are too many rows, or if the labels do not match the rows and columns."""
    if rows > MOST_ROWS:
        raise CnnvizError(
            f"A figure holds at most {MOST_ROWS} images, not {rows}. `gradcam` takes any number."
        )
    if len(options.row_label) not in (0, rows):
        raise CnnvizError(
            f"{counted(len(options.row_label), '--row-label')} for {counted(rows, 'image')}. "
            "Give one for each."
        )
    if len(options.column_label) not in (0, columns, columns + 1):
        raise CnnvizError(
            f"{counted(len(options.column_label), '--column-label')} for "
            f"{counted(columns, 'column')} of maps. Give one for each, or one more for the photo's."
        )


def _headings(cells: Sequence[FigureCell], options: FigureOptions) -> list[str]:
    """Returns each column's heading, with a line for each thing that differs between columns."""
    names = [shortened(MODEL_SUFFIX.sub("", cell.model.source.short_name)) for cell in cells]
    if len(set(names)) < len({cell.model.name for cell in cells}):
        names = ["/".join(PurePath(cell.model.name).parts[-2:]) for cell in cells]
    methods = [TITLES.get(m := cell.explanation.method, m.capitalize()) for cell in cells]
    layers = [cell.record["layer"] or "" for cell in cells] if len(options.layer) > 1 else []
    classes = [cell.explanation.prediction.label for cell in cells] if options.target else []
    boxes = [f"Box {number}" for number in options.box for _ in set(methods)]
    boxes *= len(cells) // len(boxes) if boxes and len(cells) % len(boxes) == 0 else 0
    varying = [words for words in (names, layers, classes, boxes, methods) if len(set(words)) > 1]
    return list(map("\n".join, zip(*(varying or [methods]), strict=True)))


def _captions(cells: Sequence[FigureCell], options: FigureOptions) -> list[str]:
    """Returns a row's captions: each map's class, or one under the photo if all are the same."""
    if options.no_captions:
        return [""] * (len(cells) + 1)
    is_in_heading = len(options.target) > 1 and not options.column_label
    texts = []
    for cell in cells:
        explained = cell.explanation.prediction
        text = score_text(explained.probability, explained.logit) + task_of(cell.model).score_suffix
        texts.append(text if is_in_heading else f"{explained.label}, {text}")
    is_same = len({cell.explanation.prediction for cell in cells}) == 1
    return [texts[0], *[""] * len(cells)] if is_same else ["", *texts]
