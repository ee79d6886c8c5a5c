"""`cnnviz gradcam`."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from cnnviz_cli.engine import faithfulness
from cnnviz_cli.engine.explain import check_method, explain
from cnnviz_cli.engine.methods import METHODS, SCORECAM_CHANNELS
from cnnviz_cli.engine.predictions import best, prediction
from cnnviz_cli.engine.question import Question, Subject
from cnnviz_cli.images.find import Found
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.models.layers import cam_layer
from cnnviz_cli.output.colours import colormap
from cnnviz_cli.output.explanations import Explanation, Painter
from cnnviz_cli.output.folder import Target
from cnnviz_cli.output.overlay import Style
from cnnviz_cli.output.stored import Record, npy_bytes, png_bytes, results_in
from cnnviz_cli.support.choices import Product
from cnnviz_cli.support.digests import digest_of
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.workflows.predict import predictions_record
from cnnviz_cli.workflows.publisher import Origin, Publisher, paths_of, skipped_record
from cnnviz_cli.workflows.revisions import Revisions
from cnnviz_cli.workflows.session import Outcome, Session

PRODUCTS: tuple[Product, ...] = ("overlay", "heatmap", "panel", "npy")  # the main picture first
FIELDS = ("class", "predictions", "layer", "method", "empty", "heatmap", "peak", "faithfulness")
MOST_PANEL_CELLS = 100


@dataclass(frozen=True)
class Request:
    classes: Sequence[str] = ()
    top: int | None = None
    layer: str | None = None
    methods: Sequence[str] = ()
    score: bool = False
    scorecam_channels: int = SCORECAM_CHANNELS
    style: Style = Style()  # noqa: RUF009 - frozen
    max_size: int = 2048
    save: Sequence[Product] = ()


def gradcam(
    session: Session,
    images: Sequence[Found],
    request: Request,
    out: Path,
    skip_existing: bool = False,
) -> Iterator[Record]:
    run = _Run(session, images, request, out, skip_existing)
    return session.each_image("gradcam", images, run.work, run.passes)


def choose_layer(session: Session, typed: str | None) -> str:
    layer = cam_layer(session.model, typed)
    if typed is None:
        height, width, channels = layer.shape
        session.notify(
            f"Explaining layer {layer.name} ({height}×{width}×{channels}); "
            "choose another with --layer."
        )
        if session.model.head.bypassed:
            session.notify(
                "The model has branches that go around that layer; its map leaves them out."
            )
    return layer.name


class _Run:
    def __init__(
        self, session: Session, images: Sequence[Found], request: Request, out: Path, skip: bool
    ) -> None:
        self._session, self._request, self._skip = session, request, skip
        model = self._model = session.model
        session.announce_head()
        self._methods = list(dict.fromkeys(request.methods)) or ["gradcam"]
        self._classes = list(dict.fromkeys(map(model.labels.resolve, request.classes)))
        # A rank, not the class that holds it, names the file: a rerun then replaces its own result.
        ranks = range(1, min(request.top or 1, model.head.class_count) + 1)
        self._choices = [f"{i}-{model.labels.names[i]}" for i in self._classes] or [
            f"top{n}" for n in ranks
        ]
        wanted = {*(request.save or ["overlay"]), *["panel"] * (len(self._methods) > 1)}
        self._products = [product for product in PRODUCTS if product in wanted]
        self._refuse_the_impossible()
        self._layer = choose_layer(session, request.layer)
        session.announce_input()
        settings = {
            "head": model.head_id,
            "labels": digest_of(model.labels.names),
            "automatic_layer": request.layer is None,
            "score": request.score,
            "scorecam_channels": request.scorecam_channels,
            "max_size": request.max_size,
            **asdict(request.style),
        }
        self._publisher = Publisher(session, "gradcam", out, images, settings)
        self._revisions = Revisions(out, model)

    @property
    def passes(self) -> int:
        scored = len(self._methods) * len(self._choices) + 1 if self._request.score else 0
        return 1 + sum(METHODS[m].passes for m in self._methods) + scored * faithfulness.PASSES

    def work(self, image: Found) -> Outcome:
        origin = self._publisher.origin(image)
        plans = self._plan(origin)
        everything = list(dict.fromkeys(itertools.chain(*plans)))
        marks = self._revisions.marks(origin, everything)
        if self._skip and (stored := self._publisher.already_made(origin, everything, marks)):
            return Outcome([_recalled(stored[plan[0]], n, plan) for n, plan in enumerate(plans)])
        photo = self._session.read(image.path)
        explanations, records = self._explain(image, photo)
        painter = Painter(
            photo, self._request.style, self._request.max_size, self._model.source.is_random
        )
        files = {}
        for explanation, record, plan in zip(explanations, records, plans, strict=True):
            for target in plan:
                if target.path in files:
                    continue
                inside = self._publisher.stored(origin, target, record | marks, plan)
                if target.product == "npy":
                    files[target.path] = npy_bytes(explanation.heatmap.values, inside)
                elif target.product == "panel":
                    title = f"{self._publisher.model_caption}, layer {self._layer}"
                    picture = painter.panel(title, image.path.name, explanations)
                    files[target.path] = png_bytes(picture, {**inside, "results": records})
                else:
                    draw = painter.overlay if target.product == "overlay" else painter.bare
                    files[target.path] = png_bytes(draw(explanation.heatmap), inside)
        listed = [{**r, "outputs": paths_of(plan)} for r, plan in zip(records, plans, strict=True)]
        return Outcome(listed, list(files.items()))

    def _refuse_the_impossible(self) -> None:
        request = self._request
        for method in self._methods:
            check_method(self._model, method)
        colormap(request.style.colormap)
        if request.classes and request.top:
            raise CnnvizError("--class and --top both choose the classes. Give one of them.")
        if request.score and self._model.head.kind == "regression":
            raise CnnvizError("--score follows a class's probability, and a regression has none.")
        if "panel" in self._products and len(self._choices) * len(self._methods) > MOST_PANEL_CELLS:
            raise CnnvizError(
                f"A panel holds at most {MOST_PANEL_CELLS} maps. Ask for fewer classes."
            )

    def _plan(self, origin: Origin) -> list[list[Target]]:
        """The files of each class and method. A panel is shared by all."""

        def target(product: Product, choices: Sequence[str], methods: Sequence[str]) -> Target:
            words = [
                self._layer,
                "-".join(methods) if len(methods) < 3 else f"{len(methods)}-methods",
                "-".join(choices) if len(choices) < 3 else f"{len(choices)}-classes",
            ]
            if product in ("heatmap", "panel"):
                words.append(product)
            numbers = [choice.partition("-")[0] for choice in choices]  # labels are a setting
            identity = [self._model.head_id, self._layer, numbers, methods]
            return self._publisher.target(origin, words, identity, product)

        return [
            [
                target(product, self._choices, self._methods)
                if product == "panel"
                else target(product, [choice], [method])
                for product in self._products
            ]
            for choice, method in itertools.product(self._choices, self._methods)
        ]

    def _explain(self, image: Found, photo: Photo) -> tuple[list[Explanation], list[Record]]:
        subject = Subject(
            self._session.probe, photo.pixels, self._layer, self._request.scorecam_channels
        )
        logits = subject.through.logits
        classes = [prediction(self._model, logits, index) for index in self._classes]
        predictions = predictions_record(self._model, logits)
        explanations, records = [], []
        for one in classes or best(self._model, logits, len(self._choices)):
            question = Question(subject, one.index)
            centre = faithfulness.centre_curves(question) if self._request.score else None
            for method in self._methods:
                heatmap = explain(question, method)
                curves = (
                    faithfulness.map_curves(question, heatmap)
                    if centre and not heatmap.empty
                    else None
                )
                explanation = Explanation(one, method, heatmap, curves, centre)
                explanations.append(explanation)
                records.append(_record(explanation, photo, self._layer, predictions))
        for doubt in subject.doubts:
            self._session.notify(f"{image.path}: {doubt}")
        return explanations, records


def _record(
    explanation: Explanation, photo: Photo, layer: str, predictions: list[Record]
) -> Record:
    heatmap = explanation.heatmap
    peak = heatmap.peak(photo.size, photo.box)
    record = {
        "class": asdict(explanation.prediction),
        "predictions": predictions,
        "layer": layer,
        "method": explanation.method,
        "empty": heatmap.empty,
        "heatmap": heatmap.summary.astype(float).round(4).tolist(),
        "peak": peak and {"x": peak[0], "y": peak[1]},
    }
    if explanation.centre_curves:
        areas = explanation.curves.areas if explanation.curves else (None, None)
        names = ("insertion", "deletion", "centre_insertion", "centre_deletion")
        record["faithfulness"] = dict(
            zip(names, (*areas, *explanation.centre_curves.areas), strict=True)
        )
    return record


def _recalled(stored: Record, position: int, plan: Sequence[Target]) -> Record:
    result = results_in(stored)[position if stored["product"] == "panel" else 0]
    return skipped_record(result, FIELDS, plan)
