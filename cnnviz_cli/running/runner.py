"""Runs a command on each picture, for the command line and for Python alike.

A command subclasses `PictureCommand`, and says only what it computes and which files that makes.
`run` does the rest: shards, reading, skipping, batches, threads, progress, errors and writing. A
video that is given to a model of pictures goes the same way, a frame at a time.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from hashlib import sha256
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, cast

from cnnviz_cli.images.depth import Flat
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.running.parallel import shard_of
from cnnviz_cli.running.session import Batching, Counted, Outcome, Session
from cnnviz_cli.store.folder import path_id
from cnnviz_cli.store.publisher import Origin
from cnnviz_cli.store.records import Record
from cnnviz_cli.support.errors import ImageError
from cnnviz_cli.support.files import digest_of

if TYPE_CHECKING:
    from cnnviz_cli.commands.gradcam_files import GradcamWriter

Computed = TypeVar("Computed")
Computed_contra = TypeVar("Computed_contra", contravariant=True)
Picture = InputFile | Flat | Photo  # a file, a picture in memory, or one already fitted
# Runs the network once for several photos, each with its command, and returns a value for each.
Batch = Callable[[list[tuple[Any, Photo]]], Sequence[Any]]
UNNAMED = InputFile("image", "image")  # stands for a picture that has no file
FEWEST_FOR_THREADS = 16  # pictures; each thread first packs its own copy of the weights


@dataclass(frozen=True)
class Input:
    """A photo, and the file that it came from, if any."""

    image: InputFile
    photo: Photo
    path: Path | None = None  # absolute, as the caller may change folder before saving
    file_digest: str | None = None
    frame: int | None = None  # its number in a video

    def origin(self, folder: Path) -> Origin:
        """Identifies it to the results in a folder: by its file, or else by its pixels."""
        if self.path and self.file_digest:
            return Origin(self.image, path_id(self.path, folder), self.file_digest)
        content = self.photo.levels if self.photo.stack else self.photo.picture
        digest = digest_of(self.photo.size, sha256(content.tobytes()).hexdigest())
        return Origin(self.image, digest, digest)


class Writer(Protocol[Computed_contra]):
    """Names and encodes a command's files for one output folder."""

    def skipped(self, origin: Origin) -> Outcome | None:
        """Returns the stored records, if the folder already has all of this image's files."""

    def outcome(self, image: Input, computed: Computed_contra) -> Outcome:
        """Returns the image's records, and the content of its files."""


class PictureCommand(ABC, Generic[Computed]):
    """What a command does with one picture. Its constructor checks the options against the model.

    The options must have `shard`. If they have `out`, the command makes files, and must define
    `writer`. Its methods are called from several threads at once.
    """

    name: str  # in records and on the progress bar
    takes_videos = False  # frame by frame. If it makes files, its writer must have `film`.

    def __init__(self, session: Session, options: Any) -> None:
        self.session, self.options = session, options

    @property
    def passes(self) -> int:
        """About how many times each picture goes through the network."""
        return 1

    @property
    def batch(self) -> Batch | None:
        """The part of the work that can be done for several pictures at once, if any."""
        return None

    @abstractmethod
    def compute(self, image: Input, batched: Any = None) -> Computed:
        """Does the work. `batched` is what `batch` gave for the picture, or None without one."""

    @abstractmethod
    def records(self, computed: Computed) -> Sequence[Mapping[str, Any]]:
        """Returns a picture's records, without the names of any files."""

    def writer(
        self, inputs: Sequence[InputFile], out: Path, name: str | None = None
    ) -> Writer[Computed]:
        """Returns a writer for the folder `out`, which never replaces one of the `inputs`."""
        raise NotImplementedError

    def files(
        self, image: Input, computed: Computed, out: Path, name: str | None
    ) -> list[tuple[Path, bytes]]:
        """Returns the files of one picture, for a result that is saved after the run."""
        inputs = [InputFile(str(image.path), image.image.relative)] if image.path else []
        return self.writer(inputs, out, name).outcome(image, computed).files


