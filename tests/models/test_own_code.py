"""Custom layers, subclassed models, lambdas and files of weights, through --code."""

import re
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from PIL import Image
from support import BOTH, FORMS, by_index, copy, run_process

from cnnviz_cli.models.user_code import find_code

CODE = FORMS / "own_code.py"
LIVE = ["--runtime", "tensorflow", "--preprocess", "raw"]
# As written for either Keras, where `tf.keras` was that Keras.
OWN = """
import tensorflow as tf
from tensorflow.keras import layers
import tensorflow.keras.backend as K

print("loading")
GAIN = 3.0

def gentle(x):
    return K.tanh(x)

class Block(tf.keras.layers.Layer):
    def build(self, shape):
        self.conv = tf.keras.layers.Conv2D(2, 3, name="inner")
        self.conv.build(shape)

    @tf.function
    def call(self, x):
        return self.conv(x / 255) * GAIN

def build(extra=False):
    last = [layers.Dense(2, "softmax") for _ in range(1 + extra)]
    parts = [Block(name="block"), layers.Activation(gentle), layers.Flatten(), *last]
    return tf.keras.Sequential([tf.keras.Input((8, 8, 3)), *parts])

class Net(tf.keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.block, self.pool = Block(), layers.GlobalAveragePooling2D()
        self.last = layers.Dense(2, "softmax")

    def call(self, x):
        return self.last(self.pool(self.block(x)))

if __name__ == "__main__":
    raise SystemExit("training")
"""


@pytest.fixture
def small():
    values = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    Image.fromarray(values).save("small.png")
    return np.float32(values)[None]


def written_for(library):
    Path("own.py").write_text(OWN)
    code, names = OWN, {"__name__": "training"}
    if library is tf_keras:
        code = "import tf_keras\n" + re.sub(r"(tf|tensorflow)\.keras", "tf_keras", OWN)
    exec(code, names)
    return names


@pytest.mark.parametrize(("name", "needs"), [("custom_layer", "Doubler"), ("subclassed", "Mine")])
def test_own_classes_need_their_code(cli, name, needs):
    assert cli("predict", BOTH, "-m", FORMS / f"{name}.keras").refused(needs, "--code")


@pytest.mark.parametrize("path", ["m.keras", "m.h5"])
@pytest.mark.parametrize("library", [keras, tf_keras])
def test_unregistered_code_meets_the_keras_that_saved_the_file(cli, records, small, library, path):
    model = written_for(library)["build"]()
    model.save(path)
    (record,) = records(
        "gradcam", "small.png", "-m", path, "--code", "own.py", "--layer", "inner", *LIVE
    )
    assert by_index(record) == pytest.approx(np.array(model(small))[0], abs=1e-5)
    assert record["layer"] == "block/inner"
    assert cli("predict", "small.png", "-m", path).refused("custom", "--code")


@pytest.mark.parametrize(
    ("library", "path"),
    [(keras, "w.weights.h5"), (keras, "m.keras"), (tf_keras, "w.h5"), (tf_keras, "w.index")],
)
def test_a_function_builds_the_model_for_its_weights(cli, records, small, library, path):
    build = written_for(library)["build"]
    options = ["predict", "small.png", "-m", path, "--code", "own.py:build", *LIVE]
    for extra in (False, True):
        model = build(extra)
        (model.save if path == "m.keras" else model.save_weights)(path.removesuffix(".index"))
        if extra:
            assert cli(*options).refused("does not fit", "build()")
        else:
            assert by_index(*records(*options)) == pytest.approx(model(small)[0].numpy(), abs=1e-5)
    assert cli(*options[:4]).refused("--code")


def test_a_subclass_is_built_at_the_size_given(cli, records, small):
    model = written_for(keras)["Net"]()
    own = model(small).numpy()[0]
    model.save_weights("w.weights.h5")
    options = ["gradcam", "small.png", "-m", "w.weights.h5", "--code", "own:Net", *LIVE]
    assert cli(*options).refused("--input-size")
    (record,) = records(*options, "--input-size", 8)
    assert by_index(record) == pytest.approx(own, abs=1e-5)
    assert record["layer"] == "block"


