"""`cnnviz why`: one picture's answer and its rival, what changes it, and what it resembles."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from cnnviz_cli.audit.checks.robustness import corrupted
from cnnviz_cli.commands.gradcam import choose_layers
from cnnviz_cli.commands.labelled import require_whole_pictures
from cnnviz_cli.commands.predict import predictions_record
from cnnviz_cli.commands.why_neighbours import NEIGHBOURS, Neighbour, TrainingSet
from cnnviz_cli.explain.erasing import alone, erased, hottest
from cnnviz_cli.explain.explain import Heatmap, check_method, default_method, explain
from cnnviz_cli.explain.methods import METHODS
from cnnviz_cli.explain.question import Question, Subject
from cnnviz_cli.images.find import InputFile, with_names
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.models.layers import joined_name
from cnnviz_cli.models.predictions import Prediction, prediction, top_indices
from cnnviz_cli.models.targets import Target
from cnnviz_cli.options.looking import WhyOptions
from cnnviz_cli.render.boards import TALLEST, Card, Section, as_picture, board, mapped
from cnnviz_cli.render.heatmaps import EMPTY
from cnnviz_cli.running.runner import Input, PictureCommand
from cnnviz_cli.running.session import Outcome, Session
from cnnviz_cli.store.folder import path_id
from cnnviz_cli.store.publisher import Origin, Publisher, model_caption, paths_of
from cnnviz_cli.store.records import Record, png_bytes
from cnnviz_cli.support.arrays import Floats, Size
from cnnviz_cli.support.errors import CnnvizError, require_choice
from cnnviz_cli.support.text import joined_by_and, score_text, shortened
from cnnviz_cli.tasks.task import on_input

# Each edit's name in a record, and the words for it.
EDITS = {
    "grey": "in grey",
    "blur": "slightly blurred",
    "mirror": "mirrored",
    "turn": "turned a quarter",
    "upside-down": "upside down",
    "darker": "15% darker",
    "lighter": "15% lighter",
    "hottest-erased": "hottest region erased",
    "hottest-alone": "hottest region alone",
    "region-erased": "your region erased",
}
LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # as Pillow makes grey


def edited(pixels: Floats) -> Iterator[tuple[str, Floats]]:
    """Yields the edits of the model's input that need no map, each with its name."""
    grey = pixels @ LUMA[:, None] if pixels.shape[2] == 3 else pixels
    yield "grey", np.broadcast_to(grey, pixels.shape)
    yield "blur", corrupted(pixels, "slight blur")
    yield "mirror", pixels[:, ::-1]
    if pixels.shape[0] == pixels.shape[1]:  # any other shape would no longer fit the model
        yield "turn", np.rot90(pixels, -1)
    yield "upside-down", pixels[::-1, ::-1]
    yield "darker", corrupted(pixels, "15% less light")
    yield "lighter", corrupted(pixels, "15% more light")


@dataclass(frozen=True)
class Edit:
    name: str
    pixels: Floats
    explained: Prediction
    predicted: Prediction
    changes_answer: bool

    @property
    def record(self) -> Record:
        return {
            "edit": self.name,
            "probability": self.explained.probability,
            "logit": self.explained.logit,
            "predicted": self.predicted.record,
            "changes_answer": self.changes_answer,
        }


@dataclass(frozen=True)
class Answer:
    """All that is known of one picture. In the record, a neighbour's `image` is an InputFile."""

    record: Record
    title: str
    photo: Photo
    maps: list[tuple[Prediction, Heatmap]]  # the class, and then its rival if it has one
    edits: list[Edit]
    neighbours: list[Neighbour]

    def sheet(self) -> Image.Image:
        photo, (explained, _) = self.photo, self.maps[0]
        picture = photo.shrunk(2 * TALLEST)
        cards = [Card(picture)] + [
            Card(
                mapped(picture, heat, photo.seen, photo.size),
                _scored(predicted),
                [EMPTY] * heat.empty,
            )
            for predicted, heat in self.maps
        ]
        edits = [
            Card(
                as_picture(edit.pixels),
                EDITS[edit.name].capitalize(),
                _outcome(edit, explained),
                edit.changes_answer,
            )
            for edit in self.edits
        ]
        near = [
            Card(
                x.picture,
                f"{x.truth.label if x.truth else 'No label'}, {x.similarity:.2f}",
                [shortened(x.image.path.name, 20)],
            )
            for x in self.neighbours
        ]
        sections = [
            Section("Where the evidence is", cards, 3),
            Section("What changes the answer", edits, 5, "The edits in red change it."),
        ]
        if near:
            remark = "Each has its label, and the cosine between its features and this picture's."
            sections.append(
                Section("The most similar training pictures", near, 2 * NEIGHBOURS, remark)
            )
        return board(self.title, self.record["summary"][0], sections)


