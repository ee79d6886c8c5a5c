"""Doing a command's work for each of a Python caller's images, in batches where that pays."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from cnnviz_cli.api import inputs
from cnnviz_cli.api.inputs import Gathered, Input
from cnnviz_cli.images.fit import Photo
from cnnviz_cli.running.parallel import Waiting, finished
from cnnviz_cli.running.session import Batch, Session
from cnnviz_cli.store.folder import write_file

Answer = TypeVar("Answer")
Written = list[tuple[Path, bytes]]
Done = tuple[Any, Written]  # an image's result, or None if it was skipped, and the files to write
Step = Done | Waiting[Any, Any, Done]
FEWEST_FOR_THREADS = 16  # pictures; each thread first packs its own copy of the weights


@dataclass(frozen=True)
class Job:
    """What a command does with each image."""

    label: str
    work: Callable[[Input, Any], Step]  # given the image and its classes
    passes: int = 1  # for each image
    batch: Batch | None = None
    writes: bool = False
    is_done: Callable[[Gathered, Any], bool] | None = None  # for `skip_existing`


def share(items: list[Answer], shard: tuple[int, int] | None) -> list[Answer]:
    """The items of this shard."""
    part, parts = shard or (1, 1)
    return items[part - 1 :: parts]


def for_each(
    session: Session, images: Any, job: Job, shard: tuple[int, int] | None, may_skip: bool = False
) -> Any:
    """The job's result for an image, or a list of them for several."""
    gathered, is_several = inputs.gather(images, session)
    results = results_of(session, share([(image, ()) for image in gathered], shard), job)
    return results if is_several or shard or may_skip else results[0]


def results_of(session: Session, items: Sequence[tuple[Any, Any]], job: Job) -> list[Any]:
    """Do the job for each image with its classes, and write its files."""

    def finish(name: str, step: Any, found: Any) -> Done:
        with inputs.blamed(name):
            return finished(step, found)

    def start(item: tuple[Any, Any]) -> Step:
        if job.is_done and job.is_done(*item):
            return None, []
        image = inputs.read(item[0], session)
        with inputs.blamed(image.image.given):
            step = job.work(image, item[1])
        if isinstance(step, Waiting):
            return Waiting(step.given, partial(finish, image.image.given, step))
        return step

    passes, backend = job.passes * len(items), session.probe.backend
    backend.expect(passes)
    if backend.is_shared:  # threads decode and encode while the device runs, or share it
        has_work = job.writes or not job.batch or not all(isinstance(x, Photo) for x, _ in items)
        threads = len(items) > 1 and has_work
    else:  # each thread runs the network, which a live Keras model is spared
        threads = len(items) >= FEWEST_FOR_THREADS and session.model.source.live is None
    results = []
    done: Iterator[Done] = session.map(job.label, start, items, passes, job.batch, threads)
    for result, files in done:
        for path, content in files:
            write_file(path, content)
        if result is not None:
            results.append(result)
    return results
