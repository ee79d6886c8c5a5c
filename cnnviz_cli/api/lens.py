"""`load`, the Lens that it gives with each command as a method, and commands with no model."""

import logging
import os
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, TypeVar, cast

from cnnviz_cli.api.calls import in_python, per_image, takes
from cnnviz_cli.images.decode import large_pictures
from cnnviz_cli.images.depth import ValueRange
from cnnviz_cli.options.declaration import Options
from cnnviz_cli.options.looking import (
    ActivationsOptions,
    ConceptsOptions,
    FigureOptions,
    FiltersOptions,
    GradcamOptions,
    PredictOptions,
    ReportOptions,
    WhyOptions,
)
from cnnviz_cli.options.model import ModelOptions
from cnnviz_cli.options.review import AuditOptions, CheckOptions
from cnnviz_cli.options.settings import Settings, read_settings
from cnnviz_cli.running import runner
from cnnviz_cli.running.session import Session, find_inputs
from cnnviz_cli.runtime.cache import Cache
from cnnviz_cli.runtime.opening import is_checkpoint, open_probe
from cnnviz_cli.store.records import Record
from cnnviz_cli.support.errors import CnnvizError, ImageError, exit_as_error
from cnnviz_cli.support.overrides import audible, hushed

if TYPE_CHECKING:
    from cnnviz_cli.api.results import (
        Activations,
        Audit,
        Check,
        Concepts,
        Figure,
        Filters,
        Gradcam,
        Predictions,
        Why,
    )

Chosen = TypeVar("Chosen", bound=Options)
Result = TypeVar("Result")
File = str | os.PathLike[str]
Notify = Callable[[str], None]
Progress = Callable[[str, float], None]
LOG = logging.getLogger("cnnviz")
# Both tables give names, so that a command imports only its own code.
PICTURE_COMMANDS = {
    PredictOptions: "predict:Predictor",
    GradcamOptions: "gradcam:Explainer",
    WhyOptions: "why:Questioner",
    ActivationsOptions: "activations:Viewer",
}
RUNS = {
    ConceptsOptions: "lens:_run_concepts",
    FiltersOptions: "lens:_run_filters",
    FigureOptions: "lens:_run_figure",
    AuditOptions: "auditing:run_audit",
    CheckOptions: "auditing:run_check",
}
# These are about the command line's files, so Python does not take them from a settings file.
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
    chosen = with_settings(ModelOptions, {"model": model, **options}, settings, notify)
    # With a live model the framework has already started, so there is no start-up log to mute.
    quiet = not debug and isinstance(chosen.model, str)
    return Lens(chosen, notify, progress, settings, quiet)


