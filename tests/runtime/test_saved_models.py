"""SavedModel folders, whose graphs cnnviz runs itself."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from PIL import Image
from support import (
    BOTH,
    FORMS,
    PATCHES,
    STRIPES,
    assert_stripes,
    by_index,
    conversion_failures,
    inside,
    pixels,
    taped_gradcam,
)
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

SAVED = FORMS / "saved_model"


@pytest.mark.parametrize("runtime", ["auto", "tensorflow"])
def test_an_export_has_layers_and_right_peaks(records, own_cache, runtime):
    options = ["-m", shutil.copytree(SAVED, "run [1]"), "--runtime", runtime]
    assert assert_stripes(records, "saved_model", *options)[0]["layer"] == "features"
    assert records("activations", BOTH, *options, "--layer", "conv2d")[0]["shape"] == [96, 96, 4]
    assert records("filters", *options, "--filters", 0, "--steps", 2)[0]["layer"] == "features"
    assert conversion_failures() == []


def test_a_keras2_folder_needs_no_code_and_keeps_its_names_and_loss(records):
    class Gate(tf_keras.layers.Layer):
        def call(self, x):
            first, second = tf.split(x, 2, axis=3)
            return first * tf.nn.swish(second)

    tf_keras.utils.set_random_seed(1)
    kinds, image = tf_keras.layers, tf_keras.Input((96, 96, 3))
    normalise = kinds.BatchNormalization(moving_mean_initializer="random_normal")
    parts = [kinds.Conv2D(4, 5, 4), normalise, kinds.DepthwiseConv2D(3, dilation_rate=2)]
    x = kinds.Lambda(lambda x: x / 255)(kinds.CenterCrop(80, 80)(image))
    maps = Gate(name="gate")(tf_keras.Sequential(parts, name="body")(x))
    head = tf_keras.Sequential([kinds.GlobalMaxPooling2D(), kinds.Dropout(0.5), kinds.Dense(3)])
    model = tf_keras.Model(image, head(maps))
    model.compile(loss=tf_keras.losses.CategoricalCrossentropy(from_logits=True))
    model.save("saved")
    batch = np.float32(pixels(BOTH))[None]
    (record,) = records("gradcam", BOTH, "-m", "saved/saved_model.pb")
    assert by_index(record) == pytest.approx(tf.nn.softmax(model(batch)).numpy()[0], abs=1e-5)
    own = taped_gradcam(tf_keras.Model(image, maps), head, batch, record["class"]["index"])
    np.testing.assert_allclose(record["heatmap"], own, atol=1e-3)
    types = {one["name"]: one["type"] for one in records("layers", "-m", "saved")}
    assert (record["layer"], types["gate"]) == ("gate", "Gate")
    assert types[f"body/{normalise.name}"] == "BatchNormalization"


@pytest.mark.parametrize("trust", [[], ["--trust-model"]])
def test_an_export_with_its_augmentation_on_is_refused(cli, trust):
    model = keras.Sequential([keras.Input((96, 96, 3)), keras.layers.RandomRotation(0.2)])
    model.add(keras.models.load_model(STRIPES))
    model.export("saved", verbose=False)
    served, batch = tf.saved_model.load("saved"), np.float32(pixels(BOTH))[None]
    assert not np.array_equal(served.serve(batch), served.serve(batch))
    assert cli("predict", BOTH, "-m", "saved", *trust).refused("augmentation or dropout on")


def test_a_mixed_precision_export_has_right_peaks(records):
    model = keras.models.load_model(STRIPES)
    for layer in model.layers[1:-1]:
        layer.dtype_policy = "mixed_float16"
    model.export("saved", verbose=False)
    options = ["-m", "saved", "--runtime", "tensorflow", "--class", 0, "--class", 1]
    for index, record in enumerate(records("gradcam", BOTH, *options)):
        assert inside(record["peak"], PATCHES[index])


def exported(function):
    module = tf.Module()
    module.serve = tf.function(function, input_signature=[tf.TensorSpec((None, 8, 8, 3))])
    tf.saved_model.save(module, "saved", signatures=module.serve)
    return ["predict", BOTH, "-m", "saved", "--preprocess", "raw"]


@pytest.mark.parametrize(
    ("operation", "effect"),
    [
        ("WriteFile", lambda: tf.io.write_file("written", "x")),
        ("ReadFile", lambda: tf.io.read_file("private.txt")),
        ("EagerPyFunc", lambda: tf.py_function(Path("written").touch, [], [])),
    ],
)
def test_only_operations_that_compute_are_run(cli, operation, effect):
    def function(images):
        found = effect()
        extra = tf.strings.to_number(found) if operation == "ReadFile" else 0
        return tf.reduce_mean(images, (1, 2)) + extra

    Path("private.txt").write_text("1")
    options = exported(function)
    assert cli(*options).refused("--trust-model", operation)
    assert not Path("written").exists()


def test_printing_to_a_file_is_left_out(records):
    def function(images):
        tf.print("seen", output_stream=f"file://{Path('written').absolute()}")
        return tf.reduce_mean(images, (1, 2))

    options = exported(function)
    Image.new("RGB", (8, 8), (1, 2, 3)).save("flat.png")
    options[1] = "flat.png"
    assert by_index(*records(*options, "--output", "values"), "logit") == [1, 2, 3]
    assert not Path("written").exists()


def test_a_print_that_poses_as_data_is_refused(cli):
    def function(images):
        tf.print("seen", output_stream=f"file://{Path('written').absolute()}")
        return tf.reduce_mean(images, (1, 2))

    options = exported(function)
    file = Path("saved/saved_model.pb")
    model = SavedModel.FromString(file.read_bytes())
    for body in model.meta_graphs[0].graph_def.library.function:
        for node in body.node_def:
            if node.op == "Mean":
                node.input[1] = "PrintV2"
    file.write_bytes(model.SerializeToString())
    assert cli(*options).refused("only to compute", "--trust-model")
    assert not Path("written").exists()


def test_weights_never_come_from_another_folder(cli, own_cache):
    folder = shutil.copytree(SAVED, Path("saved"), copy_function=shutil.copyfile)
    elsewhere = shutil.copytree(SAVED / "variables", Path("private").absolute())
    (folder / "variables").chmod(0o755)
    (folder / "variables/variables").mkdir()
    pointer = f'model_checkpoint_path: "{(elsewhere / "variables").as_posix()}"'
    (folder / "variables/variables/checkpoint").write_text(pointer)
    assert cli("predict", BOTH, "-m", "saved").refused("variables folder")


@pytest.mark.parametrize("keep", [0.5, None])
@pytest.mark.parametrize(
    "name",
    ["saved_model.pb", "variables/variables.index", "variables/variables.data-00000-of-00001"],
)
def test_a_damaged_folder_gets_one_line(cli, name, keep):
    file = shutil.copytree(SAVED, Path("saved"), copy_function=shutil.copyfile) / name
    content = file.read_bytes()
    file.unlink()
    if keep is not None:
        file.write_bytes(content[: int(keep * len(content) / 20)])
    result = cli("predict", BOTH, "-m", "saved", "-q")
    assert result.refused("Copy or save it again")
    assert len(result.err.splitlines()) == 1
