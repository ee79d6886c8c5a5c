"""From a request and a photo to its maps and their records."""

from collections.abc import Sequence
from dataclasses import dataclass

from cnnviz_cli.engine import faithfulness
from cnnviz_cli.engine.explain import check_method, default_method, explain
from cnnviz_cli.engine.methods import METHODS, SCORECAM_CHANNELS
from cnnviz_cli.engine.predictions import best, prediction
from cnnviz_cli.engine.question import Question, Subject
from cnnviz_cli.engine.regions import on_input
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.models.description import LayerInfo
from cnnviz_cli.models.layers import cam_layers, joined_name
from cnnviz_cli.models.targets import Target
from cnnviz_cli.output.colours import colormap
from cnnviz_cli.output.explanations import Explanation, Painter
from cnnviz_cli.output.overlay import Style
from cnnviz_cli.output.records import GradcamRecord
from cnnviz_cli.support.choices import IntegrateFrom, Product
from cnnviz_cli.support.errors import CnnvizError, require_choice
from cnnviz_cli.workflows.predict import further_predictions, predictions_record
from cnnviz_cli.workflows.session import Session

PRODUCTS: tuple[Product, ...] = ("overlay", "heatmap", "panel", "npy")  # the main picture first
MOST_PANEL_CELLS = 100

# For each layer, the map and the record of each class and method.
Explained = list[tuple[list[Explanation], list[GradcamRecord]]]


@dataclass(frozen=True)
class Request:
    classes: Sequence[str] = ()
    top: int | None = None
    layers: Sequence[str] = ()
    methods: Sequence[str] = ()
    score: bool = False
    scorecam_channels: int = SCORECAM_CHANNELS
    style: Style = Style()  # noqa: RUF009 - frozen
    max_size: int = 2048
    save: Sequence[Product] = ()
    region: Sequence[int] | None = None
    versus: str | None = None
    integrate_from: IntegrateFrom = "blur"


def choose_layers(session: Session, typed: str | None) -> tuple[LayerInfo, ...]:
    layers = cam_layers(session.model, typed)
    if typed is None and layers and not session.model.head.attending:  # rollout reads no layer
        listed = " and ".join(
            f"{layer.name} ({'×'.join(map(str, layer.shape))})" for layer in layers
        )
        what = f"layer {listed}" if len(layers) == 1 else f"the sum of layers {listed}"
        session.notify(f"Explaining {what}; choose another with --layer.")
    return layers


