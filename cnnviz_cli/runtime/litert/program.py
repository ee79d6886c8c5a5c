"""Running a LiteRT file from any number of threads."""

import os
import queue
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ai_edge_litert.interpreter import Interpreter

from cnnviz_cli.support.arrays import Floats


class CompiledProgram:
    """A LiteRT program. It keeps a pool of interpreters, as each serves one thread at a time."""

    batches = False

    def __init__(self, flatbuffer: bytes | Path, threads: Callable[[], int]) -> None:
        self.flatbuffer, self._threads = flatbuffer, threads
        self._idle: queue.SimpleQueue[tuple[Any, int]] = queue.SimpleQueue()
        first, count = self._new()  # open it now, before the cache can drop the file
        self._idle.put((first, count))
        self._inputs = [tensor["index"] for tensor in first.get_input_details()]
        self._outputs = [tensor["index"] for tensor in first.get_output_details()]
        self.output_names = [tensor["name"] for tensor in first.get_output_details()]

    def run(self, inputs: Sequence[Floats]) -> list[Floats]:
        interpreter, count = self._take()
        try:
            for index, value in zip(self._inputs, inputs, strict=True):
                interpreter.set_tensor(index, value)
            interpreter.invoke()
            return list(map(interpreter.get_tensor, self._outputs))
        finally:
            self._idle.put((interpreter, count))

    def _take(self) -> tuple[Any, int]:
        """Return an interpreter with as many threads as are wanted now, and that number."""
        idle = None
        with suppress(queue.Empty):
            if (idle := self._idle.get_nowait())[1] == self._threads():
                return idle
        with suppress(ValueError):  # another process has dropped the file from the cache
            return self._new()
        return idle or self._idle.get()

    def _new(self) -> tuple[Any, int]:
        source, count = self.flatbuffer, self._threads()
        # A path is memory-mapped. Reading the file would add a tenth to a repeat call.
        path, content = (None, source) if isinstance(source, bytes) else (os.fspath(source), None)
        interpreter = Interpreter(path, content, num_threads=count)
        interpreter.allocate_tensors()
        return interpreter, count
