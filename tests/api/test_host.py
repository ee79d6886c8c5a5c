"""From Python, the caller's process is afterwards as it was."""

import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from importlib.util import find_spec

import pytest
from support import BOTH, FORMS, STRIPES
from threadpoolctl import threadpool_info, threadpool_limits

import cnnviz_cli as cnnviz
from cnnviz_cli.support import machine
from cnnviz_cli.support.overrides import SharedOverride


def run_script(script, **settings):
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_no_setting_of_the_host_changes():
    script = f"""
import os, warnings, numpy, pydicom
from PIL import Image, TiffImagePlugin
Image.MAX_IMAGE_PIXELS = 1_000_000
def settings():
    filters = [entry for entry in warnings.filters if "pydicom" in str(entry)]
    variables = os.environ["KERAS_BACKEND"], os.environ.get("TF_ENABLE_ONEDNN_OPTS")
    return variables, Image.MAX_IMAGE_PIXELS, len(TiffImagePlugin.OPEN_INFO), filters
before = settings()
Image.new("RGB", (2000, 1500)).save("large.tif")
scan = pydicom.Dataset()
scan.set_pixel_data(numpy.eye(9, dtype="u1"), "MONOCHROME2", 8)
scan.save_as("scan.dcm", implicit_vr=False, little_endian=True)

import cnnviz_cli
cnnviz_cli.load({str(FORMS / "stripes.onnx")!r}, preprocess="unit").predict("large.tif")
cnnviz_cli.load({str(STRIPES)!r}, runtime="tensorflow").gradcam({str(BOTH)!r})
assert settings() == before
from cnnviz_cli.images.dicom import stored_size
from pathlib import Path
stored_size(Path("scan.dcm"))
assert settings() == before

import tensorflow as tf
from tensorflow.python.ops import gen_nn_ops
assert tf.config.experimental.tensor_float_32_execution_enabled()
assert not tf.config.functions_run_eagerly()
assert gen_nn_ops.conv2d.__name__ == "conv2d"
"""
    run_script(script, KERAS_BACKEND="jax")


def test_numpys_threads_rest_during_a_call_and_come_back(monkeypatch):
    def threads():
        return [x["num_threads"] for x in threadpool_info() if "numpy" in x["filepath"]]

    monkeypatch.setattr(machine, "is_own_process", False)
    during = []
    lens = cnnviz.load(STRIPES, progress=lambda label, share: during.extend(threads()))
    with threadpool_limits(2, "blas"):
        before = threads()
        lens.predict(BOTH)
        assert (set(during), threads()) == ({1} if before else set(), before)


@pytest.mark.hardware
@pytest.mark.skipif(not find_spec("openvino"), reason="OpenVINO is only for x86-64")
def test_openvino_keeps_its_converter():
    """A stand-in takes the converter's place, since importing the real one sends telemetry."""
    script = """
import sys, types
from cnnviz_cli.runtime.litert import bfloat16
bfloat16.is_available()
assert not [name for name in sys.modules if "telemetry" in name]
sys.modules["openvino.tools.ovc"] = types.SimpleNamespace(convert_model="the converter")
from openvino import convert_model
assert convert_model == "the converter"
"""
    run_script(script)


def test_an_override_lasts_until_its_last_thread_leaves():
    events = []

    @contextmanager
    def change():
        events.append("applied")
        yield
        events.append("undone")

    override = SharedOverride(change)
    with override:
        other = threading.Thread(target=override.__enter__)
        other.start()
        other.join()
    assert events == ["applied"]
    override.__exit__()
    assert events == ["applied", "undone"]
