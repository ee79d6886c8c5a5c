"""Live PyTorch modules: heads, layouts, branches and gradients, against plain PyTorch."""

import copy

import numpy as np
import pytest

from cnnviz_cli.engine.explain import default_method, explain, usable_methods
from cnnviz_cli.engine.question import Question, Subject
from cnnviz_cli.models.layers import cam_layers
from cnnviz_cli.models.targets import Target
from cnnviz_cli.runtime.opening import open_probe
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.support.errors import CnnvizError

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")
nn = torch.nn

PIXELS = np.random.default_rng(0).uniform(0, 255, (32, 32, 3)).astype(np.float32)
BATCH = torch.tensor(PIXELS / 255).permute(2, 0, 1)[None]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def opened(module, **options):
    return open_probe(module, input_size=Size(32, 32), preprocess="unit", **options)


def subject_of(probe, layer=None):
    return Subject(probe, PIXELS, cam_layers(probe.model, layer))


def convolutional(*ending):
    return nn.Sequential(
        *(nn.Conv2d(3, 6, 3, 2, 1), nn.BatchNorm2d(6), nn.ReLU(inplace=True)),
        *(nn.Conv2d(6, 8, 3, 2, 1), nn.ReLU(inplace=True), nn.Dropout()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3), *ending),
    )


class Calling(nn.Module):
    def __init__(self, call, **parts):
        super().__init__()
        self.call = call
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.call(self, x)


def test_a_module_is_left_as_it_was_and_seen_as_it_is():
    module = convolutional()
    module[5].eval()
    module[0].requires_grad_(False)
    state, random = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    flags = [part.training for part in module.modules()]
    probe = opened(module)
    for method in ("gradcam", "guided"):
        explain(Question(subject_of(probe), Target(0)), method)
    assert [part.training for part in module.modules()] == flags
    assert not any(part._forward_hooks for part in module.modules())
    assert all(weight.grad is None for weight in module.parameters())
    assert all(torch.equal(state[key], value) for key, value in module.state_dict().items())
    assert torch.equal(random, torch.get_rng_state())
    digest = probe.backend.digest
    module[3].weight.data.mul_(-2)
    np.testing.assert_allclose(probe.logits([PIXELS]), module.eval()(BATCH).detach(), atol=1e-5)
    probe.backend.refresh()
    assert probe.backend.digest != digest


@pytest.mark.parametrize(
    ("ending", "kind"),
    [
        (nn.Identity, "values"),
        (lambda: nn.Softmax(1), "softmax"),
        (lambda: nn.LogSoftmax(1), "softmax"),
        (nn.Sigmoid, "multilabel"),
    ],
)
def test_the_logits_are_what_the_ending_squashes(ending, kind):
    module = convolutional(ending()).eval()
    module[8].weight.data.mul_(1000)  # saturates it
    probe = opened(module)
    assert probe.model.head.kind == kind
    np.testing.assert_allclose(probe.logits([PIXELS]), module[:9](BATCH).detach(), rtol=1e-4)


def test_a_layer_is_read_before_the_next_changes_it_in_place():
    module = convolutional().eval()
    subject = subject_of(opened(module), "3")
    maps = module[:4](BATCH).detach().requires_grad_()
    module[4:](maps.clone())[0, 1].backward()
    for ours, theirs in ((subject.forward.maps, maps), (subject.gradients(Target(1)), maps.grad)):
        np.testing.assert_allclose(ours[0], theirs[0].detach().permute(1, 2, 0), atol=1e-6)
    # Two strides of 2, padded by 1, centre cell i on pixel 4i.
    centres = subject.forward.taps[0].placement.points((8, 8))[0, 0] * 32
    np.testing.assert_allclose(centres, 4 * np.arange(8) + 0.5, atol=1e-3)


def test_guided_gradients_pass_only_what_is_positive():
    module = convolutional().eval()
    (ours,) = opened(module).pixel_gradient([PIXELS], [Target(2)], "guided").at_pixels
    for relu in (module[2], module[4]):
        relu.inplace = False
        relu.register_full_backward_hook(lambda part, given, _: (given[0].clamp(min=0),))
    image = BATCH.clone().requires_grad_()
    module(image)[0, 2].backward()
    np.testing.assert_allclose(ours * 255, image.grad[0].permute(1, 2, 0), atol=1e-7)


