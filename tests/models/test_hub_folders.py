"""Hub folders as timm and transformers save them, and a hub of the test's own."""

import hashlib
import json
import os
import shutil
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants
from PIL import Image
from support import BOTH, SAMPLES, pixels, stored

import cnnviz_cli as cnnviz
from cnnviz_cli.models.hub import hub_name

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")

LABELS = {0: "ant", 1: "bee", 2: "wasp"}
TINY_VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TINY_VIT |= {"intermediate_size": 16, "image_size": 32, "patch_size": 8, "id2label": LABELS}
SCALING = {"image_mean": [0.2, 0.4, 0.6], "image_std": [0.3, 0.2, 0.1]}


def save_vit(folder, kind="ViTForImageClassification", shard="1GB", **config):
    torch.manual_seed(0)
    config = transformers.ViTConfig(**TINY_VIT | config, initializer_range=0.2)
    model = getattr(transformers, kind)(config).eval()
    model.save_pretrained(folder, max_shard_size=shard)
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32}, **SCALING)
    processor.save_pretrained(folder)
    return model, processor


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def logits_in(record):
    return [one["logit"] for one in sorted(record["predictions"], key=lambda one: one["index"])]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    save_vit(folder / "vit")
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=3).eval()
    model.pretrained_cfg |= {"input_size": (3, 48, 64), "interpolation": "bilinear"}
    model.pretrained_cfg |= {"mean": SCALING["image_mean"], "std": SCALING["image_std"]}
    names = {"label_names": list(LABELS.values())}
    timm.models.save_for_hf(model, folder / "resnet", names, safe_serialization=True)
    return folder, model


def test_size_scaling_and_labels_come_from_timms_config(records, saved):
    folder, model = saved
    picture = Image.open(BOTH).convert("RGB").resize((64, 48), Image.Resampling.BILINEAR)
    scaled = (np.asarray(picture) / 255 - SCALING["image_mean"]) / SCALING["image_std"]
    (expected,) = model(torch.tensor(scaled).float().permute(2, 0, 1)[None]).detach()
    for path in (folder / "resnet", folder / "resnet" / "model.safetensors"):
        (record,) = records("predict", BOTH, "-m", path, "--fit", "stretch")
        np.testing.assert_allclose(logits_in(record), expected, atol=1e-3)
        assert record["predictions"][0]["label"] == LABELS[int(expected.argmax())]


def shown(folder, picture, **options):
    """The network's input, with channels first, as cnnviz makes it."""
    session = cnnviz.load(folder, **options).session
    return np.moveaxis(session.model.normalization.apply(session.fitted(picture).pixels), -1, 0)


def photos():
    cat = Image.open(SAMPLES / "chelsea.png").convert("RGB")
    return [cat, cat.crop((90, 0, 223, 300)), cat.crop((100, 100, 131, 125))]


@pytest.mark.parametrize(
    "changes",
    [
        {"input_size": [3, 64, 64], "crop_pct": 0.95, "interpolation": "bicubic"},
        {"crop_pct": 0.9},
        {"crop_pct": 0.8, "crop_mode": "squash"},
        {"crop_pct": 1.0, "crop_mode": "border"},
    ],
)
def test_pictures_are_cropped_as_timm_crops_them(saved, changes):
    shutil.copytree(saved[0] / "resnet", "m")
    config = json.loads(Path("m/config.json").read_text())["pretrained_cfg"] | changes
    edit("m/config.json", pretrained_cfg=config)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=config))
    for picture in photos():
        np.testing.assert_allclose(shown("m", picture), transform(picture), atol=1e-4)


SQUARE = {"height": 32, "width": 32}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.8}),
        ("Bit", {"size": {"shortest_edge": 37}, "crop_size": SQUARE}),
        ("DeiT", {"size": {"height": 41, "width": 41}, "crop_size": SQUARE}),
        ("Levit", {"size": {"shortest_edge": 32}, "crop_size": SQUARE}),
        ("PoolFormer", {"size": {"shortest_edge": 32}, "crop_size": SQUARE}),
        ("MobileViT", {"size": {"shortest_edge": 35}, "crop_size": SQUARE}),
        ("Bit", {"do_resize": False, "crop_size": SQUARE}),
    ],
)
def test_pictures_are_cropped_as_the_processor_crops_them(saved, kind, settings):
    shutil.copytree(saved[0] / "vit", "m")
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    processor.save_pretrained("m")
    for picture in photos():
        (expected,) = processor(picture, return_tensors="pt")["pixel_values"]
        np.testing.assert_allclose(shown("m", picture), expected, atol=1e-3)


