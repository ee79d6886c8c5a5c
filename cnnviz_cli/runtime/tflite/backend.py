"""Runs a .tflite file."""

from importlib.util import find_spec
from pathlib import Path

from cnnviz_cli.runtime.exported.backend import ExportedBackend
from cnnviz_cli.runtime.exported.network import ExportedNetwork
from cnnviz_cli.runtime.jobs import Program
from cnnviz_cli.support.errors import CnnvizError


class TfliteBackend(ExportedBackend):
    libraries = ("ai_edge_litert",)

    def _read(self) -> ExportedNetwork:
        if find_spec("ai_edge_litert") is None:
            raise CnnvizError(f"{self.source.name} needs LiteRT, which this platform lacks.")
        from cnnviz_cli.runtime.tflite.network import TfliteNetwork

        return TfliteNetwork(self.source)

    def _load(self, file: bytes | Path) -> Program:
        from cnnviz_cli.runtime.litert.program import CompiledProgram

        return CompiledProgram(file, lambda: self._threads)
