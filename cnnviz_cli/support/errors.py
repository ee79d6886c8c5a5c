"""The errors that users see, and helpers that word them."""

import difflib
import os
import re
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TypeVar

Choice = TypeVar("Choice", bound=str)


class CnnvizError(Exception):
    """Ends the run. The message names the thing, the cause and the way out."""


class ImageError(CnnvizError):
    """One image cannot be used; a batch goes on with the rest."""


class NotFiniteError(ImageError):
    """The model gave NaN or infinity for this image."""


def did_you_mean(typed: str, choices: Iterable[str]) -> str:
    """Returns " Did you mean a, b?" with up to three near matches, or "" if there are none."""
    by_folded = {choice.casefold(): choice for choice in choices}
    wanted = typed.casefold()
    near = difflib.get_close_matches(wanted, by_folded, n=3, cutoff=0.7)
    near += [name for name in by_folded if wanted and wanted in name and name not in near]
    return f" Did you mean {', '.join(by_folded[name] for name in near[:3])}?" if near else ""


def require_choice(option: str, typed: str, choices: Iterable[Choice]) -> Choice:
    """Returns the choice that was typed, in any case, or raises an error that lists them all."""
    by_name = {str(choice): choice for choice in choices}
    if typed.lower() not in by_name:
        raise CnnvizError(
            f"Unknown {option} '{typed}'.{did_you_mean(typed, by_name)} "
            f"Choose from {', '.join(by_name)}."
        )
    return by_name[typed.lower()]


@contextmanager
def exit_as_error() -> Iterator[None]:
    """Turns `sys.exit()` in a user's transform or model into a CnnvizError.

    Use it only where a call begins. Further in, a handler might take the error for a refusal that
    it can work around. An exit from one of the program's own signal handlers is let through.
    """
    try:
        yield
    except SystemExit as stop:
        handlers = [
            getattr(signal.getsignal(number), "__code__", None) for number in signal.Signals
        ]
        if any(frame.f_code in handlers for frame, _ in _frames(stop)):
            raise
        raise CnnvizError(explained(stop)) from stop


def _frames(error: BaseException) -> list[tuple[FrameType, int]]:
    """Lists the frames of an error's traceback with their line numbers, the innermost last."""
    from traceback import walk_tb

    return list(walk_tb(error.__traceback__))


def _exit_message(stop: SystemExit) -> str:
    """Names the innermost caller outside the standard library, since argparse exits too."""
    callers = [
        f"{frame.f_code.co_name} in {os.path.basename(frame.f_code.co_filename)}, line {line},"
        for frame, line in _frames(stop)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in sys.stdlib_module_names
    ]
    code = "" if stop.code is None else repr(stop.code)
    return (
        f"The run did not finish: {callers[-1] if callers else 'your code'} called "
        f"sys.exit({code}). A transform or a model must return a result, or raise an error."
    )


def explained(error: Exception | SystemExit) -> str:
    """Returns the message to show for any error, expected or not."""
    if isinstance(error, CnnvizError):
        return str(error)
    if isinstance(error, SystemExit):
        return _exit_message(error)
    return f"Unexpected {type(error).__name__}: {brief(error)}. --debug shows where."


def brief(error: BaseException) -> str:
    """Shortens a library's error to one line that gives the cause."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    # Keras puts each layer's config and a heading before the cause, in bold, and TensorFlow a
    # whole node after it.
    text = str(error).rpartition("Exception encountered: ")[2]
    text = re.sub(r"Exception encountered when calling .*|\x1b\[\d+m| for '\{\{node .*", "", text)
    lines = text.strip().splitlines()
    return lines[0][:200].rstrip(". ") if lines else type(error).__name__
