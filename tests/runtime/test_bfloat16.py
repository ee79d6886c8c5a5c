"""When a job is compiled, and when it runs in bfloat16."""

import keras
import numpy as np
import pytest
from support import BOTH, PATCHES, STRIPES, imported_by, inside, pixels, stored

from cnnviz_cli.runtime.keras import backend
from cnnviz_cli.runtime.litert import bfloat16

GRADCAM = ["gradcam", BOTH, "-m", STRIPES, "--class", 1]


@pytest.fixture
def on_bfloat16(monkeypatch):
    """Without the instructions OpenVINO still runs the program, only no quicker."""
    monkeypatch.setattr(bfloat16, "is_available", lambda: True)


@pytest.mark.slow
def test_a_large_model_is_compiled_when_it_comes_back(own_cache, cli, monkeypatch):
    monkeypatch.setattr(backend, "SMALL_MODEL_BYTES", 0)
    runs = [cli(*GRADCAM, "--json") for _ in range(3)]
    assert ["Compiling" in run.err for run in runs] == [False, True, False]
    np.testing.assert_allclose(*(run.records[0]["heatmap"] for run in runs[::2]), atol=1e-3)
    assert "tensorflow" not in imported_by(*GRADCAM)[0]


def test_a_long_job_is_compiled_at_once(own_cache, cli, monkeypatch):
    monkeypatch.setattr(backend, "SMALL_MODEL_BYTES", 0)
    assert "Compiling" in cli(*GRADCAM, "--method", "occlusion").err


def test_fast_is_close_and_recorded(records, on_bfloat16):
    own = keras.models.load_model(STRIPES, compile=False)(np.float32(pixels(BOTH))[None])[0, 1]
    (exact,), (fast,) = records(*GRADCAM), records(*GRADCAM, "--fast", "--skip-existing")
    assert exact["class"]["probability"] == pytest.approx(float(own), abs=1e-5)
    assert fast["class"]["probability"] == pytest.approx(float(own), abs=0.01)
    assert inside(fast["peak"], PATCHES[1])
    assert fast["fast"] is stored(fast["outputs"][0])["settings"]["fast"] is True
    assert "skipped" not in fast
    assert "fast" not in exact


def test_fast_does_nothing_without_the_instructions(records, monkeypatch):
    monkeypatch.setattr(bfloat16, "is_available", lambda: False)
    assert records(*GRADCAM, "--fast") == records(*GRADCAM)


def test_a_program_that_strays_in_bfloat16_is_not_used(records, on_bfloat16, monkeypatch):
    monkeypatch.setattr(bfloat16, "VALUE_TOLERANCE", -1)
    assert records(*GRADCAM, "--fast")[0]["class"] == records(*GRADCAM)[0]["class"]


def test_openvino_s_telemetry_is_never_loaded(records):
    records(*GRADCAM)
    modules, code = imported_by(*GRADCAM, "--fast")
    assert (code, [name for name in modules if "telemetry" in name]) == (0, [])


def test_fast_says_what_to_install(cli, monkeypatch):
    monkeypatch.setattr(backend, "find_spec", lambda name: name != "openvino")
    monkeypatch.setattr(bfloat16, "is_available", lambda: False)
    result = cli(*GRADCAM, "--fast")
    assert (result.code, ".[fast]" in result.err) == (0, True)