def test_a_processor_that_does_not_resize_is_given_no_resized_picture(cli, records, saved):
    shutil.copytree(saved[0] / "vit", "m")
    edit("m/preprocessor_config.json", do_resize=False)
    assert cli("predict", BOTH, "-m", "m").refused("not to resize", "--input-size", "--fit")
    Image.open(BOTH).resize((32, 32)).save("small.png")
    assert records("predict", "small.png", "-m", "m")


def test_what_is_cropped_away_is_dimmed(records, saved):
    Image.new("RGB", (300, 100), "white").save("wide.png")
    maps = records("gradcam", "wide.png", "-m", saved[0] / "resnet", "--top", 3, "--alpha", 0)
    path = next(record for record in maps if not record["empty"])["outputs"][0]
    assert pixels(path)[50, [5, 150, 295], 0].tolist() == [89, 255, 89]
    assert stored(path)["settings"]["fit"] == "config"


def test_the_combined_processor_config_wins_and_is_in_the_digest(saved):
    shutil.copytree(saved[0] / "vit", "m")
    before = cnnviz.load("m").session.model
    nested = json.loads(Path("m/preprocessor_config.json").read_text()) | {"image_mean": [0] * 3}
    Path("m/processor_config.json").write_text(json.dumps({"image_processor": nested}))
    after = cnnviz.load("m").session.model
    assert after.digest != before.digest
    assert after.normalization.mean == (0, 0, 0)


def test_timms_labels_may_be_a_dict(saved):
    shutil.copytree(saved[0] / "resnet", "m")
    edit("m/config.json", label_names={"2": "wasp", "0": "ant"})
    assert cnnviz.load("m").labels == ("ant", "class 1", "wasp")


@pytest.mark.parametrize("name", ["vit", "resnet"])
def test_pytorch_model_bin_is_read_as_weights_only(cli, records, saved, name):
    from safetensors.torch import load_file

    shutil.copytree(saved[0] / name, "m", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(load_file(saved[0] / name / "model.safetensors"), "m/pytorch_model.bin")
    (ours,), (theirs,) = (records("predict", BOTH, "-m", m) for m in ("m", saved[0] / name))
    assert ours["predictions"] == theirs["predictions"]

    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"weight": MakesFolder()}, "m/pytorch_model.bin")
    assert cli("predict", BOTH, "-m", "m").refused("could run any code")
    assert not Path("ran").exists()


ELSEWHERE = {
    "processor": (
        "preprocessor_config.json",
        {"image_processor_type": "OneFormerImageProcessor", "class_info_file": "a.json"},
        "OneFormerImageProcessor",
    ),
    "backbone": (
        "config.json",
        {"model_type": "dpt", "architectures": ["DPTModel"], "backbone": "own/resnet"},
        "backbone",
    ),
    "another type's class": ("config.json", {"architectures": ["DetrModel"]}, "DetrModel"),
}


@pytest.mark.parametrize("trick", ELSEWHERE)
def test_a_config_cannot_point_at_other_files_or_the_hub(cli, saved, requests, trick):
    file, changes, cause = ELSEWHERE[trick]
    edit(shutil.copytree(saved[0] / "vit", Path("m")) / file, **changes)
    assert cli("predict", BOTH, "-m", "m", "--offline").refused(cause)
    assert not requests


def test_the_caller_s_settings_are_left_alone(requests, own_cache):
    environment, random = dict(os.environ), torch.get_rng_state()
    bars = transformers.logging.is_progress_bar_enabled()
    with torch.inference_mode():
        assert cnnviz.load("own/vit").gradcam(BOTH).heatmap.shape == (32, 32)
    assert dict(os.environ) == environment
    assert not constants.HF_HUB_DISABLE_TELEMETRY
    assert transformers.logging.is_progress_bar_enabled() == bars
    assert torch.equal(torch.get_rng_state(), random)


