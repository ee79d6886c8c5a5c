"""Starting Keras: its first import, which reads the environment, and fresh global state."""

import os
import platform
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import numpy as np
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.overrides import environment, hidden

# Keras imports these for its plots, wrappers and data sets, which can take a third of its start.
OPTIONAL_IMPORTS = ("matplotlib", "scipy", "sklearn", "pandas", "cv2", "IPython", "jax")


def import_keras(lean: bool = False) -> Any:
    """Return Keras, running on TensorFlow. The environment is afterwards as it was.

    Call this before importing any module that imports TensorFlow.

    Args:
        lean: Skip Keras's optional imports. Only for a process that runs nobody else's code.
    """
    if "keras" not in sys.modules:
        is_first = "tensorflow" not in sys.modules
        settings = {"KERAS_BACKEND": "tensorflow"}  # the user's keras.json may name another
        if _onednn_is_slow() and "TF_ENABLE_ONEDNN_OPTS" not in os.environ:
            settings["TF_ENABLE_ONEDNN_OPTS"] = "0"
        with environment(settings), hidden(*OPTIONAL_IMPORTS if lean else ()):
            import_module("keras")
        if is_first:
            _take_gpu_memory_as_needed()
    keras = import_module("keras")
    if keras.backend.backend() != "tensorflow":
        raise CnnvizError(
            f"Keras runs on {keras.backend.backend()} here, and cnnviz needs TensorFlow. Set "
            "KERAS_BACKEND=tensorflow, or save the model and use the command line."
        )
    return keras


@contextmanager
def fresh_keras() -> Iterator[None]:
    """Give Keras the global state of a new process: no layer names taken, and float32."""
    keras = import_keras()
    from keras.src.backend.common import global_state

    theirs, layout = global_state.GLOBAL_STATE_TRACKER, keras.config.image_data_format()
    global_state.GLOBAL_STATE_TRACKER = threading.local()
    try:
        with random_state_kept():
            yield
    finally:
        global_state.GLOBAL_STATE_TRACKER = theirs
        keras.config.set_image_data_format(layout)


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Afterwards restore the random states of Python and NumPy, from which Keras takes seeds."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _onednn_is_slow() -> bool:
    """Whether this is an x86 CPU on which oneDNN cannot use AVX-512.

    TensorFlow's build of oneDNN then has only a reference convolution, 500 times slower than
    TensorFlow's own. TensorFlow still turns it on if the CPU has AVX-VNNI, as recent laptops do.
    """
    if platform.machine() not in ("x86_64", "AMD64"):
        return False
    ceiling = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper()
    is_capped = ceiling in ("SSE41", "AVX") or ceiling.startswith("AVX2")
    return is_capped or not __cpu_features__["AVX512BW"]


def _take_gpu_memory_as_needed() -> None:
    """Turn on memory growth, or TensorFlow would reserve all of the GPU's memory."""
    config = import_module("tensorflow").config
    for gpu in config.list_physical_devices("GPU"):
        config.experimental.set_memory_growth(gpu, True)
