"""What holds for every runtime: each command and method either works or names those that do."""

from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import typer
from support import (
    BOTH,
    EXPECTED,
    FORMS,
    HORIZONTAL,
    PATCHES,
    VERTICAL,
    by_index,
    copy,
    inside,
    stored,
)

from cnnviz_cli.cli.app import make_app
from cnnviz_cli.explain.methods import METHODS

CLASSES = ["--class", 0, "--class", 1]
CONVOLUTIONAL = set(METHODS) - {"rollout", "libra", "libra-refined", "odam", "drise"}


@dataclass(frozen=True)
class Runtime:
    """A model that tells horizontal stripes from vertical ones, at a 24×24 layer `features`."""

    model: object  # a path, or a function that makes one
    methods: set[str]
    options: tuple = ()

    @property
    def arguments(self):
        return ["-m", self.model() if callable(self.model) else self.model, *self.options]


def hub_folder():
    """The ONNX model's weights in a network of timm's that is registered for the purpose."""
    torch, timm = pytest.importorskip("torch"), pytest.importorskip("timm")
    onnx, nn = pytest.importorskip("onnx"), torch.nn

    class Stripes(nn.Sequential):
        num_classes = 2

        def __init__(self, **_):
            parts = {"c1": nn.Conv2d(3, 4, 3, padding=1), "r1": nn.ReLU(), "p": nn.AvgPool2d(4)}
            parts |= {"c2": nn.Conv2d(4, 2, 3, padding=1, bias=False), "features": nn.ReLU()}
            parts |= {"g": nn.AdaptiveAvgPool2d(1), "f": nn.Flatten(), "s": nn.Linear(2, 2, False)}
            super().__init__(OrderedDict(parts))

    def stripes(pretrained=False, **options):
        return timm.models.build_model_with_cfg(Stripes, "stripes", pretrained, **options)

    if not timm.is_model("stripes"):
        timm.models.register_model(stripes)
    saved = onnx.load(FORMS / "stripes.onnx").graph.initializer
    w = {one.name: torch.tensor(onnx.numpy_helper.to_array(one)) for one in saved}
    config = {
        "input_size": (3, 96, 96),
        "crop_pct": 1.0,
        "mean": (0, 0, 0),
        "std": (1, 1, 1),
        "num_classes": 2,
    }
    model = timm.create_model("stripes", pretrained_cfg=config)
    for weight, value in zip(
        model.parameters(), (w["w1"], w["b1"], w["w2"], w["w3"].T), strict=True
    ):
        weight.data.copy_(value)
    model.num_features = 2
    timm.models.save_for_hf(model, "stripes", safe_serialization=True)
    return "stripes"


KERAS = FORMS / "keras34_rotation.keras"
OWN_CODE = ("--code", FORMS / "own_code.py")
LIVE = ("--runtime", "tensorflow")
RUNTIMES = {
    "keras": Runtime(KERAS, CONVOLUTIONAL),
    "tensorflow": Runtime(KERAS, CONVOLUTIONAL, LIVE),
    "own code": Runtime(FORMS / "subclassed.keras", CONVOLUTIONAL, (*OWN_CODE, *LIVE)),
    "saved model": Runtime(FORMS / "saved_model", CONVOLUTIONAL, LIVE),
    "torch": Runtime(hub_folder, CONVOLUTIONAL),
    "onnx": Runtime(FORMS / "stripes.onnx", CONVOLUTIONAL, ("--preprocess", "unit")),
    "tflite": Runtime(FORMS / "quantised.tflite", CONVOLUTIONAL, ("--preprocess", "raw")),
}


# These two differ from "tensorflow" only in how the model is loaded.
SLOW = ("own code", "saved model")


@pytest.fixture(
    params=[pytest.param(name, marks=pytest.mark.slow if name in SLOW else ()) for name in RUNTIMES]
)
def runtime(request):
    return RUNTIMES[request.param]


@pytest.mark.parametrize("method", METHODS)
def test_each_method_finds_both_patches_or_names_those_that_do(cli, records, runtime, method):
    command = ["gradcam", BOTH, *runtime.arguments, "--method", method, *CLASSES]
    if method in runtime.methods:
        peaks = [record["peak"] for record in records(*command)]
        assert [inside(peak, PATCHES[n]) for n, peak in enumerate(peaks)] == [True, True], peaks
    else:
        result = cli(*command)
        assert result.refused(method)
        assert set(result.err.split("These work: ")[1].strip(".\n").split(", ")) == runtime.methods
        assert not Path("cnnviz-out").exists()


def predict(cli, records, runtime):
    found = records("predict", HORIZONTAL, VERTICAL, *runtime.arguments)
    assert [record["predictions"][0]["index"] for record in found] == [0, 1]
    assert all(record["predictions"][0]["probability"] > 0.95 for record in found)


def gradcam(cli, records, runtime):
    options = [*runtime.arguments, "--method", "scorecam", "--layer", "features", "--score"]
    (record,) = records("gradcam", HORIZONTAL, *options)
    assert stored(record["outputs"][0])["heatmap"] == record["heatmap"]
    assert record["faithfulness"]["insertion"] > record["faithfulness"]["deletion"]
    np.testing.assert_allclose(record["transform"], [[4, 0, 1.5], [0, 4, 1.5]], atol=0.01)


def activations(cli, records, runtime):
    options = [*runtime.arguments, "--layer", "features", "--top", 1]
    found = records("activations", HORIZONTAL, VERTICAL, *options)
    assert [(r["shape"], r["channels"]) for r in found] == [([24, 24, 2], [n]) for n in (0, 1)]


