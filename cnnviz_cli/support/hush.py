"""TensorFlow and LiteRT write to standard error from C as they start, and no setting stops it."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_one_at_a_time = threading.RLock()
_real: list[int] = []  # standard error itself, while it is set aside


@contextmanager
def hushed() -> Iterator[None]:
    """It is the whole process's stream, so this is only for steps that happen once."""
    with open(os.devnull, "wb") as nowhere, _errors_to(nowhere.fileno()):
        yield


def audible(notify: Callable[[str], None]) -> Callable[[str], None]:
    def say(message: str) -> None:
        with _one_at_a_time, _errors_to(_real[0] if _real else 2):
            notify(message)

    return say


@contextmanager
def _errors_to(descriptor: int) -> Iterator[None]:
    with _one_at_a_time:
        _real.append(os.dup(2))
        try:
            os.dup2(descriptor, 2)
            yield
        finally:
            os.dup2(before := _real.pop(), 2)
            os.close(before)
