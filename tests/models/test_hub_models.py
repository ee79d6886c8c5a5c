"""Real models from the hub, against pytorch-grad-cam's numbers and their own libraries'."""

import json
from functools import cache

import numpy as np
import pytest
from PIL import Image
from support import DATA, SAMPLES, imported_by

from cnnviz_cli.explain.explain import explain
from cnnviz_cli.explain.question import Question, Subject
from cnnviz_cli.models.layers import cam_layers
from cnnviz_cli.models.targets import Target
from cnnviz_cli.running.session import Session
from cnnviz_cli.runtime.opening import open_probe

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")

CASES = json.loads((DATA / "hub.json").read_text())
MOBILENET, SMALL_VIT = CASES[3]["model"], CASES[-1]["model"]
VIT = "google/vit-base-patch16-224"
probe_for = cache(open_probe)


def subject_of(model, image, fit="stretch"):
    probe = probe_for(model)
    return Subject(probe, Session(probe, fit).read(image).pixels, cam_layers(probe.model, None))


@pytest.mark.parametrize("case", CASES, ids=lambda c: f"{c['model']}-{c['image']}-{c['class']}")
def test_timm_models_match_the_reference_at_their_default_layer(case):
    subject = subject_of(case["model"], SAMPLES / case["image"])
    assert [layer.name for layer in subject.forward.layers] == [case["layer"]]
    assert subject.forward.logits.argmax() == case["top"]
    assert subject.forward.logits[case["class"]] == pytest.approx(case["logit"], abs=0.01)
    heatmap = explain(Question(subject, Target(case["class"])), "gradcam")
    np.testing.assert_allclose(heatmap.values, case["gradcam"], atol=0.01)


@pytest.mark.slow
def test_a_timm_model_matches_its_own_pipeline():
    own = timm.create_model(f"hf-hub:{MOBILENET}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(own))
    subject = subject_of(MOBILENET, SAMPLES / "chelsea.png", None)
    with torch.no_grad():
        (logits,) = own(transform(Image.open(SAMPLES / "chelsea.png").convert("RGB"))[None])
    np.testing.assert_allclose(subject.forward.logits, logits, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["microsoft/resnet-50", VIT])
def test_transformers_models_match_their_library(name):
    subject = subject_of(name, SAMPLES / "chelsea.png", None)
    picture = Image.open(SAMPLES / "chelsea.png").convert("RGB")
    folder = subject.probe.model.source.path
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    own = transformers.AutoModelForImageClassification.from_pretrained(folder)
    with torch.no_grad():
        (logits,) = own(**processor(picture, return_tensors="pt")).logits
    np.testing.assert_allclose(subject.forward.logits, logits, atol=1e-3)
    labels = subject.probe.model.labels
    assert labels.names[281] == own.config.id2label[281]
    assert labels.resolve("tabby") == labels.resolve("n02123045") == 281


@pytest.mark.parametrize("name", [SMALL_VIT, pytest.param(VIT, marks=pytest.mark.slow)])
def test_a_vit_finds_the_cat_on_the_left_and_the_coffee_on_the_right(name):
    subject = subject_of(name, SAMPLES / "cat_and_coffee.png")
    for index, half in ((285, slice(112)), (967, slice(112, None))):
        values = explain(Question(subject, Target(index))).values
        assert values[:, half].max() == 1
        assert values[:, half].sum() > 0.7 * values.sum()


@pytest.mark.slow
def test_a_hub_model_on_disk_needs_no_network_and_no_tensorflow(monkeypatch):
    probe_for(MOBILENET)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    modules, code = imported_by("gradcam", SAMPLES / "chelsea.png", "-m", MOBILENET, "--offline")
    assert code == 0
    assert not modules & {"tensorflow", "keras", "transformers"}
    modules, code = imported_by("classes", "cat", "-m", MOBILENET)
    assert code == 0
    assert "torch" not in modules