class Notifier:
    """Passes notices on. `once` is for those about opening a model, which are not repeated."""

    def __init__(self, notify: Notify) -> None:
        self._notify, self._given = notify, set[str]()

    def __call__(self, notice: str) -> None:
        self._notify(notice)

    def once(self, notice: str) -> None:
        if notice not in self._given:
            self._given.add(notice)
            self._notify(notice)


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
        # A lens that is opened beside this one shares it, so neither repeats the other's notices.
        notify = self._notifier = notify if isinstance(notify, Notifier) else Notifier(notify)
        preparing = hushed if quiet else nullcontext
        with preparing():
            probe = open_probe(
                **vars(options), notify=audible(notify.once) if quiet else notify.once
            )
        probe.backend.preparing = preparing
        value_range = ValueRange(*options.range) if options.range else None
        progress = progress or (lambda label, share_done: None)
        self._network = Session(probe, options.fit, value_range, notify, progress, options.frames)
        self._session = self._with_classes(self._network)
        if isinstance(options.labels, tuple):
            _ = self._session.model.labels  # refuses a wrong count now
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
        from cnnviz_cli.api.results import Predictions

        return self._each(self._chosen(PredictOptions, top=top, **options), images, Predictions.of)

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
        from cnnviz_cli.api.results import Gradcam

        # The settings file's class counts only where none is given.
        chosen = self._chosen(
            GradcamOptions, target=None if target is None else (), out=out, **options
        )
        return self._each(chosen, images, Gradcam.of, out is not None, target)

    @per_image
    @takes(WhyOptions)
    def why(
        self, images: Any, target: Any = None, *, out: File | None = None, **options: Any
    ) -> "Why":
        """Shows why an image got its answer, and what would change it.

        Args:
            images: A path, a folder, a PIL image, an array or a tensor, or a list of them.
            out: A folder to write the command line's files to at once.

        Example:
            print(*lens.why("leaf.jpg", train="data/train").summary)
        """
        from cnnviz_cli.api.results import Why

        chosen = self._chosen(WhyOptions, target=target, out=out, **options)
        return self._each(chosen, images, Why.of, out is not None)

    @takes(ConceptsOptions)
    def concepts(
        self, images: Any, target: Any = None, *, out: File | None = None, **options: Any
    ) -> "Concepts":
        """Shows what the model recognises each class by.

        Args:
            images: Folders, files, or pictures in any form that `gradcam` takes.
            out: A folder to write the command line's files to at once.
        """
        from cnnviz_cli.api.inputs import gather
        from cnnviz_cli.api.results import Concepts
        from cnnviz_cli.commands.concepts import ConceptFinder

        chosen = self._chosen(ConceptsOptions, target=target, out=out, **options)
        session = self.session
        command = ConceptFinder(session, gather(images, session)[0], chosen)
        return Concepts.of(command, _sheets(command.run(None if out is None else chosen.out)))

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
        from cnnviz_cli.api.results import Activations

        chosen = self._chosen(ActivationsOptions, layer=layer, out=out, **options)
        return self._each(chosen, images, Activations.of, out is not None)

    @takes(FiltersOptions)
    def filters(
        self, layer: Any = None, filters: Any = None, *, out: File | None = None, **options: Any
    ) -> "Filters":
        """Draws what each filter of a layer looks for or, with `target`, each class.

        Args:
            out: A folder to write the command line's files to at once.
        """
        from cnnviz_cli.api.results import Filters
        from cnnviz_cli.commands.filters import FilterVisualiser

        chosen = self._chosen(FiltersOptions, layer=layer, filters=filters, out=out, **options)
        command = FilterVisualiser(self.session, chosen)
        return Filters.of(command, _sheets(command.run(None if out is None else chosen.out)))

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
        from cnnviz_cli.api.inputs import gather
        from cnnviz_cli.api.results import Figure
        from cnnviz_cli.commands.figure import figure

        chosen = self._chosen(FigureOptions, out=out, **options)
        sessions = _sessions(self, chosen)
        pictures, _ = gather(images, sessions[0])
        if not pictures:
            raise ImageError("A figure needs pictures, and the list is empty.")
        drawing = figure(sessions, pictures, chosen)
        if drawing.failures:
            raise ImageError(drawing.failures[0]["error"])
        return Figure([drawing.record], drawing)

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
        with large_pictures:
            if type(options) in PICTURE_COMMANDS:
                command = _picture_command(self.session, options)
                for records, _ in runner.run(command, command.session.find(paths)):
                    yield from records
            else:
                run = resolve_name(f"cnnviz_cli.api.{RUNS[type(options)]}")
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
        """A new call's session, on the model as it is now. A live one may have been trained."""
        with self._lock, exit_as_error():
            known, backend = self._network.model, self._network.probe.backend
            backend.refresh()
            if backend.digest != known.digest or backend.description is not known.description:
                network = self._network.with_choices(
                    digest=backend.digest, description=backend.description
                )
                self._network, self._session = network, self._with_classes(network)
            return self._session.for_call()

    def _with_classes(self, network: Session) -> Session:
        """Puts the head of `--prompt` or `--like`, if either is given, on an encoder."""
        if not (self.options.prompt or self.options.like):
            return network
        from cnnviz_cli.running.references import with_likeness

        with large_pictures:
            return with_likeness(network, self.options)

    def _each(
        self,
        options: Any,
        images: Any,
        make_result: Callable[[Any, runner.Input, Any], Result],
        writes: bool = False,
        target: Any = None,
    ) -> Result:
        """Runs a per-picture command. Several images give a list, as `per_image` declares."""
        from cnnviz_cli.api.inputs import classes_of_each, gather

        session = self.session
        pictures, is_several = gather(images, session)
        targets = classes_of_each(target, len(pictures), is_several)
        commands = {
            classes: _picture_command(
                session, replace(options, target=classes) if classes else options
            )
            for classes in dict.fromkeys(targets or [()])
        }
        first, variants = next(iter(commands.values())), [commands[key] for key in targets]
        finished = runner.run(first, pictures, writes, make_result, variants)
        results = [result for _, result in finished if result is not None]  # else it was skipped
        is_list = is_several or options.shard or getattr(options, "skip_existing", False)
        is_list = is_list or session.is_video(runner.file_of(pictures[0]))
        return cast(Result, results if is_list else results[0])

    def _chosen(self, kind: type[Chosen], **given: Any) -> Chosen:
        if given.get("skip_existing") and given.get("out") is None:
            raise CnnvizError("--skip-existing needs --out, the folder to look in.")
        return with_settings(kind, given, self._settings, self._notifier.once)


