"""The compiled path: its gradients, its cache, and falling back to TensorFlow."""

import os
import shutil
import subprocess
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import BOTH, COMMAND, MODELS, STRIPES, conversion_failures, imported_by, run_process

from cnnviz_cli.models.layers import cam_layers
from cnnviz_cli.models.targets import Target
from cnnviz_cli.runtime import backend
from cnnviz_cli.runtime import cache as cache_module
from cnnviz_cli.runtime.cache import Cache, CacheEntry
from cnnviz_cli.runtime.keras import backend as keras_backend
from cnnviz_cli.runtime.opening import open_probe

BODIES = {
    "strided": lambda: [
        layers.Conv2D(6, 5, 2, "same", activation="relu"),
        layers.Conv2D(5, 3, 2),
        layers.Conv2D(4, 1, 2),
    ],
    "strides past the kernel": lambda: [layers.Conv2D(6, 1), layers.Conv2D(5, (2, 4), 3, "same")],
    "even kernels": lambda: [
        layers.Conv2D(4, (2, 4), padding="same", activation="relu6"),
        layers.Conv2D(4, 2, 3, activation="elu"),
    ],
    "pooling": lambda: [
        layers.Conv2D(4, 3, activation="relu"),
        layers.MaxPooling2D(3, 2, "same"),
        layers.AveragePooling2D(3, 2, "same"),
        layers.MaxPooling2D(2),
    ],
    "depthwise": lambda: [
        layers.DepthwiseConv2D(3, 2, "same", 2, activation="silu"),
        layers.SeparableConv2D(4, 3, activation="tanh"),
    ],
    "grouped": lambda: [
        layers.Conv2D(6, 3, activation="leaky_relu"),
        layers.Conv2D(4, 3, 2, "same", groups=2, activation="relu", bias_initializer="ones"),
    ],
    "smooth activations": lambda: [
        layers.Conv2D(4, 3, activation=name) for name in ("gelu", "selu", "softplus", "mish")
    ],
    "normalised": lambda: [
        layers.Conv2D(4, 3),
        layers.BatchNormalization(gamma_initializer="uniform"),
        layers.ReLU(),
        layers.LayerNormalization(),
    ],
}


def saved(body):
    keras.utils.set_random_seed(0)
    head = [layers.Flatten(), layers.Dense(6, "relu", bias_initializer="ones"), layers.Dense(3)]
    model = keras.Sequential([keras.Input((21, 26, 3)), layers.Rescaling(1 / 255), *body, *head])
    model.save("model.keras")
    return model


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.slow
def test_compiled_gradients_match_a_tape(own_cache, body):
    model = saved(BODIES[body]())
    image = np.random.default_rng(1).uniform(0, 255, (1, 21, 26, 3)).astype(np.float32)
    watched = tf.constant(image)
    with tf.GradientTape() as tape:
        tape.watch(watched)
        score = model(watched)[0, 1]
    expected = tape.gradient(score, watched).numpy()
    for runtime in ("auto", "tensorflow"):
        got = (
            open_probe("model.keras", runtime=runtime).pixel_gradient(image, [Target(1)]).at_pixels
        )
        np.testing.assert_allclose(got, expected, atol=1e-3 * np.abs(expected).max())
    assert conversion_failures() == []


def test_tied_maxima_share_no_gradient(own_cache):
    saved([layers.Conv2D(2, 1, activation="relu", name="flat"), layers.MaxPooling2D(3, 2)])
    flat = np.full((21, 26, 3), 200, np.float32)
    ours, theirs = (
        probe.layer_gradients(probe.forward(flat, cam_layers(probe.model, "flat")), Target(0))
        for probe in (open_probe("model.keras", runtime=r) for r in ("auto", "tensorflow"))
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-6)
    assert conversion_failures() == []


def test_what_does_not_convert_runs_on_tensorflow_and_is_not_retried(own_cache, cli):
    saved(
        [
            layers.Conv2D(4, 3, name="early"),
            layers.UpSampling2D(interpolation="bicubic"),
            layers.Conv2D(2, 3),
        ]
    )
    arguments = ["gradcam", BOTH, "-m", "model.keras", "--layer", "early", "--json"]
    first, second, plain = (
        cli(*arguments),
        cli(*arguments),
        cli(*arguments, "--runtime", "tensorflow"),
    )
    assert "runs on TensorFlow" in first.err
    assert "Compiling" not in second.err
    assert first.records == second.records == plain.records


