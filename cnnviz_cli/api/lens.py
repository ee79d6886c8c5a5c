"""`load`, and the Lens that it gives: each command as a method."""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, TypeVar

from cnnviz_cli.api.calls import in_python, per_image, takes
from cnnviz_cli.images.decode import large_pictures
from cnnviz_cli.images.depth import ValueRange
from cnnviz_cli.options.declaration import Options
from cnnviz_cli.options.looking import (
    ActivationsOptions,
    FigureOptions,
    FiltersOptions,
    GradcamOptions,
    PredictOptions,
)
from cnnviz_cli.options.model import ModelOptions
from cnnviz_cli.options.review import AuditOptions, CheckOptions
from cnnviz_cli.options.settings import Settings, read_settings
from cnnviz_cli.running.session import Session
from cnnviz_cli.runtime.opening import open_probe
from cnnviz_cli.runtime.torch.opening import is_checkpoint
from cnnviz_cli.store.records import Record
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.hush import audible, hushed

if TYPE_CHECKING:
    from cnnviz_cli.api.results import (
        Activations,
        Audit,
        Check,
        Figure,
        Filters,
        Gradcam,
        Predictions,
    )

Chosen = TypeVar("Chosen", bound=Options)
File = str | os.PathLike[str]
Notify = Callable[[str], None]
Progress = Callable[[str, float], None]
LOG = logging.getLogger("cnnviz")
# By name, so that a command imports only its own workflow.
RUNS = {
    PredictOptions: "answers:run_predict",
    GradcamOptions: "answers:run_gradcam",
    ActivationsOptions: "answers:run_activations",
    FiltersOptions: "answers:run_filters",
    FigureOptions: "answers:run_figure",
    AuditOptions: "auditing:run_audit",
    CheckOptions: "auditing:run_check",
}
# They are about the command line's files, so a settings file does not impose them on Python.
NOT_FROM_SETTINGS = ("out", "skip_existing", "shard")


@takes(ModelOptions)
def load(
    model: Any = None,
    *,
    config: File | bool | None = None,
    debug: bool = False,
    notify: Notify = LOG.info,
    progress: Progress | None = None,
    **options: Any,
) -> "Lens":
    """Opens a model, and gives a Lens on it.

    Args:
        model: A live Keras or PyTorch model, a model's file, or a name.
        config: A settings file. By default it is the one in the current folder; False reads none.
        debug: Whether TensorFlow's own log is let through.
        notify: Is called with each sentence that the command line would say on standard error.
        progress: Is called with a label and the share that is done, from any thread.

    Example:
        lens = cnnviz.load("model.keras", labels=["cat", "dog"], preprocess="unit")
    """
    named = None if isinstance(config, bool) else config
    settings = Settings() if config is False else read_settings(named)
    chosen = _with_settings(ModelOptions, {"model": model, **options}, settings, notify)
    # Whoever has a live model has started its framework already.
    quiet = not debug and isinstance(chosen.model, str)
    return Lens(chosen, notify, progress, settings, quiet)


