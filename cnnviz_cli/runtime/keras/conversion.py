"""Converting a job to LiteRT, and proving the result against the live model."""

import re
import traceback
from collections.abc import Iterator

import numpy as np

# TFLiteConverter calls this too, between steps that take three times as long as it does.
from tensorflow.lite.python.convert import convert_graphdef

from cnnviz_cli.runtime.jobs import Forward, Job, LayerGradient, Preprocessing
from cnnviz_cli.runtime.keras.reference import Reference
from cnnviz_cli.runtime.litert.freezing import frozen
from cnnviz_cli.runtime.litert.gradients import PORTABLE
from cnnviz_cli.runtime.litert.program import CompiledProgram
from cnnviz_cli.support import machine
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.errors import brief

# Relative to the whole tensor. Rounding flips a few ReLUs that sit at zero, which a gradient
# feels more than a value does; a wrong gradient rule is off by tenths.
VALUE_TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 2e-2
PASSING_FAILURE = re.compile(
    "MemoryError|OSError|KeyboardInterrupt|ResourceExhausted|bad_alloc|No space left"
    "|[Oo]ut of memory|annot allocate|[Ff]ailed to allocate"
)


class NotConvertibleError(Exception):
    """A fault of the job itself, which another try would meet again."""


def convert(reference: Reference, job: Job, preprocess: Preprocessing) -> bytes:
    live = reference.program(job)
    trials = [(inputs, live.run(inputs)) for inputs in _samples(reference, job, preprocess)]
    try:
        function = reference.trace(job, 1, PORTABLE)
        del live
        machine.release_memory()
        flatbuffer = bytes(convert_graphdef(*frozen(function, not isinstance(job, Forward))))
        compiled = CompiledProgram(flatbuffer, machine.cores)
        results = [compiled.run(inputs) for inputs, _ in trials]
    except (OSError, MemoryError):
        raise
    except Exception as error:  # the converter wraps every kind in its own
        if any(PASSING_FAILURE.search(line) for line in _causes(error)):
            raise
        raise NotConvertibleError(brief(error)) from error
    gradients = len(job.layers) if isinstance(job, LayerGradient) else not isinstance(job, Forward)
    for got, (_, expected) in zip(results, trials, strict=True):
        for position, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
            exact = theirs.astype(np.float64)
            tolerance = GRADIENT_TOLERANCE if position < gradients else VALUE_TOLERANCE
            allowed = tolerance * np.linalg.norm(exact)
            if ours.shape != exact.shape or not np.linalg.norm(ours - exact) <= allowed:
                raise NotConvertibleError("the converted program disagrees with the live model")
    return flatbuffer


def _samples(reference: Reference, job: Job, preprocess: Preprocessing) -> Iterator[list[Floats]]:
    """Plain noise, and noise at full contrast, which opens ReLUs that the first leaves shut."""
    rng = np.random.default_rng(0)
    shape, *others = reference.input_shapes(job)
    noise = rng.random((1, *shape))
    forward = isinstance(job, LayerGradient) and reference.program(Forward(None, job.layers))
    for pixels in (255 * noise, 250 * noise.round() + 5 * rng.random(noise.shape)):
        images = preprocess(pixels)
        weights = [rng.standard_normal((1, *one), np.float32) for one in others[:1]]
        yield [images, *weights, *(forward.run([images]) if forward else [])]


def _causes(error: BaseException | None) -> Iterator[str]:
    while error:
        yield from traceback.format_exception_only(error)
        error = error.__cause__ or error.__context__
