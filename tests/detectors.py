"""A tiny detector of red and green squares, and its exports in each layout.

Running this file trains it again, and replaces its weights in tests/data.
"""

from functools import cache
from pathlib import Path

import numpy as np
import torch
from squares import SIDE, SQUARES, drawn, random_squares
from torch import nn
from torch.nn import functional

STRIDES = (8, 16)
WEIGHTS = Path(__file__).with_name("data") / "tiny-detector.pth"


def _block(given, made, stride=1):
    return nn.Sequential(nn.Conv2d(given, made, 3, stride, 1), nn.ReLU())


class Tiny(nn.Module):
    """Gives candidates × (centre, width, height, objectness, classes), before the sigmoids."""

    def __init__(self):
        super().__init__()
        self.fine = nn.Sequential(_block(3, 8, 2), _block(8, 12, 2), _block(12, 16, 2))
        self.coarse = _block(16, 16, 2)
        self.heads = nn.ModuleList(
            nn.Sequential(_block(16, 16), _block(16, 16), nn.Conv2d(16, 7, 1)) for _ in STRIDES
        )
        cells = [np.indices((SIDE // s,) * 2)[::-1].reshape(2, -1).T for s in STRIDES]
        anchors = [
            np.c_[(c + 0.5) * s, np.full(len(c), s)] for c, s in zip(cells, STRIDES, strict=True)
        ]
        self.register_buffer("anchors", torch.tensor(np.concatenate(anchors), dtype=torch.float32))

    def forward(self, images):
        fine = self.fine(4 * images - 1.8)
        maps = (head(x) for head, x in zip(self.heads, (fine, self.coarse(fine)), strict=True))
        fields = torch.cat([x.flatten(2) for x in maps], 2).transpose(1, 2)
        strides = self.anchors[:, 2:]
        centres = self.anchors[:, :2] + 2 * strides * fields[..., :2].tanh()
        return torch.cat([centres, 5 * strides * fields[..., 2:4].sigmoid(), fields[..., 4:]], 2)


@cache
def trained():
    model = Tiny()
    model.load_state_dict(torch.load(WEIGHTS))
    return model.eval().requires_grad_(False)


def train():
    """Squares under 24 pixels belong to the fine scale, and the others to the coarse one."""
    torch.manual_seed(0)
    model, rng, steps = Tiny(), np.random.default_rng(0), 2000
    optimiser = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=steps)
    anchors = model.anchors.numpy()
    scenes = [random_squares(rng) for _ in range(1024)]
    images = np.stack([drawn(squares, (SIDE, SIDE), n) for n, squares in enumerate(scenes)])
    images = torch.tensor(images).permute(0, 3, 1, 2)
    wanted = torch.zeros(len(scenes), len(anchors), 7)
    for number, squares in enumerate(scenes):
        for label, left, top, right, bottom in squares:
            centre, width = ((left + right) / 2, (top + bottom) / 2), right - left
            near = np.abs(anchors[:, :2] - centre).max(1) < 0.75 * anchors[:, 2]
            near &= anchors[:, 2] == STRIDES[width >= 24]
            wanted[number, near] = torch.tensor([*centre, width, width, 1, 1 - label, label])
    for _ in range(steps):
        batch = rng.integers(len(scenes), size=8)
        found, truth = model(images[batch] / 255), wanted[batch]
        on = truth[..., 4] > 0
        loss = 20 * functional.binary_cross_entropy_with_logits(found[..., 4], truth[..., 4])
        loss += functional.binary_cross_entropy_with_logits(found[on][:, 5:], truth[on][:, 5:])
        loss += 0.2 * functional.l1_loss(found[on][:, :4], truth[on][:, :4])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    torch.save(model.state_dict(), WEIGHTS)


class Export(nn.Module):
    """The trained detector, with its output in one of the usual layouts."""

    def __init__(self, layout):
        super().__init__()
        self.tiny, self.layout = trained(), layout
        self.sharpness = 5 if layout == "saturated" else 1

    def forward(self, images):
        fields = self.tiny(images)
        boxes, chances = fields[..., :4], (self.sharpness * fields[..., 4:]).sigmoid()
        scores = chances[..., :1] * chances[..., 1:]
        if self.layout == "objectness":
            return torch.cat([boxes, chances], 2)
        if self.layout in ("scores", "saturated"):
            return torch.cat([boxes, scores], 2).transpose(1, 2)
        if self.layout == "fractions":
            return torch.cat([boxes / SIDE, scores], 2).transpose(1, 2)
        if self.layout == "ambiguous":
            return torch.cat([boxes, 0 * scores + 0.2], 2)
        if self.layout == "undecoded":
            return torch.cat([boxes[..., :2] - self.tiny.anchors[:, :2], boxes[..., 2:], scores], 2)
        if self.layout == "grid":
            middles, strides = self.tiny.anchors.split(2, 1)
            offsets = (boxes[..., :2] - middles) / strides + 0.5
            return torch.cat([offsets, (boxes[..., 2:] / strides).log(), chances], 2)
        if self.layout == "keypoints":
            return torch.cat([boxes, scores, boxes[..., :2], scores[..., :1]], 2).transpose(1, 2)
        if self.layout == "logits":
            return boxes, fields[..., 5:]
        from torchvision.ops import box_convert, nms

        corners, (best, labels) = box_convert(boxes[0], "cxcywh", "xyxy"), scores[0].max(1)
        if self.layout == "two":
            return corners[None], scores.transpose(1, 2)
        if self.layout == "softmax, y first":
            shares = torch.cat([1 - chances[..., :1], scores], 2)
            return shares / shares.sum(2, keepdim=True), corners[None][..., [1, 0, 3, 2]] / SIDE
        kept = nms(corners, best, 0.45)
        kept = kept[best[kept] > 0.25] if self.layout == "varying" else kept[:8]
        if self.layout == "queries":
            return torch.cat([boxes / SIDE, scores], 2)[:, kept]
        if self.layout == "integers":
            count = (best[kept] > 0.25).sum().reshape(1, 1)
            return count, corners[kept][None], best[kept][None], labels[kept][None]
        if self.layout == "five and classes":
            return torch.cat([corners, best[:, None]], 1)[kept][None], labels[kept][None]
        if self.layout == "still":
            return (
                self.tiny.anchors[None, :8, [0, 1, 0, 1]]
                + torch.tensor([0, 0, 9, 30])
                + 0 * best[0],
                labels[kept][None],
                best[kept][None] * 0 + torch.linspace(0.9, 0.1, 8),
            )
        if self.layout == "lists":
            edges = corners[kept][:, [1, 0, 3, 2]] / SIDE
            return edges[None], labels[kept][None].float(), best[kept][None], best[:1] * 0 + 8
        return torch.cat([corners, best[:, None], labels[:, None].float()], 1)[kept][None]


def exported(path, layout):
    image = torch.tensor(drawn(SQUARES[:1], (SIDE, SIDE))).permute(2, 0, 1)[None] / 255
    free = (
        {"dynamic_axes": {"y": {1: "boxes"}}, "output_names": ["y"]} if layout == "varying" else {}
    )
    torch.onnx.export(Export(layout).eval(), image, path, input_names=["x"], dynamo=False, **free)
    return path


def in_keras():
    """The same weights as a Keras model with objectness, which scales its own pixels."""
    import keras
    from keras import layers, ops

    def through(x, module):
        for part in (part for part in module.modules() if isinstance(part, nn.Conv2d)):
            kernel, is_last = part.weight.permute(2, 3, 1, 0).numpy(), part.out_channels == 7
            x = layers.ZeroPadding2D(part.padding[0])(x)
            layer = layers.Conv2D(
                part.out_channels,
                part.kernel_size,
                part.stride,
                activation=None if is_last else "relu",
            )
            x = layer(x)
            layer.set_weights([kernel, part.bias.numpy()])
        return x

    tiny, image = trained(), keras.Input((SIDE, SIDE, 3))
    fine = through(layers.Rescaling(4 / 255, -1.8)(image), tiny.fine)
    maps = map(through, (fine, through(fine, tiny.coarse)), tiny.heads)
    fields = layers.Concatenate(1)([layers.Reshape((-1, 7))(x) for x in maps])
    anchors = tiny.anchors.numpy()[None]
    centres = ops.tanh(fields[..., :2]) * (2 * anchors[..., 2:]) + anchors[..., :2]
    sides = ops.sigmoid(fields[..., 2:4]) * (5 * anchors[..., 2:])
    return keras.Model(image, layers.Concatenate()([centres, sides, ops.sigmoid(fields[..., 4:])]))


if __name__ == "__main__":
    train()