class Questioner(PictureCommand[Answer]):
    """Checks the options against the model and reads `--train`, and then answers for any photo."""

    name = "why"
    options: WhyOptions

    def __init__(self, session: Session, options: WhyOptions) -> None:
        session.require_photos("`why`")
        require_whole_pictures(session, self.name)
        if options.truth and not options.train:
            raise CnnvizError("--truth labels the pictures of --train. Give that too.")
        named = [require_choice("--method", options.method, METHODS)] if options.method else []
        self._layers = choose_layers(session, options.layer, named)
        self._method = (
            named or [default_method(session.model, self._layers, bool(options.layer))]
        )[0]
        check_method(session.model, self._layers, self._method)
        self._notices = session.announce()
        self.training = TrainingSet(session, options.train, options) if options.train else None
        if self.training:
            session, self._notices = self.training.session, self._notices + self.training.notices
        super().__init__(session, options)
        self._index, self._versus = (
            None if name is None else session.model.labels.resolve(name)
            for name in (options.target, options.versus)
        )
        if self._index is not None and self._index == self._versus:
            raise CnnvizError(
                f"--versus {options.versus} would set a class against itself. Name another."
            )
        self._is_regression = session.model.head.kind == "regression"

    @property
    def passes(self) -> int:
        return 1 + 2 * METHODS[self._method].passes + len(EDITS)

    def compute(self, image: Input, batched: None = None) -> Answer:
        photo, model = image.photo, self.session.model
        subject = Subject(self.session.probe, photo.pixels, self._layers)
        logits = subject.forward.logits
        classes = self._classes(logits)
        maps = [
            (prediction(model, logits, i), explain(Question(subject, Target(i)), self._method))
            for i in classes
        ]
        edits = self._edits(subject, photo, classes[0], maps[0][1])
        neighbours = self.training.nearest(photo.pixels, classes) if self.training else []
        peak = maps[0][1].peak(photo.size, photo.seen)
        record: Record = {
            "class": maps[0][0].record,
            "rival": maps[1][0].record if maps[1:] else None,
            "predictions": predictions_record(model, logits),
            "method": self._method,
            "layer": joined_name(self._layers),
            "peak": peak and {"x": peak[0], "y": peak[1]},
            "edits": [edit.record for edit in edits],
            "neighbours": [
                {"image": x.image, "truth": x.truth and x.truth.record, "similarity": x.similarity}
                for x in neighbours
            ],
            "summary": [
                *self._summary([predicted for predicted, _ in maps], logits, edits, neighbours)
            ],
            "notices": list(dict.fromkeys([*self._notices, *maps[0][1].notices])),
        }
        if self.options.region:
            record["region"] = list(self.options.region)
        title = f"{shortened(image.image.path.name)} through {model_caption(model)}"
        return Answer(record, title, photo, maps, edits, neighbours)

    def records(self, computed: Answer) -> list[Record]:
        return [with_names(computed.record)]

    def writer(
        self, inputs: Sequence[InputFile], out: Path, name: str | None = None
    ) -> "WhyWriter":
        return WhyWriter(self, inputs, out, name)

    def _classes(self, logits: Floats) -> list[int]:
        """Returns the class to explain, and then its rival. A regression has none by itself."""
        ranked = top_indices(logits, 2)
        index = self._index
        if index is None:
            index = next((i for i in ranked if i != self._versus), ranked[0])
        rivals = [self._versus] if self._versus is not None else ranked * (not self._is_regression)
        return [index, *(i for i in rivals if i != index)][:2]

    def _edits(self, subject: Subject, photo: Photo, index: int, heatmap: Heatmap) -> list[Edit]:
        pixels, model = photo.pixels, self.session.model
        variants = dict(edited(pixels))
        if not heatmap.empty:
            hot = hottest(subject.on_input(heatmap.values, heatmap.placement))
            variants |= {"hottest-erased": erased(pixels, hot), "hottest-alone": alone(pixels, hot)}
        if box := on_input(self.options.region, photo):
            region = np.zeros(pixels.shape[:2], bool)
            # A crop may leave it out of the model's sight, and then erasing it changes nothing.
            if box.right > 0 and box.bottom > 0 and box.left < 1 and box.top < 1:
                left, top, right, bottom = box.rescaled(Size(1, 1), subject.size).pixels_within(
                    subject.size
                )
                region[top:bottom, left:right] = True
            variants["region-erased"] = erased(pixels, region)
        before = self._answer(subject.forward.logits, index)
        return [
            Edit(
                name,
                variants[name],
                prediction(model, logits, index),
                prediction(model, logits, index if self._is_regression else int(logits.argmax())),
                self._answer(logits, index) != before,
            )
            for name, logits in zip(variants, subject.logits_of(variants.values()), strict=True)
        ]

    def _answer(self, logits: Floats, index: int) -> int:
        """Returns the top class or, among independent classes, this one's yes or no."""
        if self.session.model.head.kind == "multilabel":
            return self.session.probe.task.gives(logits, index)
        return index if self._is_regression else int(logits.argmax())

    def _summary(
        self,
        predicted: Sequence[Prediction],
        logits: Floats,
        edits: Sequence[Edit],
        near: Sequence[Neighbour],
    ) -> Iterator[str]:
        """Yields the few sentences of the terminal."""
        explained, by_name = predicted[0], {edit.name: edit for edit in edits}

        def outcome(edit: Edit) -> str:
            return ", ".join(_outcome(edit, explained))

        whole = [edit for edit in edits if not edit.name.endswith(("-erased", "-alone"))]
        if self._is_regression:
            yield f"The model gives {joined_by_and([*map(_scored, predicted)])}."
            most = max(whole, key=lambda edit: abs(edit.explained.logit - explained.logit))
            yield f"The edit that moves it most is {EDITS[most.name]}: {outcome(most)}."
        else:
            top = prediction(self.session.model, logits, int(logits.argmax()))
            others = joined_by_and([_scored(x) for x in predicted if x != top] or [""])
            is_given = self.session.probe.task.gives(logits, top.index)
            start = "The answer is" if is_given else "No class reaches 50%. The highest is"
            yield f"{start} {_scored(top)}" + (f", ahead of {others}." if others else ".")
            changing = [edit for edit in whole if edit.changes_answer]
            yield from (
                f"{EDITS[x.name].capitalize()}, the answer changes: {outcome(x)}." for x in changing
            )
            if holding := [EDITS[edit.name] for edit in whole if not edit.changes_answer]:
                yield f"It stays the same {joined_by_and(holding)}."
        if "hottest-erased" in by_name:
            without, only = outcome(by_name["hottest-erased"]), outcome(by_name["hottest-alone"])
            yield f"Without the hottest region: {without}. With that region alone: {only}."
        else:
            yield f"No place in the picture speaks for {explained.label}."
        if "region-erased" in by_name:
            yield f"Without your region: {outcome(by_name['region-erased'])}."
        if near:
            label = f", labelled {near[0].truth.label}" if near[0].truth else ""
            yield (
                f"The most similar training picture shown is {near[0].image.relative}{label} "
                f"(cosine {near[0].similarity:.2f})."
            )