@pytest.mark.parametrize("path", ["m.keras", "m.h5"])
@pytest.mark.parametrize("library", [keras, tf_keras])
def test_a_trusted_lambda_may_name_tf_and_the_code_s_constants(records, small, library, path):
    Path("own.py").write_text("GAIN = 0.01")
    scale = eval("lambda x: tf.nn.relu(x) * GAIN", {"tf": tf, "GAIN": 0.01})
    kinds = library.layers
    parts = [kinds.Lambda(scale), kinds.Flatten(), kinds.Dense(2, "softmax")]
    model = library.Sequential([library.Input((8, 8, 3)), *parts])
    model.save(path)
    found = records("predict", "small.png", "-m", path, "--trust-model", "--code", "own.py", *LIVE)
    assert by_index(*found) == pytest.approx(model(small).numpy()[0], abs=1e-5)


def test_a_change_to_imported_code_renews_the_cache(records):
    Path("src").mkdir()
    Path("src/own.py").write_text(
        "from gain import GAIN\n" + CODE.read_text().replace("2 * x", "GAIN * x")
    )
    options = ["predict", FORMS.parent / "user-models/horizontal.png", "--code", "src/own.py"]
    options += ["-m", FORMS / "custom_layer.keras"]
    for gain, expected in ((2, 0.9982), (1, 0.95929)):
        Path("src/gain.py").write_text(f"GAIN = {gain}")
        assert by_index(*records(*options))[0] == pytest.approx(expected, abs=1e-4)
    assert not Path("src/__pycache__").exists()


READERS = {
    "a number": "float(Path('gain.txt').read_text())",
    "a tensor": "GAIN",
    "a branch": "tf.cond(tf.reduce_max(x) > -1, lambda: GAIN + 0, lambda: 0.0)",
    "at every pass": "tf.strings.to_number(tf.io.read_file('gain.txt'))",
}


def write_reader(name):
    start = "from pathlib import Path\nimport tensorflow as tf\n"
    start += "GAIN = tf.constant(float(Path('gain.txt').read_text()))\n"
    Path("own.py").write_text(start + CODE.read_text().replace("2 * x", f"{READERS[name]} * x"))
    picture = FORMS.parent / "user-models/horizontal.png"
    return ["predict", picture, "--code", "own.py", "-m", FORMS / "custom_layer.keras"]


@pytest.mark.parametrize("name", READERS)
@pytest.mark.slow
def test_a_change_to_a_file_that_the_code_reads_is_seen(records, name):
    options = write_reader(name)
    for gain, expected in ((2, 0.9982), (1, 0.95929)):
        Path("gain.txt").write_text(str(gain))
        assert by_index(*records(*options))[0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_an_unchanged_model_keeps_its_cache_in_another_process(records):
    options = write_reader("a branch")
    Path("gain.txt").write_text("2")
    records(*options)
    again = run_process(*options)
    assert (again.code, "once" in again.err) == (0, False)


def test_a_class_need_not_be_registered_as_it_was(records):
    Path("own.py").write_text(re.sub("@keras.*", "", CODE.read_text()))
    found = records("layers", "-m", FORMS / "custom_layer.keras", "--code", "own.py")
    assert "Doubler" in [layer["type"] for layer in found]


def test_code_that_the_digest_would_miss_is_asked_for(cli):
    copy(CODE, "elsewhere/hidden.py")
    Path("own.py").write_text("import sys; sys.path.append('elsewhere'); from hidden import *")
    options = ["layers", "-m", FORMS / "custom_layer.keras", "--code", "own.py"]
    assert cli(*options).refused("Add --code", "hidden.py")
    assert cli(*options, "--code", "elsewhere/hidden.py").code == 0


def test_a_package_s_digest_covers_its_files_and_not_their_place():
    for root in "ab":
        for name in ("__init__.py", "layers.py", "deep/more.py"):
            copy(CODE, f"{root}/mine/{name}")
    digest = find_code("a/mine/layers.py").digest
    assert find_code("b/mine/layers.py").digest == digest
    Path("a/mine/deep/more.py").write_text("")
    assert find_code("a/mine/layers.py").digest != digest


@pytest.mark.parametrize(
    ("typed", "text", "words"),
    [
        ("gone.py", "", "does not exist"),
        ("notes.ipynb", "", "neither a .py file nor a module"),
        ("own.py", "def (", "line 1"),
        ("own.py", "import absent_library", "absent_library"),
        ("own.py", "import sys; sys.exit(1)", "SystemExit"),
        ("own.py", "", "Doubler"),
        ("own.py:biuld", "def build(): pass", "Did you mean build"),
        ("own.py:build", "def build(): pass", "must return a Keras model"),
        ("own.py:build", "def build(classes): pass", "no arguments"),
    ],
)
def test_faults_of_the_code_are_named(cli, typed, text, words):
    Path("own.py").write_text(text)
    assert cli("layers", "-m", FORMS / "custom_layer.keras", "--code", typed).refused(words)
