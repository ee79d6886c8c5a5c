"""`cnnviz check`."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from cnnviz_cli.engine.comparison import focus
from cnnviz_cli.engine.explain import Heatmap, explain
from cnnviz_cli.engine.predictions import Prediction, best, prediction
from cnnviz_cli.engine.question import Question, Subject
from cnnviz_cli.images.find import Found
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.images.masks import MaskFolder, read_mask
from cnnviz_cli.output import ci
from cnnviz_cli.output.explanations import Explanation, Painter
from cnnviz_cli.output.folder import append_text, require_replaceable, write_file
from cnnviz_cli.output.overlay import Style
from cnnviz_cli.output.panel import CELL
from cnnviz_cli.output.stored import Record, png_bytes
from cnnviz_cli.support.errors import CnnvizError, ImageError, NotFiniteError
from cnnviz_cli.workflows.baseline import Baseline
from cnnviz_cli.workflows.gradcam import choose_layer
from cnnviz_cli.workflows.predict import predictions_record
from cnnviz_cli.workflows.publisher import Publisher
from cnnviz_cli.workflows.session import Outcome, Session

PRESENT = 0.5  # the probability at which one of several independent labels counts as predicted


@dataclass(frozen=True)
class Request:
    expect: str | None = None
    expect_folders: bool = False
    min_probability: float | None = None
    layer: str | None = None
    masks: Path | None = None
    baseline: Path | None = None
    junit: Path | None = None
    summary: Path | None = None
    min_focus: float = 0.5
    probability_tolerance: float = 0.1
    heatmap_tolerance: float = 0.2


def check(
    session: Session, images: Sequence[Found], request: Request, out: Path
) -> Iterator[Record]:
    run = _Run(session, images, request, out)
    if request.junit:
        require_replaceable(request.junit, ci.JUNIT_MARK)
    verdicts = []
    for record in session.each_image("check", images, run.work):
        if "error" in record:
            record |= {"passed": False, "failures": [record["error"]], "predictions": []}
        verdicts.append({**record, "predictions": None})
        yield record
    if request.junit:
        write_file(request.junit, ci.junit(verdicts))
    if request.summary:
        append_text(
            request.summary, ci.markdown(verdicts, session.model.name), session.model.labels.file
        )


class _Run:
    def __init__(
        self, session: Session, images: Sequence[Found], request: Request, out: Path
    ) -> None:
        self._session, self._images, self._request, self._out = session, images, request, out
        model = self._model = session.model
        session.announce_head()
        if request.expect is not None and request.expect_folders:
            raise CnnvizError(
                "--expect and --expect-folders both name the class. Give one of them."
            )
        expects = request.expect is not None or request.expect_folders or request.min_probability
        if expects and model.head.kind == "regression":
            raise CnnvizError(
                f"{model.name} is a regression: it has no class or probability to expect."
            )
        if request.masks and not request.masks.is_dir():
            raise CnnvizError(f"--masks {request.masks} is not a folder.")
        self._expected = None if request.expect is None else model.labels.resolve(request.expect)
        self._masks = request.masks and MaskFolder(request.masks)
        self._baseline = request.baseline and Baseline(
            session, request.baseline, request.probability_tolerance, request.heatmap_tolerance
        )
        self._layer = choose_layer(session, request.layer)
        session.announce_input()

    def work(self, image: Found) -> Outcome:
        photo = self._session.read(image.path)
        expected = self._class_of_folder(image) if self._request.expect_folders else self._expected
        try:
            return self._check(image, photo, expected)
        except NotFiniteError:
            failures = [
                "The model gives scores or gradients that are not finite (NaN or infinity)."
            ]
            return Outcome([{"passed": False, "failures": failures, "predictions": []}])

    def _check(self, image: Found, photo: Photo, expected: int | None) -> Outcome:
        subject = Subject(self._session.probe, photo.pixels, self._layer)
        logits = subject.through.logits
        (top,) = best(self._model, logits, 1)
        checked = top if expected is None else prediction(self._model, logits, expected)
        heatmap = explain(Question(subject, checked.index))
        record: Record = {"class": asdict(checked), "layer": self._layer}
        failures, files = self._class_failures(top, checked), []
        if heatmap.empty:
            failures.append(f"The heatmap for {checked.label} is empty: no positive evidence.")
        if self._masks:
            record["focus"], missed = self._focus(self._masks, image, photo, heatmap)
            failures += missed
        if self._baseline:
            comparison = self._baseline.compare(image, subject)
            failures += comparison.failures
            if comparison.pairs:
                files.append(self._before_and_after(image, photo, comparison.pairs))
                record["outputs"] = [str(files[0][0])]
        predictions = predictions_record(self._model, logits)
        return Outcome(
            [{"passed": not failures, "failures": failures, "predictions": predictions, **record}],
            files,
        )

    def _class_of_folder(self, image: Found) -> int:
        name, labels = Path(os.path.abspath(image.path)).parent.name, self._model.labels
        try:
            # Keras names classes after their folders, so a folder called 10 is a label first.
            return labels.by_name(name) if name in labels.names else labels.resolve(name)
        except CnnvizError as error:
            hint = (
                ""
                if self._model.source.entry or self._model.chosen_labels
                else " Name the classes with --labels."
            )
            raise ImageError(f"its folder should name its class. {error}{hint}") from error

    def _class_failures(self, top: Prediction, checked: Prediction) -> list[str]:
        failures, least = [], self._request.min_probability
        probability = checked.probability or 0
        present = self._model.head.kind == "multilabel" and probability >= PRESENT
        if checked.index != top.index and not present:
            failures.append(
                f"Expected {checked.label} ({probability:.1%}), "
                f"but the top class is {top.label} ({top.probability:.1%})."
            )
        if least and probability < least:
            failures.append(
                f"The probability of {checked.label} is {probability:.4g}, "
                f"below --min-probability {least:g}."
            )
        return failures

    def _focus(
        self, masks: MaskFolder, image: Found, photo: Photo, heatmap: Heatmap
    ) -> tuple[float | None, list[str]]:
        path = masks.find(image)
        if path is None:
            return None, [f"There is no mask named like {image.relative} in {self._request.masks}."]
        if path.samefile(image.path):
            raise ImageError("it is its own mask. Give --masks a folder of its own.")
        share = focus(heatmap, read_mask(path, photo.size), photo.size, photo.box)
        least = self._request.min_focus
        missed = (
            f"Only {share:.1%} of the heat falls on the mask; --min-focus asks for {least:.0%}."
        )
        return round(share, 4), [missed] if round(share, 4) < least else []

    @cached_property
    def _publisher(self) -> Publisher:
        """Made at the first failure, so that a check that passes needs no output folder."""
        return Publisher(self._session, "check", self._out, self._images, {})

    def _before_and_after(
        self, image: Found, photo: Photo, pairs: Sequence[tuple[Explanation, Explanation]]
    ) -> tuple[Path, bytes]:
        publisher = self._publisher
        origin = publisher.origin(image)
        target = publisher.target(origin, ["before-after"], self._model.head_id, "before-after")
        title = f"{publisher.model_caption}: changed since the baseline"
        picture = Painter(photo, Style(), CELL, self._model.source.is_random).panel(
            title, image.path.name, [one for pair in pairs for one in pair]
        )
        return target.path, png_bytes(
            picture, publisher.stored(origin, target, {"passed": False}, [target])
        )