def _scored(predicted: Prediction) -> str:
    return f"{predicted.label} ({score_text(predicted.probability, predicted.logit)})"


def _outcome(edit: Edit, explained: Prediction) -> list[str]:
    """Names the top class after an edit, and then the explained one if that is another."""
    if edit.predicted.index == explained.index:
        return [_scored(edit.explained)]
    return [_scored(edit.predicted), f"not {_scored(edit.explained)}"]


class WhyWriter:
    """Names and encodes each picture's sheet."""

    def __init__(
        self, command: Questioner, images: Sequence[InputFile], out: Path, name: str | None = None
    ) -> None:
        options, model = command.options, command.session.model
        self._publisher = Publisher(command.session, "why", out, images, {}, name)
        self._words = ["-".join(filter(None, ["why", options.target]))]
        train = options.train and path_id(options.train, out)
        chosen = [options.target, options.versus, options.region, options.method, options.layer]
        self._identity = [model.head_id, *chosen, train]

    def skipped(self, origin: Origin) -> None:
        """A sheet is always made again, since the training pictures may have changed."""

    def outcome(self, image: Input, computed: Answer) -> Outcome:
        publisher = self._publisher
        origin = image.origin(publisher.folder.root)
        target = publisher.target(origin, self._words, self._identity, "sheet")
        public = with_names(computed.record, lambda image: image.public_name)
        content = png_bytes(computed.sheet(), publisher.stored(origin, target, public, [target]))
        record = {**with_names(computed.record), "outputs": paths_of([target])}
        return Outcome([record], [(target.path, content)])
