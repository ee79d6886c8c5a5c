"""A model's outputs beside the truth. `audit` and `check` know a task only through this class.

A subclass must say how good each picture's output is, in `merits_of`. Everything else has a default
that follows from that: the main figure, the worst pictures, and the comparison of two models.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from cnnviz_cli.datasets.dataset import Dataset, Problem
from cnnviz_cli.datasets.reading import read_dataset
from cnnviz_cli.explain.activations import by_cell
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.images.geometry import Box
from cnnviz_cli.models.layers import cam_layers
from cnnviz_cli.models.model import Model
from cnnviz_cli.models.predictions import prediction
from cnnviz_cli.models.targets import Target
from cnnviz_cli.options.review import ReviewOptions
from cnnviz_cli.render import exhibits
from cnnviz_cli.render.exhibits import Exhibit, Grid, Thumbnail
from cnnviz_cli.running.session import input_settings
from cnnviz_cli.store.records import Record
from cnnviz_cli.store.scores import PictureCache
from cnnviz_cli.support.arrays import Floats, Mask
from cnnviz_cli.support.errors import CnnvizError, ImageError
from cnnviz_cli.support.files import digest_of
from cnnviz_cli.support.text import capital, counted, file_name_part, score_text
from cnnviz_cli.tasks.statistics import sign_flip_test
from cnnviz_cli.tasks.task import on_input

if TYPE_CHECKING:
    from cnnviz_cli.running.session import Session
    from cnnviz_cli.runtime.probe import Pass

Level = Literal["problem", "caution", "note"]
Outputs = NDArray[Any]  # a row for each picture, in the form that the task stores
MOST_WITH_FEATURES = 10_000  # in a larger set, the few that checks need are made later
MISTAKES_DRAWN = 24  # by a gate that fails


class Measure(NamedTuple):
    """The figure that a task's models are judged by."""

    key: str  # in records
    name: str
    form: str  # as `format` takes it
    is_error: bool = False  # lower is better; otherwise it is a share from 0 to 1

    def text(self, figure: float) -> str:
        return format(figure, self.form)

    def loss(self, before: float, after: float) -> float:
        """How much worse `after` is. It is negative for a gain."""
        return after - before if self.is_error else before - after


@dataclass(frozen=True)
class Remark:
    """One sentence of the audit about the measures."""

    level: Level
    topic: str  # as the verdict names it
    text: str
    section: str = "classes"  # of the page, where the evidence is


@dataclass(frozen=True)
class Mistake:
    """One wrong answer, ready to be listed and drawn.

    Attributes:
        row: The picture.
        text: What is wrong, in a few words.
        target: What its map explains.
        map_caption: What that map shows.
        fields: Its entry in the audit's record, but for the picture's name.
        region: The part of the upright picture that the map is about, if not all of it.
    """

    row: int
    text: str
    target: Target
    map_caption: str
    fields: Record = field(default_factory=dict)
    region: Box | None = None

    def target_in(self, photo: Photo) -> Target:
        try:
            return replace(self.target, region=on_input(self.region, photo))
        except ImageError:  # a box in the padding around the picture
            return self.target


class Rereading(NamedTuple):
    """Some pictures' outputs as they would be if the model's numbers meant something else.

    Attributes:
        outputs: One for each picture.
        cause: What would then be wrong, as the start of a sentence.
        advice: How to put that right.
        called: For classes in another order, pairs of a true class and the one that it is called.
    """

    outputs: Outputs
    cause: str
    advice: str
    called: Sequence[Sequence[int]] = ()


@dataclass(frozen=True)
class Verdict:
    """The outcome of one gate of `check`. It is one record, and one case in JUnit."""

    check: str
    summary: str
    failures: Sequence[str]
    fields: Record = field(default_factory=dict)
    to_draw: Sequence[Mistake] = ()


