"""Running an ONNX file with ONNX Runtime."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cnnviz_cli.support.arrays import Floats

FATAL = 4  # the log level; errors still arrive as exceptions
GPU_PROVIDER, CPU_PROVIDER = "CUDAExecutionProvider", "CPUExecutionProvider"
INPUT = "input_"


def import_onnxruntime() -> Any:
    """Imports it without its telemetry or its log."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read as it loads
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # Windows ignores the variable
    onnxruntime.set_default_logger_severity(FATAL)
    return onnxruntime


class OnnxProgram:
    """One ONNX file, ready to run.

    Args:
        file: The file or its content.
        threads: How many a call may use.
        gpu: The number of the GPU to run on, or None for the CPU.
        packs: Whether to lay the kernels out for this CPU, which takes several passes to repay.
    """

    batches = False

    def __init__(
        self, file: bytes | Path, threads: int, gpu: int | None = None, packs: bool = True
    ) -> None:
        onnxruntime = import_onnxruntime()
        providers: list[Any] = [CPU_PROVIDER]
        if gpu is not None:
            providers.insert(0, (GPU_PROVIDER, {"device_id": gpu, "use_tf32": 0}))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, FATAL
        if not packs:
            options.graph_optimization_level = (
                onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
            )
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(
            file, options, providers, enable_fallback=False
        )
        self.is_on_gpu = GPU_PROVIDER in self._session.get_providers()
        self._inputs = [given.name for given in self._session.get_inputs()]

    def run(self, inputs: Sequence[Floats]) -> list[Floats]:
        return list(self._session.run(None, dict(zip(self._inputs, inputs, strict=True))))


def simplified(file: bytes) -> bytes:
    """Returns the file with its constants folded, in operations that suit any machine."""
    from tempfile import TemporaryDirectory

    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with TemporaryDirectory() as folder:
        options.optimized_model_filepath = os.fspath(path := Path(folder, "model.onnx"))
        onnxruntime.InferenceSession(file, options, [CPU_PROVIDER])
        return path.read_bytes()


class OnnxJob(OnnxProgram):
    """A job that cnnviz has exported. Its inputs are numbered, and unread ones are left out."""

    def run(self, inputs: Sequence[Floats]) -> list[Floats]:
        return super().run([inputs[int(name.removeprefix(INPUT))] for name in self._inputs])