def filters(cli, records, runtime):
    (record,) = records("filters", *runtime.arguments, "--layer", "features", "--steps", 8)
    assert [tile["index"] for tile in record["filters"]] == [0, 1]


def check(cli, records, runtime):
    for index, picture in enumerate((HORIZONTAL, VERTICAL)):
        assert cli("check", picture, *runtime.arguments, "--expect", 0).code == index
    records("gradcam", HORIZONTAL, *runtime.arguments, "--method", "scorecam", "-o", "before")
    assert records("check", HORIZONTAL, *runtime.arguments, "--baseline", "before")[0]["passed"]


def layers(cli, records, runtime):
    (default,) = [r for r in records("layers", *runtime.arguments) if r["default"]]
    assert (default["name"].split("/")[-1], default["shape"]) == ("features", [24, 24, 2])


def classes(cli, records, runtime):
    Path("labels.txt").write_text("across\nupright\n")
    (record,) = records("classes", "up", *runtime.arguments, "--labels", "labels.txt")
    assert record["index"] == 1


def audit(cli, records, runtime):
    copy(HORIZONTAL, "val/across/right.png")
    copy(VERTICAL, "val/upright/right.png")
    copy(HORIZONTAL, "val/upright/wrong.png")
    (record,) = records("audit", "val", *runtime.arguments, "--labels", "val")
    assert record["accuracy"] == pytest.approx(2 / 3, abs=1e-3)
    assert [Path(one["image"]).name for one in record["mistakes"]] == ["wrong.png"]


def figure(cli, records, runtime):
    records("figure", BOTH, *runtime.arguments, "--method", "scorecam", "--out", "figure.pdf")
    assert Path("figure.pdf").read_bytes().startswith(b"%PDF")


def why(cli, records, runtime):
    (record,) = records("why", HORIZONTAL, *runtime.arguments)
    answers = {entry["edit"]: entry["predicted"]["index"] for entry in record["edits"]}
    assert (answers["mirror"], answers["turn"]) == (0, 1)


def concepts(cli, records, runtime):
    for name in "ab":
        copy(BOTH, f"set/{name}.png")
    (record,) = records("concepts", "set", *runtime.arguments, "--class", 0)
    left, top, right, bottom = record["concepts"][0]["examples"][0]["box"]
    assert inside({"x": (left + right) / 2, "y": (top + bottom) / 2}, PATCHES[0])


COMMANDS = {
    command.__name__: command
    for command in (predict, gradcam, activations, filters, check, layers, classes, audit, figure)
} | {"why": why, "concepts": concepts}
WITHOUT_A_MODEL = {"report", "models", "cache", "split", "augment"}


@pytest.mark.parametrize(
    "command", sorted(typer.main.get_command(make_app()).commands.keys() - WITHOUT_A_MODEL)
)
def test_each_command(cli, records, runtime, command):
    COMMANDS[command](cli, records, runtime)


DAMAGE = {
    "empty": (lambda content: b"", "damaged"),
    "cut": (lambda content: content[: len(content) // 2], "truncated"),
    "a web page": (lambda content: b"<!DOCTYPE html><title>Sign in</title>", "damaged"),
    "a pointer": (lambda content: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["stripes.onnx", "quantised.tflite"])
def test_a_damaged_export_gets_a_one_line_cause(cli, name, damage):
    change, cause = DAMAGE[damage]
    Path(name).write_bytes(change((FORMS / name).read_bytes()))
    result = cli("predict", BOTH, "-m", name, "--quiet")
    assert result.refused(name, cause)
    assert len(result.err.splitlines()) == 1


NEEDS = {
    "class_and_box.keras": ["--head", "kind"],
    "image_and_facts.keras": ["--input", "facts=2,0"],
    "custom_layer.keras": OWN_CODE,
    "subclassed.keras": OWN_CODE,
    "stripes.onnx": ["--preprocess", "unit"],
    "quantised.tflite": ["--preprocess", "raw"],  # the converter folded its Rescaling away
}
# The segmenter's shares are in test_segmenters.py.
UNLISTED = {"image_and_facts.keras": [[0.8808, 0.1192]], "segmenter.keras": []}
BARE = {"bare_box.keras", "class_and_box.keras"}


@pytest.mark.parametrize("runner", [pytest.param("auto", marks=pytest.mark.slow), "tensorflow"])
@pytest.mark.parametrize("name", sorted(EXPECTED.keys() | {p.name for p in FORMS.glob("*.keras")}))
def test_each_form_gives_its_own_numbers_and_its_patches(records, name, runner):
    options = ["-m", FORMS / name, *NEEDS.get(name, ()), "--runtime", runner]
    found = records("predict", BOTH, HORIZONTAL, VERTICAL, *options)
    for record, own in zip(found, (EXPECTED | UNLISTED)[name], strict=False):
        if name in BARE:
            assert by_index(record, "logit") == pytest.approx(own, abs=1e-3)
        else:
            assert by_index(record)[-len(own) :] == pytest.approx(own, abs=1e-4)
    if name == "bare_box.keras":  # its units are coordinates, with no patch of their own
        return
    for index, record in enumerate(records("gradcam", BOTH, *options, *CLASSES)):
        assert name in (*BARE, "segmenter.keras") or record["notices"] == []
        if (name, index) == ("crop_inside.keras", 0):
            assert record["empty"], "that patch is cropped away"
            continue
        assert inside(record["peak"], PATCHES[index])
        row, column = np.unravel_index(np.argmax(record["heatmap"]), np.shape(record["heatmap"]))
        x, y = np.dot(record["transform"], (column, row, 1))
        assert inside({"x": x, "y": y}, PATCHES[index])
