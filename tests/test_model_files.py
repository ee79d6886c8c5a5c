"""Files that are not usable models, or not safe ones."""

import json
import zipfile
from pathlib import Path

import h5py
import keras
import pytest
import tensorflow as tf
import tf_keras
from support import BOTH, MODELS, STRIPES

FORMS = pytest.mark.parametrize(
    ("library", "path"),
    [(keras, "m.keras"), (keras, "m.h5"), (tf_keras, "m.keras"), (tf_keras, "m.h5")],
    ids=["keras3", "keras3-h5", "keras2", "keras2-h5"],
)


def small(library, first):
    kinds = library.layers
    return library.Sequential(
        [
            library.Input((8, 8, 3)),
            first,
            kinds.Conv2D(2, 3),
            kinds.Flatten(),
            kinds.Dense(2, "softmax"),
        ]
    )


@FORMS
def test_a_lambda_runs_only_when_trusted(cli, library, path):
    scale = library.layers.Lambda(lambda x: (open("ran", "w").close(), x / 255)[1])
    small(library, scale).save(path)
    Path("ran").unlink()
    assert cli("predict", BOTH, "-m", path).refused("lambda", "--trust-model")
    assert not Path("ran").exists()
    assert cli("predict", BOTH, "-m", path, "--trust-model").code == 0
    assert cli("predict", BOTH, "-m", path).refused("--trust-model"), (
        "the cache must not vouch for it"
    )


def test_keras2_bare_operations_are_only_arithmetic(cli):
    Path("m.h5").write_bytes((MODELS / "keras2_transfer.h5").read_bytes())
    with h5py.File("m.h5", "r+") as file:
        file.attrs["model_config"] = file.attrs["model_config"].replace(
            '"math.truediv"', '"io.write_file"'
        )
    assert cli("predict", BOTH, "-m", "m.h5").refused("tf.io.write_file", "--trust-model")


@FORMS
def test_a_custom_layer_is_named(cli, library, path):
    class Sharpen(library.layers.Layer):
        def call(self, x):
            return x * 2

    small(library, Sharpen()).save(path)
    assert cli("predict", BOTH, "-m", path).refused("custom", "Sharpen")


def zipped(path, *names):
    with zipfile.ZipFile(path, "w") as archive:
        for name in names:
            archive.writestr(name, json.dumps({}))


def two_inputs(path):
    inputs = [keras.Input((8, 8, 3)), keras.Input((8, 8, 3))]
    keras.Model(inputs, keras.layers.Add()(inputs)).save(path)


NOT_MODELS = {
    "w.weights.h5": (
        lambda p: keras.models.load_model(STRIPES, compile=False).save_weights(p),
        "only weights",
    ),
    "saved": (lambda p: tf.saved_model.save(tf.Module(), p), "SavedModel"),
    "m.pt": (lambda p: zipped(p, "archive/data.pkl"), "PyTorch"),
    "m.onnx": (lambda p: Path(p).write_bytes(b"\x08\x07\x12"), "ONNX"),
    "cut.keras": (lambda p: Path(p).write_bytes(STRIPES.read_bytes()[:40000]), "truncated"),
    "cut.h5": (
        lambda p: Path(p).write_bytes((MODELS / "keras2_transfer.h5").read_bytes()[:40000]),
        "truncated",
    ),
    "lfs.keras": (
        lambda p: Path(p).write_text("version https://git-lfs.github.com/spec/v1"),
        "git lfs pull",
    ),
    "converted_keras.zip": (
        lambda p: zipped(p, "keras_model.h5", "labels.txt"),
        "unzip it and pass keras_model.h5",
    ),
    "table.keras": (
        lambda p: keras.Sequential([keras.Input((5,)), keras.layers.Dense(2)]).save(p),
        "takes no image",
    ),
    "series.keras": (
        lambda p: keras.Sequential([keras.Input((9, 3)), keras.layers.Conv1D(2, 3)]).save(p),
        "takes no image",
    ),
    "pair.keras": (two_inputs, "2 inputs"),
    "missing.keras": (lambda p: None, "does not exist"),
}


@pytest.mark.parametrize("path", NOT_MODELS)
def test_other_files_are_told_apart(cli, path):
    make, words = NOT_MODELS[path]
    make(path)
    assert cli("predict", BOTH, "-m", path).refused(path, words)
