"""What `cnnviz check` asks of each picture."""

from collections.abc import Sequence

import numpy as np

from cnnviz_cli.commands.baseline import Baseline
from cnnviz_cli.commands.check_pictures import FailurePictures
from cnnviz_cli.commands.gradcam import choose_layers
from cnnviz_cli.commands.predict import predictions_record
from cnnviz_cli.datasets.dataset import Truth
from cnnviz_cli.explain.explain import Heatmap, default_method, explain, focus
from cnnviz_cli.explain.question import Question, Subject
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.images.masks import Masks
from cnnviz_cli.models.layers import cam_layers, joined_name
from cnnviz_cli.models.predictions import Prediction, prediction
from cnnviz_cli.models.targets import Target
from cnnviz_cli.options.review import CheckOptions
from cnnviz_cli.running.session import Session
from cnnviz_cli.runtime.probe import Pass
from cnnviz_cli.store.records import Record
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.text import score_text
from cnnviz_cli.tasks.classes.evaluation import answers_of

NO_MASK = "There is no mask"
MIN_FOCUS, PROBABILITY_TOLERANCE, HEATMAP_TOLERANCE = 0.5, 0.1, 0.2


class PictureChecker:
    """Checks one picture at a time, from any thread, and draws its failures."""

    def __init__(
        self, session: Session, images: Sequence[InputFile], options: CheckOptions
    ) -> None:
        self._session, self._model, self._options = session, session.model, options
        if options.masks:
            session.require_photos("--masks")
        self._masks = options.masks and Masks(options.masks)
        probability, heatmap = options.probability_tolerance, options.heatmap_tolerance
        self.baseline = options.baseline and Baseline(
            session,
            options.baseline,
            PROBABILITY_TOLERANCE if probability is None else probability,
            HEATMAP_TOLERANCE if heatmap is None else heatmap,
        )
        self._layers = cam_layers(self._model, options.layer)
        if options.masks or not (options.on_whole_set or options.baseline):
            choose_layers(session, options.layer)  # the verdict rests on them, so say which
        self._method = default_method(self._model, self._layers)
        self.pictures = FailurePictures(session, images, self._layers, options.out)

    def check(self, image: InputFile, photo: Photo, truth: Truth | None) -> tuple[Record, Pass]:
        """Return the picture's record and its pass. With no `truth`, any class will do."""
        options, subject = self._options, Subject(self._session.probe, photo.pixels, self._layers)
        logits, expected = subject.forward.logits, truth.classes if truth else ()
        answers = answers_of(self._model, logits[None], options.threshold)
        top = prediction(self._model, logits, int(answers.top[0]))
        classes = [prediction(self._model, logits, index) for index in expected] or [top]
        # A class that is known by what a picture lacks has empty maps, and may still be right.
        mapped = classes if self._masks or not options.on_whole_set else []
        heatmaps = [
            (scored.label, explain(Question(subject, Target(scored.index)), self._method))
            for scored in mapped
        ]
        notices = [notice for _, heatmap in heatmaps for notice in heatmap.notices]
        predicted = set(np.flatnonzero(answers.predicted[0]).tolist())
        wrong = self._mistakes(logits, truth, top, predicted) if truth else []
        failures = [*wrong, *filter(None, map(self._too_unsure, classes))]
        failures += [
            f"The heatmap for {label} is empty: no positive evidence."
            for label, heatmap in heatmaps
            if heatmap.empty and not options.on_whole_set
        ]
        extra: Record = {}
        if self._masks:
            extra["focus"], missed = self._focus(self._masks, image, photo, heatmaps)
            failures += missed
        if wrong and options.counts_mistakes:
            # The rest follows from the mistake, which only the whole set answers for.
            extra["mistakes"], failures = wrong, []
        if failures:
            shown = [Target(scored.index) for scored in classes]
            if wrong and top.index not in expected:
                rival = expected[0] if self._model.head.kind != "multilabel" else None
                shown.insert(0, Target(top.index, rival))
            # A sentence that names a path would publish it.
            public = [f"{NO_MASK}." if text.startswith(NO_MASK) else text for text in failures]
            self.pictures.failure(image, photo, list(dict.fromkeys(shown)), public)
        if self.baseline:
            comparison = self.baseline.compare(image, photo, subject)
            notices += comparison.notices
            failures += dict.fromkeys(comparison.obstacles + comparison.changes)
            if comparison.pairs:
                maps = [explanation for pair in comparison.pairs for explanation in pair]
                title = "changed since the baseline"
                as_then = comparison.photo or photo
                self.pictures.panel(image, as_then, "before-after", title, maps, comparison.changes)
        record = {
            "passed": not failures,
            "failures": failures,
            "predictions": predictions_record(self._model, logits),
            "notices": notices,
            "class": classes[0].record,
            "layer": joined_name(self._layers),
            **extra,
        }
        return record, subject.forward

    def _mistakes(
        self, logits: Floats, truth: Truth, top: Prediction, predicted: set[int]
    ) -> list[str]:
        def text(index: int) -> str:
            scored = prediction(self._model, logits, index)
            return f"{scored.label} ({score_text(scored.probability, scored.logit)})"

        expected = list(truth.classes)
        # The truth names every label of a picture; --expect names only some that it must have.
        is_exact = self._options.counts_mistakes or not (
            self._options.expect or self._options.expect_folders
        )
        if self._model.head.kind == "multilabel" and is_exact:
            added = sorted(predicted - {*expected, *truth.uncertain})
            return [
                *(
                    f"Expected {text(i)}, which is not found."
                    for i in expected
                    if i not in predicted
                ),
                *(f"Found {text(index)}, which is not expected." for index in added),
            ]
        found, task = predicted, self._session.probe.task
        if self._options.threshold is None:
            found = {top.index, *(index for index in expected if task.gives(logits, index))}
        return [
            f"Expected {text(index)}, but the top class is {text(top.index)}."
            for index in expected
            if index not in found
        ]

    def _too_unsure(self, checked: Prediction) -> str | None:
        probability, least = checked.probability or 0, self._options.min_probability or 0
        if probability >= least:
            return None
        return (
            f"The probability of {checked.label} is {probability:.4g}, "
            f"below --min-probability {least:g}."
        )

    def _focus(
        self, masks: Masks, image: InputFile, photo: Photo, heatmaps: Sequence[tuple[str, Heatmap]]
    ) -> tuple[float | None, list[str]]:
        """The lowest share of heat on the mask, and a sentence for each that is too low."""
        mask, least = masks.of(image, photo.size), self._options.min_focus
        least = MIN_FOCUS if least is None else least
        if mask is None:
            return None, [f"{NO_MASK} named like {image.relative} in {self._options.masks}."]
        shares = [
            (round(focus(heat, mask, photo.size, photo.seen), 4), of) for of, heat in heatmaps
        ]
        return min(shares)[0], [
            f"Only {share:.1%} of the heat for {label} falls on the mask; "
            f"--min-focus asks for {least:.0%}."
            for share, label in shares
            if share < least
        ]