def test_a_conversion_that_disagrees_is_not_kept(own_cache, records, monkeypatch):
    from cnnviz_cli.runtime.keras import programs

    monkeypatch.setattr(programs, "HUGE", 0.5)
    arguments = ["gradcam", BOTH, "-m", STRIPES, "--layer", "conv2d"]
    (ours,), (live,) = records(*arguments), records(*arguments, "--runtime", "tensorflow")
    np.testing.assert_allclose(ours["heatmap"], live["heatmap"], atol=1e-3)
    assert "disagrees" in conversion_failures()[0]


@pytest.mark.parametrize(
    "failure",
    [MemoryError(), OSError(28, "No space left on device"), RuntimeError("std::bad_alloc")],
)
@pytest.mark.slow
def test_a_passing_failure_is_not_remembered(own_cache, cli, monkeypatch, failure):
    def fail(*_):
        raise Exception("as the converter wraps it") from failure

    arguments = ["predict", BOTH, "-m", STRIPES, "--json"]
    with monkeypatch.context() as patch:
        patch.setattr("cnnviz_cli.runtime.keras.conversion.convert_graphdef", fail)
        first = cli(*arguments)
    assert (first.code, "this run uses TensorFlow" in first.err) == (0, True)
    assert "Compiling" in cli(*arguments).err
    assert conversion_failures() == []


def test_ctrl_c_while_compiling_is_not_remembered(own_cache, cli, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("cnnviz_cli.runtime.keras.conversion.convert_graphdef", interrupt)
    assert cli("predict", BOTH, "-m", STRIPES).code == 130
    assert conversion_failures() == []


def test_without_litert_everything_runs_on_tensorflow(own_cache, records, monkeypatch):
    find_spec = keras_backend.find_spec
    monkeypatch.setattr(
        keras_backend,
        "find_spec",
        lambda name: None if name == "ai_edge_litert" else find_spec(name),
    )
    assert not records("gradcam", BOTH, "-m", STRIPES)[0]["empty"]
    assert list(own_cache.rglob("*.tflite")) == []


@pytest.mark.slow
def test_only_long_jobs_go_to_a_gpu(own_cache, cli, monkeypatch):
    monkeypatch.setattr("cnnviz_cli.support.machine.may_have_gpu", lambda: True)
    monkeypatch.setattr("cnnviz_cli.runtime.keras.network.has_gpu", lambda: True)
    long = cli("filters", "-m", STRIPES, "--size", 16, "--steps", 70)
    assert "GPU" in long.err
    assert "Compiling" not in long.err
    assert (
        "GPU"
        not in cli("filters", "-m", STRIPES, "--size", 16, "--steps", 70, "--device", "cpu").err
    )
    assert "GPU" not in cli("predict", BOTH, "-m", STRIPES).err


def test_runtime_tensorflow_caches_nothing(own_cache, records):
    records("gradcam", BOTH, "-m", STRIPES, "--runtime", "tensorflow")
    assert not own_cache.exists()


@pytest.mark.slow
def test_repeat_calls_import_no_tensorflow(records):
    model = ["-m", MODELS / "transfer.keras"]
    records("gradcam", BOTH, *model)
    records("activations", BOTH, *model)
    other = MODELS / "vertical.png"
    for arguments, code in [
        (
            [
                "gradcam",
                other,
                "--class",
                2,
                "--method",
                "layercam",
                "--method",
                "scorecam",
                "--score",
                "--colormap",
                "gray",
            ],
            0,
        ),
        (["predict", other], 0),
        (["activations", other, "--top", 3], 0),
        (["check", other], 0),
        (["layers"], 0),
        (["gradcam", other, "--class", "nope"], 2),
        (["gradcam", other, "--layer", "nope"], 2),
    ]:
        modules, got = imported_by(*arguments, *model)
        assert (got, modules & {"tensorflow", "keras", "tf_keras"}) == (code, set()), arguments


def test_content_decides_and_time_does_not(own_cache, cli, monkeypatch):
    monkeypatch.setattr(cache_module, "SETTLING_SECONDS", -1)  # remember digests at once

    def train(bias):
        model = keras.models.load_model(STRIPES, compile=False)
        model.layers[-1].bias.assign(np.float32(bias))
        model.save("model.keras")
        os.utime("model.keras", (0, 0))
        return cli("predict", BOTH, "-m", "model.keras", "--json").records[0]["predictions"][0][
            "index"
        ]

    assert [train([900, 0, 0]), train([0, 0, 900])] == [0, 2]
    Path("model.keras").touch()
    assert "once" not in cli("predict", BOTH, "-m", "model.keras").err


def test_new_library_versions_start_afresh(own_cache, cli, monkeypatch):
    cli("predict", BOTH, "-m", STRIPES)
    monkeypatch.setattr(backend, "_versions", lambda _: "newer")
    assert "Compiling" in cli("predict", BOTH, "-m", STRIPES).err


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("program.tflite", lambda data: data[:-900] + b"x" * 100 + data[-800:]),
        ("entry.json", lambda data: data.replace(b"softmax", b"binary")),
        ("entry.json", lambda data: b"[]"),
    ],
)
@pytest.mark.slow
def test_a_damaged_entry_is_rebuilt(own_cache, cli, pattern, damage):
    arguments = ["gradcam", BOTH, "-m", STRIPES, "--json"]
    before = cli(*arguments)
    for path in own_cache.rglob(pattern):
        path.write_bytes(damage(path.read_bytes()))
    after = cli(*arguments)
    assert after.records == before.records
    assert "once" in after.err
    assert "once" not in cli(*arguments).err