@dataclass
class Job:
    """One picture on its way through `run`."""

    picture: Picture
    command: PictureCommand[Any]
    writer: Writer[Any] | None = None
    video: tuple[InputFile, int] | None = None  # the file and the number, if it is a frame
    input: Input | None = None  # from when it is read until it is computed
    batched: Any = None
    outcome: Outcome = field(default_factory=lambda: Outcome([]))
    result: Any = None

    @property
    def file(self) -> InputFile:
        return self.video[0] if self.video else file_of(self.picture)

    def published(self) -> tuple[list[Record], Any]:
        """Writes its files, and returns its records and its result."""
        records = self.command.session.publish(self.command.name, self.file, self.outcome)
        frame = {"frame": self.video[1]} if self.video else {}
        return [record | frame for record in records], self.result


@dataclass(frozen=True)
class Lazy:
    """Jobs that are made only as they are needed, so that few frames are in memory."""

    jobs: Iterator[Job]
    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Job]:
        return self.jobs


MakeResult = Callable[[Any, Input, Any], Any]


def run(
    command: PictureCommand[Any],
    pictures: Sequence[Picture],
    writes: bool = True,
    make_result: MakeResult | None = None,
    variants: Sequence[PictureCommand[Any]] | None = None,
) -> Iterator[tuple[list[Record], Any]]:
    """Writes each picture's files, and then yields its records and its result, in order.

    Args:
        command: What to do with each picture.
        pictures: All of them. Only those of the options' shard are run.
        writes: Whether to write the files, if the command makes any.
        make_result: Makes a Python result of the command, the input and what was computed. With it,
            an unusable picture raises. Without it, such a picture gets a record with `error`.
        variants: The command for each picture, where their options differ, as targets may.
    """
    session, options = command.session, command.options
    pairs = shard_of(
        [*zip(pictures, variants or [command] * len(pictures), strict=True)], options.shard
    )
    files = [picture for picture, _ in pairs if isinstance(picture, InputFile)]
    out: Path | None = getattr(options, "out", None)
    commands = dict.fromkeys(variants or [command])
    writers = {each: each.writer(files, out) for each in commands} if writes and out else {}
    if options.shard and not pairs:
        session.notify("This shard has no images.")
    session.announce_passed_over(files)

    def is_video(job: Job) -> bool:
        return command.takes_videos and session.is_video(job.file)

    jobs = (Job(picture, own, writers.get(own)) for picture, own in pairs)
    for are_videos, group in groupby(jobs, is_video):
        if are_videos:
            for job in group:
                yield from _frame_by_frame(job, make_result)
            continue
        stills = list(group)
        if session.frames and session.takes != "stacks":
            session.say_once(
                "--frames chooses among a video's frames, so it leaves out no picture."
            )
        threads = not make_result or _threads_pay(
            command, [x.picture for x in stills], bool(writers)
        )
        # Copies, so that the list does not keep each picture's files after they are written.
        lazily = Lazy(map(copy, stills), len(stills))
        with closing(_finished(command, lazily, make_result, threads)) as finished:
            yield from map(Job.published, finished)


def _frame_by_frame(
    video: Job, make_result: MakeResult | None
) -> Iterator[tuple[list[Record], Any]]:
    """Runs a video's frames. The last one's record names the files, which are whole by then."""
    from cnnviz_cli.images.clips import open_reel

    command, file, last = video.command, video.file, None
    try:
        with ExitStack() as stack:
            reel = open_reel(file.path, command.session.value_range)
            numbers, film = reel.chosen(command.session.frames), None
            if video.writer:
                film = cast("GradcamWriter", video.writer).film(file, reel.rate, numbers.step)
                stack.callback(film.close)
                if command.options.skip_existing and (skipped := film.skipped(film.origin)):
                    yield replace(video, outcome=skipped).published()
                    return
            frames = zip(reel.read(numbers), numbers, strict=True)
            jobs = Lazy((Job(x, command, film, (file, n)) for x, n in frames), len(numbers))
            threads = command.session.model.source.live is None
            for job in stack.enter_context(closing(_finished(command, jobs, make_result, threads))):
                if last:
                    yield last.published()
                    last = None
                if film and job.video:
                    film.add(job.video[1], job.outcome)
                last = job
            assert last
            if film:
                *others, record = last.outcome.records
                last.outcome = Outcome([*others, {**record, "outputs": film.finish()}])
    except (ImageError, MemoryError) as error:
        if make_result:
            with blamed(file.given):
                raise
        yield from [last.published()] if last else []
        last = replace(video, outcome=Outcome.of_error(file, error))
    yield last.published()


