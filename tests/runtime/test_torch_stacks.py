"""PyTorch models of volumes and clips, and their ONNX exports, against autograd."""

import warnings

import numpy as np
import pytest
from scipy import ndimage

import cnnviz

torch = pytest.importorskip("torch")
nn = torch.nn
SHAPE = (6, 16, 20)
OPTIONS = {"preprocess": "unit", "output": "logits"}


class Volumes(nn.Module):
    order, channels = (3, 0, 1, 2), 2

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv3d(2, 4, 3, (1, 2, 2), 1), nn.InstanceNorm3d(4), nn.ReLU()
        )
        self.tail = nn.Sequential(
            nn.MaxPool3d(2),
            nn.Conv3d(4, 4, 1),
            nn.AdaptiveAvgPool3d(1),
            nn.Flatten(),
            nn.Linear(4, 3),
        )

    def maps(self, x):
        return self.features(x)

    def head(self, maps):
        return self.tail(maps)

    def forward(self, x):
        return self.head(self.maps(x))


class Frames(Volumes):
    order, channels = (0, 3, 1, 2), 3

    def __init__(self):
        nn.Module.__init__(self)
        self.features = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU())
        self.lstm, self.last = nn.LSTM(4, 5, batch_first=True), nn.Linear(5, 3)

    def maps(self, x):
        return self.features(x.reshape(-1, 3, *x.shape[3:]))

    def head(self, maps):
        return self.last(self.lstm(maps.mean((2, 3)).reshape(-1, SHAPE[0], 4))[0][:, -1])


class Loop(Frames):
    def maps(self, x):
        return torch.stack([self.features(x[:, t]) for t in range(SHAPE[0])], 1).flatten(0, 1)


def case(kind):
    torch.manual_seed(1)
    values = np.random.default_rng(0).integers(0, 256, (*SHAPE, kind.channels), np.uint8)
    return kind().eval(), values, torch.tensor(values / 255).float().permute(kind.order)[None]


def exported(model, fed):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, fed, "m.onnx", dynamo=False)
    return cnnviz.load("m.onnx", **OPTIONS)


@pytest.mark.parametrize(
    ("kind", "is_exported"), [(Volumes, 0), (Frames, 0), (Loop, 0), (Volumes, 1), (Frames, 1)]
)
def test_answers_and_maps_are_autograds(kind, is_exported):
    model, values, fed = case(kind)
    maps = model.maps(fed)
    logits = model.head(maps)[0]
    heat = (maps * torch.autograd.grad(logits[1], maps)[0]).sum(1).squeeze(0).detach().numpy()
    lens = exported(model, fed) if is_exported else cnnviz.load(model, input_size=SHAPE, **OPTIONS)
    layer = (
        None if kind is not Volumes else "features/features.2/Relu" if is_exported else "features"
    )
    result = lens.gradcam(values, 1, method="hirescam", layer=layer)
    assert result.prediction.probability == pytest.approx(logits.softmax(0)[1].item(), 1e-4)
    if (
        kind is Loop
    ):  # each call is a layer, and their sum is on a grid a quarter of a cell further on
        heat = ndimage.shift(heat, (0, -0.25, -0.25), order=1, mode="nearest")
    # ONNX's LSTM has no backward pass, so its gradient comes from finite differences.
    tolerance = 0.03 if is_exported and kind is Frames else 1e-3
    np.testing.assert_allclose(result.heatmap, heat.clip(0) / heat.max(), atol=tolerance)
    assert ("frames" in result.record) == (kind is not Volumes)


def test_finite_differences_raise_a_channel_in_every_frame():
    model, values, fed = case(Frames)
    maps = model.maps(fed)
    (gradient,) = torch.autograd.grad(model.head(maps)[0, 1], maps)
    heat = (maps * gradient.mean((0, 2, 3), keepdim=True)).sum(1).detach().numpy()
    found = exported(model, fed).gradcam(values, 1, method="gradcam").heatmap
    assert heat.max() > 0
    np.testing.assert_allclose(found, heat.clip(0) / heat.max(), atol=0.03)


@pytest.mark.parametrize("is_exported", [False, True])
def test_smoothgrad_is_the_mean_gradient_under_noise(is_exported):
    model, values, fed = case(Volumes)
    stream = np.random.default_rng(0).standard_normal(values.size + 15 * 10_007, np.float32)
    noise = np.array([stream[n * 10_007 :][: values.size].reshape(values.shape) for n in range(16)])
    noisy = (fed + 0.1 * torch.tensor(noise).movedim(-1, 1)).requires_grad_()
    gradient = torch.autograd.grad(model(noisy)[:, 1].sum(), noisy)[0].mean(0).numpy()
    around = ndimage.gaussian_filter(
        fed[0].numpy(), 20 / 14, mode="nearest", radius=4, axes=(1, 2, 3)
    )
    heat = ndimage.gaussian_filter(
        (gradient * (fed[0].numpy() - around)).sum(0), 2, mode="constant", radius=6
    )
    lens = exported(model, fed) if is_exported else cnnviz.load(model, input_size=SHAPE, **OPTIONS)
    result = lens.gradcam(values, 1, method="smoothgrad")
    np.testing.assert_allclose(result.heatmap, heat.clip(0) / heat.max(), atol=0.02)
