"""The backend for ONNX files. A repeat call imports ONNX Runtime alone."""

from collections.abc import Callable
from pathlib import Path

from cnnviz_cli.models.source import Source
from cnnviz_cli.runtime.cache import CacheEntry
from cnnviz_cli.runtime.exported.backend import ExportedBackend
from cnnviz_cli.runtime.exported.network import ExportedNetwork, beside
from cnnviz_cli.runtime.onnx.program import GPU_PROVIDER, OnnxProgram, import_onnxruntime
from cnnviz_cli.support import machine
from cnnviz_cli.support.choices import Runtime
from cnnviz_cli.support.errors import CnnvizError, brief
from cnnviz_cli.support.extras import require_extra
from cnnviz_cli.support.files import digest_of, file_digest

TRIAL_MODEL = '<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (float[1] y) {y = Relu(x)}'


class OnnxBackend(ExportedBackend):
    libraries = ("onnx", "onnxruntime")

    def __init__(self, source: Source, runtime: Runtime, notify: Callable[[str], None]) -> None:
        require_extra("onnx", *self.libraries)
        super().__init__(source, runtime, notify)
        self._gpu: int | None = None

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
        # A session's thread count is fixed, and from Python it may be reused for other jobs.
        threads = self._threads if machine.is_own_process else self._cores
        return OnnxProgram(file, threads, self._gpu)

    def _sees_gpu(self) -> bool:
        return GPU_PROVIDER in import_onnxruntime().get_available_providers()

    def _move_to(self, device: str) -> str:
        """Move to a GPU, after trying a tiny model: ONNX Runtime falls back to the CPU silently."""
        kind, _, number = device.partition(":")
        if kind != "cuda" or not self._sees_gpu():
            raise CnnvizError(
                f"--device {device}: an ONNX file runs on the CPU or, with the onnxruntime-gpu "
                "package in place of onnxruntime, on cuda."
            )
        import onnx.parser

        _ = self.description  # measured on the CPU, so that it is the same everywhere
        trial, gpu = onnx.parser.parse_model(TRIAL_MODEL).SerializeToString(), int(number or 0)
        try:
            if not OnnxProgram(trial, 1, gpu).is_on_gpu:
                raise RuntimeError("its CUDA libraries did not load")
        except Exception as error:  # it raises its own kinds
            raise CnnvizError(f"ONNX Runtime cannot use {device}: {brief(error)}.") from error
        self._gpu = gpu
        self._programs.clear()
        return f"cuda:{gpu}"
