"""One thread that makes the workers' calls on a GPU, and batches the calls that are waiting.

cuDNN plans each shape anew in every thread, and a GPU runs many pictures as quickly as one.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from cnnviz_cli.support.arrays import Floats

Result = TypeVar("Result")
Run = Callable[[Sequence[Floats]], list[Floats]]


@dataclass(eq=False)
class _Call:
    kind: Hashable  # calls of one kind can be joined
    run: Run
    inputs: Sequence[Floats]
    outputs: Future[list[Floats]] = field(default_factory=Future)

    def __len__(self) -> int:
        return len(self.inputs[0])


class DeviceQueue:
    """Runs calls on the device's thread. Any thread may use it, and waits for its own result."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "cnnviz-device")
        self._lock = threading.Lock()
        self._waiting: list[_Call] = []

    def call(self, function: Callable[[], Result]) -> Result:
        """Run a function on the device's thread."""
        if _is_main_thread():
            return function()
        return self._thread.submit(function).result()

    def joined(self, job: Hashable, run: Run, inputs: Sequence[Floats], most: int) -> list[Floats]:
        """`run(inputs)`, in one batch of at most `most` rows with other threads' calls of `job`."""
        if _is_main_thread():
            return run(inputs)
        call = _Call((job, *(column.shape[1:] for column in inputs)), run, inputs)
        with self._lock:
            self._waiting.append(call)
        self._thread.submit(self._serve, call, most)
        return call.outputs.result()

    def _serve(self, first: _Call, most: int) -> None:
        """Runs a call together with the waiting calls of its kind, and shares out the outputs."""
        calls, rows = [], 0
        with self._lock:
            if first not in self._waiting:  # it went with an earlier call
                return
            for call in list(self._waiting):
                if call is first or (call.kind == first.kind and rows + len(call) <= most):
                    calls.append(call)
                    rows += len(call)
                    self._waiting.remove(call)
        try:
            outputs = first.run(_stacked(calls, most))
        except BaseException as error:
            for call in calls:
                call.outputs.set_exception(error)
            return
        start = 0
        for call in calls:
            call.outputs.set_result([output[start : start + len(call)] for output in outputs])
            start += len(call)


def _is_main_thread() -> bool:
    """Whether this is the main thread, which keeps its cuDNN plans and so calls the GPU itself."""
    return threading.current_thread() is threading.main_thread()


def _stacked(calls: list[_Call], most: int) -> Sequence[Floats]:
    """The calls' inputs as one batch, padded to a power of two so that few shapes are planned."""
    if len(calls) == 1:
        return calls[0].inputs
    rows = sum(map(len, calls))
    padding = min(1 << (rows - 1).bit_length(), most) - rows
    columns = zip(*(call.inputs for call in calls), strict=True)
    return [np.concatenate([*parts, parts[0][:1].repeat(padding, 0)]) for parts in columns]
