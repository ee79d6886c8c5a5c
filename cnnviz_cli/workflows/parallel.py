"""Keeping every core busy, with results in order and memory bounded."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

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
    work: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Generator[Result, None, None]:
    """Threads suffice: decoding, inference and encoding all release the interpreter's lock."""
    pool = _Pool(workers)
    if (pools := _to_join.get()) is not None:
        pools.append(pool)
    waiting: deque[Future[Result]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) >= QUEUED_PER_WORKER * workers:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        # Workers only compute, and their caller writes, so a process can exit without them.
        pool.stop()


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