def test_a_cache_that_cannot_be_written_only_costs_speed(own_cache, records):
    own_cache.write_text("a file in the way, which stops root too")
    assert records("gradcam", BOTH, "-m", STRIPES, "--class", 0)[0]["peak"]["x"] < 48


@pytest.mark.slow
def test_three_cold_processes_compile_once_and_print_no_library_log(own_cache):
    command = [*COMMAND, "gradcam", str(BOTH), "-m", str(STRIPES), "--json"]
    running = [
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        for _ in range(3)
    ]
    outs, errs = zip(*(process.communicate() for process in running), strict=True)
    assert [process.returncode for process in running] == [0] * 3
    assert len(set(outs)) == len(list(Path("cnnviz-out").iterdir())) == 1
    assert "".join(errs).count("Compiling") == 2  # the scores, and the gradient
    ours = ("Reading", "Compiling", "Explaining", str(STRIPES))
    assert all(line.startswith(ours) for line in "".join(errs).splitlines())


def test_the_least_recently_used_entry_goes_first(own_cache, monkeypatch):
    monkeypatch.setenv("CNNVIZ_CACHE_LIMIT_MB", "1")
    cache, keys = Cache(), {name: name * 64 for name in "abc"}
    for age, name in enumerate("ab"):
        cache.store(keys[name], CacheEntry({}, bytes(400_000)), name, "")
        for path in [own_cache / "entries" / keys[name], *own_cache.glob(f"entries/{name}*/*")]:
            os.utime(path, (age, age))
    assert cache.load(keys["a"])
    cache.store(keys["c"], CacheEntry({}, bytes(400_000)), "c", "")
    assert {entry.model for entry in cache.listings()} == {"a", "c"}


def test_clearing_removes_only_the_cache(own_cache, records):
    records("predict", BOTH, "-m", STRIPES)
    keep = Path(shutil.copy(BOTH, own_cache / "entries"))
    assert len(records("cache", "list")) == 2
    assert run_process("cache", "clear").code == 0
    assert records("cache", "list") == []
    assert keep.exists()


@pytest.mark.slow
def test_a_first_call_imports_all_of_keras_only_for_others_code():
    live = ["predict", BOTH, "-m", STRIPES, "--runtime", "tensorflow"]
    for options, is_whole in (([], False), (["--trust-model"], True)):
        modules, code = imported_by(*live, *options)
        assert (code, "keras" in modules, "sklearn" in modules) == (0, True, is_whole)