def _picture_command(session: Session, options: Any) -> runner.PictureCommand[Any]:
    kind = resolve_name(f"cnnviz_cli.commands.{PICTURE_COMMANDS[type(options)]}")
    return cast(runner.PictureCommand[Any], kind(session, options))


def _sheets(steps: Generator[tuple[Record, Result | None], None, None]) -> list[Result]:
    """Collects a command's sheets, and raises at the first picture that it cannot use."""
    sheets = []
    with closing(steps):
        for record, sheet in steps:
            if sheet is None:
                raise ImageError(record["error"])
            sheets.append(sheet)
    return sheets


def _run_concepts(lens: Lens, paths: Sequence[str], options: ConceptsOptions) -> Iterator[Record]:
    from cnnviz_cli.commands.concepts import ConceptFinder

    command = ConceptFinder(lens.session, find_inputs(paths), options)
    return (record for record, _ in command.run(options.out))


def _run_filters(lens: Lens, paths: Sequence[str], options: FiltersOptions) -> Iterator[Record]:
    from cnnviz_cli.commands.filters import FilterVisualiser

    return (record for record, _ in FilterVisualiser(lens.session, options).run(options.out))


def _run_figure(lens: Lens, paths: Sequence[str], options: FigureOptions) -> Iterator[Record]:
    from cnnviz_cli.commands.figure import figure

    drawing = figure(_sessions(lens, options), find_inputs(paths, but=options.out), options)
    yield from drawing.failures
    if drawing.failures:
        raise CnnvizError(f"{options.out} was not written. Mend or leave out the images above.")
    yield {**drawing.record, "outputs": [str(options.out)]}


def _sessions(lens: Lens, options: FigureOptions) -> list[Session]:
    return [lens.session, *(lens.beside(model).session for model in options.model)]


def with_settings(
    kind: type[Chosen], given: dict[str, Any], settings: Settings, notify: Notify
) -> Chosen:
    defaults = settings.defaults(kind, given | dict.fromkeys(NOT_FROM_SETTINGS, True))
    if defaults:
        notify(settings.notice(defaults))
    return kind.of(**given | defaults)


@in_python
def report(folder: str | os.PathLike[str], out: str | os.PathLike[str] | None = None) -> Path:
    """Gathers a folder of results into one HTML page, and gives the page's path.

    Args:
        folder: An output folder of cnnviz.
        out: The page to write. By default it is `report.html` in that folder.
    """
    from cnnviz_cli.commands.report import report

    *unreadable, record = report(Path(folder), ReportOptions.of(out=out).out)
    if unreadable:
        raise ImageError(f"{unreadable[0]['error']} The report was written without it.")
    return Path(record["outputs"][0])


def list_models() -> list[Record]:
    """Lists the models that have a name, with a record for each."""
    from cnnviz_cli.commands import listings

    return list(listings.models())


def cache_list() -> list[Record]:
    """Lists the compiled models, the most recently used first."""
    from cnnviz_cli.commands import listings

    return list(listings.cache_entries(Cache().listings()))


def cache_clear() -> list[Record]:
    """Empties the cache, and lists what it held. Downloaded weights stay."""
    from cnnviz_cli.commands import listings

    return list(listings.cache_entries(Cache().clear()))
