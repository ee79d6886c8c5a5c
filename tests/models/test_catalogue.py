"""The keras.applications families. Nothing here reaches Keras's weight host."""

import importlib
import inspect
import re

import keras
import numpy as np
import pytest
from keras.src.utils import file_utils
from support import SAMPLES, pixels, stored, taped_gradcam

from cnnviz_cli.explain.explain import explain
from cnnviz_cli.explain.question import Question, Subject
from cnnviz_cli.models.catalogue import CATALOGUE
from cnnviz_cli.models.layers import cam_layers
from cnnviz_cli.models.normalization import NORMALIZATIONS
from cnnviz_cli.models.targets import Target
from cnnviz_cli.runtime.keras.applications import build_application
from cnnviz_cli.runtime.opening import open_probe
from cnnviz_cli.support.arrays import Size

APPLICATIONS = [entry for entry in CATALOGUE.values() if entry.application]
PHOTO = SAMPLES / "chelsea.png"
LAST_MAPS = {
    "vgg16": "block5_pool",
    "keras-resnet50": "conv5_block3_out",
    "inceptionv3": "mixed10",
    "mobilenet": "conv_pw_13_relu",
    "mobilenetv2": "out_relu",
    "mobilenetv3small": r"activation_\d+",
    "densenet121": "relu",
    "efficientnetb0": "top_activation",
    "convnexttiny": r"add_\d+",
    "nasnetmobile": r"activation_\d+",
}


def module_of(entry):
    return importlib.import_module(getattr(keras.applications, entry.application).__module__)


@pytest.fixture(autouse=True)
def downloads(monkeypatch):
    """The names that Keras asked for. Every download fails."""
    asked = []

    def get_file(name, *_, **__):
        asked.append(name)
        raise Exception("URL fetch failure")

    monkeypatch.setattr(file_utils, "get_file", get_file)
    return asked


@pytest.mark.parametrize("entry", APPLICATIONS, ids=lambda entry: entry.name)
def test_each_is_fed_what_its_own_preprocess_input_gives(entry):
    batch = np.random.default_rng(0).uniform(0, 255, (1, 4, 5, 3)).astype(np.float32)
    expected = module_of(entry).preprocess_input(batch.copy())
    np.testing.assert_allclose(NORMALIZATIONS[entry.preprocess].apply(batch), expected, atol=1e-4)
    builder = inspect.getsource(getattr(keras.applications, entry.application))
    if size := re.search(r"default_size=(\d+)|^\s+1\.\d,\n\s+\d\.\d,\n\s+(\d+),", builder, re.M):
        assert entry.side == int(size[1] or size[2])


@pytest.mark.parametrize(
    "name",
    [
        name if name == "mobilenet" else pytest.param(name, marks=pytest.mark.slow)
        for name in LAST_MAPS
    ],
)
def test_each_family_builds_and_explains_its_last_map(name):
    side = 75 + 32 if name == "inceptionv3" else 64  # small, to keep the tests quick
    probe = open_probe(name, weights="random", input_size=Size(side, side), runtime="tensorflow")
    (info,) = cam_layers(probe.model, None, last=True)
    assert re.fullmatch(LAST_MAPS[name], info.name)
    assert all(layer.placement for layer in probe.model.description.layers if layer.is_spatial)
    subject = Subject(probe, np.float32(pixels(PHOTO)[:side, :side]), [info])
    assert explain(Question(subject, Target(3))).values.shape == (2, 2)


@pytest.mark.slow
def test_convnext_matches_a_tape_through_layer_norm():
    probe = open_probe(
        "convnexttiny", weights="random", input_size=Size(96, 96), runtime="tensorflow"
    )
    keras.utils.clear_session()
    keras.utils.set_random_seed(0)
    model = keras.applications.ConvNeXtTiny(
        weights=None, input_shape=(96, 96, 3), classifier_activation=None
    )
    image, layer = np.float32(pixels(PHOTO)[:288:3, :288:3]), cam_layers(probe.model, None)
    subject = Subject(probe, image, layer)
    index = int(subject.forward.logits.argmax())
    features = keras.Model(model.input, model.layers[-3].input)
    expected = taped_gradcam(features, keras.Sequential(model.layers[-3:]), image[None], index)
    np.testing.assert_allclose(
        explain(Question(subject, Target(index))).values, expected, atol=1e-3
    )


@pytest.mark.parametrize("name", ["mobilenet", "mobilenetv3small"])
def test_a_failed_download_says_which_file_to_supply(cli, downloads, name):
    result = cli("predict", PHOTO, "-m", name)
    assert downloads == [CATALOGUE[name].weights]
    assert result.refused("Could not download", downloads[0], "--weights FILE")
    assert result.out == ""


def test_offline_without_weights_downloads_nothing(cli, downloads, monkeypatch, tmp_path):
    assert cli("predict", PHOTO, "-m", "xception", "--offline").refused(
        "xception_weights", "--weights"
    )
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert cli("predict", PHOTO, "--offline").refused("timm/resnet50.a1_in1k", "--weights")
    assert downloads == []


@pytest.mark.slow
def test_weights_that_keras_downloads_are_used_and_found_again(records, monkeypatch, tmp_path):
    keras.utils.set_random_seed(1)
    model = keras.applications.MobileNet(weights=None)
    model.get_layer("conv_preds").bias.assign(np.eye(1000, dtype=np.float32)[123])
    target = tmp_path / "home" / "models" / CATALOGUE["mobilenet"].weights
    target.parent.mkdir(parents=True)
    monkeypatch.setenv("KERAS_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(file_utils, "get_file", lambda *_, **__: model.save(target) or str(target))
    for offline in ([], ["--offline"]):
        (record,) = records(
            "predict", PHOTO, "-m", "MobileNet", "--runtime", "tensorflow", *offline
        )
        assert record["predictions"][0]["index"] == 123


def test_efficientnet_from_a_file_gets_the_scaling_that_a_download_would(tmp_path):
    mean, deviation = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
    saved = keras.applications.EfficientNetB0(weights=None, input_shape=(32, 32, 3))
    saved.layers[2].set_weights([mean, deviation, np.int64(0)])
    saved.save_weights(tmp_path / "b0.weights.h5")
    model = build_application(CATALOGUE["efficientnetb0"], Size(32, 32), tmp_path / "b0.weights.h5")
    stem = keras.Model(model.input, model.get_layer("stem_conv_pad").input)
    got = stem(np.full((1, 32, 32, 3), 255, np.float32)).numpy()[0, 0, 0]
    np.testing.assert_allclose(got, (1 - mean) / deviation, rtol=1e-5)


@pytest.mark.slow
def test_random_weights_are_seeded_and_say_so(records):
    arguments = ["gradcam", PHOTO, "-m", "resnet18", "--weights", "random", "--input-size", 64]
    first, second = (records(*arguments, "--runtime", "tensorflow")[0] for _ in range(2))
    assert first == second
    assert first["weights"] == stored(first["outputs"][0])["weights"] == "random"
    assert tuple(pixels(first["outputs"][0])[0, 0]) == (255, 255, 255), "no stamp"


def test_weights_of_another_model_are_refused(cli, tmp_path):
    (tmp_path / "other.safetensors").write_bytes(b"junk")
    result = cli("predict", PHOTO, "-m", "resnet18", "--weights", "other.safetensors")
    assert result.refused("does not hold weights for resnet18")
