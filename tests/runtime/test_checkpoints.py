"""PyTorch checkpoints as people save them, against PyTorch's logits and autograd's maps."""

import argparse
import os
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import SAMPLES, by_index

import cnnviz_cli as cnnviz

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")
torchvision = pytest.importorskip("torchvision")
safetensors = pytest.importorskip("safetensors.torch")
nn = torch.nn

PICTURE = Image.open(SAMPLES / "chelsea.png").convert("RGB").resize((64, 64))
UNIT = torchvision.transforms.ToTensor()(PICTURE)[None]
SMALL = ["--input-size", 64, "--preprocess", "unit"]
TINY = "timm/test_resnet"
OWN_NETWORK = """
from torch import nn

class Net(nn.Module):
    def __init__(self, num_classes=10):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(3, 4, 8, 8), nn.Linear(4, num_classes)

    def forward(self, x):
        return self.fc(self.conv(x).relu().mean((2, 3)))

if __name__ == "__main__":
    raise SystemExit("training must not start")
"""


class Hyperparameters(dict):
    """As Lightning's AttributeDict."""


def prefixed(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


def training_state(weights):
    optimiser = torch.optim.Adam([nn.Parameter(torch.ones(1))])
    optimiser.param_groups[0]["params"][0].grad = torch.ones(1)
    optimiser.step()
    return {
        "model_state_dict": weights,
        "optimizer": optimiser.state_dict(),
        "args": argparse.Namespace(data=Path("data")),
        "history": defaultdict(list, accuracy=[np.float64(0.9), np.ones(2)]),
    }


def lightning(weights):
    state = prefixed("model.", weights) | {"criterion.weight": torch.ones(3)}
    return {"state_dict": state, "hyper_parameters": Hyperparameters(rate=0.1)}


WAYS = {
    "bare.pth": lambda weights: weights,
    "parallel.pt": lambda weights: {"model": prefixed("module.", weights)},
    "compiled.bin": lambda weights: prefixed("_orig_mod.module.", weights),
    "training.pth.tar": training_state,
    "lightning.ckpt": lightning,
    "model.safetensors": lambda weights: weights,
}


def save(name, weights):
    write = safetensors.save_file if name.endswith("safetensors") else torch.save
    write(WAYS[name](weights), name)


def build(arch, **options):
    torch.manual_seed(0)
    library, name = arch.split("/")
    make = timm.create_model if library == "timm" else torchvision.models.get_model
    module = make(name, **{"num_classes": 3} | options)
    for weight in module.parameters():  # some start at zero, which would hide a mistake
        weight.data += 0.05 * torch.randn_like(weight)
    for part in module.modules():
        part.momentum = 1.0
    module(torch.cat([UNIT, torch.rand(3, 3, 64, 64)])[:, : options.get("in_chans", 3)])
    return module.eval()


@pytest.fixture(autouse=True)
def _picture(_in_scratch_folder):
    PICTURE.save("cat.png")


@pytest.fixture(scope="module")
def tiny():
    return build(TINY)


def logits_of(records, *options):
    return by_index(records("predict", "cat.png", *options)[0], "logit")


@pytest.mark.parametrize("name", WAYS)
def test_each_way_of_saving_gives_pytorchs_logits(records, tiny, name):
    save(name, tiny.state_dict())
    found = logits_of(records, "-m", name, "--arch", TINY, *SMALL)
    np.testing.assert_allclose(found, tiny(UNIT)[0].detach(), atol=1e-3)


FAMILIES = {
    "torchvision/resnet18": "layer3",
    "torchvision/mobilenet_v3_small": "features.8",
    "torchvision/squeezenet1_1": "features",
    "torchvision/mnasnet0_5": "layers.11",
    "timm/test_convnext": "stages.2",
    "timm/test_efficientnet": "blocks.3",
}


@pytest.mark.slow
@pytest.mark.parametrize("arch", FAMILIES)
def test_each_family_saved_in_each_way_gives_autograds_map(arch):
    module, seen = build(arch), []
    module.get_submodule(FAMILIES[arch]).register_forward_hook(lambda *call: seen.append(call[2]))
    (logits,) = module(UNIT)
    gradients = (torch.autograd.grad(logit, seen, retain_graph=True)[0] for logit in logits)
    heats = [(g.mean((2, 3), True) * seen[0]).sum(1)[0].relu().detach() for g in gradients]
    assert any(heat.any() for heat in heats)
    for way in WAYS:
        save(way, module.state_dict())
        lens = cnnviz.load(way, arch=arch, input_size=64, preprocess="unit")
        found = lens.gradcam(PICTURE, [0, 1, 2], layer=FAMILIES[arch]).maps
        for result, heat, logit in zip(found, heats, logits, strict=True):
            np.testing.assert_allclose(result.heatmap, heat / (heat.max() or 1), atol=1e-3)
            assert result.prediction.logit == pytest.approx(logit.item(), abs=1e-3)


def test_the_published_size_and_scaling_are_assumed_and_said(records):
    module = build("torchvision/squeezenet1_1")
    torch.save({"model": module.state_dict(), "class_to_idx": {"b": 1, "a": 0, "c": 2}}, "m.pt")
    (record,) = records("predict", "cat.png", "-m", "m.pt", "--arch", "torchvision/squeezenet1_1")
    steps = torchvision.transforms
    scaled = steps.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    inputs = scaled(steps.ToTensor()(steps.Resize((224, 224))(PICTURE)))
    expected = module(inputs[None])[0].softmax(0).detach()
    np.testing.assert_allclose(by_index(record), expected, atol=1e-3)
    assert by_index(record, "label") == ["a", "b", "c"]
    assert "usual size (224×224) and scaling" in record["notices"][0]


def test_a_grey_network_with_one_logit(records):
    module = build(TINY, in_chans=1, num_classes=1)
    save("bare.pth", module.state_dict())
    scaling = ["--input-size", 64, "--mean", 0.1307, "--std", 0.3081]
    (record,) = records("predict", "cat.png", "-m", "bare.pth", "--arch", TINY, *scaling)
    grey = torchvision.transforms.ToTensor()(PICTURE.convert("L"))[None]
    expected = module((grey - 0.1307) / 0.3081).sigmoid().item()
    assert by_index(record)[1] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("in_one_dict", [False, True])
def test_of_two_sets_the_one_that_is_taken_is_named(cli, records, tiny, in_one_dict):
    weights = tiny.state_dict()
    average = weights | {"fc.bias": weights["fc.bias"] + 1}
    both = {"ema": average, "model": weights}
    if in_one_dict:
        both = prefixed("ema.module.", average) | prefixed("model.", weights)
    torch.save(both, "m.pt")
    options = ["-m", "m.pt", "--arch", TINY, *SMALL]
    (record,) = records("predict", "cat.png", *options)
    assert "'model' is used. For another, pass --weights ema" in record["notices"][0]
    expected = tiny(UNIT)[0].detach()
    np.testing.assert_allclose(by_index(record, "logit"), expected, atol=1e-3)
    found = logits_of(records, *options, "--weights", "ema")
    np.testing.assert_allclose(found, expected + 1, atol=1e-3)
    assert cli("predict", "cat.png", *options, "--weights", "best").refused("'model' and 'ema'")


MISFITS = {
    "lacks bn1.weight": lambda w: {k: v for k, v in w.items() if k != "bn1.weight"},
    "no use for extra.weight": lambda w: w | {"extra.weight": torch.ones(2, 2)},
    "no use for head.weight": lambda w: prefixed("body.", w) | {"head.weight": torch.ones(2, 3)},
    "fc.weight is 3×5 in the file": lambda w: w | {"fc.weight": torch.ones(3, 5)},
}


@pytest.mark.parametrize("cause", MISFITS)
def test_every_weight_must_be_used_and_every_parameter_filled(cli, tiny, cause):
    torch.save(MISFITS[cause](tiny.state_dict()), "m.pt")
    assert cli("predict", "cat.png", "-m", "m.pt", "--arch", TINY).refused(cause, "FILE.py:NAME")


def test_without_arch_the_networks_that_fit_are_listed(cli):
    save("lightning.ckpt", torchvision.models.resnet18(num_classes=2).state_dict())
    fits = ["--arch torchvision/resnet18", "--arch timm/resnet18"]
    result = cli("predict", "cat.png", "-m", "lightning.ckpt")
    assert result.refused(*fits)
    assert "resnet34" not in result.err
    assert cli("predict", "cat.png", "-m", "lightning.ckpt", "--arch", TINY).refused(*fits)


@pytest.mark.parametrize(
    ("model", "arch", "cause"),
    [
        ("bare.pth", "resnet18", "torchvision/resnet18"),
        ("bare.pth", "torchvision/resnet81", "Did you mean resnet18"),
        ("bare.pth", "absent.py:Net", "--arch absent.py does not exist"),
        ("resnet50", TINY, "--model FILE"),
        ("absent.pth", TINY, "does not exist"),
        ("short.pth", TINY, "truncated"),
        ("script.pt", TINY, "TorchScript"),
        ("empty.pt", TINY, "no weights"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_mistake_gets_the_way_out(cli, tiny, model, arch, cause):
    save("bare.pth", tiny.state_dict())
    Path("short.pth").write_bytes(Path("bare.pth").read_bytes()[:-99])
    torch.jit.trace(nn.Linear(1, 1), torch.ones(1)).save("script.pt")
    torch.save({"epoch": 3}, "empty.pt")
    assert cli("predict", "cat.png", "-m", model, "--arch", arch).refused(cause)


@pytest.fixture
def own(monkeypatch):
    """The user's network, as their training script would have it."""
    Path("train.py").write_text(OWN_NETWORK)
    names = {"__name__": "train"}
    exec(OWN_NETWORK, names)
    names["Net"].__module__ = "__main__"
    monkeypatch.setattr(sys.modules["__main__"], "Net", names["Net"], raising=False)
    module = names["Net"](num_classes=3)
    torch.save(module.state_dict(), "weights.pth")
    torch.save(module, "whole.pth")
    monkeypatch.delattr(sys.modules["__main__"], "Net")
    return module


def test_the_users_own_network_works_with_every_command(cli, records, own):
    options = ["-m", "weights.pth", "--arch", "train.py:Net", *SMALL, "--output", "logits"]
    np.testing.assert_allclose(logits_of(records, *options), own(UNIT)[0].detach(), atol=1e-3)
    assert records("gradcam", "cat.png", *options)[0]["layer"] == "conv:relu"
    assert records("check", "cat.png", "--baseline", "cnnviz-out", *options)[0]["passed"]
    assert records("activations", "cat.png", *options)
    assert records("filters", "--steps", 2, *options)
    before = cnnviz.load("weights.pth", arch="train.py:Net", input_size=64).session.model.digest
    Path("train.py").write_text(OWN_NETWORK.replace("relu", "tanh"))
    lens = cnnviz.load("weights.pth", arch="train.py:Net", input_size=64)
    assert lens.session.model.digest != before
    assert "conv:tanh" in lens.layers


def test_a_pickled_module_needs_trust(cli, records, own):
    command = ["predict", "cat.png", "-m", "whole.pth", *SMALL]
    assert cli(*command).refused("pickled module", "--trust-model")
    assert cli(*command, "--trust-model").refused("Net", "--code FILE.py")
    for code in (["--code", "train.py"], ["--arch", "train.py:Net"]):
        found = logits_of(records, *command[2:], "--trust-model", *code)
        np.testing.assert_allclose(found, own(UNIT)[0].detach(), atol=1e-3)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_call_inside_the_file_is_never_made(cli, tiny, zipped):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    saved = {"model": tiny.state_dict(), "note": MakesFolder()}
    torch.save(saved, "m.pt", _use_new_zipfile_serialization=zipped)
    assert cli("predict", "cat.png", "-m", "m.pt", "--arch", TINY).refused("--trust-model")
    assert not Path("ran").exists()


def test_a_class_inside_the_file_is_never_built(records, tiny):
    import logging

    class MakesFile:
        def __reduce__(self):
            return logging.FileHandler, ("ran",)

    torch.save({"model": tiny.state_dict(), "log": MakesFile()}, "m.pt")
    assert records("predict", "cat.png", "-m", "m.pt", "--arch", TINY)
    assert not Path("ran").exists()


def test_a_settings_file_that_was_only_found_may_name_a_librarys_network(cli, records, tiny, own):
    save("bare.pth", tiny.state_dict())
    Path("cnnviz.toml").write_text(f'model = "bare.pth"\narch = "{TINY}"\n')
    assert records("predict", "cat.png")
    Path("cnnviz.toml").write_text('model = "weights.pth"\narch = "train.py:Net"\n')
    assert cli("predict", "cat.png").refused("--config")
