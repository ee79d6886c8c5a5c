"""`load`, and the Lens that it gives: each command as a method."""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, cast, get_args

from cnnviz_cli.api import inputs
from cnnviz_cli.api.inputs import File, Input
from cnnviz_cli.api.options import (
    Class,
    Indices,
    class_of_each,
    class_text,
    class_texts,
    in_python,
    indices_text,
    joined,
    model_options,
    name_of,
    names_of,
    per_image,
    require_between,
)
from cnnviz_cli.api.results import Activations, Audit, Filters, Gradcam, Predictions
from cnnviz_cli.engine.methods import SCORECAM_CHANNELS
from cnnviz_cli.images.depth import ValueRange
from cnnviz_cli.runtime.opening import open_probe
from cnnviz_cli.support.choices import FilterMethod, Fit, IntegrateFrom, Look, Scale
from cnnviz_cli.support.errors import require_choice
from cnnviz_cli.support.hush import audible, hushed
from cnnviz_cli.support.parsing import parse_range, parse_region
from cnnviz_cli.workflows.session import Session

Answer = TypeVar("Answer")
LOG = logging.getLogger("cnnviz")


@in_python
def load(
    model: Any = "resnet50",
    *,
    fit: Fit | None = None,
    range: tuple[float, float] | str | None = None,
    debug: bool = False,
    notify: Callable[[str], None] = LOG.info,
    progress: Callable[[str, float], None] = lambda label, share_done: None,
    **options: Any,
) -> "Lens":
    """A Lens on a live model, a model's file or a name.

    The keywords are the command line's options, such as labels=["cat", "dog"], preprocess="unit"
    and input_size=224. `notify` hears what it would say on standard error, and `debug` lets
    TensorFlow's own log through.
    """
    fit = fit and require_choice("fit", fit, get_args(Fit))
    value_range = None if range is None else ValueRange(*parse_range(joined(range, ",")))
    # Whoever has a live model has started its framework already.
    quiet = not debug and isinstance(model, str | os.PathLike)
    preparing = hushed if quiet else nullcontext
    with preparing():
        probe = open_probe(
            model, **model_options(options), notify=audible(notify) if quiet else notify
        )
    probe.backend.preparing = preparing
    if isinstance(options.get("labels"), list | tuple):
        _ = probe.model.labels  # refuses a wrong count now
    return Lens(Session(probe, fit, value_range, notify, progress))


