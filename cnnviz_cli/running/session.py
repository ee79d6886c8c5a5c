"""An open model: how it reads pictures, what it tells the user, and how it maps over many."""

import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

from PIL import Image

from cnnviz_cli import __version__
from cnnviz_cli.images.decode import is_animated
from cnnviz_cli.images.depth import Flat, ValueRange
from cnnviz_cli.images.find import VIDEO, InputFile, Takes, find_images
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.models.model import Model
from cnnviz_cli.running.parallel import Result, batched_map, give_up_if_stopped, ordered_map
from cnnviz_cli.running.reading import Reader
from cnnviz_cli.runtime.backend import worker_count
from cnnviz_cli.runtime.probe import Probe, on_passes
from cnnviz_cli.store.folder import write_file
from cnnviz_cli.store.records import Record, new_record, read_record
from cnnviz_cli.support import machine
from cnnviz_cli.support.choices import AnyFit, Loader
from cnnviz_cli.support.errors import CnnvizError, ImageError
from cnnviz_cli.tasks.table import TASKS

PHOTO_BYTES = 150 << 20  # a phone's photo, and its overlay on the way to PNG
STACK_BYTES = 1 << 30  # a CT scan, and its map
DECODED_BYTES = 40 << 20  # that photo alone


class Counted(Protocol):
    """Items whose number is known, though they may be made one at a time."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Any]: ...


class Batching(NamedTuple):
    """The two steps that come before a map's `work`, when the network takes items in batches."""

    read: Callable[[Any], Any]  # for each item
    run: Callable[[list[Any]], Sequence[Any]]  # for several at once; `work` gets each result


@dataclass(frozen=True)
class Outcome:
    """One image's records, and the files that are still to be written for it."""

    records: Sequence[Mapping[str, Any]]
    files: list[tuple[Path, bytes]] = field(default_factory=list)
    frame: Image.Image | None = None  # its picture for a video

    @classmethod
    def of_error(cls, image: InputFile, error: ImageError | MemoryError) -> "Outcome":
        """Returns the one record of a picture that cannot be used."""
        cause = str(error) or "not enough memory for this picture."
        return cls([{"error": f"{image.given}: {cause}"}])


def _ignore(*arguments: object) -> None:
    pass


def find_inputs(
    arguments: Sequence[str], but: Path | None = None, takes: Takes = "photos"
) -> list[InputFile]:
    """The pictures in these files and folders, without cnnviz's own results or the file `but`."""
    skipped = but and but.resolve()

    def ignore(path: Path) -> bool:
        return read_record(path) is not None or (skipped is not None and path.resolve() == skipped)

    return find_images(arguments, ignore, takes)


