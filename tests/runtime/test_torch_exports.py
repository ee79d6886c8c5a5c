"""A PyTorch model's usual jobs as ONNX files, against the live module."""

import numpy as np
import pytest
from support import SAMPLES, imported_by, run_process

import cnnviz_cli as cnnviz
from cnnviz_cli.runtime.jobs import Forward, LayerGradient
from cnnviz_cli.runtime.onnx.program import OnnxJob
from cnnviz_cli.support import machine

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")
pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")
nn = torch.nn

IMAGES = np.random.default_rng(0).random((3, 1, 33, 33, 3), np.float32)
HEADS = {
    "dense": lambda: [nn.Flatten(), nn.Linear(256, 9), nn.BatchNorm1d(9), nn.ReLU(True)],
    "normed": lambda: [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LayerNorm(4), nn.Linear(4, 9)],
    "strided": lambda: [nn.Conv2d(4, 4, 3, 2), nn.Hardswish(), nn.Flatten(), nn.Linear(36, 9)],
}


class Moody(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > -1000 else -x)


def export(module, job_of):
    from cnnviz_cli.runtime.torch.exporting import as_onnx

    lens = cnnviz.load(
        module.requires_grad_(False), input_size=33, preprocess="unit", output="logits"
    )
    job = job_of(lens.session.model.head, ("1",))
    return OnnxJob(as_onnx(lens.session.probe.backend._calls, job, IMAGES[:2]), 1)


@pytest.mark.parametrize("head", HEADS)
def test_an_exported_gradient_is_autograds_on_another_picture(head):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.ReLU(), *HEADS[head](), nn.Linear(9, 3)).eval()
    maps = module[:2](torch.from_numpy(IMAGES[2]).permute(0, 3, 1, 2))
    (expected,) = torch.autograd.grad(module[2:](maps)[0, 1], maps)
    inputs = [IMAGES[2], np.float32([[0, 1, 0]]), maps.detach().permute(0, 2, 3, 1).numpy()]
    (found,) = export(module, LayerGradient).run(inputs)
    assert expected.any()
    np.testing.assert_allclose(found, expected.permute(0, 2, 3, 1), atol=1e-6)


def test_a_model_whose_steps_depend_on_the_picture_is_not_exported():
    """No sample would take the other branch, so comparing the numbers cannot notice it."""
    module = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.ReLU(), nn.Flatten(), Moody(256, 3))
    with pytest.raises(RuntimeError, match="data-dependent"):
        export(module, Forward)


def test_a_failed_export_leaves_standard_output_to_the_records(capfd):
    module = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(256, 3))
    module[3].register_forward_hook(lambda part, given, scores: scores + scores.abs().lgamma())
    with pytest.raises(Exception, match="lgamma"):
        export(module, Forward)
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize("fault", ["import", "exporter", "disk", "file"])
def test_any_failure_of_the_export_costs_only_speed(records, own_cache, monkeypatch, fault):
    from cnnviz_cli.runtime.torch import exporting

    torch.manual_seed(0)
    torch.save(timm.create_model("test_resnet", num_classes=3).state_dict(), "best.pth")
    run = ["gradcam", SAMPLES / "chelsea.png", "-m", "best.pth", "--arch", "timm/test_resnet"]
    (live,) = records(*run)
    tried = []

    def broken(*arguments):
        tried.append(arguments)
        if fault == "file":
            return b"no model"
        raise OSError("no room") if fault == "disk" else AttributeError("it has moved")

    monkeypatch.setattr(machine, "is_own_process", True)
    monkeypatch.setattr(exporting, "as_onnx", broken)
    if fault == "import":
        monkeypatch.delattr(exporting, "as_onnx")
    for _ in range(3):
        (found,) = records(*run)
        assert np.allclose(found["heatmap"], live["heatmap"], atol=1e-3)
    # Each of the two jobs is tried once, unless the fault may pass.
    assert len(tried) == {"import": 0, "disk": 4}.get(fault, 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "test_vit"])
def test_a_repeat_call_needs_no_pytorch(records, name):
    torch.manual_seed(0)
    torch.save(timm.create_model(name, num_classes=3).state_dict(), "best.pth")
    run = ["gradcam", SAMPLES / "chelsea.png", "-m", "best.pth", "--arch", f"timm/{name}"]
    live = records(*run, "--top", 3)
    for _ in range(2):
        repeated = run_process(*run, "--top", 3, "--json").records
    for ours, theirs in zip(repeated, live, strict=True):
        assert ours["class"]["logit"] == pytest.approx(theirs["class"]["logit"], abs=1e-4)
        assert np.allclose(ours["heatmap"], theirs["heatmap"], atol=1e-3)
    modules, code = imported_by(*run)
    assert (code, "torch" in modules) == (0, False)
