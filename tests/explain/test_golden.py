"""The real ImageNet weights, against numbers from timm and pytorch-grad-cam."""

import json
import os
from functools import cache

import numpy as np
import pytest
from PIL import Image
from support import DATA, SAMPLES, pixels, run_process

from cnnviz_cli.explain.explain import explain
from cnnviz_cli.explain.question import Question, Subject
from cnnviz_cli.models.layers import cam_layers
from cnnviz_cli.models.targets import Target
from cnnviz_cli.running.session import Session
from cnnviz_cli.runtime.jobs import Forward, LayerGradient
from cnnviz_cli.runtime.opening import open_probe

CASES = json.loads((DATA / "resnet.json").read_text())
probe_for = cache(lambda model, runtime: open_probe(model, runtime=runtime))


@pytest.mark.parametrize(
    "case",
    # Each other layer compiles a network of its own. The default one serves the later tests too.
    [c if c["layer"] == "layer4.2" else pytest.param(c, marks=pytest.mark.slow) for c in CASES],
    ids=lambda c: f"{c['model']}-{c['layer']}-{c['image']}-{c['class']}",
)
def test_both_runtimes_match_the_reference_and_each_other(case):
    answers = []
    for runtime in ("auto", "tensorflow"):
        probe = probe_for(case["model"], runtime)
        probe.backend.plan(1, passes=500)  # enough to compile at once
        photo = Session(probe).read(SAMPLES / case["image"])
        subject = Subject(probe, photo.pixels, cam_layers(probe.model, case["layer"]))
        for kind in (Forward, LayerGradient):
            job = kind(probe.model.head, (case["layer"],))
            program = probe.backend.program(job, probe.model.normalization.apply)
            assert (type(program).__name__ == "KerasProgram") == (runtime == "tensorflow")
        logits, question = subject.forward.logits, Question(subject, Target(case["class"]))
        for expected in case["top5"]:
            assert logits[expected["index"]] == pytest.approx(expected["logit"], abs=0.01)
        maps = [explain(question, name).values for name in case["heatmaps"]]
        np.testing.assert_allclose(maps, list(case["heatmaps"].values()), atol=0.01)
        answers.append(np.concatenate([logits, np.ravel(maps)]))
    np.testing.assert_allclose(*answers, atol=1e-3)


def test_cat_is_on_the_left_and_coffee_on_the_right(records):
    image = SAMPLES / "cat_and_coffee.png"
    cat, coffee = records("gradcam", image, "--class", "egyptian_CAT", "--class", "n07920052")
    height, width, _ = pixels(image).shape
    assert (cat["class"]["index"], coffee["class"]["index"]) == (285, 967)
    assert cat["peak"]["x"] < width / 2 < coffee["peak"]["x"]
    assert pixels(cat["outputs"][0]).shape == (height, width, 3)
    # In timm's ResNets, cell i of the last map is centred on pixel 32 i of the 224.
    x, y = width / 224, height / 224
    expected = [[32 * x, 0, x / 2 - 0.5], [0, 32 * y, y / 2 - 0.5]]
    np.testing.assert_allclose(cat["transform"], expected, atol=0.01)


@pytest.mark.slow
def test_refined_tells_the_cat_from_the_cup_and_beats_gradcam(records):
    image = SAMPLES / "cat_and_coffee.png"
    options = ["--class", 285, "--class", 967, "--method", "gradcam", "--method", "refined"]
    found = records("gradcam", image, "-m", "resnet18", *options, "--score")
    for (plain, refined), side in zip(
        (found[:2], found[2:]), (np.s_[:16], np.s_[16:]), strict=True
    ):
        heat = np.array(refined["heatmap"])
        assert heat[:, side].sum() > 0.8 * heat.sum()
        before, after = (
            r["faithfulness"]["insertion"] - r["faithfulness"]["deletion"] for r in (plain, refined)
        )
        assert after > before


def test_a_prediction_is_the_same_in_every_command(records):
    Image.open(SAMPLES / "chelsea.png").resize((1800, 1200)).save("large.jpg")
    (predicted,) = records("predict", "large.jpg")
    (explained,) = records("gradcam", "large.jpg", "--max-size", 100)
    (checked,) = records("check", "large.jpg")
    assert predicted["predictions"] == explained["predictions"] == checked["predictions"]
    assert predicted["predictions"][0]["label"] == "Egyptian cat"
    assert pixels(explained["outputs"][0]).shape == (67, 100, 3)


def test_weights_on_disk_need_no_network(records, monkeypatch):
    def predict_without(*events):
        with open("sitecustomize.py", "w") as hook:
            hook.write(
                "import os, sys\n"
                f"sys.addaudithook(lambda e, _: e.startswith({events}) and os._exit(9))"
            )
        result = run_process("predict", SAMPLES / "coffee.png")
        assert result.code == 0
        assert "espresso" in result.out
        return result.err

    records("predict", SAMPLES / "coffee.png")
    monkeypatch.setenv("PYTHONPATH", ".", prepend=os.pathsep)
    assert predict_without("socket.") == ""
    # A first call reads the weights. It imports urllib3, which opens a socket to test for IPv6.
    monkeypatch.setenv("CNNVIZ_CACHE_DIR", "cold")
    reaching_out = ("socket.connect", "socket.send", "socket.getaddrinfo", "socket.gethostby")
    assert predict_without(*reaching_out) == ""


def test_a_deep_model_shows_each_resolution_and_pages_a_wide_layer(records):
    found = records("activations", SAMPLES / "chelsea.png", "-m", "resnet18")
    assert [record["shape"][0] for record in found] == [112, 56, 28, 14, 7]
    assert len(found[-1]["channels"]) == 64
    found = records("activations", SAMPLES / "chelsea.png", "-m", "resnet18", "--layer", "layer4.1")
    assert found[-1]["channels"] == list(range(512))
    assert len(found[-1]["outputs"]) == 2
    for page in found[-1]["outputs"]:
        height, width, _ = pixels(page).shape
        assert width > 16 * 80
        assert height < 1.5 * width


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--layer", "block14_sepconv2_act"], ["--model xception"]),
        (["--layer", "layer4.22"], ["layer4.2"]),
        (["--layer", "fc"], ["not a feature map"]),
        (["--class", "crane"], ["134", "517"]),
        (["--class", "maillot"], ["638", "639"]),
        (["--class", "expresso"], ["espresso"]),
        (["--class", "1000"], ["out of range", "999"]),
        (["--class", "-1"], ["out of range"]),
        (["--model", "resnet5"], ["Unknown model", "resnet50"]),
    ],
)
def test_mistakes_get_a_way_out(cli, arguments, words):
    assert cli("gradcam", SAMPLES / "chelsea.png", *arguments).refused(*words)