@dataclass(frozen=True)
class Session:
    """An open model, how its pictures are read, and the callbacks for notices and progress."""

    probe: Probe
    chosen_fit: AnyFit | None = None
    value_range: ValueRange | None = None
    notify: Callable[[str], None] = lambda message: None
    progress: Callable[[str, float], None] = lambda label, share_done: None
    frames: tuple[int | None, int | None, int | None] | None = None
    _announced: set[str] = field(default_factory=set, init=False)

    def __post_init__(self) -> None:
        """Reads and scales any picture that `--input` gives, in the same way as the images."""
        pictures = {}
        for fixed in self.model.source.inputs:
            if fixed.picture:
                try:
                    pixels = self.read(fixed.picture).pixels
                except ImageError as error:
                    raise CnnvizError(f"--input {fixed.name}: {fixed.picture}: {error}") from error
                pictures[fixed.name] = self.model.normalization.apply(pixels[None])
        if pictures:
            backend = self.probe.backend.with_pictures(pictures)
            object.__setattr__(self, "probe", Probe(self.model, backend, self.probe.fast))

    def __copy__(self) -> "Session":
        """Unlike a pickle, a copy keeps the network and the callbacks."""
        session = object.__new__(type(self))
        vars(session).update(vars(self))
        return session

    def __getstate__(self) -> dict[str, Any]:
        """A pickled result keeps what it needs to be saved, and none of the network."""
        probe = copy(self.probe)
        del probe.backend
        return {**vars(self), "probe": probe, "notify": _ignore, "progress": _ignore}

    @property
    def model(self) -> Model:
        return self.probe.model

    @property
    def has_model(self) -> bool:
        return not isinstance(self, NoModel)

    @property
    def loader(self) -> Loader | None:
        """The loader in force: `--loader`, or Teachable Machine's for its exports if they crop."""
        if self.model.chosen_loader or not self.model.is_teachable_machine:
            return self.model.chosen_loader
        return "teachable-machine" if self.chosen_fit in (None, "crop") else None

    @property
    def fit(self) -> AnyFit:
        """The fit in force: the user's, else the loader's, else the model's own, else stretch."""
        if self.chosen_fit:
            return self.chosen_fit
        if self.model.chosen_crop:
            return "crop"
        framing = self.model.description.config.framing
        if self.loader and not (framing and framing.rule == "corner"):  # YOLOX reads with OpenCV
            return "crop" if self.loader == "teachable-machine" else "stretch"
        return "config" if framing else "stretch"

    @property
    def crops_or_transforms(self) -> bool:
        """Whether even a picture that has the model's size may be changed on its way in."""
        return self.fit == "config" or bool(self.model.transform or self.model.chosen_crop)

    def for_call(self) -> "Session":
        """Returns a copy for one call, which has given no notice yet."""
        session = copy(self)
        object.__setattr__(session, "_announced", set())
        return session

    def with_choices(self, **choices: Any) -> "Session":
        """Returns a session on the same network, with these fields of its `Model` changed."""
        probe = copy(self.probe)
        probe.model = replace(self.model, **choices)
        return replace(self, probe=probe)

    def new_record(self, command: str) -> Record:
        """Returns the fields that every record of this model starts with."""
        record = new_record(command, self.model.name, self.model.source.is_random)
        return record | {"fast": True} if self.probe.fast else record

    def announce(self, head: bool = True) -> list[str]:
        """Check the model's settings before any work, say what was assumed, and return the notices.

        With `head=False`, for a command that reads only layers, the model needs no classifier.
        """
        model = self.model
        notices = [*model.head_notices, *self.probe.task.notices] if head and model.labels else []
        is_stated = model.source.entry or model.chosen_preprocess or model.description.config.mean
        if model.preprocess == "raw" and not is_stated:
            self.notify(f"{model.name} scales its own input, so it is fed 0-255.")
        if self.loader and not model.chosen_loader:
            self.notify(
                f"{model.name} is a Teachable Machine export, so it is shown the middle of each "
                "picture, as there."
            )
        notices += model.config_notices
        framing = model.description.config.framing if self.fit == "config" else None
        if framing and framing.crops(model.description.input_size) and not model.transform:
            self.notify(
                f"{model.name} is shown the middle of each picture, as its config says. "
                "--fit stretch shows it the whole."
            )
        if model.source.is_random:
            notices.append("The weights are random, so the results mean nothing.")
        if self.probe.fast:
            notices.append(
                f"--fast allows {self.probe.backend.low_precision}, so the numbers are approximate."
            )
        for notice in notices:
            self.say_once(notice)
        return notices

    def say_once(self, notice: str) -> None:
        """Gives a notice, unless this call has given it already."""
        if notice not in self._announced:
            self._announced.add(notice)
            self.notify(notice)

    def announce_passed_over(self, images: Sequence[InputFile]) -> None:
        """Says how many files in the searched folders were not pictures."""
        for image in images:
            if image.search and image.search.notice:
                self.notify(image.search.notice)

    @property
    def takes(self) -> Takes:
        return self.model.description.takes

    def find(self, arguments: Sequence[str], but: Path | None = None) -> list[InputFile]:
        """The samples that the model can take in these files and folders."""
        return find_inputs(arguments, but, self.takes)

    def is_video(self, image: InputFile) -> bool:
        """Whether a model of pictures would go through this file frame by frame."""
        if self.takes != "photos" or image.error:
            return False
        is_gif = image.given.lower().endswith(".gif") and bool(self.frames or not self.loader)
        return bool(VIDEO.search(image.given)) or (is_gif and is_animated(image.path))

    def require_photos(self, what: str) -> None:
        if self.takes != "photos":
            kind = "volumes or clips" if self.takes == "stacks" else "other bands"
            raise CnnvizError(
                f"{what} is for grey and RGB pictures, and {self.model.name} takes {kind}. "
                "`gradcam` and `activations` work on those."
            )

    @property
    def reader(self) -> Reader:
        return Reader(self.model, self.fit, self.loader, self.value_range, self.frames)

    def read(self, path: Path) -> Photo:
        """Decode a sample, and make the model's input of it."""
        photo = self.reader.read(path)
        for notice in photo.notices:
            self.say_once(notice)
        return photo

    def fitted(self, picture: Flat) -> Photo:
        """Make the model's input of a picture: the user's transform, and then the fit."""
        if self.takes == "stacks":
            raise ImageError("it is a single picture, and the model takes volumes or clips.")
        return self.reader.fitted(picture)

    def each_image(
        self,
        command: str,
        images: Sequence[InputFile],
        work: Callable[[InputFile], Outcome],
        passes: int = 1,
    ) -> Iterator[Record]:
        """A `map` over files that yields their records. An unusable one gets an error record.

        Args:
            command: Its name, for the records and the progress bar.
            images: The pictures.
            work: Gives one image's records and files.
            passes: About how many times each image goes through the network.
        """

        def guarded(image: InputFile) -> Outcome:
            try:
                if image.error:
                    raise ImageError(image.error)
                return work(image)
            except (ImageError, MemoryError) as error:
                return Outcome.of_error(image, error)

        if not images:
            self.notify("This shard has no images.")
        self.announce_passed_over(images)
        outcomes = self.map(command, guarded, images, passes * len(images))
        for image, outcome in zip(images, outcomes, strict=True):
            yield from self.publish(command, image, outcome)

    def publish(self, command: str, image: InputFile, outcome: Outcome) -> list[Record]:
        """Writes an image's files, and returns its completed records."""
        for path, content in outcome.files:
            write_file(path, content)
        return [self.about(command, image, record) for record in outcome.records]

    def about(self, command: str, image: InputFile, record: Mapping[str, Any]) -> Record:
        """Add the command, model and image to a record's fields, and say its notices once."""
        for notice in record.get("notices", ()):
            self.say_once(notice)
        return {**self.new_record(command), "image": image.given, **record}

    def map(
        self,
        label: str,
        work: Callable[[Any], Result],
        items: Counted,
        passes: int,
        threads: bool = True,
        batching: Batching | None = None,
    ) -> Generator[Result, None, None]:
        """Yields the result of `work` for each item, in order, and reports the progress.

        Args:
            label: What the progress bar says.
            work: What to do with each item.
            items: What to work on.
            passes: About how many images go through the network, in all.
            threads: Whether to use every core, or only the caller's thread.
            batching: Steps that each item goes through before `work`.
        """
        planned = self.plan(len(items) if threads else 1, passes)
        workers = planned if threads else 0
        lock, done, is_over = threading.Lock(), 0.0, False

        def advance(by: int = 0, at_least: float = 0) -> None:
            nonlocal done
            give_up_if_stopped()
            with lock:
                done = max(done + by, at_least)
                if not is_over:
                    self.progress(label, min(done / max(passes, 1), 0.99))

        def in_this_call(step: Callable[[Any], Any], given: Any) -> Any:
            """Other threads may be using the same model, so nothing is set on the model itself."""
            counter, count = on_passes.set(advance), worker_count.set(planned)
            try:
                return step(given)
            finally:
                on_passes.reset(counter)
                worker_count.reset(count)

        finish = partial(in_this_call, work)
        if batching:
            size = self._batch_size(len(items)) if threads else self.probe.backend.largest_batch
            read, run = (partial(in_this_call, step) for step in batching)
            results = batched_map(read, run, finish, items, workers, size)
        else:
            results = ordered_map(finish, items, workers)
        try:
            with (
                self.probe.backend.working() if threads and self.has_model else nullcontext(),
                closing(results),
            ):
                for count, result in enumerate(results, 1):
                    advance(at_least=passes * count / len(items))  # skipped items run no passes
                    yield result
        finally:
            with lock:
                is_over = True
                self.progress(label, 1)

    def plan(self, items: int, passes: int) -> int:
        """Tell the backend what is coming, and return how many workers to run."""
        backend, description = self.probe.backend, self.model.description
        backend.expect(passes)
        if items <= 1:  # measuring the memory takes time
            backend.plan(1, passes)
            return 1
        each = PHOTO_BYTES if description.rank == 2 else STACK_BYTES
        if not backend.is_shared:  # each worker runs the network, on its own packed weights
            each += description.weight_bytes + self.model.working_bytes(description.input_size)
        workers = max(1, min(machine.cores(), items, machine.available_memory() // each))
        backend.plan(workers, passes)
        return workers

    def _batch_size(self, items: int) -> int:
        """How many pictures to gather. About four batches of them are in memory at a time."""
        if items == 1:
            return 1
        each = STACK_BYTES // 4 if self.takes == "stacks" else DECODED_BYTES
        fitting = machine.available_memory() // (2 * 4 * each)
        return max(1, min(self.probe.backend.largest_batch, fitting))


@dataclass(frozen=True)
class NoModel(Session):
    """The session of a command that only reads pictures. It has no probe."""

    assumed: Takes = "photos"  # what the samples are for

    @property
    def takes(self) -> Takes:
        return self.assumed

    @classmethod
    def of(
        cls,
        value_range: tuple[float, float] | None,
        notify: Callable[[str], None],
        progress: Callable[[str, float], None] | None = None,
    ) -> "NoModel":
        limits = ValueRange(*value_range) if value_range else None
        return cls(cast(Probe, None), None, limits, notify, progress or _ignore)

    def __post_init__(self) -> None:
        pass

    def new_record(self, command: str) -> Record:
        return new_record(command, None)

    def announce(self, head: bool = True) -> list[str]:
        return []

    def plan(self, items: int, passes: int) -> int:
        return max(1, min(machine.cores(), items, machine.available_memory() // PHOTO_BYTES))


def input_settings(session: Session) -> Record:
    """Everything that shapes a score, except the model and the picture."""
    return {
        "version": __version__,
        "input_size": session.model.description.input_size.as_typed,
        "preprocess": session.model.preprocess,
        "fit": session.fit,
        "loader": session.loader,
        "range": session.value_range and list(session.value_range),
        **({"fast": True} if session.probe.fast else {}),
        **({"inputs": session.model.source.stored_inputs} if session.model.source.inputs else {}),
        **({"frames": list(session.frames)} if session.frames else {}),
        **_own_pipeline(session),
        **_task_settings(session.model),
    }


def _task_settings(model: Model) -> Record:
    """The settings of each task that one of the model's heads has. No head need be chosen."""
    tasks = [task for task in TASKS if any(map(task.fits, model.description.heads))]
    return {name: value for task in tasks for name, value in task.settings(model).items()}


def _own_pipeline(session: Session) -> Record:
    """`--mean`, `--std`, `--crop` and `--transform`, as far as they are in force."""
    model, settings = session.model, Record()
    if model.preprocess == "custom" and model.chosen_mean_std:
        settings |= {key: list(values) for key, values in model.chosen_mean_std._asdict().items()}
    if session.fit == "crop" and model.chosen_crop:
        settings["crop"] = model.chosen_crop
    if model.transform:
        settings["transform"] = model.transform.stored
    return settings


def pipeline_text(session: Session) -> str:
    """How pictures are fed, as the options that would say so."""
    settings, model = input_settings(session), session.model
    if model.preprocess == "custom":
        del settings["preprocess"]
    if model.transform:
        settings["transform"] = model.transform.name
    names = ("loader", "range", "transform", "fit", "crop", "preprocess", "mean", "std")
    options = [
        f"{name} {','.join(map('{:g}'.format, value)) if isinstance(value, list) else value}"
        for name in names
        if (value := settings.get(name))
    ]
    return ", ".join([f"size {model.description.input_size}", *options])
