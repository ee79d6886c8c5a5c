"""Files that are not usable models, or not safe ones."""

import json
import shutil
import zipfile
from importlib import import_module
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from PIL import Image
from support import BOTH, MODELS, STRIPES, by_index, pixels

from cnnviz_cli.models.inspection import inspect_model
from cnnviz_cli.support.errors import CnnvizError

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


@pytest.mark.parametrize(
    "function", ["io.write_file", "nn.fixed_unigram_candidate_sampler", "image.decode_png"]
)
def test_keras2_bare_operations_are_only_arithmetic(cli, function):
    Path("m.h5").write_bytes((MODELS / "keras2_transfer.h5").read_bytes())
    with h5py.File("m.h5", "r+") as file:
        config = file.attrs["model_config"]
        file.attrs["model_config"] = config.replace('"math.truediv"', f'"{function}"')
    assert cli("predict", BOTH, "-m", "m.h5").refused(f"tf.{function}", "--trust-model")


@FORMS
def test_a_custom_layer_is_named(cli, library, path):
    class Sharpen(library.layers.Layer):
        def call(self, x):
            return x * 2

    small(library, Sharpen()).save(path)
    assert cli("predict", BOTH, "-m", path).refused("custom", "Sharpen")


def altered_file(path, layer=None, spoil_weights=None, library=tf_keras):
    """A small model, with its first layer's entry or its weights file changed."""
    small(library, library.layers.Activation("relu")).save(path)
    if path.endswith(".keras"):
        with zipfile.ZipFile(path) as archive:
            archive.extractall("m")
    with h5py.File(path if path.endswith(".h5") else "m/model.weights.h5", "r+") as file:
        stored = file.attrs.get("model_config")
        config = json.loads(stored or Path("m/config.json").read_text())
        config["config"]["layers"][1].update(layer or {})
        if stored:
            file.attrs["model_config"] = json.dumps(config)
        if spoil_weights:
            names = []
            file.visititems(lambda name, item: names.append(name) if item_is_bias(item) else None)
            del file[names[0]]
            spoil_weights(file, names[0])
    if path.endswith(".keras"):
        Path("m/config.json").write_text(json.dumps(config))
        Path(shutil.make_archive("m", "zip", "m")).replace(path)


def item_is_bias(item):
    return getattr(item, "shape", None) == (2,)


def activation(module, name, alias="function"):
    function = {"class_name": "function", "config": name, "registered_name": alias}
    return {"config": {"name": "a", "activation": {**function, "module": module}}}


UNKNOWN = {
    "ClassMethod": {"class_name": "ClassMethod", "config": {"cls_symbol": "x", "method_name": "y"}},
    "InstanceMethod": {"class_name": "InstanceMethod", "config": {"attr_name": "numpy"}},
    "InstanceProperty": {"class_name": "InstanceProperty", "config": {"attr_name": "op"}},
    "StringLookup": {"class_name": "StringLookup", "config": {"vocabulary": "private.txt"}},
    "DropoutWrapper": {"class_name": "DropoutWrapper", "config": {}},
    "WriteFile": {"class_name": "TensorFlowOpLayer", "config": {"node_def": {"op": "WriteFile"}}},
    "deserialize": {"config": {"name": "a", "activation": "deserialize"}},
    "get_file": activation("keras.utils", "get_file"),
    "os.getcwd": activation("tf_keras.src.utils.data_utils", "os.getcwd"),
    "func_load": activation("tf_keras.src.layers.core", "relu", alias="func_load"),
    "this.relu": activation("this", "relu"),
    "tf_keras.src.benchmarks.Dense": {"class_name": "Dense", "module": "tf_keras.src.benchmarks"},
}


@pytest.mark.parametrize("path", ["m.h5", "m.keras"])
@pytest.mark.parametrize("name", UNKNOWN)
def test_keras2_may_name_only_what_is_known(cli, path, name):
    altered_file(path, UNKNOWN[name])
    assert cli("layers", "-m", path).refused(name, "--trust-model")
    assert inspect_model(Path(path), trusted=True).is_keras2


def lambda_of(function):
    return {"class_name": "Lambda", "config": {"name": "a", "function": function}}


UNKNOWN_TO_KERAS3 = {
    "floatx": activation("keras.config", "floatx"),
    "MobileNet": activation("keras.applications", "MobileNet"),
    "decode_predictions": activation("keras.applications.vgg16", "decode_predictions"),
    "load_data": activation("keras.datasets.mnist", "load_data"),
    "deserialize": activation("builtins", "deserialize"),
    "keras.utils.normalize": activation("keras.utils", "normalize"),
    "StringLookup": UNKNOWN["StringLookup"],
    "__typespec__": {"class_name": "__typespec__", "spec_name": "Dense", "config": []},
    "lambda": lambda_of(["", None, None]),
}


