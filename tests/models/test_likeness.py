"""`--like` and `--prompt`: a cosine head on an encoder."""

import json
from pathlib import Path

import colours
import numpy as np
import pytest
from PIL import Image
from support import by_index, imported_by

import cnnviz
from cnnviz_cli.models.heads import Head
from cnnviz_cli.models.likeness import Likeness

RED, GREEN, YELLOW = (200, 0, 0), (0, 100, 0), (90, 90, 0)


@pytest.fixture
def encoder():
    """Its embedding is the mean colour. The picture is red on the left, and green on the right."""
    colours.model("m.onnx", np.eye(3), "Identity")
    for name, colour in {"red/a": RED, "red/b": YELLOW, "green/c": GREEN}.items():
        colours.save(f"refs/{name}.png", np.full((32, 32, 3), colour))
    colours.save("pair.png", np.broadcast_to(np.repeat([RED, GREEN], 16, 0), (32, 32, 3)))
    return ["pair.png", "-m", "m.onnx", "--preprocess", "unit"]


def test_a_score_is_the_cosine_with_a_picture_or_a_folder_s_mean_direction(records, encoder):
    (one,) = records("predict", *encoder, "--like", "refs/red/a.png")[0]["predictions"]
    assert one == {"index": 0, "label": "a", "probability": None, "logit": pytest.approx(0.8**0.5)}
    (record,) = records("predict", *encoder, "--like", "refs")
    assert by_index(record, "label") == ["green", "red"]
    red = np.cos(np.arctan(0.5) - np.pi / 8)  # halfway between red and yellow
    assert by_index(record, "logit") == pytest.approx([0.2**0.5, red], abs=1e-5)


def test_each_likeness_peaks_on_its_own_half_in_a_file_of_its_own(records, encoder):
    red, green = (records("gradcam", *encoder, "--like", f"refs/{x}")[0] for x in ("red", "green"))
    assert red["peak"]["x"] < 16 <= green["peak"]["x"]
    assert red["outputs"] != green["outputs"]


def test_the_other_commands_take_it_as_a_classifier(records, encoder):
    model = [*encoder[1:], "--like", "refs"]
    (audit,) = records("audit", "refs", *model, "--against", "m.onnx", "--only", "duplicates")
    assert (audit["accuracy"], audit["against"]["disagreements"]) == (1, 0)
    assert records("why", "pair.png", *model)[0]["rival"]["label"] == "green"
    assert [x["class"]["label"] for x in records("concepts", "refs", *model)] == ["green", "red"]


def test_a_changed_reference_is_not_skipped(records, encoder):
    command = ["gradcam", *encoder, "--like", "refs/red/a.png", "--skip-existing"]
    records(*command)
    assert records(*command)[0]["skipped"]
    colours.save("refs/red/a.png", np.full((32, 32, 3), GREEN))
    assert records(*command)[0]["class"]["logit"] == pytest.approx(0.2**0.5)


def test_what_is_refused(cli, encoder):
    assert cli("predict", *encoder, "--like", "gone.png").refused("--like", "gone.png")
    assert cli("predict", *encoder, "--prompt", "a cat").refused("CLIP")
    assert cli("predict", *encoder, "--prompt", "a", "--like", "refs").refused("one of them")
    assert cli("predict", *encoder, "--like", "refs", "--like", "refs/red").refused("two classes")
    classifier = colours.model("softmax.onnx")
    assert cli("predict", "pair.png", *classifier, "--like", "refs").refused("class scores")
    colours.save("refs/loose.png", np.zeros((4, 4, 3)))
    assert cli("predict", *encoder, "--like", "refs").refused("loose.png", "beside")


def test_the_exact_gradient_is_the_slope_of_the_logits():
    references, embedding = np.eye(3)[:2], np.array([[3.0, 4, 12]])
    likeness = Likeness(Head("out", "values", 3), ("a", "b"), references, "", "softmax", 10, -2)
    weights, steps = np.array([[1.0, -0.5]]), 0.05 * np.eye(3)
    slopes = (likeness.logits(embedding + steps) - likeness.logits(embedding - steps)) @ weights[0]
    assert likeness.pulled_back(weights, embedding, True)[0] == pytest.approx(
        slopes / 0.1, abs=1e-3
    )


def test_a_live_encoder_s_references_follow_its_training(encoder):
    torch = pytest.importorskip("torch")
    layers = torch.nn.Conv2d(3, 3, 1, bias=False), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
    layers[0].weight.data = torch.eye(3)[..., None, None]
    module = torch.nn.Sequential(*layers)
    lens = cnnviz.load(module, input_size=32, preprocess="unit", like="refs/red/a.png")
    assert lens.predict("pair.png")[0].logit == pytest.approx(0.8**0.5)
    assert lens.gradcam("pair.png", method="integrated-gradients").peak
    layers[0].weight.data = torch.eye(3).roll(1, 0)[..., None, None]
    assert lens.predict("pair.png")[0].logit == pytest.approx(0.8**0.5)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_phrases_give_the_library_s_own_logits(cli, records, family):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    torch.manual_seed(0)
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    text = sizes | {"vocab_size": 6, "max_position_embeddings": 5, "eos_token_id": 5}
    config = getattr(transformers, f"{family}Config")(
        text_config=text, vision_config=sizes | {"image_size": 32, "patch_size": 8}
    )
    model = getattr(transformers, f"{family}Model")(config).eval()
    model.logit_scale.data.fill_(2)
    if family == "Siglip":
        model.logit_bias.data.fill_(-3)
    model.save_pretrained("model")
    size = {"height": 32, "width": 32}
    processor = transformers.SiglipImageProcessor(size=size)
    processor.save_pretrained("model")
    colours.save("noise.png", np.random.default_rng(0).integers(0, 256, (32, 32, 3)))
    command = ["noise.png", "-m", "model", "--prompt", "a cat", "--prompt", "dog"]
    assert cli("predict", *command).refused("tokenizer")
    words = {word: n for n, word in enumerate(["?", "<pad>", "a", "cat", "dog", "</s>"])}
    tokenizer = Tokenizer(models.WordLevel(words, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", 5)])
    tokenizer.save("model/tokenizer.json")
    Path("model/tokenizer_config.json").write_text(json.dumps({"pad_token": "<pad>"}))
    with torch.no_grad(), Image.open("noise.png") as picture:
        ids = torch.tensor([[2, 3, 5, 1, 1], [4, 5, 1, 1, 1]])
        expected = model(ids, **processor(picture, return_tensors="pt")).logits_per_image[0]
    (record,) = records("predict", *command)
    assert by_index(record, "logit") == pytest.approx(expected.tolist(), abs=1e-4)
    assert by_index(record) == pytest.approx(expected.softmax(0).tolist(), abs=1e-4)
    assert records("gradcam", *command)[0]["method"] == "libra-refined"
    assert cli("predict", *command, "--prompt", "a a a a a").refused("6 tokens")
    if family == "CLIP":  # a repeat needs neither tower in PyTorch
        for _ in range(2):  # the second call compiles
            imported_by("predict", *command)
        assert "torch" not in imported_by("predict", *command)[0]
