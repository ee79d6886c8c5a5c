"""Running a LiteRT file in bfloat16 with OpenVINO, since LiteRT cannot."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from cnnviz_cli.runtime.jobs import Program
from cnnviz_cli.runtime.litert.program import CompiledProgram
from cnnviz_cli.support import machine
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.overrides import hidden

# Importing OpenVINO imports its converter, which sends telemetry. Inference needs neither.
CONVERTER = "openvino.tools.ovc"
REPORTERS = (CONVERTER, "openvino_telemetry")
# Relative to the whole tensor's norm. Rounding flips some ReLUs, which changes a deep gradient
# about half as much as shifting the picture by one pixel does.
VALUE_TOLERANCE, GRADIENT_TOLERANCE = 0.25, 0.9


@cache
def _core() -> Any:
    with hidden(*REPORTERS):
        import openvino
    if "convert_model" not in vars(openvino):
        vars(openvino).setdefault("__getattr__", _converter_on_demand)
    return openvino.Core()


def _converter_on_demand(name: str) -> Any:
    """Keep `openvino.convert_model` working for the rest of the caller's program."""
    if name != "convert_model":
        raise AttributeError(f"module 'openvino' has no attribute '{name}'")
    return import_module(CONVERTER).convert_model


def is_available() -> bool:
    """Whether OpenVINO is installed and the CPU has bfloat16 instructions."""
    with suppress(ImportError):
        return "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return False


def in_bfloat16(exact: Program, sample: Sequence[Floats], threads: int) -> Program | None:
    """Return the program in bfloat16, or None if it fails or strays more than rounding explains.

    Args:
        exact: The program in float32.
        sample: Inputs on which the two are compared.
        threads: How many threads one call may use.
    """
    if not isinstance(exact, CompiledProgram) or isinstance(exact.flatbuffer, bytes):
        return None
    with suppress(RuntimeError):
        program = _Program(exact.flatbuffer, exact.output_names, threads)
        errors = [
            np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) or 1)
            for ours, theirs in zip(program.run(sample), exact.run(sample), strict=True)
        ]
        gradients = len(sample) - 1  # a job with weights gives its gradient first
        limits = [GRADIENT_TOLERANCE] * gradients + [VALUE_TOLERANCE] * (len(errors) - gradients)
        if np.less_equal(errors, limits).all():
            return program
    return None


class _Program:
    batches = False

    def __init__(self, path: Path, outputs: list[str], threads: int) -> None:
        settings = {
            "INFERENCE_PRECISION_HINT": "bf16",
            "INFERENCE_NUM_THREADS": machine.cores(),
            "NUM_STREAMS": max(1, machine.cores() // threads),
            "ENABLE_CPU_PINNING": False,  # the machine may be shared
        }
        self._model = _core().compile_model(path, "CPU", settings)
        self._outputs = outputs  # by name, since looking up by position merges identical outputs
        self._local = threading.local()

    def run(self, inputs: Sequence[Floats]) -> list[Floats]:
        if not hasattr(self._local, "request"):
            self._local.request = self._model.create_infer_request()
        results = self._local.request.infer(list(inputs))
        return [results[name] for name in self._outputs]
