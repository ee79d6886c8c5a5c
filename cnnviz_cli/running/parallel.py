"""Shares work among threads and shards, with the results in order and memory bounded."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
Middle = TypeVar("Middle")

QUEUED_PER_WORKER = 3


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
        yield from (work(item) for item in items)  # `map` would take a StopIteration for the end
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
    read: Callable[[Item], Middle],
    run: Callable[[list[Middle]], Sequence[Middle]],
    finish: Callable[[Middle], Result],
    items: Iterable[Item],
    workers: int,
    size: int,
) -> Generator[Result, None, None]:
    """An ordered map in three steps, of which `run` takes `size` items at once.

    While one batch is in `run`, the workers read the next and finish the one before.
    """
    loaded = ordered_map(read, items, workers, size + workers)
    batches = iter(lambda: list(itertools.islice(loaded, size)), [])
    ran = itertools.chain.from_iterable(ordered_map(run, batches, min(workers, 1), 2))
    return ordered_map(finish, ran, workers, size + workers)


def shard_of(items: Sequence[Item], shard: tuple[int, int] | None) -> list[Item]:
    """Returns the items of `--shard K/N`: every Nth, starting at the Kth. None gives them all."""
    part, parts = shard or (1, 1)
    return list(items[part - 1 :: parts])


def give_up_if_stopped() -> None:
    """Raises in a worker whose map has ended. Long work calls it, as threads cannot be killed."""
    if (stopped := _stopped.get()) and stopped.is_set():
        raise CancelledError


@contextmanager
def workers_joined() -> Iterator[None]:
    """Waits, however the block ends, for the workers of every map that was started inside it."""
    token = _to_join.set(pools := list[_Pool]())
    try:
        yield
    finally:
        _to_join.reset(token)
        for pool in pools:
            pool.stop()  # a traceback can keep a map's generator alive, and its workers with it
        for pool in pools:
            pool.shutdown()
