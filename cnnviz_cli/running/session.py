"""What every command that runs a model shares: the probe, the reader, and who is told what."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from cnnviz_cli.images.decode import decode
from cnnviz_cli.images.depth import ValueRange
from cnnviz_cli.images.find import Found, find_images
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.images.loaders import load_photo
from cnnviz_cli.models.model import Model
from cnnviz_cli.output.folder import write_file
from cnnviz_cli.output.stored import Record, new_record, read_record
from cnnviz_cli.running.fitting import model_input
from cnnviz_cli.running.parallel import (
    Item,
    Result,
    Waiting,
    batched_map,
    finished,
    give_up_if_stopped,
    ordered_map,
)
from cnnviz_cli.runtime.probe import Probe
from cnnviz_cli.support import machine
from cnnviz_cli.support.choices import AnyFit, Loader
from cnnviz_cli.support.errors import CnnvizError, ImageError

PHOTO_BYTES = 150 << 20  # a phone's photo, and its overlay on the way to PNG
DECODED_BYTES = 40 << 20  # that photo alone
# A function that runs the network once for several waiting items, and returns a result for each.
Batch = Callable[[list[Any]], Sequence[Any]]


@dataclass(frozen=True)
class Outcome:
    """One image's records, and the files that are still to be written for it."""

    records: Sequence[Mapping[str, Any]]
    files: list[tuple[Path, bytes]] = field(default_factory=list)


def _ignore(*arguments: object) -> None:
    pass


def find_inputs(arguments: Sequence[str], but: Path | None = None) -> list[Found]:
    """The pictures in these files and folders, without cnnviz's own results or the file `but`."""
    skipped = but and but.resolve()

    def ignore(path: Path) -> bool:
        return read_record(path) is not None or (skipped is not None and path.resolve() == skipped)

    return find_images(arguments, ignore)


