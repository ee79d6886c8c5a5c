"""Live PyTorch modules: heads, layouts, branches and gradients, against plain PyTorch."""

import copy

import numpy as np
import pytest
from scipy import ndimage, special, stats

import cnnviz_cli as cnnviz
from cnnviz_cli.explain.explain import default_method, explain, usable_methods
from cnnviz_cli.explain.question import Question, Subject
from cnnviz_cli.models.layers import activation_layers, cam_layers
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


def convolutional(*final_activation):
    return nn.Sequential(
        *(nn.Conv2d(3, 6, 3, 2, 1), nn.BatchNorm2d(6), nn.ReLU(inplace=True)),
        *(nn.Conv2d(6, 8, 3, 2, 1), nn.ReLU(inplace=True), nn.Dropout()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3), *final_activation),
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
    ("final_activation", "kind"),
    [
        (nn.Identity, "values"),
        (lambda: nn.Softmax(1), "softmax"),
        (lambda: nn.LogSoftmax(1), "softmax"),
        (nn.Sigmoid, "multilabel"),
    ],
)
def test_the_logits_are_what_goes_into_the_final_activation(final_activation, kind):
    module = convolutional(final_activation()).eval()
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
    centres = subject.forward.layers[0].placement.points((8, 8))[0, 0] * 32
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
    mirrored, lower = subject.forward.layers
    np.testing.assert_allclose(mirrored.placement.points((4, 4))[:, 0, 0] * 32, (28, 4), atol=1e-3)
    np.testing.assert_allclose(lower.placement.points((4, 8))[:, 0, 0] * 32, (2, 18), atol=1e-3)
    gradient = subject.gradients(Target(0))[0].sum((0, 1))
    np.testing.assert_allclose(gradient, module.head.weight[0, :4].detach(), atol=1e-6)


def test_a_module_that_stays_random_is_refused():
    dropping = Calling(lambda self, x: nn.functional.dropout(self.a(x)), a=convolutional())
    with pytest.raises(CnnvizError, match="not a pure function"):
        opened(dropping)


VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}
REFINED = "libra-refined"
SWIN = {"img_size": 32, "patch_size": 2, "embed_dim": 8, "window_size": 4}
SWIN |= {"depths": (2, 2), "num_heads": (1, 2)}


@pytest.mark.parametrize(
    ("name", "options", "layer", "side", "set_aside", "method"),
    [
        ("vit_tiny_patch16_224", VIT | {"reg_tokens": 3}, "blocks.1.norm1", 4, (4, 0), REFINED),
        ("deit_tiny_distilled_patch16_224", VIT, "blocks.1.norm1", 4, (2, 0), REFINED),
        ("vit_tiny_patch16_224", VIT | {"global_pool": "avg"}, "blocks", 4, (1, 0), REFINED),
        ("swin_tiny_patch4_window7_224", SWIN, "norm", 8, None, "gradcam"),
    ],
)
def test_timms_layouts(name, options, layer, side, set_aside, method):
    model = open_probe(timm.create_model(name, num_classes=3, **options)).model
    (info,) = cam_layers(model, None)
    assert (info.name, info.shape, info.set_aside) == (layer, (side, side, 16), set_aside)
    np.testing.assert_allclose(info.placement.affine, (1, 0, 0, 0, 1, 0), atol=1e-4)
    assert default_method(model, [info]) == method
    assert ("rollout" in usable_methods(model, [info])) == (method == REFINED)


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
    questions = [Question(subject_of(opened(module)), Target(1)) for module in (theirs, own)]
    for method in ("rollout", "libra"):
        maps = [explain(question, method).values for question in questions]
        assert maps[0].any()
        np.testing.assert_allclose(*maps, atol=1e-4)


def test_with_its_gates_held_a_transformer_s_logit_is_input_times_gradient():
    """Without biases it is then linear, so the products at each block's norms add up to it."""
    module = timm.create_model("vit_tiny_patch16_224", num_classes=3, **VIT).eval()
    for name, weight in module.named_parameters():
        weight.data.normal_(0, 0 if name.endswith("bias") else 0.3)
    probe = opened(module)
    blocks, products, lengths = probe.held_attention(PIXELS, np.eye(3)[1])
    logit = module(BATCH)[0, 1].item()
    assert products.sum() == pytest.approx(5 * logit, rel=1e-3)  # two a block, and the last
    np.testing.assert_allclose(blocks[-1][1:], 0)
    first = module._pos_embed(module.patch_embed(BATCH))[0].norm(dim=1).detach()
    np.testing.assert_allclose(lengths[1], first, rtol=1e-4)