def _finished(
    command: PictureCommand[Any], jobs: Counted, make_result: MakeResult | None, threads: bool
) -> Generator[Job, None, None]:
    """Reads and computes each job, in batches where the device gains by that."""
    session = command.session

    def guarded(step: Callable[[Job], None], job: Job) -> Job:
        try:
            step(job)
        except (ImageError, MemoryError) as error:
            if job.video:  # which ends there
                raise
            if make_result:
                with blamed(job.file.given):
                    raise
            job.outcome = Outcome.of_error(job.file, error)
        return job

    def together(jobs: list[Job]) -> list[Job]:
        if batch and (ready := [job for job in jobs if job.input]):
            photos = [(job.command, job.input.photo) for job in ready if job.input]
            for job, batched in zip(ready, batch(photos), strict=True):
                job.batched = batched
        return jobs

    def compute(job: Job) -> None:
        # A finished job may wait for those before it, and must not hold its photo meanwhile.
        image, batched, job.input, job.batched = job.input, job.batched, None, None
        if not image:  # it was skipped, or could not be read
            return
        computed = job.command.compute(image, batched)
        if job.writer:
            job.outcome = job.writer.outcome(image, computed)
        elif not make_result:  # a result has its records inside it
            job.outcome = Outcome(job.command.records(computed))
        if make_result:
            job.result = make_result(job.command, image, computed)

    start, finish = partial(guarded, _read_or_skip), partial(guarded, compute)
    passes, batch = command.passes * len(jobs), command.batch
    session.probe.backend.expect(passes)  # it may take the GPU, which decides what follows
    if batch and session.probe.takes_batches:
        return session.map(command.name, finish, jobs, passes, threads, Batching(start, together))
    return session.map(command.name, lambda job: finish(start(job)), jobs, passes, threads)


def read(picture: Picture, session: Session, digest: str | None = None) -> Input:
    """Returns the picture as the model is shown it. `digest` is that of its file, if known."""
    if not isinstance(picture, InputFile):
        return Input(UNNAMED, picture if isinstance(picture, Photo) else session.fitted(picture))
    return Input(picture, session.read(picture.path), picture.path.absolute(), digest)


def origin_of(picture: Picture, folder: Path) -> Origin | None:
    """Identifies a file to the results in a folder, without decoding it. Raises if it is bad."""
    if not isinstance(picture, InputFile):
        return None
    if picture.error:
        raise ImageError(picture.error)
    return Origin.of(picture, folder)


def file_of(picture: Picture) -> InputFile:
    return picture if isinstance(picture, InputFile) else UNNAMED


@contextmanager
def blamed(name: str) -> Iterator[None]:
    """Puts the image's name in front of any ImageError that is raised inside."""
    try:
        yield
    except ImageError as error:
        error.args = (f"{name}: {error}",)
        raise


def _read_or_skip(job: Job) -> None:
    """Sets the job's input or, if `--skip-existing` finds its files, its outcome."""
    picture, session, writer = job.picture, job.command.session, job.writer
    out: Path | None = getattr(job.command.options, "out", None)
    if job.video:
        job.input = replace(read(picture, session), image=job.video[0], frame=job.video[1])
        return
    if error := file_of(picture).error:
        raise ImageError(error)
    origin = origin_of(picture, out) if out else None  # only files need the picture's digest
    image = None if origin else read(picture, session)
    if writer and out and getattr(job.command.options, "skip_existing", False):
        origin = image.origin(out) if image else origin
        if origin and (skipped := writer.skipped(origin)):
            job.outcome = skipped
            return
    job.input = image or read(picture, session, origin.digest if origin else None)


def _threads_pay(command: PictureCommand[Any], pictures: Sequence[Picture], writes: bool) -> bool:
    """Whether a Python call gains from threads. The command line always uses them."""
    session = command.session
    if session.probe.backend.is_shared:  # threads decode and encode while the device runs
        is_fitted = all(isinstance(picture, Photo) for picture in pictures)
        return len(pictures) > 1 and (writes or not command.batch or not is_fitted)
    # Each thread would run the network, which a live Keras model must be spared.
    return len(pictures) >= FEWEST_FOR_THREADS and session.model.source.live is None