def test_every_branch_is_covered_where_it_looks():
    def call(self, x):
        with torch.no_grad():  # as for a frozen backbone
            mirrored = self.a(x.flip(3)).mean((2, 3))
        features = torch.zeros(len(x), 8)
        features[:, :4], features[:, 4:] = mirrored, self.b(x[:, :, 16:]).mean((2, 3))
        return self.head(features)

    a, b = nn.Conv2d(3, 4, 8, 8), nn.Conv2d(3, 4, 4, 4)
    module = Calling(call, a=a, b=b, head=nn.Linear(8, 2))
    subject = subject_of(opened(module))
    mirrored, lower = subject.forward.taps
    np.testing.assert_allclose(mirrored.placement.points((4, 4))[:, 0, 0] * 32, (28, 4), atol=1e-3)
    np.testing.assert_allclose(lower.placement.points((4, 8))[:, 0, 0] * 32, (2, 18), atol=1e-3)
    gradient = subject.gradients(Target(0))[0].sum((0, 1))
    np.testing.assert_allclose(gradient, module.head.weight[0, :4].detach(), atol=1e-6)


def test_a_module_that_stays_random_is_refused():
    dropping = Calling(lambda self, x: nn.functional.dropout(self.a(x)), a=convolutional())
    with pytest.raises(CnnvizError, match="not a pure function"):
        opened(dropping)


VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}
SWIN = {"img_size": 32, "patch_size": 2, "embed_dim": 8, "window_size": 4}
SWIN |= {"depths": (2, 2), "num_heads": (1, 2)}


@pytest.mark.parametrize(
    ("name", "options", "layer", "side", "set_aside", "method"),
    [
        ("vit_tiny_patch16_224", VIT | {"reg_tokens": 3}, "blocks.1.norm1", 4, (4, 0), "rollout"),
        ("deit_tiny_distilled_patch16_224", VIT, "blocks.1.norm1", 4, (2, 0), "rollout"),
        ("vit_tiny_patch16_224", VIT | {"global_pool": "avg"}, "blocks", 4, (1, 0), "rollout"),
        ("swin_tiny_patch4_window7_224", SWIN, "norm", 8, None, "gradcam"),
    ],
)
def test_timms_layouts(name, options, layer, side, set_aside, method):
    model = open_probe(timm.create_model(name, num_classes=3, **options)).model
    (tap,) = cam_layers(model, None)
    assert (tap.name, tap.shape, tap.set_aside) == (layer, (side, side, 16), set_aside)
    np.testing.assert_allclose(tap.placement.affine, (1, 0, 0, 0, 1, 0), atol=1e-4)
    assert default_method(model, [tap]) == method
    assert ("rollout" in usable_methods(model, [tap])) == (method == "rollout")


def test_rollout_is_the_same_whoever_computes_the_attention():
    """PyTorch's own layer, against the same weights in timm's, which calls the fused kernel."""
    theirs = timm.create_model("vit_tiny_patch16_224", num_classes=3, **VIT).eval()
    for weight in theirs.parameters():
        weight.data.normal_(0, 0.3)
    own = copy.deepcopy(theirs)
    for block in own.blocks:
        attention, was = nn.MultiheadAttention(16, 2, batch_first=True), block.attn
        attention.in_proj_weight, attention.in_proj_bias = was.qkv.weight, was.qkv.bias
        attention.out_proj = was.proj
        block.attn = Calling(lambda self, x: self.a(x, x, x, need_weights=False)[0], a=attention)
        block.attn.register_forward_pre_hook(lambda part, x, _: (x, {}), with_kwargs=True)
    maps = [explain(Question(subject_of(opened(m)), Target(1))).values for m in (theirs, own)]
    assert maps[0].any()
    np.testing.assert_allclose(*maps, atol=1e-4)