class Lens:
    """One model, ready for questions. A list, a batch or a folder of images gives a list."""

    def __init__(self, session: Session) -> None:
        self._session, self._lock = session, threading.Lock()

    def __repr__(self) -> str:
        return f"Lens({self._session.model.name!r})"

    @property
    def session(self) -> Session:
        """The model as it is now, for the workflows. Not part of the stable interface."""
        with self._lock:
            known, backend = self._session.model, self._session.probe.backend
            backend.refresh()
            if backend.digest != known.digest or backend.description is not known.description:
                self._session = self._session.with_choices(
                    digest=backend.digest, description=backend.description
                )
            return self._session

    @property
    def labels(self) -> tuple[str, ...]:
        return self.session.model.labels.names

    @property
    def layers(self) -> dict[str, tuple[int, ...]]:
        """Each layer's shape for one image, channels last."""
        return {layer.name: layer.shape for layer in self.session.model.description.layers}

    @per_image
    def predict(self, images: Any, top: int = 5) -> Predictions:
        """The likeliest classes, best first."""
        from cnnviz_cli.api import answers

        require_between(1, 10**6, top=top)
        return self._each(images, lambda session, one, _: answers.predict(session, one, top))

    @per_image
    def gradcam(
        self,
        images: Any,
        target: Class | Iterable[Class] | None = None,
        *,
        versus: Class | None = None,
        layer: str | None = None,
        method: str | None = None,
        region: Sequence[int] | None = None,
        score: bool = False,
        scorecam_channels: int = SCORECAM_CHANNELS,
        integrate_from: IntegrateFrom = "blur",
        style: Look = "classic",
        alpha: float | None = None,
        colormap: str | None = None,
        max_size: int = 2048,
    ) -> Gradcam:
        """Where the evidence for `target` is, or else for the top class."""
        from cnnviz_cli.api import answers
        from cnnviz_cli.output.overlay import Style
        from cnnviz_cli.workflows.explaining import Request

        require_between(0, 1, alpha=alpha)
        require_between(1, 10**5, scorecam_channels=scorecam_channels)
        require_between(16, 16384, max_size=max_size)
        colormap = colormap and name_of("colormap", colormap)
        request = Request(
            layers=names_of("layer", layer),
            methods=names_of("method", method),
            score=score,
            scorecam_channels=scorecam_channels,
            style=Style.of(require_choice("style", style, get_args(Look)), alpha, colormap),
            integrate_from=require_choice(
                "integrate_from", integrate_from, get_args(IntegrateFrom)
            ),
            max_size=max_size,
            region=None if region is None else parse_region(joined(region, ",")),
            versus=None if versus is None else class_text(versus),
        )
        return self._each(
            images,
            lambda session, one, to: answers.gradcam(session, one, replace(request, classes=to)),
            target,
        )

    @per_image
    def activations(
        self,
        images: Any,
        layer: str | Iterable[str] | None = None,
        *,
        channels: Indices | None = None,
        top: int | None = None,
        columns: int = 16,
        scale: Scale = "channel",
        colormap: str = "viridis",
    ) -> Activations:
        """What each layer did. Without `layer`, an overview and a layer of each stage."""
        from cnnviz_cli.api import answers
        from cnnviz_cli.workflows.activations import Request

        require_between(1, 10**5, top=top)
        require_between(1, 128, columns=columns)
        scale = require_choice("scale", scale, get_args(Scale))
        layers, colours = names_of("layer", layer, several=True), name_of("colormap", colormap)
        request = Request(layers, indices_text(channels), top, columns, scale, colours)
        return self._each(
            images, lambda session, one, _: answers.activations(session, one, request)
        )

    @in_python
    def filters(
        self,
        layer: str | None = None,
        filters: Indices | None = None,
        *,
        target: Class | Iterable[Class] | None = None,
        method: FilterMethod = "fourier",
        size: int | None = None,
        steps: int | None = None,
        learning_rate: float | None = None,
        seed: int = 0,
        examples: File | None = None,
    ) -> Filters:
        """What each filter of a layer looks for or, with `target`, each class."""
        from cnnviz_cli.api import answers
        from cnnviz_cli.workflows.filters import Request

        require_between(8, 1024, size=size)
        require_between(1, 10**5, steps=steps)
        require_between(1e-6, 1000, learning_rate=learning_rate)
        require_between(0, 2**32 - 1, seed=seed)
        method = require_choice("method", method, get_args(FilterMethod))
        name = None if layer is None else name_of("layer", layer)
        which = name, indices_text(filters), class_texts(target)
        folder = None if examples is None else Path(examples)
        request = Request(*which, method, size, steps, learning_rate, seed, folder)
        return answers.filters(self.session, request)

    @in_python
    def audit(
        self,
        images: File | Iterable[File],
        *,
        truth: File | None = None,
        against: Any = None,
        mistakes: int = 24,
        sample: int | None = None,
    ) -> Audit:
        """What is wrong with the model, on files in class folders or listed in `truth`.

        `against` is another Lens, or a model to `load`.
        """
        from cnnviz_cli.api.auditing import audit
        from cnnviz_cli.workflows.audit.run import Request

        require_between(0, 10**6, mistakes=mistakes)
        require_between(16, 10**6, sample=sample)
        session = self.session
        if against is not None and not isinstance(against, Lens):
            reading: dict[str, Any] = {"fit": session.chosen_fit, "range": session.value_range}
            against = load(against, loader=session.model.chosen_loader, **reading)
        table = None if truth is None else Path(truth)
        request = Request(table, against and against.session, mistakes, sample or Request.sample)
        return audit(session, images, request)

    def _each(
        self,
        images: Any,
        work: Callable[[Session, Input, Sequence[str]], Answer],
        target: Any = None,
    ) -> Answer:
        """`work` gets each image's class, as a list of one or none."""
        session, found = self.session, []
        gathered, is_several = inputs.gather(images, session)
        for image, classes in zip(gathered, class_of_each(target, len(gathered)), strict=True):
            one = inputs.read(image, session)
            with inputs.blamed(one.image.given):
                found.append(work(session, one, classes))
        return cast(Answer, found) if is_several else found[0]  # `per_image` types both
