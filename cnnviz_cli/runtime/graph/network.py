"""A loaded network: its description, and its jobs as TensorFlow programs."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import tensorflow as tf

from cnnviz_cli.models.source import Source
from cnnviz_cli.runtime.graph.ascent import ascent_stages
from cnnviz_cli.runtime.graph.describe import describe
from cnnviz_cli.runtime.graph.frozen import open_session
from cnnviz_cli.runtime.graph.heads import logits_again
from cnnviz_cli.runtime.graph.loading import load
from cnnviz_cli.runtime.graph.stages import Stage, StageBuilder
from cnnviz_cli.runtime.graph.trace import trace, trace_again
from cnnviz_cli.runtime.jobs import Ascent, Job
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.errors import CnnvizError


def has_gpu() -> bool:
    return bool(tf.config.list_physical_devices("GPU"))


class Network:
    def __init__(self, source: Source) -> None:
        # Recent GPUs otherwise round float32 products to ten bits.
        tf.config.experimental.enable_tensor_float_32_execution(False)
        for gpu in tf.config.list_physical_devices("GPU"):
            with suppress(RuntimeError):  # too late if the caller has used the GPU already
                tf.config.experimental.set_memory_growth(gpu, True)
        model, loss = load(source)
        self._trace = trace(model, source)
        self._trace_again = lru_cache(maxsize=1)(partial(trace_again, model, source))
        try:
            self.description, self._logits = describe(self._trace, loss)
        except tf.errors.OpError as error:
            raise _cannot_run(error) from error

    def stages(self, job: Job, portable: bool) -> list[Stage]:
        found, logits = self._trace, self._logits
        if not isinstance(job, Ascent):
            return StageBuilder(found, logits, portable).build(job)
        if job.size != found.size:
            found = self._trace_again(job.size, job.layer)
            logits = {
                name: logits_again(logits[name], self._trace.outputs[name], found.graph, output)
                for name, output in found.outputs.items()
                if name in logits
            }
        return ascent_stages(StageBuilder(found, logits, portable), job)

    def program(self, job: Job) -> "GraphProgram":
        return GraphProgram(self.stages(job, portable=False))


class GraphProgram:
    def __init__(self, stages: list[Stage], runs_once: bool = False) -> None:
        self._stages = stages
        self._sessions = [open_session(stage.graph, runs_once) for stage in stages]
        self.input_shapes = [tuple(tensor.shape[1:]) for tensor in stages[0].inputs]
        self.batches: bool = stages[0].inputs[0].shape[0] is None

    def run(self, stage: int, inputs: Sequence[Floats], wanted: int | None = None) -> list[Floats]:
        feeds = dict(zip(self._stages[stage].inputs, inputs, strict=True))
        try:
            return list(self._sessions[stage].run(self._stages[stage].outputs[:wanted], feeds))
        except tf.errors.OpError as error:
            raise _cannot_run(error) from error


def _cannot_run(error: Any) -> CnnvizError:
    step = f" at {error.node_def.name} ({error.node_def.op})" if error.node_def else ""
    return CnnvizError(
        f"TensorFlow could not run the model{step}: {type(error).__name__}. --debug shows more."
    )
