"""Each workflow's steps for one image: those that compute run now, and those that write, later."""

from functools import partial
from pathlib import Path

from cnnviz_cli.api.inputs import Input
from cnnviz_cli.api.results import Activations, Filters, Gradcam, Predictions, frozen
from cnnviz_cli.engine.explain import Heatmap
from cnnviz_cli.engine.predictions import Prediction
from cnnviz_cli.support.errors import ImageError
from cnnviz_cli.workflows import activations as viewing
from cnnviz_cli.workflows import explaining
from cnnviz_cli.workflows import filters as drawing
from cnnviz_cli.workflows.gradcam import GradcamWriter
from cnnviz_cli.workflows.predict import predict_record
from cnnviz_cli.workflows.session import Session

Written = list[tuple[Path, bytes]]


def predict(session: Session, one: Input, top: int) -> Predictions:
    record = predict_record(session, one.photo, top, session.announce())
    classes = tuple(Prediction(**fields) for fields in record["predictions"])
    return Predictions([session.about("predict", one.image, record)], classes)


def gradcam(session: Session, one: Input, request: explaining.Request) -> Gradcam:
    return explained(session, one, request)[0]


def explained(session: Session, one: Input, request: explaining.Request) -> tuple[Gradcam, Heatmap]:
    explainer, photo = explaining.Explainer(session, request), one.photo
    made = explainer.explain(photo)
    (((explanation,), (record,)),) = made
    heatmap = explanation.heatmap

    def files(out: Path, name: str | None) -> Written:
        writer = GradcamWriter(session, request, one.files, out, name)
        return writer.outcome(one.origin(out), lambda: (photo, made)).files

    found = Gradcam(
        [session.about("gradcam", one.image, record)],
        [partial(explainer.painter(photo).overlay, heatmap)],
        files,
        explanation.prediction,
        explanation.method,
        record["layer"],
        (peak["x"], peak["y"]) if (peak := record["peak"]) else None,
        frozen(heatmap.values),
        partial(heatmap.on, photo.size, photo.seen),
    )
    return found, heatmap


def activations(session: Session, one: Input, request: viewing.Request) -> Activations:
    viewer = viewing.Viewer(session, request)
    view = viewer.view(one.photo, one.image.path.name)

    def files(out: Path, name: str | None) -> Written:
        return (
            viewing.ActivationsWriter(viewer, one.files, out, name)
            .outcome(one.origin(out), view)
            .files
        )

    return Activations(
        [session.about("activations", one.image, record) for record in view.records],
        [page.draw for page in view.pages],
        files,
        tuple(layer.name for layer in view.layers),
        [frozen(layer.maps) for layer in view.layers],
    )


def filters(session: Session, request: drawing.Request) -> Filters:
    artist = drawing.Artist(session, request)
    for unreadable in artist.search_examples():
        raise ImageError(unreadable["error"])
    patterns = [pattern for batch in artist.ascend() for pattern in batch]
    starts = range(0, len(patterns), drawing.PER_SHEET)
    sheets = [artist.sheet(patterns[start : start + drawing.PER_SHEET]) for start in starts]

    def files(out: Path, name: str | None) -> Written:
        publisher = artist.publisher(out, name)
        return [artist.file(sheet, publisher) for sheet in sheets]

    records = list(map(artist.record, sheets))
    return Filters(
        records,
        [sheet.picture.copy for sheet in sheets],
        files,
        records[0]["layer"],
        tuple(pattern.index for pattern in patterns),
        frozen([pattern.picture for pattern in patterns]),
    )