class Lens:
    """One model, ready for questions. A list, a batch or a folder of images gives a list."""

    def __init__(
        self,
        options: ModelOptions,
        notify: Notify = LOG.info,
        progress: Progress | None = None,
        settings: Settings | None = None,
        quiet: bool = False,
    ) -> None:
        """Opens the model. Call `load` instead. `quiet` mutes the libraries while they start."""
        self.options, self._settings, self._quiet = options, settings or Settings(), quiet
        preparing = hushed if quiet else nullcontext
        with preparing():
            probe = open_probe(**vars(options), notify=audible(notify) if quiet else notify)
        probe.backend.preparing = preparing
        if isinstance(options.labels, tuple):
            _ = probe.model.labels  # refuses a wrong count now
        value_range = ValueRange(*options.range) if options.range else None
        progress = progress or (lambda label, share_done: None)
        self._session = Session(probe, options.fit, value_range, notify, progress)
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"Lens({self._session.model.name!r})"

    @property
    def labels(self) -> tuple[str, ...]:
        """The name of each class, in the model's order."""
        return self.session.model.labels.names

    @property
    def layers(self) -> dict[str, tuple[int, ...]]:
        """Each layer's shape for one image, channels last."""
        return {layer.name: layer.shape for layer in self.session.model.description.layers}

    @in_python
    def classes(self, word: str = "") -> list[Record]:
        """Lists the classes that have `word` in one of their names, as `cnnviz classes` does."""
        from cnnviz_cli.commands.listings import classes

        model = self.session.model
        return list(classes(model.name, model.labels, word))

    @per_image
    @takes(PredictOptions)
    def predict(self, images: Any, top: int | None = None, **options: Any) -> "Predictions":
        """Names the likeliest classes, best first.

        Args:
            images: A path, a folder, a PIL image, an array or a tensor, or a list of them.
        """
        from cnnviz_cli.api import answers

        chosen = self._chosen(PredictOptions, top=top, **options)
        return answers.predict(self.session, images, chosen)  # type: ignore[no-any-return]

    @per_image
    @takes(GradcamOptions)
    def gradcam(
        self, images: Any, target: Any = None, *, out: File | None = None, **options: Any
    ) -> "Gradcam":
        """Shows where the evidence for a class is.

        Args:
            images: A path, a folder, a PIL image, an array or a tensor, or a list of them.
            target: An index, a label or a Prediction. For one image, a list means a map of each.
                For several images, it means one entry for each image.
            out: A folder to write the command line's files to at once.

        Example:
            lens.gradcam("cat.jpg", "tabby", style="clear").save("tabby.png")
        """
        from cnnviz_cli.api import answers

        # The settings file's class counts only where none is given.
        chosen = self._chosen(
            GradcamOptions, target=None if target is None else (), out=out, **options
        )
        return answers.gradcam(self.session, images, target, chosen, out is not None)  # type: ignore[no-any-return]

    @per_image
    @takes(ActivationsOptions)
    def activations(
        self, images: Any, layer: Any = None, *, out: File | None = None, **options: Any
    ) -> "Activations":
        """Shows what each layer did with an image.

        Args:
            images: A path, a folder, a PIL image, an array or a tensor, or a list of them.
            out: A folder to write the command line's files to at once.
        """
        from cnnviz_cli.api import answers

        chosen = self._chosen(ActivationsOptions, layer=layer, out=out, **options)
        return answers.activations(self.session, images, chosen, out is not None)  # type: ignore[no-any-return]

    @takes(FiltersOptions)
    def filters(
        self, layer: Any = None, filters: Any = None, *, out: File | None = None, **options: Any
    ) -> "Filters":
        """Draws what each filter of a layer looks for or, with `target`, each class.

        Args:
            out: A folder to write the command line's files to at once.
        """
        from cnnviz_cli.api import answers

        chosen = self._chosen(FiltersOptions, layer=layer, filters=filters, out=out, **options)
        return answers.filters(self.session, chosen, out is not None)

    @takes(FigureOptions)
    def figure(self, images: Any, *, out: File | None = None, **options: Any) -> "Figure":
        """Lays out photos by methods, layers, classes or models, for print.

        Args:
            images: A row each, in any form that `gradcam` takes.
            model: Models to show beside this one: lenses, or anything that `load` takes.
            out: A .pdf, .svg or .png file to write at once.

        Example:
            lens.figure(["a.jpg", "b.jpg"], method=["gradcam", "layercam"]).save("figure.pdf")
        """
        from cnnviz_cli.api import answers

        return answers.figure(self, images, self._chosen(FigureOptions, out=out, **options))

    @takes(AuditOptions)
    def audit(self, images: Any, *, out: File | None = None, **options: Any) -> "Audit":
        """Finds what is wrong with the model.

        Args:
            images: Folders or files.
            against: Another Lens, or anything that `load` takes.
            out: A folder to write the page, the record and the scores to at once.
        """
        from cnnviz_cli.api import auditing

        chosen = self._chosen(AuditOptions, out=out, **options)
        return auditing.audit(self, images, chosen, out is not None)

    @takes(CheckOptions)
    def check(self, images: Any, *, out: File | None = None, **options: Any) -> "Check":
        """Says whether the model is fit to ship. The answer is the result's `passed`.

        Args:
            images: Folders or files.
            out: A folder to draw the failures in.

        Example:
            assert lens.check("val/", min_accuracy=0.9).passed
        """
        from cnnviz_cli.api import auditing

        chosen = self._chosen(CheckOptions, out=out, **options)
        return auditing.check(self, images, chosen, out is not None)

    # The rest is for the command line and the package itself, and may change.

    def run(self, options: Options, paths: Sequence[str] = ()) -> Iterator[Record]:
        """Runs the command that these are the options of. It writes and yields as it goes."""
        run = resolve_name(f"cnnviz_cli.api.{RUNS[type(options)]}")
        with large_pictures:
            yield from run(self, paths, options)

    def beside(self, model: Any, **changes: Any) -> "Lens":
        """Opens another model with this lens's options, but for `changes`. A Lens is kept."""
        if isinstance(model, Lens):
            return model
        if model != self.options.model:  # trust belongs to the one file that it was given for
            changes.setdefault("trust_model", False)
        if not is_checkpoint(model, self.options.arch):
            changes.setdefault("arch", None)
        options, session = replace(self.options, model=model, **changes), self._session
        quiet = self._quiet and isinstance(model, str)
        return Lens(options, session.notify, session.progress, self._settings, quiet)

    @property
    def session(self) -> Session:
        """The model as it is now: a live one may have been trained since the last call."""
        with self._lock:
            known, backend = self._session.model, self._session.probe.backend
            backend.refresh()
            if backend.digest != known.digest or backend.description is not known.description:
                self._session = self._session.with_choices(
                    digest=backend.digest, description=backend.description
                )
            return self._session

    def _chosen(self, kind: type[Chosen], **given: Any) -> Chosen:
        if given.get("skip_existing") and given.get("out") is None:
            raise CnnvizError("--skip-existing needs --out, the folder to look in.")
        return _with_settings(kind, given, self._settings, self._session.say_once)


def _with_settings(
    kind: type[Chosen], given: dict[str, Any], settings: Settings, notify: Notify
) -> Chosen:
    defaults = settings.defaults(kind, given | dict.fromkeys(NOT_FROM_SETTINGS, True))
    if defaults:
        notify(settings.notice(defaults))
    return kind.of(**given | defaults)
