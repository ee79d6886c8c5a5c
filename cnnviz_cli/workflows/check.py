"""`cnnviz check`."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from cnnviz_cli.engine.comparison import focus
from cnnviz_cli.engine.explain import Heatmap, default_method, explain
from cnnviz_cli.engine.question import Question, Subject
from cnnviz_cli.images.find import Found, distinct
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.images.masks import Masks
from cnnviz_cli.models.layers import joined_name
from cnnviz_cli.models.predictions import Prediction, best, prediction
from cnnviz_cli.models.targets import Target
from cnnviz_cli.output.records import CheckRecord
from cnnviz_cli.output.stored import Record
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.errors import CnnvizError, ImageError, NotFiniteError
from cnnviz_cli.support.text import score_text
from cnnviz_cli.workflows import check_whole
from cnnviz_cli.workflows.audit.truth import Truth
from cnnviz_cli.workflows.audit.viewer import answers_of, kind_of
from cnnviz_cli.workflows.baseline import Baseline
from cnnviz_cli.workflows.check_pictures import FailurePictures
from cnnviz_cli.workflows.check_request import Request, truth_for
from cnnviz_cli.workflows.class_folders import class_of_folder, require_class_folders
from cnnviz_cli.workflows.explaining import choose_layers
from cnnviz_cli.workflows.predict import predictions_record
from cnnviz_cli.workflows.session import Outcome, Session

NO_MASK = "There is no mask"
GONE = (
    "The baseline has this picture, but it has gone from the folder. "
    "Restore it, or renew the baseline by giving `cnnviz gradcam` the folder."
)


def check(
    session: Session, images: Sequence[Found], request: Request, out: Path
) -> Iterator[Record]:
    """`images` are all of them, whatever the shard, so that every shard reads the truth alike."""
    images = distinct(images)
    session, truth = truth_for(session, images, request)
    part, parts = request.shard or (1, 1)
    images = images[part - 1 :: parts]
    run, left_out = _Run(session, images, request, truth, out), 0
    for record in session.each_image("check", images, run.work):
        left_out += not record.get("predictions")
        record |= run.pictures.save([record["image"]])
        yield record | _failed(record["error"]) if "error" in record else record
    for path in run.gone():
        yield {**session.new_record("check"), "image": str(path), **_failed(GONE)}
    for problem in truth.problems if part == 1 else ():
        if problem.cause == "no file":
            left_out += 1
            record = problem.record(session, "check")
            yield record | _failed(record["error"])
    yield from run.whole_set(left_out)


def _failed(failure: str) -> Record:
    return {"passed": False, "failures": [failure], "predictions": [], "notices": []}


class _Run:
    def __init__(
        self, session: Session, images: Sequence[Found], request: Request, truth: Truth, out: Path
    ) -> None:
        self._session, self._images, self._request = session, images, request
        model = self._model = session.model
        self._truth, self._logits = truth, dict[Found, Floats]()
        self._unknown = {one.image: one.message for one in truth.problems if one.cause != "no file"}
        if request.min_probability:
            model.require_probabilities("--min-probability")
        # Several bare values still have a ranking.
        ranks = model.head.kind != "regression" and model.head.class_count > 1
        if (request.expects_class or request.no_shortcuts) and not ranks:
            model.require_probabilities(
                "Expecting a class" if request.expects_class else "--no-shortcuts"
            )
        self._expected = list(dict.fromkeys(map(model.labels.resolve, request.expect)))
        if len(self._expected) > 1 and model.head.kind != "multilabel":
            raise CnnvizError(
                f"Several --expect mean all of those classes at once, and {model.name} "
                "picks one class; only independent sigmoids can give several. Give one --expect."
            )
        if request.expect_folders and not truth.source:
            require_class_folders(model, images)
        self._masks = request.masks and Masks(request.masks)
        self._baseline = request.baseline and Baseline(
            session, request.baseline, request.probability_tolerance, request.heatmap_tolerance
        )
        self._layers = choose_layers(session, request.layer)
        self._method = default_method(model, self._layers)
        self.pictures = FailurePictures(session, images, self._layers, out)
        self._notices = [*session.announce(), *truth.notices]

    def work(self, image: Found) -> Outcome:
        photo, expected = self._session.read(image.path), self._expected
        if image in self._unknown:
            raise ImageError(self._unknown[image])
        if self._truth.source and self._request.expects_class:
            expected = list(map(int, self._truth.answers[image]))
        elif self._request.expect_folders:
            expected = [class_of_folder(self._model, image)]
        try:
            return self._check(image, photo, expected)
        except NotFiniteError:
            failure = "The model gives scores or gradients that are not finite (NaN or infinity)."
            return Outcome([_failed(failure)])

    def whole_set(self, left_out: int) -> Iterator[Record]:
        request, session, truth = self._request, self._session, self._truth
        if not request.on_whole_set:
            return
        if self._expected:
            truth = Truth("--expect", dict.fromkeys(self._images, tuple(self._expected)))
        logits = {image: self._logits[image] for image in self._images if image in self._logits}
        scored = check_whole.gathered(session, logits, truth)
        if request.min_accuracy is not None:
            yield self._illustrated(
                check_whole.accuracy_verdict(scored, request.min_accuracy, left_out)
            )
        if request.no_shortcuts:
            yield self._illustrated(check_whole.shortcuts_verdict(scored))

    def _illustrated(self, verdict: check_whole.Verdict) -> Record:
        for image, target, failure in verdict.to_draw:
            self.pictures.failure(image, self._session.read(image.path), [target], [failure])
        saved = self.pictures.save(image.given for image, _, _ in verdict.to_draw)
        record = {**self._session.new_record("check"), **verdict.record}
        return {**record, "notices": self._notices, **saved}

    def gone(self) -> Iterator[Path]:
        """The baseline's pictures that are missing from the folders that were given."""
        folders = [image.search.folder for image in self._images if image.search]
        if self._baseline:
            yield from dict.fromkeys(chain(*map(self._baseline.gone_from, folders)))

    def _check(self, image: Found, photo: Photo, expected: Sequence[int]) -> Outcome:
        subject = Subject(self._session.probe, photo.pixels, self._layers)
        logits = subject.forward.logits
        (top,) = best(self._model, logits, 1)
        classes = [prediction(self._model, logits, index) for index in expected] or [top]
        heatmaps = [
            (one.label, explain(Question(subject, Target(one.index)), self._method))
            for one in classes
        ]
        record: Record = {"class": classes[0].record, "layer": joined_name(self._layers)}
        notices = [*self._notices, *(said for _, one in heatmaps for said in one.notices)]
        wrong = self._mistakes(logits, expected, top)
        failures = [*wrong, *filter(None, map(self._too_unsure, classes))]
        failures += [
            f"The heatmap for {label} is empty: no positive evidence."
            for label, heatmap in heatmaps
            # A class that is known by what a picture lacks has empty maps, and may still be right.
            if heatmap.empty and not self._request.on_whole_set
        ]
        if self._masks:
            record["focus"], missed = self._focus(self._masks, image, photo, heatmaps)
            failures += missed
        if wrong and self._request.min_accuracy is not None:
            # The rest follows from the mistake, which only the accuracy answers for.
            record["mistakes"], failures = wrong, []
        if failures:
            shown = [Target(one.index) for one in classes]
            if wrong and top.index not in expected:
                rival = expected[0] if kind_of(self._session) == "classes" else None
                shown.insert(0, Target(top.index, rival))
            # A sentence that names a path would publish it.
            public = [f"{NO_MASK}." if text.startswith(NO_MASK) else text for text in failures]
            self.pictures.failure(image, photo, list(dict.fromkeys(shown)), public)
        if self._baseline:
            comparison = self._baseline.compare(image, photo, subject)
            notices += comparison.notices
            failures += dict.fromkeys(comparison.obstacles + comparison.changes)
            if comparison.pairs:
                pairs = [one for pair in comparison.pairs for one in pair]
                title = "changed since the baseline"
                self.pictures.panel(
                    image,
                    comparison.photo or photo,
                    "before-after",
                    title,
                    pairs,
                    comparison.changes,
                )
        if self._request.on_whole_set:
            self._logits[image] = logits
        verdict = CheckRecord(
            passed=not failures,
            failures=failures,
            predictions=predictions_record(self._model, logits),
            notices=list(dict.fromkeys(notices)),
        )
        return Outcome([{**verdict, **record}])

    def _mistakes(self, logits: Floats, expected: Sequence[int], top: Prediction) -> list[str]:
        def text(index: int) -> str:
            one = prediction(self._model, logits, index)
            return f"{one.label} ({score_text(one.probability, one.logit)})"

        if self._model.head.grid:  # it is enough that a segmenter has found some
            expected = [i for i in expected if not prediction(self._model, logits, i).probability]
        answers = answers_of(self._session, logits[None])
        called = set(np.flatnonzero(answers.called[0]).tolist())
        # The truth names every label of a picture; --expect names only some that it must have.
        exact = self._request.truth or self._request.min_accuracy is not None
        if answers.several and exact:
            return [
                *(
                    f"Expected {text(one)}, which is not found."
                    for one in expected
                    if one not in called
                ),
                *(
                    f"Found {text(one)}, which is not expected."
                    for one in sorted(called - {*expected})
                ),
            ]
        return [
            f"Expected {text(index)}, but the top class is {text(top.index)}."
            for index in expected
            if index not in {top.index, *called}
        ]

    def _too_unsure(self, checked: Prediction) -> str | None:
        probability, least = checked.probability or 0, self._request.min_probability or 0
        if probability >= least:
            return None
        return (
            f"The probability of {checked.label} is {probability:.4g}, "
            f"below --min-probability {least:g}."
        )

    def _focus(
        self, masks: Masks, image: Found, photo: Photo, heatmaps: Sequence[tuple[str, Heatmap]]
    ) -> tuple[float | None, list[str]]:
        """The lowest of the classes' shares, and a sentence for each that is too low."""
        mask, least = masks.of(image, photo.size), self._request.min_focus
        if mask is None:
            return None, [f"{NO_MASK} named like {image.relative} in {self._request.masks}."]
        shares = [(round(focus(one, mask, photo.size, photo.seen), 4), of) for of, one in heatmaps]
        return min(shares)[0], [
            f"Only {share:.1%} of the heat for {label} falls on the mask; "
            f"--min-focus asks for {least:.0%}."
            for share, label in shares
            if share < least
        ]