@pytest.mark.parametrize("path", ["m.h5", "m.keras"])
@pytest.mark.parametrize("name", UNKNOWN_TO_KERAS3)
def test_keras3_may_name_only_what_is_known(path, name):
    altered_file(path, UNKNOWN_TO_KERAS3[name], library=keras)
    with pytest.raises(CnnvizError, match=f"{name}.*--trust-model"):
        inspect_model(Path(path), trusted=False)
    assert not inspect_model(Path(path), trusted=True).is_keras2


def test_an_ordinary_keras3_model_needs_no_trust(records):
    kinds = keras.layers
    head = keras.Sequential(
        [
            kinds.Dense(4, keras.ops.relu6, kernel_regularizer="l2", kernel_constraint="max_norm"),
            kinds.Dense(4, kinds.LeakyReLU(), kernel_initializer="he_normal"),
            kinds.Dense(2, "softmax", dtype="mixed_float16"),
        ]
    )
    rate = keras.optimizers.schedules.CosineDecay(0.1, 9)
    head.compile(keras.optimizers.AdamW(rate), keras.losses.huber, metrics=[keras.metrics.AUC()])
    image = keras.Input((8, 8, 3))
    x = kinds.Lambda(keras.applications.xception.preprocess_input)(kinds.RandAugment()(image))
    x = kinds.Conv2D(2, 3, activation="swish")(keras.applications.vgg16.preprocess_input(x))
    keras.Model(image, head(keras.ops.mean(x[:, ::-1], (1, 2)))).save("m.keras")
    assert records("layers", "-m", "m.keras", "--runtime", "tensorflow")


def test_the_user_s_own_code_vouches_for_its_own_names_only():
    altered_file("m.h5", {"class_name": "Sharpen"})
    assert inspect_model(Path("m.h5"), trusted=False, own={"Sharpen"}).is_keras2
    with pytest.raises(CnnvizError, match="Sharpen"):
        inspect_model(Path("m.h5"), trusted=False, own={"Blur"})
    altered_file("m.h5", {"class_name": "StringLookup", "registered_name": "Sharpen"})
    with pytest.raises(CnnvizError, match="StringLookup"):
        inspect_model(Path("m.h5"), trusted=False, own={"Sharpen"})


def stored_outside(file, name):
    Path("private.bin").write_bytes(bytes(8))
    file.create_dataset(name, (2,), "f4", external=[("private.bin", 0, 8)])


def other_file():
    with h5py.File("private.h5", "w") as other:
        other["x"] = np.zeros(2, "f4")
    return "private.h5"


def linked(file, name):
    file[name] = h5py.ExternalLink(other_file(), "x")


def virtual(file, name):
    layout = h5py.VirtualLayout((2,), "f4")
    layout[:] = h5py.VirtualSource(other_file(), "x", (2,))
    file.create_virtual_dataset(name, layout)


@pytest.mark.parametrize(("path", "given"), [("m.h5",) * 2, ("m.keras",) * 2, ("m.keras", "m")])
@pytest.mark.parametrize("spoil", [stored_outside, linked, virtual])
def test_weights_never_come_from_another_file(cli, path, given, spoil):
    altered_file(path, spoil_weights=spoil)
    assert cli("layers", "-m", given).refused("could read any file", "--trust-model")


@pytest.mark.parametrize("spoil", [stored_outside, linked, virtual])
def test_keras3_itself_takes_no_weights_from_another_file(cli, spoil):
    with zipfile.ZipFile(STRIPES) as archive:
        archive.extractall("m")
    with h5py.File("m/model.weights.h5", "r+") as file:
        del file["layers/dense/vars/1"]
        spoil(file, "layers/dense/vars/1")
    assert cli("layers", "-m", "m").refused("cannot load")


@pytest.mark.parametrize("path", ["m.h5", "m.keras"])
def test_an_ordinary_keras2_model_needs_no_trust(path):
    kinds = tf_keras.layers
    head = tf_keras.Sequential(
        [
            kinds.Dense(4, tf.nn.relu6, kernel_regularizer="l2", kernel_constraint="max_norm"),
            kinds.Dense(
                4, kinds.LeakyReLU(), kernel_initializer="he_normal", dtype="mixed_float16"
            ),
            kinds.Dense(2, tf.nn.softmax, bias_initializer=tf.constant_initializer(0)),
        ]
    )
    head.compile("adam", "categorical_crossentropy", ["accuracy", tf_keras.metrics.AUC()])
    image = tf_keras.Input((8, 8, 3))
    x = tf_keras.applications.xception.preprocess_input(kinds.RandomFlip()(image))
    x = kinds.Conv2D(2, 3, activation="swish")(kinds.Normalization(mean=1, variance=2)(x))
    tf_keras.Model(image, head(tf.reduce_mean(x, (1, 2)))).save(path)
    assert inspect_model(Path(path), trusted=False).is_keras2