def test_a_batch_gives_what_one_picture_does(records, saved):
    for number in range(10):
        shutil.copy(BOTH, f"{number}.png")
    arguments = ["gradcam", "-m", saved[0] / "resnet", "--layer", "layer2"]
    (alone,), (*_, last) = records(*arguments, BOTH), records(*arguments, ".")
    assert not alone["empty"]
    np.testing.assert_allclose(last["heatmap"], alone["heatmap"], atol=1e-3)


@pytest.mark.parametrize(
    ("problem", "activation"),
    [(None, lambda x: x.softmax(0)), ("multi_label_classification", lambda x: x.sigmoid())],
)
def test_a_sharded_transformers_folder_gives_its_own_probabilities(records, problem, activation):
    model, processor = save_vit("vit", shard="20KB", problem_type=problem)
    assert len(list(Path("vit").glob("*.safetensors"))) > 1
    (logits,) = model(**processor(Image.open(BOTH), return_tensors="pt")).logits.detach()
    (record,) = records("predict", BOTH, "-m", "vit")
    for one in record["predictions"]:
        assert one["label"] == LABELS[one["index"]]
        assert one["probability"] == pytest.approx(
            activation(logits).numpy()[one["index"]], abs=1e-3
        )


@pytest.mark.parametrize("name", ["vit", "resnet"])
def test_every_command_works(cli, records, saved, name):
    model = ["-m", saved[0] / name]
    (record,) = records("gradcam", BOTH, "--score", *model)
    assert record["method"] == ("libra-refined" if name == "vit" else "gradcam")
    assert records("check", BOTH, "--baseline", "cnnviz-out", *model)[0]["passed"]
    assert records("activations", BOTH, *model)
    for subject in (["--filters", "0"], ["--class", "bee", "--method", "pixel"]):
        (sheet,) = records("filters", *subject, "--steps", 2, *model)
        assert not sheet["filters"][0]["dead"]
    missing = "guided" if name == "vit" else "rollout"
    assert cli("gradcam", BOTH, "--method", missing, *model).refused(missing, "occlusion")
    assert cli("predict", BOTH, "--weights", "random", *model).refused("its own weights")


def test_a_backbone_gets_no_random_head(cli, records):
    save_vit("vit", "ViTModel")
    assert cli("predict", BOTH, "-m", "vit").refused("no classifier head")
    assert records("activations", BOTH, "-m", "vit")
    edit("vit/config.json", architectures=["ViTForImageClassification"])
    assert cli("predict", BOTH, "-m", "vit").refused("do not fit", "classifier")


def test_scaling_is_asked_for_where_no_processor_was_saved(cli, records, saved):
    shutil.copytree(saved[0] / "vit", "vit", ignore=shutil.ignore_patterns("preprocessor*"))
    assert cli("predict", BOTH, "-m", "vit").refused("--preprocess")
    assert records("predict", BOTH, "-m", "vit", "--preprocess", "signed")


def cut(path):
    path.write_bytes(path.read_bytes()[:-40])


DAMAGE = {
    "short weights": (lambda f: cut(f / "model.safetensors"), "truncated"),
    "pointer": (
        lambda f: (f / "model.safetensors").write_text(
            "version https://git-lfs.github.com/spec/v1"
        ),
        "git lfs pull",
    ),
    "no weights": (lambda f: (f / "model.safetensors").unlink(), "has no weights"),
    "short config": (lambda f: cut(f / "config.json"), "config.json of m is damaged"),
    "no config": (lambda f: (f / "config.json").unlink(), "has no config.json"),
    "foreign config": (lambda f: (f / "config.json").write_text("{}"), "neither"),
    "own code": (lambda f: edit(f / "config.json", auto_map={"AutoModel": "a.B"}), "own code"),
    "more classes": (
        lambda f: edit(f / "config.json", num_classes=4, id2label=dict(enumerate("abcd"))),
        "cannot load m",
    ),
    "unknown network": (
        lambda f: edit(f / "config.json", architecture="net9", model_type="net9"),
        "net9",
    ),
}


