"""Runs an ONNX file. A repeat call imports ONNX Runtime alone."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from cnnviz_cli.models.source import Source
from cnnviz_cli.runtime.cache import CacheEntry
from cnnviz_cli.runtime.exported.backend import ExportedBackend
from cnnviz_cli.runtime.exported.network import ExportedNetwork
from cnnviz_cli.runtime.onnx.external import beside
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.choices import Runtime
from cnnviz_cli.support.digests import digest_of, file_digest
from cnnviz_cli.support.extras import require_extra

FATAL = 4  # its errors come as exceptions too


class OnnxProgram:
    batches = False

    def __init__(self, file: bytes | Path, threads: int) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read as it loads
        import onnxruntime

        onnxruntime.disable_telemetry_events()  # Windows ignores the variable
        onnxruntime.set_default_logger_severity(FATAL)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, FATAL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(
            file, options, ["CPUExecutionProvider"], enable_fallback=False
        )
        self._inputs = [given.name for given in self._session.get_inputs()]

    def run(self, inputs: Sequence[Floats]) -> list[Floats]:
        return list(self._session.run(None, dict(zip(self._inputs, inputs, strict=True))))


class OnnxBackend(ExportedBackend):
    libraries = ("onnx", "onnxruntime")

    def __init__(self, source: Source, runtime: Runtime, notify: Callable[[str], None]) -> None:
        require_extra("onnx", *self.libraries)
        super().__init__(source, runtime, notify)

        def listing() -> CacheEntry:
            from cnnviz_cli.runtime.onnx.reading import external_names

            return CacheEntry({"names": external_names(source)})

        names = (self._cached("the names of its weights' files", listing) or listing()).data[
            "names"
        ]
        self._external = [beside(source, name) for name in names]
        self.digest = self._with_external(
            self.digest, self._cache.file_digest if self._cache else file_digest
        )

    def _with_external(self, digest: str, hash_file: Callable[[Path], str]) -> str:
        return digest_of(digest, list(map(hash_file, self._external)))

    def _digest_now(self) -> str:
        return self._with_external(super()._digest_now(), file_digest)

    def _read(self) -> ExportedNetwork:
        from cnnviz_cli.runtime.onnx.network import OnnxNetwork

        return OnnxNetwork(self.source)

    def _load(self, file: bytes | Path) -> OnnxProgram:
        return OnnxProgram(file, self._threads)
