"""`cnnviz gradcam`: makes each photo's maps, and their records and files."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cnnviz_cli.commands.predict import predictions_record
from cnnviz_cli.explain import cams, faithfulness
from cnnviz_cli.explain.cams import subjects_with_cams
from cnnviz_cli.explain.explain import check_method, default_method, explain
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
from cnnviz_cli.running.session import Outcome, Session
from cnnviz_cli.store.folder import Destination
from cnnviz_cli.store.publisher import Origin, Publisher, paths_of, skipped_record
from cnnviz_cli.store.records import (
    GradcamRecord,
    Record,
    npy_bytes,
    png_bytes,
    read_record,
    results_in,
)
from cnnviz_cli.store.results import Revisions
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.choices import Product
from cnnviz_cli.support.errors import CnnvizError, require_choice
from cnnviz_cli.support.files import digest_of
from cnnviz_cli.support.text import shortened
from cnnviz_cli.tasks.task import TOP, Selection, on_input

PRODUCTS: tuple[Product, ...] = ("overlay", "heatmap", "panel", "npy")  # the main picture first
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
    if typed is None and layers and not head.attending:  # rollout reads no layer
        listed = " and ".join(f"{x.name} ({'×'.join(map(str, x.shape))})" for x in layers)
        if session.model.description.takes_any_size:
            listed = " and ".join(layer.name for layer in layers)
        what = f"layer {listed}" if len(layers) == 1 else f"the sum of layers {listed}"
        session.notify(f"Explaining {what}; choose another with --layer.")
    if head.keeps_places and not methods:
        session.say_once("The head weighs each place differently, so the method is hirescam.")
    return layers


class Explainer(PictureCommand[Explained]):
    """Checks the options against the model once, and then makes the maps of any photo."""

    name = "gradcam"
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
    ) -> "GradcamWriter":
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
        return Painter(photo, self.style, options.max_size, self._model.source.is_random)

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
            "size": list(photo.size),
            "peak": peak and {"x": peak[0], "y": peak[1]},
            "strength": float(f"{heatmap.strength:.4g}"),
            "notices": [*self._notices, *heatmap.notices],
        }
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


class GradcamWriter:
    """Names and encodes the files of an explainer's maps."""

    def __init__(
        self, explainer: Explainer, images: Sequence[InputFile], out: Path, name: str | None = None
    ) -> None:
        self._explainer, options, model = explainer, explainer.options, explainer.session.model
        settings = {
            "head": model.head_id,
            "labels": digest_of(model.labels.names),
            "automatic_layer": not options.layer,
            "score": options.score,
            "scorecam_channels": options.scorecam_channels,
            "integrate_from": options.integrate_from,
            "max_size": options.max_size,
            **explainer.style.settings,
        }
        self._publisher = Publisher(explainer.session, "gradcam", out, images, settings, name)
        self._revisions = Revisions(out, model)

    def skipped(self, origin: Origin) -> Outcome | None:
        """The stored records, if the folder already has all of this image's files."""
        count = len(self._explainer.choices)
        if self._explainer.session.probe.task.count_varies:
            first = read_record(self._plans(origin, 1)[1][0].path) or {}
            count = first.get("target_count", 1)
        plans, everything, marks = self._plans(origin, count)
        if stored := self._publisher.already_made(origin, everything, marks):
            numbered = (pair for planned in plans for pair in enumerate(planned))
            return Outcome([_recalled(stored[plan[0]], n, plan) for n, plan in numbered])
        return None

    def outcome(self, image: Input, computed: Explained) -> Outcome:
        """The image's records, and the content of its files."""
        origin, photo = image.origin(self._publisher.folder.root), image.photo
        plans, _, marks = self._plans(origin, len(computed[0][0]) // len(self._explainer.methods))
        painter, name = self._explainer.painter(photo), shortened(origin.image.path.name)
        listed, files = [], {}
        for (explanations, records), planned in zip(computed, plans, strict=True):
            for explanation, record, plan in zip(explanations, records, planned, strict=True):
                listed.append({**record, "outputs": paths_of(plan)})
                heatmap = explanation.heatmap
                for target in plan:
                    if target.path in files:
                        continue
                    inside = self._publisher.stored(origin, target, {**record, **marks}, plan)
                    if target.product == "npy":
                        files[target.path] = npy_bytes(heatmap.values, inside)
                    elif target.product == "panel":
                        title = [self._publisher.model_caption, record["layer"]]
                        picture = painter.panel(
                            ", layer ".join(filter(None, title)), name, explanations, True
                        )
                        files[target.path] = png_bytes(picture, {**inside, "results": records})
                    else:
                        draw = painter.overlay if target.product == "overlay" else painter.bare
                        files[target.path] = png_bytes(draw(heatmap), inside)
        return Outcome(listed, list(files.items()))

    def _plans(
        self, origin: Origin, count: int
    ) -> tuple[list[list[list[Destination]]], list[Destination], Record]:
        """Returns the files by layer and map, all of them in one list, and the fields to store."""
        plans = [
            self._plan(origin, joined_name(layers), count) for layers in self._explainer.layers
        ]
        everything = list(dict.fromkeys(t for planned in plans for plan in planned for t in plan))
        marks = self._revisions.marks(origin, everything)
        if self._explainer.session.probe.task.count_varies:
            marks["target_count"] = count
        return plans, everything, marks

    def _plan(self, origin: Origin, layer: str | None, count: int) -> list[list[Destination]]:
        """Chooses the files of each class and method at one layer. All of them share a panel."""
        explainer = self._explainer

        def target(product: Product, choices: Sequence[str], methods: Sequence[str]) -> Destination:
            several = "boxes" if choices[0].startswith("box") else f"{len(choices)}-classes"
            words = [
                layer or "input",
                "-".join(methods) if len(methods) < 3 else f"{len(methods)}-methods",
                "-".join(choices) if len(choices) < 3 else several,
            ]
            versus = [] if explainer.versus is None else [explainer.versus]
            words[-1] += "".join(f"-vs-{index}" for index in versus)
            if product in ("heatmap", "panel"):
                words.append(product)
            numbers = [
                choice.partition("-")[0] for choice in choices
            ]  # a renamed class keeps its ID
            identity = [explainer.session.model.head_id, layer, numbers, methods, *versus]
            if region := explainer.options.region:
                words.insert(3, "-".join(map(str, ["region", *region])))
                identity = [*identity, words[3]]
            return self._publisher.target(origin, words, identity, product)

        return [
            [
                target(product, explainer.choices, explainer.methods)
                if product == "panel"
                else target(product, [choice], [method])
                for product in explainer.products
            ]
            for choice, method in itertools.product(explainer.choices[:count], explainer.methods)
        ]


def _recalled(stored: Record, position: int, plan: Sequence[Destination]) -> Record:
    """Returns the record of a skipped map, from its file. A panel stores those of all its maps."""
    result = results_in(stored)[position if stored["product"] == "panel" else 0]
    return skipped_record(result, GradcamRecord.__annotations__, plan)