@dataclass(frozen=True)
class Evaluation:
    """The pictures that a model was run on. Each list and array has a row for each picture.

    Attributes:
        digests: Of the files' content, which tells copies from distinct pictures.
        threshold: The value of --threshold.
        features: The pooled feature maps of the pictures that were run in this call.
        order: For the model of --against, its index of each class of the truth.
        unanswered: The rows for which that model gave nothing usable.
    """

    kind: ClassVar[str]
    measure: ClassVar[Measure]
    limits: ClassVar[tuple[str, ...]] = ()  # the options of `check` that `gate` serves
    truth_advice: ClassVar[str] = "--truth"
    mistakes_title: ClassVar[str] = "The worst pictures"
    needs_same_classes: ClassVar[bool] = True  # of two models that are compared
    has_label_files: ClassVar[bool] = False  # its truth does not fit in a table's cell
    lists_pictures: ClassVar[bool] = True  # beside its gates, `check` has a record for each
    sample_scale: ClassVar[float] = 1  # of the checks' samples; less where a picture holds more

    session: "Session"
    dataset: Dataset
    images: list[InputFile]
    digests: list[str]
    outputs: Outputs
    threshold: float | None = None
    features: Mapping[InputFile, Floats] = field(default_factory=dict)
    order: Sequence[int | None] | None = None
    unanswered: Sequence[int] = ()

    # Reading the truth, and running the model.

    @classmethod
    def read_truth(
        cls, images: Sequence[InputFile] | Dataset, model: Model, options: ReviewOptions
    ) -> Dataset:
        return read_dataset(images, model, options.table, options.truth_column, options.path_column)

    @classmethod
    def refuse(cls, option: str, model: Model) -> CnnvizError:
        """The error for an option that does not apply to this task."""
        flags = " or ".join(f"--{name.replace('_', '-')}" for name in (*cls.limits, "against"))
        return CnnvizError(
            f"{option} does not apply to {model.name}, which is judged by its "
            f"{cls.measure.name}. Use {flags}."
        )

    @classmethod
    def require_threshold(cls, model: Model) -> None:
        """Raises unless --threshold applies to the model."""
        raise cls.refuse("--threshold", model)

    @classmethod
    def output(cls, session: "Session", photo: Photo, forward: "Pass") -> Outputs:
        """What is kept of one picture's pass. Its shape must be the same for every picture."""
        return np.asarray(forward.logits, np.float32)

    @classmethod
    def store_name(cls, session: "Session") -> str:
        """A name that changes with everything that shapes `output`, except the picture."""
        model, head = session.model, session.model.head
        settings = input_settings(session)
        return digest_of(model.digest, head.name, head.kind, head.final_activation, settings)[:16]

    @classmethod
    def score(
        cls,
        session: "Session",
        dataset: Dataset,
        images: Sequence[InputFile],
        cache: PictureCache,
        reuse: bool = False,
    ) -> tuple[Self, list[Problem]]:
        """Runs the model on the pictures, and names those that it could not be run on."""
        model, features = session.model, dict[InputFile, Floats]()
        layers = cam_layers(model, None)

        def output(image: InputFile) -> Outputs:
            photo = session.read(image.path)
            forward = session.probe.forward(photo.pixels, layers)
            if len(images) <= MOST_WITH_FEATURES:
                features[image] = pooled_features(forward)
            return cls.output(session, photo, forward)

        stem = file_name_part(PurePath(model.source.short_name).stem, 32)
        name = f"{stem}.{cls.store_name(session)}"
        done = replace(cache, session=session).scores(name, images, output, reuse)
        scored = cls(session, dataset, done.images, done.digests, done.values, features=features)
        return scored, done.problems

    def usable(self) -> tuple[Self, list[Problem]]:
        """Leaves out the pictures whose truth turns out not to fit them."""
        return self, []

    def run(self, photos: Sequence[Photo], session: "Session | None" = None) -> Outputs:
        """The outputs for edited pictures, or under other settings."""
        session = session or self.session
        layers = cam_layers(session.model, None)
        passes = (session.probe.forward(photo.pixels, layers) for photo in photos)
        outputs = [self.output(session, *pair) for pair in zip(photos, passes, strict=True)]
        return self.aligned(np.stack(outputs))

    def aligned(self, outputs: Outputs) -> Outputs:
        """Renumbers the classes of another model's outputs by `order`."""
        return outputs if self.order is None else outputs[..., np.array(self.order)]

    # The pictures.

    @property
    def names(self) -> tuple[str, ...]:
        return self.session.model.labels.names

    @property
    def has_truth(self) -> bool:
        return bool(self.dataset.source)

    @cached_property
    def shuffled(self) -> list[int]:
        """One row for each distinct file, in an order that neither names nor shards change."""
        first = {digest: row for row, digest in reversed(list(enumerate(self.digests)))}
        return [first[digest] for digest in sorted(first)]

    def balanced(self, count: int, together: int = 1) -> list[int]:
        """Up to `count` rows of `shuffled`, spread evenly over the classes if there are any."""
        return self.shuffled[:count]

    def subset(self, rows: Sequence[int]) -> Self:
        gone = set(self.unanswered)
        return replace(
            self,
            images=[self.images[row] for row in rows],
            digests=[self.digests[row] for row in rows],
            outputs=self.outputs[list(rows)],
            unanswered=[place for place, row in enumerate(rows) if row in gone],
        )

    def photo(self, row: int) -> Photo:
        """Reads a picture again, with the pixels that the model is shown."""
        image = self.images[row]
        try:
            return self.session.read(image.path)
        except ImageError as error:
            raise CnnvizError(
                f"{image.given} changed during the run: {error} Run again."
            ) from error

    def caption(self, row: int) -> str:
        return exhibits.caption(self.images[row])

    # The measures.

    def merits_of(self, outputs: Outputs, rows: Sequence[int]) -> Floats:
        """How good these outputs would be for these rows: 0 to 1, or else minus the error."""
        raise NotImplementedError

    @cached_property
    def answered(self) -> Mask:
        return ~np.isin(np.arange(len(self.images)), self.unanswered)

    @cached_property
    def merits(self) -> Floats:
        """A picture without an answer has a merit of 0, or an unknown error."""
        merits = self.merits_of(self.outputs, range(len(self.images)))
        return np.where(self.answered, merits, np.nan if self.measure.is_error else 0)

    @property
    def merit_name(self) -> str:
        """What the mean of the merits under `weights` is called."""
        return self.measure.name

    def weights(self, rows: Sequence[int]) -> Floats:
        """How much each of these pictures counts in an experiment. They sum to 1."""
        return np.full(len(rows), 1 / len(rows))

    @cached_property
    def figure(self) -> float | None:
        """The value of `measure`, or None without a truth."""
        if not (self.has_truth and self.images):
            return None
        return abs(float(np.nanmean(self.merits)))

    @property
    def baseline(self) -> tuple[float, str] | None:
        """The figure of a model that never looks at the picture, and what that model does."""
        return None if self.measure.is_error else (0, "never being right")

    @property
    def chance(self) -> float:
        """The mean merit of guessing."""
        return 0

    @property
    def absent_classes(self) -> list[int]:
        """The classes that the truth does not test."""
        return []

    def rereadings(self, rows: Sequence[int]) -> Iterator[Rereading]:
        """Other ways to read these rows' outputs, which the check `input` tries."""
        return iter(())

    def summary(self) -> Record:
        """The task's own fields of the audit's record."""
        return {self.measure.key: self.figure}

    def remarks(self, record: Record) -> Iterator[Remark]:
        """The measures in sentences. It is called only with a truth."""
        yield Remark("note", self.measure.name, self.figure_text())

    def figure_text(self) -> str:
        figure, count = self.measure.text(self.figure or 0), counted(len(self.images), "picture")
        return f"{capital(self.measure.name)} is {figure} on {count}."

    def gate(self, option: str, least: float, left_out: Sequence[Problem]) -> Verdict:
        """The verdict for one of `limits`, given the held-out pictures that could not be judged."""
        summary, flag = self.figure_text(), option.replace("_", "-")
        is_low = self.figure is None or self.measure.loss(least, self.figure) > 0
        failures = [f"{summary} That does not meet --{flag} {least:g}."] if is_low else []
        fields = {self.measure.key: self.figure, "images": len(self.images)}
        drawn = self.mistakes(self.most_drawn(MISTAKES_DRAWN)) if is_low else []
        return Verdict(flag[4:], summary, [*failures, *unjudged(left_out)], fields, drawn)

    # Mistakes, and what the page and the CSV show.

    def mistakes(self, most: int) -> list[Mistake]:
        """The `most` clearest mistakes. It is called only with a truth."""
        rows = np.argsort(self.merits, kind="stable")[:most].tolist()
        return [
            Mistake(
                row,
                f"{self.answer_text(self.outputs[row])}, with {self.measure.name} "
                f"{self.measure.text(abs(self.merits[row]))}",
                Target(self.main_class(row)),
                f"Evidence for {self.names[self.main_class(row)]}",
            )
            for row in rows
            if self.merits[row] < 1
        ]

    def most_drawn(self, wanted: int) -> int:
        """How many of the maps that are wanted can be made in reasonable time."""
        return wanted

    def main_class(self, row: int) -> int:
        """The class whose map tells most about a picture."""
        return int(self.outputs[row].argmax())

    def mistake_picture(self, mistake: Mistake, photo: Photo) -> Thumbnail:
        """What stands beside a mistake's map."""
        return Thumbnail(exhibits.plain(photo), self.caption(mistake.row))

    def answer_text(self, output: Outputs) -> str:
        """One picture's answer in a few words, such as "cat 97.0%"."""
        return self.class_text(output, int(output.argmax()))

    def class_text(self, logits: Floats, index: int) -> str:
        answer = prediction(self.session.model, logits, index)
        return f"{answer.label} {score_text(answer.probability, answer.logit)}"

    def truth_text(self, image: InputFile) -> str:
        """A picture's truth in a few words, or nothing."""
        truth = self.dataset.truths.get(image)
        return ";".join(self.names[index] for index in getattr(truth, "classes", ()))

    def cells(self, row: int) -> dict[str, str | int]:
        """The task's own cells in a picture's row of the CSV, by heading."""
        return {"prediction": self.answer_text(self.outputs[row])}

    def tables(self, record: Record) -> list[Exhibit] | None:
        """The page's tables of measures. None asks for those of a classifier."""
        figure = "–" if self.figure is None else self.measure.text(self.figure)
        return [Grid("Overall", ["Measure", "Value"], [(capital(self.measure.name), figure)])]

    def picture_lists(self) -> dict[str, list[int]]:
        """The rows behind each number on the page that opens its pictures."""
        return {}

    # Comparing two models. `other` has the same pictures and truth.

    def p_value(self, other: Self) -> float:
        """Of a paired test over distinct pictures that the two figures differ only by chance."""
        return sign_flip_test(np.nan_to_num(self.merits - other.merits)[self.shuffled])

    def changes(self, other: Self) -> dict[str, list[int]]:
        """The rows that this model has fixed and broken."""
        if not self.has_truth:
            return {}
        return {
            "fixed": np.flatnonzero((self.merits > other.merits) | np.isnan(other.merits)).tolist(),
            "broken": np.flatnonzero(self.merits < other.merits).tolist(),
        }

    def comparison_fields(self, other: Self) -> Record:
        """The task's own fields of the record's `against`."""
        return {}

    def regressions(self, other: Self, has_limit: bool) -> list[str]:
        """Sentences on ways in which this model is worse that the paired test does not see."""
        return []


def pooled_features(forward: "Pass") -> Floats:
    """The mean of each channel of the pass's maps or, for a model without any, its logits."""
    return np.concatenate([by_cell(maps).mean(0) for maps in forward.maps] or [forward.logits])


def unjudged(left_out: Sequence[Problem]) -> list[str]:
    """A gate's failure, if any held-out picture could not be judged."""
    return [
        f"{counted(len(left_out), 'picture')} could not be used, such as "
        f"{problem.image.public_name}, so this is unsure."
        for problem in left_out[:1]
    ]
