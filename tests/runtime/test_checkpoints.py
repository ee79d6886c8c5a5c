"""PyTorch checkpoints as people save them, against PyTorch's logits and autograd's maps."""

import argparse
import datetime
import enum
import functools
import os
import re
import sys
import tomllib
from collections import OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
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


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("zipped", [True, False])
def test_a_call_inside_the_file_is_never_made(cli, tiny, zipped, protocol):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    saved = {"model": tiny.state_dict(), "note": MakesFolder()}
    torch.save(saved, "m.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert cli("predict", "cat.png", "-m", "m.pt", "--arch", TINY).refused("mkdir", "any code")
    assert not Path("ran").exists()


def test_a_class_or_method_inside_the_file_is_never_called(records, tiny):
    import logging

    class MakesFile:
        def __reduce__(self):
            return logging.FileHandler, ("ran",)

    class MakesFolder:
        def __reduce__(self):
            return Path("ran").mkdir, ()

    torch.save({"model": tiny.state_dict(), "log": MakesFile(), "out": MakesFolder()}, "m.pt")
    assert records("predict", "cat.png", "-m", "m.pt", "--arch", TINY)
    assert not Path("ran").exists()


def test_a_settings_file_that_was_only_found_may_name_a_librarys_network(cli, records, tiny, own):
    save("bare.pth", tiny.state_dict())
    Path("cnnviz.toml").write_text(f'model = "bare.pth"\narch = "{TINY}"\n')
    assert records("predict", "cat.png")
    Path("cnnviz.toml").write_text('model = "weights.pth"\narch = "train.py:Net"\n')
    assert cli("predict", "cat.png").refused("--config")


class Stage(enum.Enum):
    FIT = "fit"


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_harmless_objects_beside_the_weights_need_no_trust(cli, tiny, zipped, protocol):
    arguments = argparse.Namespace(data=Path("data"), class_names=["a", "b", "c"])
    arguments.itself = arguments
    saved = {
        "model": dict(tiny.named_parameters()) | dict(tiny.named_buffers()),
        "args": arguments,
        "date": datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC),
        "more": [Stage.FIT, deque([1]), {2}, b"3", np.ones(2), np.random.default_rng(0), range(2)],
        "step": functools.partial(nn.functional.relu, inplace=True),
        "loss": nn.CrossEntropyLoss(torch.ones(3)),
    }
    torch.save(saved, "m.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    result = cli("predict", "cat.png", "-m", "m.pt", "--arch", TINY, *SMALL, "--json")
    assert (result.code, "protocol" in result.err) == (0, False), result
    (record,) = result.records
    np.testing.assert_allclose(by_index(record, "logit"), tiny(UNIT)[0].detach(), atol=1e-3)
    assert by_index(record, "label") == ["a", "b", "c"]


PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@settings(max_examples=20)
@given(PLAIN, st.sampled_from(["float16", "bfloat16", "int64", "uint16"]), st.booleans())
def test_plain_data_and_tensors_come_back_as_they_were_saved(data, dtype, zipped):
    from cnnviz_cli.runtime.torch.weights import read_weights

    zipped |= dtype == "uint16"  # which PyTorch cannot read back from the old format
    view = torch.arange(12).to(getattr(torch, dtype)).reshape(3, 4).T[1:]
    torch.save([data, view], "m.pt", pickle_protocol=4, _use_new_zipfile_serialization=zipped)
    found, tensor = read_weights(Path("m.pt"))
    assert (found, tensor.dtype, tensor.tolist()) == (data, view.dtype, view.tolist())


def test_a_file_that_holds_its_own_classes_says_so(cli):
    Path("m.pt").write_bytes(b"\x80\x02cdill._dill\n_create_type\n)R)\x81.")
    assert cli("predict", "cat.png", "-m", "m.pt", "--arch", TINY).refused("its own classes")


def test_a_wrong_checksum_is_refused_and_an_absent_one_is_not(cli, records, tiny):
    options = ["-m", "m.pt", "--arch", TINY, *SMALL]
    torch.save(tiny.state_dict(), "m.pt")
    bias = tiny.fc.bias.detach().numpy().tobytes()
    Path("m.pt").write_bytes(Path("m.pt").read_bytes().replace(bias, bias[::-1]))
    for trust in ([], ["--trust-model"]):
        assert cli("predict", "cat.png", *options, *trust).refused("damaged", "checksum")
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(training_state(tiny.state_dict()), "m.pt")
    np.testing.assert_allclose(logits_of(records, *options), tiny(UNIT)[0].detach(), atol=1e-3)


@pytest.mark.parametrize(("library", "version"), [("torch", "2.9.1+cpu"), ("timm", "1.0.9")])
def test_a_release_with_a_known_hole_opens_nothing(
    cli, tiny, own_cache, monkeypatch, library, version
):
    save("bare.pth", tiny.state_dict())
    monkeypatch.setattr(f"{library}.__version__", version)
    assert cli("predict", "cat.png", "-m", "bare.pth", "--arch", TINY).refused(version, "pip")


def saved_with(module, tensors=(), **hyperparameters):
    state = prefixed("model.", module.state_dict()) | dict(tensors)
    torch.save({"state_dict": state, "hyper_parameters": Hyperparameters(hyperparameters)}, "m.pt")
    return "predict", "cat.png", "-m", "m.pt", "--arch", TINY


@pytest.mark.parametrize(
    ("signs", "function"),
    [
        ({"tensors": {"criterion.pos_weight": torch.ones(3)}}, torch.sigmoid),
        ({"tensors": {"pos_weight": torch.ones(3)}, "loss": "bce"}, torch.sigmoid),
        ({"task": "multilabel"}, torch.sigmoid),
        ({"loss": "cross_entropy", "task": "multiclass"}, lambda x: x.softmax(0)),
        ({"loss": nn.BCEWithLogitsLoss()}, None),
        ({"loss": "mse"}, None),
        ({"task": "multiclass", "multi_label": True}, None),
    ],
)
def test_the_loss_and_task_say_what_the_scores_are_or_it_is_asked(
    cli, records, tiny, signs, function
):
    command = [*saved_with(tiny, **signs), *SMALL]
    if not function:
        assert cli(*command).refused('output = "?"')
        command, function = [*command, "--output", "multilabel-logits"], torch.sigmoid
    expected = function(tiny(UNIT)[0]).detach()
    np.testing.assert_allclose(by_index(*records(*command)), expected, atol=1e-3)


def test_the_size_scaling_and_names_in_the_hyperparameters_are_used(records, tiny):
    scaling = {"mean": [0.1, 0.2, 0.3], "std": (0.5, 0.4, 0.3)}
    names = {"idx_to_class": {2: "c", 0: "a", 1: "b"}}
    (record,) = records(*saved_with(tiny, img_size=64, data=scaling, **names))
    expected = tiny(torchvision.transforms.Normalize(**scaling)(UNIT))[0].detach()
    np.testing.assert_allclose(by_index(record, "logit"), expected, atol=1e-3)
    assert by_index(record, "label") == ["a", "b", "c"]
    assert "usual" not in str(record["notices"])


def test_hyperparameters_that_leave_doubt_are_asked_about_together(cli, records, tiny):
    in_levels = {"mean": [124, 116, 104], "std": [58, 57, 57]}
    orders = {"classes": ["b", "a", "c"], "class_to_idx": {"a": 0, "b": 1, "c": 2}}
    command = saved_with(tiny, img_size=96, crop_size=64, loss="bce", **in_levels, **orders)
    assert asked(cli(*command)) == ["input-size", "preprocess", "output"]
    (record,) = records(*command, *SMALL, "--output", "logits")
    assert by_index(record, "label") == ["class 0", "class 1", "class 2"]


KEYS = st.sampled_from(["img_size", "input_size", "mean", "std", "classes", "id2label", "loss"])


@given(st.dictionaries(KEYS, PLAIN | st.lists(st.integers(0, 300), max_size=3)))
def test_any_hyperparameters_give_only_usable_settings(table):
    from cnnviz_cli.runtime.torch.metadata import Metadata

    metadata = Metadata({"hyper_parameters": table})
    assert metadata.size() in {None, *metadata.sizes()}
    assert all(min(size) > 1 for size in metadata.sizes())
    assert all(isinstance(name, str) for names in metadata.label_lists() for name in names)
    assert all(len(mean) == len(std) for mean, std in metadata.scalings())
    assert all(metadata.problems([]))


def asked(result):
    """The keys of the lines for cnnviz.toml in a refusal."""
    assert result.refused("cnnviz.toml")
    return list(tomllib.loads(result.err.partition("as options:")[2]))


def test_all_that_is_missing_is_asked_for_at_once(cli, records, own):
    command = ["predict", "cat.png", "-m", "weights.pth", "--arch", "train.py:Net"]
    assert asked(cli(*command, "--input-size", 64)) == ["preprocess", "output"]
    assert asked(cli(*command, "--preprocess", "unit")) == ["input-size", "output"]
    result = cli(*command)
    assert asked(result) == ["input-size", "preprocess", "output"]
    lines = result.err.partition("as options:")[2].replace("# labels", "labels")
    for answer in ("64", '"unit"', '"logits"', '"a"', '"b", "c"'):
        lines = lines.replace('"?"', answer, 1)
    Path("cnnviz.toml").write_text(lines)
    (record,) = records(*command)
    np.testing.assert_allclose(by_index(record), own(UNIT)[0].softmax(0).detach(), atol=1e-3)
    assert by_index(record, "label") == ["a", "b", "c"]


def test_a_network_of_one_unknown_size_is_asked_everything(cli):
    layers = "nn.Sequential(nn.Flatten(), nn.Linear(300, 2))"
    Path("net.py").write_text(f"from torch import nn\nnet = {layers}")
    torch.save(nn.Sequential(nn.Flatten(), nn.Linear(300, 2)).state_dict(), "m.pt")
    result = cli("predict", "cat.png", "-m", "m.pt", "--arch", "net.py:net")
    assert asked(result) == ["input-size", "preprocess", "output"]


def dropped(features):
    return nn.Sequential(nn.Dropout(), nn.Linear(features, 3))


def with_head(arch, slot, head, beside=False):
    module = build(arch)
    module.set_submodule(slot, nn.Identity() if beside else head)
    return (nn.Sequential(OrderedDict(backbone=module, head=head)) if beside else module).eval()


SHUFFLE, MOBILE = "torchvision/shufflenet_v2_x0_5", "torchvision/mobilenet_v3_small"
HEADS = {
    "dropout": lambda: (SHUFFLE, "fc", dropped(1024)),
    "no bias": lambda: (SHUFFLE, "fc", nn.Linear(1024, 3, bias=False)),
    "bare classifier": lambda: (MOBILE, "classifier", nn.Linear(576, 3)),
    "dropout at the end": lambda: (MOBILE, "classifier.3", dropped(1024)),
    "beside": lambda: (MOBILE, "classifier", dropped(576), True),
    "timm": lambda: ("timm/test_convnext", "head.fc", dropped(64)),
    "timm beside": lambda: (TINY, "fc", nn.Linear(96, 3, bias=False), True),
}


@pytest.mark.parametrize("name", HEADS)
def test_the_usual_heads_need_no_code(records, name):
    torch.manual_seed(0)
    arch, *head = HEADS[name]()
    module = with_head(arch, *head)
    weights = module.state_dict()
    average = {key: 0 * tensor for key, tensor in weights.items()}
    torch.save(prefixed("ema.", average) | prefixed("model.", weights), "m.pt")
    found = logits_of(records, "-m", "m.pt", "--arch", arch, *SMALL)
    np.testing.assert_allclose(found, module(UNIT)[0].detach(), atol=1e-3)


def test_without_arch_the_network_under_a_usual_head_is_listed(cli):
    torch.save(with_head(SHUFFLE, "fc", dropped(1024), beside=True).state_dict(), "m.pt")
    assert cli("predict", "cat.png", "-m", "m.pt").refused(f"--arch {SHUFFLE}")


def test_what_follows_a_heads_only_layer_is_asked(cli):
    head = nn.Sequential(nn.Linear(96, 3), nn.Sigmoid())
    torch.save(with_head(TINY, "fc", head).state_dict(), "m.pt")
    assert asked(cli("predict", "cat.png", "-m", "m.pt", "--arch", TINY)) == ["output"]


def test_a_name_in_the_file_is_not_printed_as_code(cli):
    module = with_head(TINY, "fc", nn.Identity())
    head = nn.Sequential(nn.Linear(96, 8), nn.Linear(8, 3)).state_dict()
    torch.save(prefixed("a=print(1),b.", module.state_dict()) | prefixed("head.", head), "m.pt")
    result = cli("predict", "cat.png", "-m", "m.pt", "--arch", TINY)
    assert result.refused("does not fit")
    assert "def build" not in result.err


@pytest.mark.parametrize(
    ("arch", "slot", "features", "beside"),
    [(SHUFFLE, "fc", 1024, False), (MOBILE, "classifier", 576, False), (TINY, "fc", 96, True)],
)
def test_a_head_that_weights_cannot_show_gets_code_to_complete(
    cli, records, arch, slot, features, beside
):
    head = nn.Sequential(nn.Linear(features, 8), nn.Tanh(), nn.Dropout(), nn.Linear(8, 3))
    module = with_head(arch, slot, head, beside)
    torch.save(module.state_dict(), "m.pt")
    result = cli("predict", "cat.png", "-m", "m.pt", "--arch", arch)
    assert result.refused("net.py:build")
    code = result.err.partition("training:\n")[2]
    options = ["-m", "m.pt", "--arch", "net.py:build", *SMALL, "--output", "logits"]
    Path("net.py").write_text(code)
    assert cli("predict", "cat.png", *options).refused("net.py")
    Path("net.py").write_text(code.replace("...", "nn.Tanh()"))
    np.testing.assert_allclose(logits_of(records, *options), module(UNIT)[0].detach(), atol=1e-3)


@pytest.mark.slow
def test_transform_input_is_read_or_asked(cli, records):
    arch = "torchvision/googlenet"
    module = build(arch, aux_logits=False, init_weights=False, transform_input=True)
    torch.save(module.state_dict(), "m.pt")
    torch.save({"model": module.state_dict(), "config": {"transform_input": True}}, "says.pt")
    result = cli("predict", "cat.png", "-m", "m.pt", "--arch", arch)
    assert asked(result) == ["arch"]
    published, scratch = re.findall(rf"{arch}\.\w+", result.err)
    for file, tagged, module.transform_input in (
        ("m.pt", published, True),
        ("m.pt", scratch, False),
        ("says.pt", arch, True),
    ):
        found = logits_of(records, "-m", file, "--arch", tagged, *SMALL)
        np.testing.assert_allclose(found, module(UNIT)[0].detach(), atol=1e-3)
    assert cli("predict", "cat.png", "-m", "m.pt", "--arch", f"{arch}.V9").refused("IMAGENET1K_V1")


@pytest.mark.parametrize(
    ("name", "options"),
    [("lraspp_mobilenet_v3_large", {}), ("deeplabv3_mobilenet_v3_large", {"aux_loss": True})],
)
def test_torchvisions_segmenters_give_their_own_masks(records, name, options):
    module = build(f"torchvision/{name}", weights_backbone=None, **options)
    torch.save(module.state_dict(), "m.pt")
    (record,) = records("predict", "cat.png", "-m", "m.pt", "--arch", f"torchvision/{name}", *SMALL)
    shares = module(UNIT)["out"].argmax(1).flatten().bincount(minlength=3) / 64**2
    np.testing.assert_allclose(by_index(record), shares, atol=2e-3)
