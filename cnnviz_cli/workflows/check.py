"""`cnnviz check`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

from cnnviz_cli.engine.comparison import focus
from cnnviz_cli.engine.explain import Heatmap, default_method, explain
from cnnviz_cli.engine.predictions import Prediction, best, prediction
from cnnviz_cli.engine.question import Question, Subject
from cnnviz_cli.images.find import Found
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.images.masks import Masks
from cnnviz_cli.models.layers import joined_name
from cnnviz_cli.models.targets import Target
from cnnviz_cli.output.explanations import Painter
from cnnviz_cli.output.overlay import Style
from cnnviz_cli.output.panel import CELL
from cnnviz_cli.output.records import CheckRecord
from cnnviz_cli.output.stored import Record, png_bytes
from cnnviz_cli.support.errors import CnnvizError, NotFiniteError
from cnnviz_cli.support.text import score_text
from cnnviz_cli.workflows.baseline import Baseline, Comparison
from cnnviz_cli.workflows.class_folders import class_of_folder, require_class_folders
from cnnviz_cli.workflows.gradcam import choose_layers
from cnnviz_cli.workflows.predict import predictions_record
from cnnviz_cli.workflows.publisher import Publisher
from cnnviz_cli.workflows.session import Outcome, Session

PRESENT = 0.5  # the probability at which one of several independent labels counts as predicted
GONE = (
    "The baseline has this picture, but it has gone from the folder. "
    "Restore it, or renew the baseline by giving `cnnviz gradcam` the folder."
)


@dataclass(frozen=True)
class Request:
    expect: Sequence[str] = ()
    expect_folders: bool = False
    min_probability: float | None = None
    layer: str | None = None
    masks: Path | None = None
    baseline: Path | None = None
    min_focus: float = 0.5
    probability_tolerance: float = 0.1
    heatmap_tolerance: float = 0.2


def check(
    session: Session, images: Sequence[Found], request: Request, out: Path
) -> Iterator[Record]:
    run = _Run(session, images, request, out)
    for record in session.each_image("check", images, run.work):
        yield record | _failed(record["error"]) if "error" in record else record
    for path in run.gone():
        yield {**session.new_record("check"), "image": str(path), **_failed(GONE)}


def _failed(failure: str) -> Record:
    return {"passed": False, "failures": [failure], "predictions": [], "notices": []}


class _Run:
    def __init__(
        self, session: Session, images: Sequence[Found], request: Request, out: Path
    ) -> None:
        self._session, self._images, self._request, self._out = session, images, request, out
        model = self._model = session.model
        if request.expect and request.expect_folders:
            raise CnnvizError(
                "--expect and --expect-folders both name the class. Give one of them."
            )
        if request.min_probability:
            model.require_probabilities("--min-probability")
        # Several bare values still have a ranking.
        ranks = model.head.kind != "regression" and model.head.class_count > 1
        if (request.expect or request.expect_folders) and not ranks:
            model.require_probabilities("Expecting a class")
        self._expected = list(dict.fromkeys(map(model.labels.resolve, request.expect)))
        if len(self._expected) > 1 and model.head.kind != "multilabel":
            raise CnnvizError(
                f"Several --expect mean all of those classes at once, and {model.name} "
                "picks one class; only independent sigmoids can give several. Give one --expect."
            )
        if request.expect_folders:
            require_class_folders(model, images)
        self._masks = request.masks and Masks(request.masks)
        self._baseline = request.baseline and Baseline(
            session, request.baseline, request.probability_tolerance, request.heatmap_tolerance
        )
        self._taps = choose_layers(session, request.layer)
        self._method = default_method(model, self._taps)
        self._notices = session.announce()

    def work(self, image: Found) -> Outcome:
        photo = self._session.read(image.path)
        by_folder = self._request.expect_folders
        expected = [class_of_folder(self._model, image)] if by_folder else self._expected
        try:
            return self._check(image, photo, expected)
        except NotFiniteError:
            failure = "The model gives scores or gradients that are not finite (NaN or infinity)."
            return Outcome([_failed(failure)])

    def gone(self) -> Iterator[Path]:
        """The baseline's pictures that are missing from the folders that were given."""
        folders = [image.search.folder for image in self._images if image.search]
        if self._baseline:
            yield from dict.fromkeys(chain(*map(self._baseline.gone_from, folders)))

    def _check(self, image: Found, photo: Photo, expected: Sequence[int]) -> Outcome:
        subject = Subject(self._session.probe, photo.pixels, self._taps)
        logits = subject.forward.logits
        (top,) = best(self._model, logits, 1)
        classes = [prediction(self._model, logits, index) for index in expected] or [top]
        heatmaps = [
            (one.label, explain(Question(subject, Target(one.index)), self._method))
            for one in classes
        ]
        record: Record = {"class": classes[0].record, "layer": joined_name(self._taps)}
        notices = [*self._notices, *(said for _, one in heatmaps for said in one.notices)]
        failures = [failure for one in classes for failure in self._class_failures(top, one)]
        failures += [
            f"The heatmap for {label} is empty: no positive evidence."
            for label, heatmap in heatmaps
            if heatmap.empty
        ]
        files = []
        if self._masks:
            record["focus"], missed = self._focus(self._masks, image, photo, heatmaps)
            failures += missed
        if self._baseline:
            comparison = self._baseline.compare(image, photo, subject)
            notices += comparison.notices
            failures += dict.fromkeys(comparison.obstacles + comparison.changes)
            if comparison.pairs:
                files.append(self._before_and_after(image, photo, comparison))
                record["outputs"] = [str(files[0][0])]
        verdict = CheckRecord(
            passed=not failures,
            failures=failures,
            predictions=predictions_record(self._model, logits),
            notices=list(dict.fromkeys(notices)),
        )
        return Outcome([{**verdict, **record}], files)

    def _class_failures(self, top: Prediction, checked: Prediction) -> list[str]:
        failures, least = [], self._request.min_probability
        probability = checked.probability or 0
        present = self._model.head.kind == "multilabel" and probability >= PRESENT
        present |= bool(self._model.head.grid and probability)  # a segmenter has found some
        if checked.index != top.index and not present:
            failures.append(
                f"Expected {checked.label} ({score_text(checked.probability, checked.logit)}), "
                f"but the top class is {top.label} ({score_text(top.probability, top.logit)})."
            )
        if least and probability < least:
            failures.append(
                f"The probability of {checked.label} is {probability:.4g}, "
                f"below --min-probability {least:g}."
            )
        return failures

    def _focus(
        self, masks: Masks, image: Found, photo: Photo, heatmaps: Sequence[tuple[str, Heatmap]]
    ) -> tuple[float | None, list[str]]:
        """The lowest of the classes' shares, and a sentence for each that is too low."""
        mask, least = masks.of(image, photo.size), self._request.min_focus
        if mask is None:
            return None, [f"There is no mask named like {image.relative} in {self._request.masks}."]
        shares = [(round(focus(one, mask, photo.size, photo.seen), 4), of) for of, one in heatmaps]
        return min(shares)[0], [
            f"Only {share:.1%} of the heat for {label} falls on the mask; "
            f"--min-focus asks for {least:.0%}."
            for share, label in shares
            if share < least
        ]

    @cached_property
    def _publisher(self) -> Publisher:
        """Made at the first failure, so that a check that passes needs no output folder."""
        return Publisher(self._session, "check", self._out, self._images, {})

    def _before_and_after(
        self, image: Found, photo: Photo, comparison: Comparison
    ) -> tuple[Path, bytes]:
        publisher = self._publisher
        origin = publisher.origin(image)
        target = publisher.target(origin, ["before-after"], self._model.head_id, "before-after")
        title = f"{publisher.model_caption}: changed since the baseline"
        picture = Painter(photo, Style(), CELL, self._model.source.is_random).panel(
            title, image.path.name, [one for pair in comparison.pairs for one in pair]
        )
        record = {
            "passed": False,
            "changes": list(dict.fromkeys(comparison.changes)),
            "class": comparison.pairs[0][1].prediction.record,
        }
        return target.path, png_bytes(picture, publisher.stored(origin, target, record, [target]))
