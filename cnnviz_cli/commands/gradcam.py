"""`cnnviz gradcam`: makes each photo's maps and their records."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from cnnviz_cli.commands.gradcam_files import GradcamWriter
from cnnviz_cli.commands.predict import predictions_record
from cnnviz_cli.explain import cams, faithfulness
from cnnviz_cli.explain.cams import subjects_with_cams
from cnnviz_cli.explain.explain import check_method, default_method, explain, whole_method
from cnnviz_cli.explain.methods import METHODS
from cnnviz_cli.explain.question import Question, Subject
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.images.geometry import Box
from cnnviz_cli.models.description import LayerInfo
from cnnviz_cli.models.layers import cam_layers, joined_name
from cnnviz_cli.models.predictions import prediction
from cnnviz_cli.models.targets import Target
from cnnviz_cli.options.looking import GradcamOptions
from cnnviz_cli.render.colours import colormap
from cnnviz_cli.render.heatmaps import Explanation, Painter, Style
from cnnviz_cli.running.runner import Batch, Input, PictureCommand
from cnnviz_cli.running.session import Session
from cnnviz_cli.store.records import (
    GradcamRecord,
)
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.choices import Product
from cnnviz_cli.support.errors import CnnvizError, require_choice
from cnnviz_cli.support.extras import require_extra
from cnnviz_cli.support.text import joined_by_and
from cnnviz_cli.tasks.task import TOP, Selection, on_input

PRODUCTS: tuple[Product, ...] = (
    "overlay",
    "heatmap",
    "panel",
    "npy",
    "nifti",
)  # the main one first
MOST_PANEL_CELLS = 100
CELL_METHODS = frozenset({"hirescam", "layercam"})

# For each layer, the map and the record of each class and method.
Explained = list[tuple[list[Explanation], list[GradcamRecord]]]


def choose_layers(
    session: Session, typed: str | None, methods: Sequence[str] = ()
) -> tuple[LayerInfo, ...]:
    """The layers to explain. Where the user named none, a notice says which they are."""
    # Only methods that weigh each cell by itself gain from a finer layer than the last.
    head, last = session.model.head, bool(methods) and CELL_METHODS.isdisjoint(methods)
    layers = cam_layers(session.model, typed, last)
    whole = None if typed or methods else whole_method(session.model, layers)
    if whole == "smoothgrad":
        session.say_once("The method is smoothgrad. --method gradcam is quicker, and far coarser.")
    elif typed is None and layers and not head.attending:  # rollout reads no layer
        listed = " and ".join(f"{x.name} ({'×'.join(map(str, x.shape))})" for x in layers)
        if session.model.description.takes_any_size:
            listed = " and ".join(layer.name for layer in layers)
        what = f"layer {listed}" if len(layers) == 1 else f"the sum of layers {listed}"
        session.notify(f"Explaining {what}; choose another with --layer.")
    if typed and (unmoved := [name for name in methods if "map" not in METHODS[name].needs]):
        session.say_once(f"--layer does not change the map of {joined_by_and(unmoved)}.")
    if head.keeps_places and not (methods or whole):
        session.say_once("The head weighs each place differently, so the method is hirescam.")
    return layers


class Explainer(PictureCommand[Explained]):
    """Checks the options against the model once, and then makes the maps of any photo."""

    name, takes_videos = "gradcam", True
    options: GradcamOptions

    def __init__(self, session: Session, options: GradcamOptions, one_each: bool = False) -> None:
        super().__init__(session, options)
        self.style = Style.of(options.style, options.alpha, options.colormap)
        model = self._model = session.model
        classes = list(dict.fromkeys(map(model.labels.resolve, options.target)))
        self.versus = None if options.versus is None else model.labels.resolve(options.versus)
        # It is in pixels here. Each photo turns it into fractions of the input.
        region = Box(*options.region) if options.region else None
        self._selection = Selection(
            classes, options.top, self.versus, region, options.box, one_each
        )
        self.choices = session.probe.task.choices(self._selection)
        named = [require_choice("--method", name, METHODS) for name in options.method]
        typed: Sequence[str | None] = options.layer or [None]
        self.layers = list(dict.fromkeys(choose_layers(session, name, named) for name in typed))
        default = default_method(model, self.layers[0], bool(options.layer), fall_back=False)
        self.methods = list(dict.fromkeys(named)) or [default]
        wanted = set(options.save or ["overlay"])
        if len(self.methods) > 1:
            wanted.add("panel")
        self.products = [product for product in PRODUCTS if product in wanted]
        self._check_options()
        self._notices = session.announce()

    @property
    def passes(self) -> int:
        scored = len(self.methods) * self._usual_count + 1 if self.options.score else 0
        each = 1 + sum(METHODS[m].passes for m in self.methods) + scored * faithfulness.PASSES
        return each * len(self.layers)

    @property
    def count(self) -> int:
        """The most maps that a picture can have."""
        return len(self.layers) * len(self.choices) * len(self.methods)

    def compute(self, image: Input, batched: Sequence[Subject | None] | None = None) -> Explained:
        return self.explain(image.photo, batched)

    def records(self, computed: Explained) -> list[GradcamRecord]:
        return [record for _, records in computed for record in records]

    def writer(
        self, inputs: Sequence[InputFile], out: Path, name: str | None = None
    ) -> GradcamWriter:
        return GradcamWriter(self, inputs, out, name)

    def explain(self, photo: Photo, subjects: Sequence[Subject | None] | None = None) -> Explained:
        """The photo's maps and records. `subjects` is what `explain_together` found for it."""
        known = subjects or [None] * len(self.layers)
        return [
            self._explain(photo, subject or Subject(self.session.probe, photo.pixels, layers))
            for layers, subject in zip(self.layers, known, strict=True)
        ]

    @property
    def batch(self) -> Batch | None:
        """`explain_together`, if nothing but class activation maps is asked for."""
        only_cams = all(method in cams.WEIGHTS for method in self.methods)
        return explain_together if only_cams and not self.options.score else None

    def targets(self, raw: Floats, region: Box | None = None) -> list[Target]:
        """What to explain in a picture with this output. `region` is on the model's input."""
        return self.session.probe.task.targets(raw, replace(self._selection, region=region))

    def painter(self, photo: Photo) -> Painter:
        options = self.options
        return Painter.of(photo, self.style, options.max_size, self._model.source.is_random)

    @property
    def _usual_count(self) -> int:
        """About how many targets a picture has."""
        return (
            min(len(self.choices), TOP)
            if self.session.probe.task.count_varies
            else len(self.choices)
        )

    def _check_options(self) -> None:
        options = self.options
        for method in self.methods:
            check_method(self._model, self.layers[0], method)
        colormap(self.style.colormap)
        if options.target and options.top:
            raise CnnvizError("--class and --top both choose the classes. Give one of them.")
        self.session.probe.task.require(self._selection)
        if self.versus is not None and (self.versus in self._selection.classes or not self.choices):
            raise CnnvizError(
                f"--versus {options.versus} would set a class against itself. Name another."
            )
        if "nifti" in self.products:
            if self._model.description.rank == 2:
                raise CnnvizError(
                    f"--save nifti is for volumes, and {self._model.name} takes pictures."
                )
            require_extra("volumes", "nibabel")
        if options.score:
            self._model.require_probabilities("--score")
        if "panel" in self.products and self._usual_count * len(self.methods) > MOST_PANEL_CELLS:
            raise CnnvizError(
                f"A panel holds at most {MOST_PANEL_CELLS} maps. Ask for fewer classes."
            )

    def _explain(
        self, photo: Photo, subject: Subject
    ) -> tuple[list[Explanation], list[GradcamRecord]]:
        task, forward = self.session.probe.task, subject.forward
        versus = (
            None if self.versus is None else prediction(self._model, forward.logits, self.versus)
        )
        explanations, records = [], []
        region = on_input(self.options.region, photo)
        for target in subject.targets or self.targets(forward.raw, region):
            predicted = task.prediction(forward.raw, target)
            question = Question(
                subject, target, self.options.scorecam_channels, self.options.integrate_from
            )
            focus = question.subject.probe.focus
            is_scored = self.options.score and not (focus and focus.is_blank)
            centre = faithfulness.centre_curves(question) if is_scored else None
            about: Any = task.target_fields(forward.raw, target, photo)
            for method in self.methods:
                heatmap = explain(question, method)
                curves = (
                    faithfulness.map_curves(question, heatmap)
                    if centre and not heatmap.empty
                    else None
                )
                explanation = Explanation(predicted, method, heatmap, curves, centre, versus)
                explanations.append(explanation)
                records.append(self._record(explanation, photo, subject) | about)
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
            "size": photo.size.as_typed,
            "peak": photo.point(peak) if peak else None,
            "strength": float(f"{heatmap.strength:.4g}"),
            "notices": [*self._notices, *photo.notices, *heatmap.notices],
        }
        record.update(cast(Any, photo.fields()))
        if "frames" in record:
            weights = heatmap.frame_weights(len(record["frames"]))
            record["frame_weights"] = weights.astype(float).round(4).tolist()
        logits = subject.forward.logits
        if (count := self.session.probe.task.stored_count(logits)) > TOP:
            record["further_predictions"] = predictions_record(self._model, logits, count)[TOP:]
        if self.options.region:
            record["region"] = list(self.options.region)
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


def explain_together(pairs: list[tuple[Explainer, Photo]]) -> list[tuple[Subject | None, ...]]:
    """Run several photos through the network at once, and return each one's subject by layer.

    The explainers may differ in their classes only.
    """
    first, images = pairs[0][0], [photo.levels for _, photo in pairs]

    def choose(row: int, logits: Floats) -> list[Target]:
        return pairs[row][0].targets(logits)

    by_layer = [
        subjects_with_cams(first.session.probe, images, layers, first.methods, choose)
        for layers in first.layers
    ]
    return list(zip(*by_layer, strict=True))
