"""The detectors of torchvision and transformers, against their own post-processing."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import SAMPLES

import cnnviz
from cnnviz_cli.images.fit import Framing
from cnnviz_cli.models.source import Source
from cnnviz_cli.support.arrays import Size

pytest.importorskip("torchvision")
pytest.importorskip("transformers")

import torch
import transformers
from torchvision.models import detection, resnet18
from torchvision.models.detection.anchor_utils import DefaultBoxGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops.feature_pyramid_network import LastLevelP6P7
from torchvision.transforms.functional import to_tensor
from transformers.image_transforms import get_size_with_aspect_ratio

CAT = SAMPLES / "chelsea.png"
SIZE = {"min_size": 150, "max_size": 260}


def pyramid(stages, extra=None):
    names = {f"layer{stage}": str(number) for number, stage in enumerate(stages)}
    return BackboneWithFPN(resnet18(), names, [32 << stage for stage in stages], 32, extra)


def one_scale():
    backbone = torch.nn.Sequential(*list(resnet18().children())[:7])
    backbone.out_channels = [256]
    return backbone


BUILD = {
    "faster_rcnn": lambda: detection.FasterRCNN(
        pyramid([1, 2, 3, 4]), 4, rpn_post_nms_top_n_test=50, **SIZE
    ),
    "retinanet": lambda: detection.RetinaNet(pyramid([2, 3, 4], LastLevelP6P7(32, 32)), 4, **SIZE),
    "fcos": lambda: detection.FCOS(pyramid([2, 3, 4], LastLevelP6P7(32, 32)), 4, **SIZE),
    "ssd": lambda: detection.ssd.SSD(one_scale(), DefaultBoxGenerator([[2]]), (160, 128), 4),
}


def spread(model):
    """Fresh heads score every box alike, which leaves their order to rounding."""
    with torch.no_grad():
        for name, part in model.named_modules():
            if name.endswith(("cls_logits", "cls_score", "class_labels_classifier")):
                part.weight.normal_(0, 0.15)
                part.bias.zero_()
    return model.eval()


def assert_same(detections, expected, least=0.25):
    scores, kept = expected["scores"], expected["scores"].argsort(descending=True)
    kept = kept[scores[kept] >= least][:10]
    assert len(kept) >= 3
    assert len(detections) >= len(kept)
    for row in kept:
        assert any(
            found.index == expected["labels"][row]
            and abs(found.probability - scores[row]) < 2e-3
            and np.abs(np.array(found.box) - expected["boxes"][row].numpy()).max() < 1
            for found in detections[:14]
        )


@pytest.mark.parametrize("kind", BUILD)
def test_torchvisions_detectors_give_their_own_boxes(kind):
    torch.manual_seed(0)
    model = spread(BUILD[kind]())
    with torch.no_grad():
        (expected,) = model([to_tensor(Image.open(CAT).convert("RGB"))])
    lens = cnnviz.load(model, min_score=0.06)
    assert_same(lens.predict(CAT), expected, 0.06)
    maps = lens.gradcam(CAT, top=2).maps
    assert [(found.method, found.empty) for found in maps] == [("odam", False)] * 2
    assert len(maps[0].layer.split("+")) == {"faster_rcnn": 4, "ssd": 1}.get(kind, 3)


@pytest.mark.slow
def test_a_detectors_checkpoint_needs_only_its_architecture(cli):
    name = "fasterrcnn_mobilenet_v3_large_320_fpn"
    torch.manual_seed(0)
    model = getattr(detection, name)(weights_backbone=None, num_classes=3)
    image = to_tensor(Image.open(CAT).convert("RGB"))
    with torch.no_grad():
        for _ in range(30):  # settles the batch norms
            model.backbone(model.transform([image])[0].tensors)
        (expected,) = spread(model)([image])
    torch.save(model.state_dict(), "best.pth")
    assert f"--arch torchvision/{name}" in cli("predict", CAT, "-m", "best.pth").err
    found = cnnviz.load("best.pth", arch=f"torchvision/{name}", labels=["ant", "bee"]).predict(CAT)
    assert_same(found, expected)
    assert found[0].label == ["background", "ant", "bee"][found[0].index]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "tag"),
    [
        ("ssdlite320_mobilenet_v3_large", {}, ""),
        ("ssdlite320_mobilenet_v3_large", {"weights_backbone": None}, ""),
        ("retinanet_resnet50_fpn", {"weights": "COCO_V1"}, ".COCO_V1"),
        ("retinanet_resnet50_fpn", {}, ".none"),
    ],
)
def test_a_detector_is_built_as_its_published_weights_built_it(
    cli, monkeypatch, name, options, tag
):
    from cnnviz_cli.runtime.torch.checkpoints import load_checkpoint

    torch.manual_seed(0)
    with monkeypatch.context() as no_download:
        no_download.setattr("torchvision.models.WeightsEnum.get_state_dict", lambda *a, **k: {})
        no_download.setattr(torch.nn.Module, "load_state_dict", lambda *arguments: None)
        model = getattr(detection, name)(**options)
    images = torch.rand(2, 3, 64, 64)
    if tag:  # small variances, beside which an epsilon counts
        model.backbone.body.bn1.running_var.fill_(1e-5)
    for part in model.modules():
        part.momentum = 1.0
    model.backbone(images)
    torch.save(model.eval().state_dict(), "best.pth")
    arch = f"torchvision/{name}"
    if tag:
        assert cli("predict", CAT, "-m", "best.pth", "--arch", arch).refused(arch + tag)
    opened, _ = load_checkpoint(Source("best.pth", None, Path("best.pth"), arch=arch + tag))
    found, expected = (x.head([*x.backbone(images).values()]) for x in (opened.eval(), model))
    for key, values in expected.items():
        assert (found[key] - values).norm() <= 1e-3 * values.norm()


def tiny_detr(folder, kind="Detr", layers=1):
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(
        embedding_size=8,
        hidden_sizes=[8, 8, 16, 16],
        depths=[1] * 4,
        out_features=["stage3", "stage4"],
    )
    sizes = {
        f"{part}_{key}": value
        for part in ("encoder", "decoder")
        for key, value in (("layers", layers), ("ffn_dim", 32), ("attention_heads", 2))
    }
    config = getattr(transformers, f"{kind}Config")(
        backbone_config=backbone, d_model=32, num_queries=40, num_labels=3, init_std=0.3, **sizes
    )
    model = getattr(transformers, f"{kind}ForObjectDetection")(config).eval()
    processor = getattr(transformers, f"{kind}ImageProcessor")(
        size={"shortest_edge": 170, "longest_edge": 240}
    )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


@pytest.mark.parametrize("kind", ["Detr", "ConditionalDetr"])
def test_transformers_detectors_give_their_own_boxes(kind):
    model, processor = tiny_detr("model", kind)
    picture = Image.open(CAT).convert("RGB")
    with torch.no_grad():
        outputs = model(**processor(picture, return_tensors="pt"))
    (expected,) = processor.post_process_object_detection(outputs, 0.001, [picture.size[::-1]])
    lens = cnnviz.load("model", min_score=0.001)
    assert_same(lens.predict(CAT), expected, 0.001)
    result = lens.gradcam(CAT, box=1)
    assert not result.empty
    # The input is 240 by 160, and its cells are 32 pixels apart. The map halves them.
    assert result.heatmap.shape == (10, 16)
    assert result.record["transform"][0][0] == pytest.approx(16 * picture.width / 240, 0.01)


def test_detr_is_explained_before_its_last_two_attentions():
    tiny_detr("model", layers=4)
    assert cnnviz.load("model", min_score=0.001).gradcam(CAT).layer == "model.encoder.layers.1"


@pytest.mark.parametrize(
    "backbone",
    [
        {"backbone": "hf-hub:someone/else"},
        {"backbone": "someone/else", "use_timm_backbone": False},
        {"backbone_config": {"model_type": "timm_backbone", "backbone": "local-dir:/tmp"}},
        {"backbone_config": {"model_type": "detr"}},
    ],
)
def test_a_detectors_config_cannot_name_a_backbone_elsewhere(cli, backbone):
    tiny_detr("model")
    path = Path("model/config.json")
    path.write_text(
        json.dumps({**json.loads(path.read_text()), "backbone_config": None, **backbone})
    )
    result = cli("predict", CAT, "-m", "model")
    assert (result.code, "its backbone" in result.err) == (2, True), result


@given(st.integers(40, 700), st.integers(40, 700))
def test_pictures_are_resized_as_each_library_does(width, height):
    size, limits = Size(width, height), Size(100, 167)
    theirs = get_size_with_aspect_ratio((height, width), *limits)
    assert Framing("within", limits, "bilinear").resized(size) == theirs[::-1]
    transform = GeneralizedRCNNTransform(*limits, [0], [1]).eval()
    resized, _ = transform.resize(torch.zeros(1, height, width))
    assert Framing("scaled", limits, "bilinear").resized(size) == resized.shape[:0:-1]