@pytest.mark.parametrize("name", ["vit", "resnet"])
@pytest.mark.parametrize("fault", DAMAGE)
def test_a_damaged_folder_gets_one_line(cli, saved, name, fault):
    damage, cause = DAMAGE[fault]
    damage(shutil.copytree(saved[0] / name, Path("m")))
    result = cli("predict", BOTH, "-m", "m", "--quiet")
    assert result.refused(cause)
    assert len(result.err.splitlines()) == 1


def test_an_index_names_only_files_beside_it(cli, saved):
    shutil.copytree(saved[0] / "vit", "m")
    Path("m/model.safetensors").rename("outside.safetensors")
    index = {"weight_map": {"a": "../outside.safetensors"}}
    Path("m/model.safetensors.index.json").write_text(json.dumps(index))
    assert cli("predict", BOTH, "-m", "m").refused("beside it")


def test_a_missing_extra_gets_the_install_command(cli, saved, monkeypatch):
    monkeypatch.setattr("cnnviz_cli.support.extras.find_spec", lambda name: None)
    for model in (saved[0] / "vit", "timm/resnet18.a1_in1k"):
        assert cli("predict", BOTH, "-m", model).refused('pip install ".[torch]"')


@pytest.mark.parametrize(
    ("library", "version", "name"),
    [("timm", "1.0.9", "resnet"), ("transformers", "4.57.1", "vit")],
)
def test_a_release_with_a_known_hole_opens_nothing(
    cli, saved, own_cache, monkeypatch, library, version, name
):
    monkeypatch.setattr(f"{library}.__version__", version)
    assert cli("predict", BOTH, "-m", saved[0] / name).refused(version, f'install "{library}>=')


def test_transformers_is_told_to_fetch_no_kernels(records, saved, own_cache, monkeypatch):
    told = []
    monkeypatch.setattr(
        transformers.PreTrainedModel, "set_use_kernels", lambda _, use, *rest: told.append(use)
    )
    assert records("predict", BOTH, "-m", saved[0] / "vit")
    assert told == [False]


def test_a_mistyped_path_is_no_hub_name():
    Path("runs").mkdir()
    for path in ("runs/best", "other/model.keras", "./a/b", "a/b/c", "/a", "../a", "~/a", "a"):
        assert hub_name(path) is None
    for name in ("timm/a.b_in1k", "hf-hub:timm/a.b_in1k", "https://huggingface.co/timm/a.b_in1k"):
        assert hub_name(name) == "timm/a.b_in1k"


@pytest.fixture
def requests(own_hub, saved, request):
    """What a hub that holds the saved folders as own/vit and own/resnet is asked.

    A parameter makes it a mirror, which answers for an absent file with that status alone.
    """
    seen, mirror_status = [], getattr(request, "param", None)

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            seen.append((self.path, self.headers["User-Agent"]))
            parts = self.path.split("/")
            file = saved[0] / parts[2] / parts[-1]
            content = file.read_bytes() if file.is_file() else b""
            self.send_response(200 if content else mirror_status or 404)
            if not content and not mirror_status:
                missing = "EntryNotFound" if file.parent.is_dir() else "RepoNotFound"
                self.send_header("X-Error-Code", missing)
            self.send_header("Content-Length", len(content))
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("X-Repo-Commit", "a" * 40)
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    own_hub(Handler)
    return seen


@pytest.mark.parametrize("requests", [None, 404], indirect=True)
def test_the_hub_is_asked_once_and_told_nothing(cli, records, requests):
    assert cli("predict", BOTH, "-m", "own/vit", "--offline").refused("--offline")
    assert not requests
    outputs = [records("gradcam", BOTH, "-m", f"own/{n}")[0]["outputs"] for n in ("vit", "resnet")]
    assert outputs[0] != outputs[1]
    assert not any("torch" in agent for _, agent in requests)
    requests.clear()
    assert records("predict", BOTH, "-m", "own/vit")[0]["model"] == "own/vit"
    assert not requests
    assert cli("predict", BOTH, "-m", "own/other").refused("own/other does not exist")


@pytest.mark.parametrize("requests", [403], indirect=True)
def test_a_file_that_a_mirror_withholds_is_not_taken_for_absent(cli, requests):
    assert cli("predict", BOTH, "-m", "own/vit").refused("did not give it")
