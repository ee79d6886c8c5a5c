"""Keeping every core busy, with results in order and memory bounded."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
Given = TypeVar("Given")
Found = TypeVar("Found")

QUEUED_PER_WORKER = 3


@dataclass(frozen=True)
class Waiting(Generic[Given, Found, Result]):
    """An item's work, paused where it would run the network so that a batch can do that."""

    given: Given  # what the batch needs of it
    finish: Callable[[Found | None], Result]  # given None, it runs the network itself


class _Pool(ThreadPoolExecutor):
    def __init__(self, workers: int) -> None:
        self._stopped = threading.Event()
        super().__init__(workers, initializer=_stopped.set, initargs=(self._stopped,))

    def stop(self) -> None:
        self._stopped.set()
        self.shutdown(wait=False, cancel_futures=True)


_stopped: ContextVar[threading.Event | None] = ContextVar("stopped", default=None)  # in a worker
_to_join: ContextVar[list[_Pool] | None] = ContextVar("to_join", default=None)


def ordered_map(
    work: Callable[[Item], Result], items: Iterable[Item], workers: int, ahead: int | None = None
) -> Generator[Result, None, None]:
    """Like `map`, on several threads, with at most `ahead` items begun and not yet yielded.

    Threads suffice: decoding, inference and encoding all release the interpreter's lock. With no
    workers, the caller's own thread does the work.
    """
    if not workers:
        yield from map(work, items)
        return
    pool = _Pool(workers)
    if (pools := _to_join.get()) is not None:
        pools.append(pool)
    waiting: deque[Future[Result]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) >= (ahead or QUEUED_PER_WORKER * workers):
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        # Workers only compute, and their caller writes, so a process can exit without them.
        pool.stop()


def batched_map(
    start: Callable[[Item], Result | Waiting[Given, Found, Result]],
    run: Callable[[list[Given]], Sequence[Found | None]],
    items: Iterable[Item],
    workers: int,
    size: int,
) -> Iterator[Result]:
    """An ordered map whose middle step takes `size` items at once.

    While one batch is in `run`, the workers start the next and finish the one before.
    """

    def run_batch(batch: list[Any]) -> list[tuple[Any, Found | None]]:
        given = [step.given for step in batch if isinstance(step, Waiting)]
        found = iter(run(given) if given else ())
        return [(step, next(found) if isinstance(step, Waiting) else None) for step in batch]

    started = ordered_map(start, items, workers, size + workers)
    batches = iter(lambda: list(itertools.islice(started, size)), [])
    pairs = itertools.chain.from_iterable(ordered_map(run_batch, batches, min(workers, 1), 2))
    return ordered_map(lambda pair: finished(*pair), pairs, workers, size + workers)


def finished(step: Result | Waiting[Given, Found, Result], found: Found | None = None) -> Result:
    """The result of an item's work, with what a batch found for it or else alone."""
    return step.finish(found) if isinstance(step, Waiting) else step


def give_up_if_stopped() -> None:
    """For long work to call now and then, since a thread cannot be interrupted."""
    if (stopped := _stopped.get()) and stopped.is_set():
        raise CancelledError


@contextmanager
def workers_joined() -> Iterator[None]:
    """For a process that goes on: however the block ends, no worker of its maps outlives it."""
    token = _to_join.set(pools := list[_Pool]())
    try:
        yield
    finally:
        _to_join.reset(token)
        for pool in pools:
            pool.stop()  # a traceback can keep a map from ever ending
        for pool in pools:
            pool.shutdown()