def test_refined_libra_is_its_formula_in_autograd_and_scipy():
    module = timm.create_model("vit_tiny_patch16_224", num_classes=3, **VIT).eval()
    for weight in module.parameters():
        weight.data.normal_(0, 0.3)
    question = Question(subject_of(opened(module)), Target(1))
    start = torch.tensor(explain(question, "libra").values)[None, None]
    heat = nn.functional.interpolate(start, 32, mode="bilinear")[0, 0].numpy()

    def ranks(values):
        return (stats.rankdata(values.round(6)).reshape(32, 32) - 0.5) / 32**2

    def blur(values, sigma):
        reach = {"radius": int(3 * sigma / 7), "mode": "nearest", "axes": (0, 1)}
        return ndimage.gaussian_filter(values, sigma / 7, **reach)  # the side is a seventh of 224

    blank, order = blur(PIXELS, 10), heat / heat.std()
    for sign, share in ((1, 0.25), (-1, 0.15), (1, 0.15)):
        mask = special.expit(sign * (ranks(order) - 1 + share) / 0.1)
        mask = torch.tensor(mask[..., None], requires_grad=True)
        shown = torch.lerp(torch.tensor(blank), torch.tensor(PIXELS), mask.float()) / 255
        module(shown.permute(2, 0, 1)[None])[0, 1].backward()
        slope = stats.zscore(blur(mask.grad.numpy()[..., 0], 4), axis=None)
        order = order + 0.4 * (0.3 + 0.7 * ranks(heat)) * slope
    expected = np.quantile(heat, ranks(order)) / heat.max()
    assert np.abs(expected - heat / heat.max()).mean() > 0.03
    assert np.abs(explain(question).values - expected).mean() < 0.002


@pytest.mark.parametrize("activation", ["relu", "silu"])
@pytest.mark.parametrize("in_place", [False, True])
def test_the_default_map_is_after_a_last_activation_that_is_a_function(activation, in_place):
    function = getattr(nn.functional, activation)
    body, head = convolutional()[:4].eval(), nn.Linear(8, 3)
    head.weight.data.abs_()
    body[3].bias.data.zero_()  # so that the map is not empty
    module = Calling(
        lambda self, x: self.head(function(self.body(x), in_place).mean((2, 3))),
        body=body,
        head=head,
    )
    subject = subject_of(probe := opened(module))
    maps = [layer.name for layer in probe.model.description.layers if layer.is_map]
    assert maps == ["body.0", "body.1", "body.2", "body.3", "body", f"body:{activation}"]
    heat = (head.weight[1, :, None, None] * function(body(BATCH))[0]).sum(0).relu().detach()
    found = explain(Question(subject, Target(1))).values
    np.testing.assert_allclose(found, heat / heat.max(), atol=1e-4)
    assert probe.pixel_gradient([PIXELS], [Target(0, layer=maps[-1])], "soft").at_pixels.any()


def test_pytorch_s_own_encoder_gets_rollout_in_either_order_of_axes():
    def call(self, x):
        tokens = self.patches(x).flatten(2).mT
        tokens = torch.cat([self.first.expand(len(x), -1, -1), tokens], 1)
        if self.encoder.layers[0].self_attn.batch_first:
            return self.head(self.encoder(tokens)[:, 0])
        return self.head(self.encoder(tokens.transpose(0, 1))[0])

    maps = []
    for batch_first in (True, False):
        torch.manual_seed(0)
        block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=batch_first)
        module = Calling(
            call,
            patches=nn.Conv2d(3, 16, (8, 4), (8, 4)),
            first=nn.Parameter(torch.randn(1, 1, 16)),
            encoder=nn.TransformerEncoder(block, 2, enable_nested_tensor=False),
            head=nn.Linear(16, 3),
        )
        subject = subject_of(probe := opened(module))
        assert default_method(probe.model, subject.forward.layers) == REFINED
        question = Question(subject, Target(1))
        maps.append(
            [explain(question, method).values for method in ("rollout", "libra", "hirescam")]
        )
        own = module.eval()(torch.cat([BATCH, 1 - BATCH])).detach()
        np.testing.assert_allclose(probe.logits([PIXELS, 255 - PIXELS]), own, atol=1e-5)
    assert np.shape(maps) == (2, 3, 4, 8)
    assert np.any(maps, (2, 3)).all()
    np.testing.assert_allclose(*maps, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "side"), [("levit_128s", 4), ("hiera_tiny_224", 7)])
def test_tokens_that_are_pooled_or_reordered_give_a_late_map(name, side):
    module = timm.create_model(name, num_classes=3).eval()
    probe = open_probe(module)
    (layer,) = cam_layers(probe.model, None)
    pixels = PIXELS.repeat(7, 0).repeat(7, 1)
    (maps,) = probe.activations(pixels, [layer])
    batch = torch.tensor(probe.model.normalization.apply(pixels[None])).permute(0, 3, 1, 2)
    own = module.forward_features(batch).detach().reshape(side, side, -1)
    np.testing.assert_allclose(maps, own, atol=1e-3 * own.abs().max())
    xs, ys = layer.placement.points(layer.shape)
    assert np.allclose(xs, ys.T)
    assert 0 < xs[0, 0] < 1 / side
    assert 1 - 1 / side < xs[0, -1] + 0.01 < 1


def test_activations_follow_a_swin_past_its_one_convolution():
    model = open_probe(timm.create_model("swin_tiny_patch4_window7_224", **SWIN)).model
    assert [layer.shape[:2] for layer in activation_layers(model, [])][-2:] == [(16, 16), (8, 8)]


