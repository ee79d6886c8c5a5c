"""Temporary changes to the whole process: settings, warnings, imports and standard error.

Standard error is redirected by its descriptor, since TensorFlow and LiteRT write to it from C, and
no setting stops them.
"""

import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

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


@contextmanager
def hidden(*modules: str) -> Iterator[None]:
    """Inside the block, importing any of these modules fails, unless it is imported already."""
    absent = [name for name in modules if name not in sys.modules]
    sys.modules.update(dict.fromkeys(absent))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in absent:
            del sys.modules[name]


class SharedOverride:
    """A context manager that threads may enter at once, and may nest.

    The first to enter applies the change and the last to leave undoes it. With a plain context
    manager, one thread would undo it under another, or restore the changed value for good.

    Args:
        change: Returns a context manager that applies the change and undoes it.
    """

    def __init__(self, change: Callable[[], AbstractContextManager[object]]) -> None:
        self._change = change
        self._lock, self._undo, self._users = threading.Lock(), ExitStack(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._undo.enter_context(self._change())
            self._users += 1

    def __exit__(self, *_exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


@contextmanager
def environment(settings: Mapping[str, str]) -> Iterator[None]:
    """Set these environment variables inside the block, and put them back afterwards."""
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def warnings_ignored(module: str) -> Iterator[None]:
    """Ignore one library's warnings. Unlike `catch_warnings`, it keeps other threads' filters."""
    before = list(warnings.filters)
    warnings.filterwarnings("ignore", module=module)
    added = warnings.filters[0]
    try:
        yield
    finally:
        if added not in before:
            with suppress(ValueError):
                warnings.filters.remove(added)  # type: ignore[attr-defined]
