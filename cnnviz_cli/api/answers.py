"""The commands that look at a model, each in two forms that share one workflow.

`run_NAME` writes the files and yields the records as it goes, for the command line. `NAME` gives a
result, which computes now and writes when it is saved.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cnnviz_cli.api import inputs
from cnnviz_cli.api.each import Done, Job, Step, Written, for_each, results_of, share
from cnnviz_cli.api.inputs import Gathered, Input
from cnnviz_cli.images.find import Found
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.options.looking import (
    ActivationsOptions,
    FigureOptions,
    FiltersOptions,
    GradcamOptions,
    PredictOptions,
)
from cnnviz_cli.running.parallel import Waiting
from cnnviz_cli.running.session import Session, find_inputs
from cnnviz_cli.store.records import Record
from cnnviz_cli.support.errors import ImageError

if TYPE_CHECKING:
    from cnnviz_cli.api.lens import Lens
    from cnnviz_cli.api.results import Figure, Filters, Gradcam
    from cnnviz_cli.commands.activations import View, Viewer
    from cnnviz_cli.commands.explaining import Explained, Explainer
    from cnnviz_cli.commands.filters import Artist, Sheet


def run_predict(lens: "Lens", paths: Sequence[str], options: PredictOptions) -> Iterator[Record]:
    from cnnviz_cli.commands.predict import predict

    return predict(lens.session, share(find_inputs(paths), options.shard), options.top)


def run_gradcam(lens: "Lens", paths: Sequence[str], options: GradcamOptions) -> Iterator[Record]:
    from cnnviz_cli.commands.gradcam import gradcam

    return gradcam(lens.session, share(find_inputs(paths), options.shard), options)


def run_activations(
    lens: "Lens", paths: Sequence[str], options: ActivationsOptions
) -> Iterator[Record]:
    from cnnviz_cli.commands.activations import activations

    return activations(lens.session, share(find_inputs(paths), options.shard), options)


def run_filters(lens: "Lens", paths: Sequence[str], options: FiltersOptions) -> Iterator[Record]:
    from cnnviz_cli.commands.filters import filters

    return filters(lens.session, options)


def run_figure(lens: "Lens", paths: Sequence[str], options: FigureOptions) -> Iterator[Record]:
    from cnnviz_cli.commands.figure import figure

    return figure(_sessions(lens, options), find_inputs(paths, but=options.out), options)


def predict(session: Session, images: Any, options: PredictOptions) -> Any:
    from cnnviz_cli.api.results import Predictions
    from cnnviz_cli.commands.predict import batch_logits, predict_record
    from cnnviz_cli.models.predictions import Prediction

    notices = session.announce()

    def work(image: Input, _: Sequence[str]) -> Step:
        def finish(logits: Any) -> Done:
            record = predict_record(session, image.photo, options.top, notices, logits)
            listed = record["detections" if "detections" in record else "predictions"]
            classes = tuple(map(Prediction.of_record, listed))
            return Predictions([session.about("predict", image.image, record)], classes), []

        return Waiting(image.photo, finish)

    job = Job("predict", work, batch=partial(batch_logits, session))
    return for_each(session, images, job, options.shard)


def gradcam(
    session: Session, images: Any, target: Any, options: GradcamOptions, writes: bool
) -> Any:
    from cnnviz_cli.commands.explaining import Explainer
    from cnnviz_cli.commands.gradcam import GradcamWriter

    gathered, is_several = inputs.gather(images, session)
    targets = inputs.classes_of_each(target, len(gathered), is_several)
    explainers = {
        classes: Explainer(session, replace(options, target=classes or options.target))
        for classes in dict.fromkeys(targets or [()])
    }
    files = [image for image in gathered if isinstance(image, Found)]
    writers = {
        classes: GradcamWriter(explainer, files, options.out)
        for classes, explainer in (explainers.items() if writes else ())
    }

    def is_done(image: Gathered, classes: tuple[str, ...]) -> bool:
        return bool(writers[classes].skipped(inputs.origin(image, session, options.out)))

    def work(image: Input, classes: tuple[str, ...]) -> Step:
        explainer, writer = explainers[classes], writers.get(classes)

        def finish(subjects: Any) -> Done:
            made = explainer.explain(image.photo, subjects)
            outcome = writer and writer.outcome(image.origin(options.out), image.photo, made)
            return explained(explainer, image, made), outcome.files if outcome else []

        return Waiting((explainer, image.photo), finish)

    first, skips = next(iter(explainers.values())), writes and options.skip_existing
    job = Job("gradcam", work, first.passes, first.batch, writes, is_done if skips else None)
    results = results_of(
        session, share(list(zip(gathered, targets, strict=True)), options.shard), job
    )
    return results if is_several or options.shard or options.skip_existing else results[0]


def explained(explainer: "Explainer", image: Input, made: "Explained | None" = None) -> "Gradcam":
    """All of the maps that the explainer makes of one image."""
    from cnnviz_cli.api.results import Gradcam, GradcamMap

    made, painter = made or explainer.explain(image.photo), explainer.painter(image.photo)
    pairs = [pair for layer in made for pair in zip(*layer, strict=True)]
    maps = tuple(GradcamMap.of(*pair, painter) for pair in pairs)
    return Gradcam(
        **vars(maps[0]),
        maps=maps,
        _records=[explainer.session.about("gradcam", image.image, record) for _, record in pairs],
        _draw=[partial(painter.overlay, explanation.heatmap) for explanation, _ in pairs],
        _files=partial(_gradcam_files, explainer, image, made),
    )


def activations(session: Session, images: Any, options: ActivationsOptions, writes: bool) -> Any:
    from cnnviz_cli.api.results import Activations, frozen
    from cnnviz_cli.commands.activations import ActivationsWriter, Viewer

    viewer = Viewer(session, options)

    def is_done(image: Gathered, _: Sequence[str]) -> bool:
        writer = ActivationsWriter(viewer, [image] if isinstance(image, Found) else [], options.out)
        return bool(writer.skipped(inputs.origin(image, session, options.out)))

    def work(image: Input, _: Sequence[str]) -> Step:
        view = viewer.view(image.photo, image.image.path.name)
        result = Activations(
            [session.about("activations", image.image, record) for record in view.records],
            [page.draw for page in view.pages],
            partial(_activations_files, viewer, image, view),
            tuple(layer.name for layer in view.layers),
            [frozen(layer.maps) for layer in view.layers],
        )
        return result, _activations_files(viewer, image, view, options.out, None) if writes else []

    job = Job(
        "activations", work, writes=writes, is_done=is_done if options.skip_existing else None
    )
    return for_each(session, images, job, options.shard, options.skip_existing)


def filters(session: Session, options: FiltersOptions, writes: bool) -> "Filters":
    from cnnviz_cli.api.results import Filters, frozen
    from cnnviz_cli.commands.filters import PER_SHEET, Artist

    artist = Artist(session, options)
    for unreadable in artist.search_examples():
        raise ImageError(unreadable["error"])
    patterns = [pattern for batch in artist.ascend() for pattern in batch]
    starts = range(0, len(patterns), PER_SHEET)
    sheets = [artist.sheet(patterns[start : start + PER_SHEET]) for start in starts]
    records = list(map(artist.record, sheets))
    result = Filters(
        records,
        [sheet.picture.copy for sheet in sheets],
        partial(_filters_files, artist, sheets),
        records[0]["layer"],
        tuple(pattern.index for pattern in patterns),
        frozen([pattern.picture for pattern in patterns]),
    )
    if writes:
        result.save(options.out)
    return result


def figure(lens: "Lens", images: Any, options: FigureOptions) -> "Figure":
    from cnnviz_cli.api.results import Figure
    from cnnviz_cli.commands.figure import draw

    sessions = _sessions(lens, options)
    gathered, _ = inputs.gather(images, sessions[0])
    rows = {
        image if isinstance(image, Found) else Found(inputs.UNNAMED, str(number)): image
        for number, image in enumerate(gathered)
    }
    if not rows:
        raise ImageError("A figure needs pictures, and the list is empty.")

    def photo_of(session: Session, key: Found) -> Photo:
        image = rows[key]
        is_fitted = isinstance(image, Photo) and session is sessions[0]
        return inputs.read(image, session).photo if is_fitted else inputs.photo(image, session)

    drawing = draw(sessions, list(rows), options, photo_of)
    if drawing.failures:
        raise ImageError(drawing.failures[0]["error"])
    result = Figure([drawing.record], drawing)
    if options.out:
        result.save(options.out)
    return result


def _sessions(lens: "Lens", options: FigureOptions) -> list[Session]:
    return [lens.session, *(lens.beside(model).session for model in options.model)]


# These are functions of the module, not closures, so that a result can be pickled.


def _gradcam_files(
    explainer: "Explainer", image: Input, made: "Explained", out: Path, name: str | None
) -> Written:
    from cnnviz_cli.commands.gradcam import GradcamWriter

    writer = GradcamWriter(explainer, image.files, out, name)
    return writer.outcome(image.origin(out), image.photo, made).files


def _activations_files(
    viewer: "Viewer", image: Input, view: "View", out: Path, name: str | None
) -> Written:
    from cnnviz_cli.commands.activations import ActivationsWriter

    return ActivationsWriter(viewer, image.files, out, name).outcome(image.origin(out), view).files


def _filters_files(
    artist: "Artist", sheets: Sequence["Sheet"], out: Path, name: str | None
) -> Written:
    publisher = artist.publisher(out, name)
    return [artist.file(sheet, publisher) for sheet in sheets]