def test_squeezed_scores_inside_inference_mode():
    module = convolutional().eval()
    squeezing = Calling(lambda self, x: self.a[8](self.a[:7](x).squeeze()).softmax(-1), a=module)
    with torch.inference_mode():
        ours = explain(Question(subject := subject_of(opened(squeezing)), Target(1)))
    np.testing.assert_allclose(subject.forward.logits, module(BATCH)[0].detach(), atol=1e-6)
    heat = (module[8].weight[1, :, None, None] * module[:5](BATCH)[0]).sum(0).relu().detach()
    np.testing.assert_allclose(ours.values, heat / heat.max(), atol=1e-4)


@pytest.mark.parametrize(
    ("activate", "layer"),
    [
        (lambda self, x: nn.functional.relu(x, inplace=True), "stem:relu"),
        (lambda self, x: x.relu_(), "stem:relu"),
        (lambda self, x: self.act(x), "act"),
    ],
)
def test_what_is_activated_in_place_counts_under_its_old_name_too(activate, layer):
    def rest(self, activated, skipped):
        return self.head(self.drop(nn.functional.relu(self.conv(activated) + skipped)).mean((2, 3)))

    def call(self, x):
        x = self.stem(x)
        return rest(self, activate(self, x), x)

    parts = {"stem": nn.Conv2d(3, 4, 4, 4), "conv": nn.Conv2d(4, 4, 1), "head": nn.Linear(4, 2)}
    module = Calling(call, act=nn.ReLU(True), drop=nn.Dropout(), **parts).eval()
    probe = opened(module)
    assert probe.model.head.default_layers == ("conv:relu",)
    maps = module.stem(BATCH).relu().detach().requires_grad_()
    rest(module, maps, maps)[0, 1].backward()
    (ours,) = subject_of(probe, layer).gradients(Target(1))
    np.testing.assert_allclose(ours, maps.grad[0].permute(1, 2, 0), atol=1e-7)
    every = activation_layers(probe.model, ["*"])
    assert [one.shape for one in probe.activations(PIXELS, every)] == [(8, 8, 4)] * len(every)


def test_a_changed_flag_or_stride_is_seen():
    module = Calling(lambda self, x: self.a(x).softmax(1) if self.squashes else self.a(x))
    module.a, module.squashes = convolutional().eval(), False
    lens = cnnviz.load(module, input_size=32, preprocess="unit")
    assert (lens.predict(PIXELS)[0].probability, lens.layers["a.3"]) == (None, (8, 8, 8))
    module.squashes = True
    assert lens.predict(PIXELS)[0].probability == pytest.approx(module(BATCH).max().item(), 1e-3)
    module.a[3].stride = (1, 1)
    assert lens.layers["a.3"] == (16, 16, 8)


def tiny_timm():
    module = timm.create_model("test_resnet").eval()
    module.pretrained_cfg |= {"input_size": (3, 32, 32), "mean": (0,) * 3, "std": (1,) * 3}
    return module, "fc", {}


def tiny_transformers():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 96, "num_hidden_layers": 1, "intermediate_size": 8}
    config = transformers.ViTConfig(**sizes, image_size=32, id2label={0: "ant", 1: "bee"})
    module = transformers.ViTForImageClassification(config).eval()
    return module, "classifier", {"preprocess": "unit"}


@pytest.mark.parametrize("build", [tiny_timm, tiny_transformers])
@pytest.mark.parametrize("units", [1, 5])
def test_a_replaced_head_beats_the_config(build, units):
    module, head, options = build()
    setattr(module, head, nn.Linear(96, units))
    picture = PIXELS.astype(np.uint8)
    output = module(torch.tensor(picture / 255).float().permute(2, 0, 1)[None])
    (logits,) = getattr(output, "logits", output).detach()
    expected = logits.softmax(0) if units > 1 else torch.cat([-logits, logits]).sigmoid()
    found = cnnviz.load(module, **options).predict(picture)
    by_index = sorted(found, key=lambda prediction: prediction.index)
    np.testing.assert_allclose([p.probability for p in by_index], expected, atol=1e-4)
    assert by_index[1].label == "class 1"
    assert any("labels are not used" in notice for notice in found.notices)


def test_a_live_timm_model_says_where_its_size_is_from():
    module, _, _ = tiny_timm()
    (notice,) = cnnviz.load(module).predict(PIXELS).notices
    assert "32×32, from the pretrained_cfg" in notice
    assert not cnnviz.load(module, input_size=48).predict(PIXELS).notices


@pytest.mark.parametrize("method", ["gradcam", "guided"])
def test_a_module_built_in_inference_mode_gives_the_same_map(method):
    def heatmap(module):
        lens = cnnviz.load(module, input_size=32, preprocess="unit")
        return lens.gradcam(PIXELS, 1, method=method).heatmap

    expected = heatmap(convolutional(nn.Softmax(1)))
    assert expected.any()
    with torch.inference_mode():
        torch.manual_seed(0)
        module = convolutional(nn.Softmax(1))
        np.testing.assert_allclose(heatmap(module), expected, atol=1e-6)
    np.testing.assert_allclose(heatmap(module), expected, atol=1e-6)