@dataclass(frozen=True)
class Session:
    """An open model, with the way its pictures are read and the callbacks that hear of it."""

    probe: Probe
    chosen_fit: AnyFit | None = None
    value_range: ValueRange | None = None
    notify: Callable[[str], None] = lambda message: None
    progress: Callable[[str, float], None] = lambda label, share_done: None
    _said: set[str] = field(default_factory=set, init=False)

    def __post_init__(self) -> None:
        """A picture from `--input` is read and scaled as the others are."""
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

    def __getstate__(self) -> dict[str, Any]:
        """A pickled result keeps what it needs to be saved, and none of the network."""
        probe = copy(self.probe)
        del probe.backend, probe.on_passes
        return {**vars(self), "probe": probe, "notify": _ignore, "progress": _ignore}

    @property
    def model(self) -> Model:
        return self.probe.model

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
        if self.loader:
            return "crop" if self.loader == "teachable-machine" else "stretch"
        return "config" if self.model.description.config.framing else "stretch"

    @property
    def crops_or_transforms(self) -> bool:
        """Whether even a picture that has the model's size may be changed on its way in."""
        return self.fit == "config" or bool(self.model.transform or self.model.chosen_crop)

    def with_choices(self, **choices: Any) -> "Session":
        """The same network, with other fields of `Model`."""
        probe = copy(self.probe)
        probe.model = replace(self.model, **choices)
        return replace(self, probe=probe)

    def new_record(self, command: str) -> Record:
        record = new_record(command, self.model.name, self.model.source.is_random)
        return record | {"fast": True} if self.probe.fast else record

    def announce(self, head: bool = True) -> list[str]:
        """Check the model's settings before any work, say what was assumed, and return the notices.

        With `head=False`, for a command that reads only layers, the model needs no classifier.
        """
        model = self.model
        notices = [*model.head_notices, *self.probe.task.notices] if head and model.labels else []
        is_told = model.source.entry or model.chosen_preprocess or model.description.config.mean
        if model.preprocess == "raw" and not is_told:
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
        if notice not in self._said:
            self._said.add(notice)
            self.notify(notice)

    def announce_passed_over(self, images: Sequence[Found]) -> None:
        for image in images:
            if image.search and image.search.notice:
                self.notify(image.search.notice)

    def read(self, path: Path) -> Photo:
        """Decode a file, and make the model's input of it."""
        if self.loader:
            channels = self.model.description.channels
            return load_photo(path, channels, self.loader, self.value_range, self.fitted)
        return self.fitted(decode(path, self.value_range, still=True))

    def fitted(self, picture: Image.Image) -> Photo:
        """Make the model's input of a picture: the user's transform, and then the fit."""
        return model_input(picture, self.model, self.fit, self.loader)

    def each_image(
        self,
        command: str,
        images: Sequence[Found],
        work: Callable[[Found], Outcome | Waiting[Any, Any, Outcome]],
        passes: int = 1,
        batch: Batch | None = None,
    ) -> Iterator[Record]:
        """Writes each image's files, then yields its records. A bad image costs one record.

        Args:
            command: Its name, for the records and the progress bar.
            images: The pictures.
            work: Gives one image's records and files, or a `Waiting` for `batch` to run.
            passes: About how many times each image goes through the network.
            batch: Runs the network once for several waiting images.
        """

        def guarded(image: Found, step: Callable[[Any], Any], given: Any) -> Any:
            try:
                if image.error:
                    raise ImageError(image.error)
                done = step(given)
            except (ImageError, MemoryError) as error:
                cause = f"{image.given}: {str(error) or 'not enough memory for this picture.'}"
                return Outcome([{"error": cause}])
            if isinstance(done, Waiting):
                return Waiting(done.given, partial(guarded, image, done.finish))
            return done

        if not images:
            self.notify("This shard has no images.")
        self.announce_passed_over(images)
        outcomes: Iterator[Outcome] = self.map(
            command, lambda image: guarded(image, work, image), images, passes * len(images), batch
        )
        for image, outcome in zip(images, outcomes, strict=True):
            for path, content in outcome.files:
                write_file(path, content)
            for record in outcome.records:
                yield self.about(command, image, record)

    def about(self, command: str, image: Found, record: Mapping[str, Any]) -> Record:
        """Add the command, model and image to a record's fields, and say its notices once."""
        for notice in record.get("notices", ()):
            self.say_once(notice)
        return {**self.new_record(command), "image": image.given, **record}

    def map(
        self,
        label: str,
        work: Callable[[Item], Result | Waiting[Any, Any, Result]],
        items: Sequence[Item],
        passes: int,
        batch: Batch | None = None,
        threads: bool = True,
    ) -> Iterator[Result]:
        """The result of `work` for each item, in order.

        Args:
            label: What the progress bar says.
            work: It may return a `Waiting`, to have its pass run with those of other items.
            items: What to work on.
            passes: About how many images go through the network, in all.
            batch: Runs the `given` of several `Waiting`s at once, where the model gains by that.
            threads: Whether to use every core, or only the caller's thread.
        """
        planned = self.plan(len(items) if threads else 1, passes)
        workers = planned if threads else 0
        if batch and self.probe.takes_batches:
            size = self._batch_size(len(items)) if threads else self.probe.backend.largest_batch
            results = batched_map(work, batch, items, workers, size)
        else:
            results = ordered_map(lambda item: finished(work(item)), items, workers)
        lock, done = threading.Lock(), 0.0

        def advance(by: int = 0, at_least: float = 0) -> None:
            nonlocal done
            give_up_if_stopped()
            with lock:
                done = max(done + by, at_least)
                self.progress(label, min(done / passes, 0.99))

        self.probe.on_passes = advance
        try:
            with self.probe.backend.working() if threads else nullcontext():
                for count, result in enumerate(results, 1):
                    advance(at_least=passes * count / len(items))  # skipped items run no passes
                    yield result
        finally:
            self.probe.on_passes = lambda count: give_up_if_stopped()
            self.progress(label, 1)

    def plan(self, items: int, passes: int) -> int:
        """Tell the backend what is coming, and return how many workers to run."""
        backend, description = self.probe.backend, self.model.description
        backend.expect(passes)
        if items <= 1:  # measuring the memory takes time
            backend.plan(1, passes)
            return 1
        each = PHOTO_BYTES
        if not backend.is_shared:  # each worker runs the network, on its own packed weights
            each += description.weight_bytes + self.model.working_bytes(description.input_size)
        workers = max(1, min(machine.cores(), items, machine.available_memory() // each))
        backend.plan(workers, passes)
        return workers

    def _batch_size(self, items: int) -> int:
        """How many pictures to gather. About four batches of them are in memory at a time."""
        if items == 1:
            return 1
        fitting = machine.available_memory() // (2 * 4 * DECODED_BYTES)
        return max(1, min(self.probe.backend.largest_batch, fitting))