class Explainer:
    def __init__(self, session: Session, request: Request) -> None:
        self.session, self._request = session, request
        model = self._model = session.model
        self._classes = list(dict.fromkeys(map(model.labels.resolve, request.classes)))
        self._versus = None if request.versus is None else model.labels.resolve(request.versus)
        # A rank, not the class that holds it, names the file: a rerun then replaces its own result.
        ranks = range(
            1, min(request.top or 1, model.head.class_count - (self._versus is not None)) + 1
        )
        self._choices = [f"{i}-{model.labels.names[i]}" for i in self._classes] or [
            f"top{n}" for n in ranks
        ]
        typed: Sequence[str | None] = request.layers or [None]
        self._layers = list(dict.fromkeys(choose_layers(session, name) for name in typed))
        default = default_method(model, self._layers[0], bool(request.layers), fall_back=False)
        named = [require_choice("--method", name, METHODS) for name in request.methods]
        self._methods = list(dict.fromkeys(named)) or [default]
        wanted = {*(request.save or ["overlay"]), *["panel"] * (len(self._methods) > 1)}
        self._products = [product for product in PRODUCTS if product in wanted]
        self._refuse_the_impossible()
        self._notices = session.announce()

    @property
    def passes(self) -> int:
        scored = len(self._methods) * len(self._choices) + 1 if self._request.score else 0
        each = 1 + sum(METHODS[m].passes for m in self._methods) + scored * faithfulness.PASSES
        return each * len(self._layers)

    @property
    def count(self) -> int:
        return len(self._layers) * len(self._choices) * len(self._methods)

    def explain(self, photo: Photo) -> Explained:
        return [self._explain(photo, layers) for layers in self._layers]

    def painter(self, photo: Photo) -> Painter:
        request = self._request
        return Painter(photo, request.style, request.max_size, self._model.source.is_random)

    def _refuse_the_impossible(self) -> None:
        request = self._request
        for method in self._methods:
            check_method(self._model, self._layers[0], method)
        colormap(request.style.colormap)
        if request.classes and request.top:
            raise CnnvizError("--class and --top both choose the classes. Give one of them.")
        if request.region and not self._model.head.grid:
            raise CnnvizError(
                f"--region is for segmenters, and {self._model.name} scores the picture as a whole."
            )
        if self._versus is not None and (self._versus in self._classes or not self._choices):
            raise CnnvizError(
                f"--versus {request.versus} would set a class against itself. Name another."
            )
        if request.score:
            self._model.require_probabilities("--score")
        if "panel" in self._products and len(self._choices) * len(self._methods) > MOST_PANEL_CELLS:
            raise CnnvizError(
                f"A panel holds at most {MOST_PANEL_CELLS} maps. Ask for fewer classes."
            )

    def _explain(
        self, photo: Photo, layers: Sequence[LayerInfo]
    ) -> tuple[list[Explanation], list[GradcamRecord]]:
        subject = Subject(self.session.probe, photo.pixels, layers)
        logits = subject.forward.logits
        classes = [prediction(self._model, logits, index) for index in self._classes]
        versus = None if self._versus is None else prediction(self._model, logits, self._versus)
        explanations, records = [], []
        region = on_input(self._request.region, photo)
        if not classes:  # those that lead, in the region if there is one
            there = subject.over(Target(0, region=region)).forward.logits if region else logits
            leading = [one.index for one in best(self._model, there, len(self._choices) + 1)]
            classes = [prediction(self._model, logits, i) for i in leading if i != self._versus]
        for one in classes[: len(self._choices)]:
            target = Target(one.index, self._versus, region=region)
            question = Question(
                subject, target, self._request.scorecam_channels, self._request.integrate_from
            )
            centre = faithfulness.centre_curves(question) if self._request.score else None
            for method in self._methods:
                heatmap = explain(question, method)
                curves = (
                    faithfulness.map_curves(question, heatmap)
                    if centre and not heatmap.empty
                    else None
                )
                explanation = Explanation(one, method, heatmap, curves, centre, versus)
                explanations.append(explanation)
                records.append(self._record(explanation, photo, subject))
        return explanations, records

    def _record(self, explanation: Explanation, photo: Photo, subject: Subject) -> GradcamRecord:
        heatmap = explanation.heatmap
        peak = heatmap.peak(photo.size, photo.seen)
        record: GradcamRecord = {
            "class": explanation.prediction.record,
            "predictions": predictions_record(self._model, subject.forward.logits),
            "layer": joined_name(subject.forward.layers),
            "method": explanation.method,
            "empty": heatmap.empty,
            "heatmap": heatmap.summary.astype(float).round(4).tolist(),
            "transform": (heatmap.transform(photo.seen).round(3) + 0).tolist(),
            "size": list(photo.size),
            "peak": peak and {"x": peak[0], "y": peak[1]},
            "strength": float(f"{heatmap.strength:.4g}"),
            "notices": [*self._notices, *heatmap.notices],
        }
        if further := further_predictions(self._model, subject.forward.logits):
            record["further_predictions"] = further
        if self._request.region:
            record["region"] = list(self._request.region)
        if explanation.versus:
            record["versus"] = explanation.versus.record
        if centre := explanation.centre_curves:
            insertion, deletion = explanation.curves.areas if explanation.curves else (None, None)
            record["faithfulness"] = {
                "insertion": insertion,
                "deletion": deletion,
                "centre_insertion": centre.areas[0],
                "centre_deletion": centre.areas[1],
            }
        return record