@FORMS
def test_the_layers_of_keras_s_own_convnext_are_known(records, library, path):
    convnext = import_module(f"{library.__name__}.src.applications.convnext")
    image = library.Input((8, 8, 3))
    x = library.layers.Rescaling(1 / 255)(image)
    x = library.layers.Add()([x, x + convnext.LayerScale(0.5, 3)(x)])
    model = library.Model(image, small(library, convnext.StochasticDepth(0.0))(x))
    model.save(path)
    Image.new("RGB", (8, 8), "teal").save("teal.png")
    (record,) = records("predict", "teal.png", "-m", path, "--preprocess", "raw")
    expected = np.asarray(model(np.float32(pixels("teal.png"))[None])).max()
    assert record["predictions"][0]["probability"] == pytest.approx(expected, abs=1e-4)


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
    "m.model": (lambda p: zipped(p, "archive/data.pkl"), "PyTorch"),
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


def test_a_checkpoint_without_pytorch_gets_the_install_command(cli, monkeypatch):
    monkeypatch.setattr("cnnviz_cli.support.extras.find_spec", lambda name: None)
    zipped("m.pt", "archive/data.pkl")
    assert cli("predict", BOTH, "-m", "m.pt").refused('pip install ".[torch]"')


def test_a_wrong_checksum_is_refused(cli):
    model = small(keras, keras.layers.Rescaling(1 / 255))
    model.save("m.keras")
    kernel = model.layers[-1].get_weights()[0].tobytes()
    Path("m.keras").write_bytes(Path("m.keras").read_bytes().replace(kernel, kernel[::-1]))
    assert cli("predict", BOTH, "-m", "m.keras").refused("damaged", "checksum")


JSON_FORMS = pytest.mark.parametrize(
    ("library", "weights"), [(keras, "m.weights.h5"), (tf_keras, "m.h5")], ids=["keras3", "keras2"]
)


@JSON_FORMS
def test_an_architecture_in_json_opens_with_its_weights(cli, records, library, weights):
    model = small(library, library.layers.Rescaling(1 / 255))
    model.compile("adam", "categorical_crossentropy")
    model.save_weights(weights)
    Image.open(BOTH).resize((8, 8)).save("small.png")
    for model.layers[1].activation in (library.activations.relu, library.activations.tanh):
        Path("config.json").write_text(model.to_json())
        (record,) = records("predict", "small.png", "-m", "config.json", "--weights", weights)
        expected = model(np.float32(pixels("small.png"))[None])[0]
        np.testing.assert_allclose(by_index(record), expected, atol=1e-4)
    Path("m.json").write_text(model.to_json())
    assert cli("predict", BOTH, "-m", "m.json").refused("--weights FILE")
    assert cli("predict", BOTH, "-m", "m.json", "--weights", STRIPES).refused("does not fit")
    Path("m.json").write_text("[]")
    assert cli("predict", BOTH, "-m", "m.json", "--weights", weights).refused("not a Keras arch")


@JSON_FORMS
def test_an_architecture_in_json_is_held_to_the_same_lists(cli, library, weights):
    scale = library.layers.Lambda(lambda x: (open("ran", "w").close(), x / 255)[1])
    model = small(library, scale)
    model.save_weights(weights)
    Path("m.json").write_text(model.to_json())
    Path("ran").unlink()
    command = ["predict", BOTH, "-m", "m.json", "--weights", weights]
    assert cli(*command).refused("lambda", "--trust-model")
    assert not Path("ran").exists()
    assert cli(*command, "--trust-model").code == 0
    config = json.loads(small(library, library.layers.Rescaling(1 / 255)).to_json())
    with h5py.File(weights, "r+") as file:
        file["link"] = h5py.ExternalLink("other.h5", "/")
    Path("m.json").write_text(json.dumps(config))
    assert cli(*command).refused("HDF5 link")
    config["config"]["layers"][1].update(UNKNOWN["StringLookup"])
    Path("m.json").write_text(json.dumps(config))
    assert cli(*command).refused("StringLookup")
