"""Running converted programs, without TensorFlow."""

import os
import queue
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ai_edge_litert.interpreter import Interpreter

from cnnviz_cli.support.arrays import Floats


class CompiledProgram:
    """An interpreter serves one thread at a time, so each stage keeps as many as were needed."""

    batches = False

    def __init__(self, stages: Sequence[bytes | Path], threads: Callable[[], int]) -> None:
        self._stages = stages
        self._threads = threads
        self._idle: list[queue.SimpleQueue[_Runner]] = [queue.SimpleQueue() for _ in stages]
        # One of each now, while the files are sure to be there.
        first = [_Runner(stage, threads()) for stage in stages]
        self.input_shapes = first[0].input_shapes
        for idle, runner in zip(self._idle, first, strict=True):
            idle.put(runner)

    def run(self, stage: int, inputs: Sequence[Floats], wanted: int | None = None) -> list[Floats]:
        runner = self._take(stage)
        try:
            return runner.run(inputs, wanted)
        finally:
            self._idle[stage].put(runner)

    def _take(self, stage: int) -> "_Runner":
        with suppress(queue.Empty):
            return self._idle[stage].get_nowait()
        with suppress(ValueError):  # another process has dropped the file from the cache
            return _Runner(self._stages[stage], self._threads())
        return self._idle[stage].get()


class _Runner:
    def __init__(self, program: bytes | Path, threads: int) -> None:
        # A file is mapped, not read: a tenth of a repeat run's time.
        given = (
            {"model_content": program}
            if isinstance(program, bytes)
            else {"model_path": os.fspath(program)}
        )
        self._interpreter: Any = Interpreter(**given, num_threads=threads)
        self._interpreter.allocate_tensors()
        inputs = self._interpreter.get_input_details()
        self.input_shapes = [tuple(map(int, tensor["shape"][1:])) for tensor in inputs]
        self._inputs = [tensor["index"] for tensor in inputs]
        self._outputs = [tensor["index"] for tensor in self._interpreter.get_output_details()]

    def run(self, inputs: Sequence[Floats], wanted: int | None) -> list[Floats]:
        for index, value in zip(self._inputs, inputs, strict=True):
            self._interpreter.set_tensor(index, value)
        self._interpreter.invoke()
        return [self._interpreter.get_tensor(index) for index in self._outputs[:wanted]]
