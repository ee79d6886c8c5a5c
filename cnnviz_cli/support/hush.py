"""Silencing what TensorFlow and LiteRT write to standard error from C, which no setting stops."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_one_at_a_time = threading.RLock()
_real: list[int] = []  # the original standard error, while it is redirected


@contextmanager
def hushed() -> Iterator[None]:
    """Discard the whole process's standard error inside the block. Only for one-off steps."""
    with open(os.devnull, "wb") as nowhere, _errors_to(nowhere.fileno()):
        yield


def audible(notify: Callable[[str], None]) -> Callable[[str], None]:
    """Wrap a function that prints notices, so that they are seen even inside `hushed`."""

    def say(message: str) -> None:
        with _one_at_a_time, _errors_to(_real[0] if _real else 2):
            notify(message)

    return say


@contextmanager
def _errors_to(descriptor: int) -> Iterator[None]:
    """Point standard error at another file descriptor inside the block."""
    with _one_at_a_time:
        _real.append(os.dup(2))
        try:
            os.dup2(descriptor, 2)
            yield
        finally:
            os.dup2(before := _real.pop(), 2)
            os.close(before)
