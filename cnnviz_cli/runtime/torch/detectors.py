"""Calls the detectors of torchvision and transformers so that they give their candidates.

Each function here returns the table that models/detectors.py describes, for one picture. It follows
the library's own post-processing up to suppression, and keeps the way back for gradients.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from cnnviz_cli.images.fit import Framing
from cnnviz_cli.models.detectors import ANY_CLASS, NO_SCORE, Detector
from cnnviz_cli.support.arrays import Size

OUTPUT = "boxes"
MOST_CANDIDATES = 4000  # of pairs of box and class, where the library has no such limit
SMALLEST_SIDE = 0.01  # in pixels, of Faster R-CNN's boxes
QUERIES_KEPT = 100  # by transformers' post-processing, where classes are independent


def candidates_of(module: Any) -> Callable[[Any, Tensor], Tensor] | None:
    """Returns the function that calls this module as a detector, or None if it is not one."""
    for kind in type(module).__mro__:
        if kind.__module__.startswith("torchvision.") and kind.__name__ in TORCHVISION:
            return TORCHVISION[kind.__name__]
        if kind.__module__.startswith("transformers.") and "ForObjectDetection" in kind.__name__:
            return _queries
    return None


def detector_of(module: Any) -> Detector | None:
    """Returns the post-processing that the module's library applies, if it is a detector."""
    if (call := candidates_of(module)) is None:
        return None
    if call is _queries:
        most = max(QUERIES_KEPT, getattr(module.config, "num_queries", 0))
        return Detector("table", (OUTPUT,), iou=None, most=most)
    own = getattr(module, "roi_heads", module)
    return Detector(
        "table",
        (OUTPUT,),
        own.nms_thresh,
        most=own.detections_per_img,
        background="first",
        least_score=own.score_thresh,
    )


def torchvision_framing(module: Any) -> Framing:
    """The resizing that a detector of torchvision does by itself."""
    transform = module.transform
    if transform.fixed_size:
        return Framing("stretch", Size(*transform.fixed_size), "bilinear")
    return Framing("scaled", Size(transform.min_size[-1], transform.max_size), "bilinear")


def _queries(module: Any, images: Tensor) -> Tensor:
    """Calls a detector of transformers.

    DETR's scores are a softmax with one more class, for no object. Later models use sigmoids.
    """
    result = module(images)
    scores, (middles, sides) = result.logits[0], result.pred_boxes[0].chunk(2, -1)
    own = torch.full_like(scores[:, 0], ANY_CLASS)
    if scores.shape[1] == module.config.num_labels + 1:
        scores = _softmax_odds(scores)[:, :-1]
        own = scores.argmax(1).to(scores)
    return torch.cat([middles - sides / 2, middles + sides / 2, own[:, None], scores], 1)[None]


def _faster_rcnn(module: Any, images: Tensor) -> Tensor:
    batch, maps = _features(module, images)
    heads, (proposals, _) = module.roi_heads, module.rpn(batch, maps)
    pooled = heads.box_roi_pool(maps, proposals, batch.image_sizes)
    logits, offsets = heads.box_predictor(heads.box_head(pooled))
    scores = _without_background(_softmax_odds(logits))
    rows, labels = _best_pairs(scores, MOST_CANDIDATES)
    boxes = _clipped(heads.box_coder.decode(offsets.detach(), proposals)[rows, labels], images)
    is_box = (boxes[:, 2:] - boxes[:, :2] >= SMALLEST_SIDE).all(1, keepdim=True)
    table = _table(boxes, labels, scores[rows].where(is_box, NO_SCORE), images)
    # The number of proposals depends on the picture, and the table's length must not.
    return pad(table, (0, 0, 0, MOST_CANDIDATES - len(rows)), value=NO_SCORE)


def _retinanet(module: Any, images: Tensor) -> Tensor:
    outputs, anchors, counts = _dense(module, images)
    scores, decode = outputs["cls_logits"], module.box_coder.decode_single
    rows, labels = _best_of_each_level(scores, counts, module.topk_candidates)
    boxes = decode(outputs["bbox_regression"][rows].detach(), anchors[rows])
    return _table(_clipped(boxes, images), labels, scores[rows], images)


def _fcos(module: Any, images: Tensor) -> Tensor:
    """Calls FCOS, whose score is the geometric mean of the class's probability and centredness."""
    outputs, anchors, counts = _dense(module, images)
    logs = (logsigmoid(outputs["cls_logits"]) + logsigmoid(outputs["bbox_ctrness"])) / 2
    rows, labels = _best_of_each_level(logs, counts, module.topk_candidates)
    scores = logs[rows] - torch.log(torch.finfo(logs.dtype).tiny - torch.expm1(logs[rows]))
    boxes = module.box_coder.decode(outputs["bbox_regression"][rows].detach(), anchors[rows])
    return _table(_clipped(boxes, images), labels, scores, images)


def _ssd(module: Any, images: Tensor) -> Tensor:
    outputs, anchors, _ = _dense(module, images)
    scores = _without_background(_softmax_odds(outputs["cls_logits"]))
    rows = scores.topk(min(module.topk_candidates, len(scores)), 0).indices
    places, labels = _best_pairs(scores.gather(0, rows), MOST_CANDIDATES)
    rows = rows[places, labels]
    boxes = module.box_coder.decode_single(outputs["bbox_regression"][rows].detach(), anchors[rows])
    return _table(_clipped(boxes, images), labels, scores[rows], images)


TORCHVISION = {"FasterRCNN": _faster_rcnn, "RetinaNet": _retinanet, "FCOS": _fcos, "SSD": _ssd}


def _features(module: Any, images: Tensor) -> tuple[Any, dict[str, Tensor]]:
    """Standardises and pads a picture that has been resized already, and runs the backbone."""
    from torchvision.models.detection.image_list import ImageList

    transform, (height, width) = module.transform, images.shape[2:]
    margins = (0, -width % transform.size_divisible, 0, -height % transform.size_divisible)
    batch = ImageList(pad(transform.normalize(images), margins), [(height, width)])
    maps = module.backbone(batch.tensors)
    return batch, {"0": maps} if isinstance(maps, Tensor) else maps


def _dense(module: Any, images: Tensor) -> tuple[dict[str, Tensor], Tensor, list[int]]:
    """Returns a one-stage head's outputs, the anchors, and how many of them each level has."""
    batch, named = _features(module, images)
    maps = list(named.values())
    outputs = {name: values[0] for name, values in module.head(maps).items()}
    (anchors,) = module.anchor_generator(batch, maps)
    cells = [level.shape[2] * level.shape[3] for level in maps]
    return outputs, anchors, [count * (len(anchors) // sum(cells)) for count in cells]


def _best_pairs(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns the rows and the classes of the highest scores."""
    best = scores.detach().flatten().topk(min(count, scores.numel())).indices
    return best // scores.shape[1], best % scores.shape[1]


def _best_of_each_level(scores: Tensor, counts: list[int], most: int) -> tuple[Tensor, Tensor]:
    pairs = [_best_pairs(level, most) for level in scores.split(counts)]
    rows = [found + sum(counts[:level]) for level, (found, _) in enumerate(pairs)]
    return torch.cat(rows), torch.cat([labels for _, labels in pairs])


def _softmax_odds(logits: Tensor) -> Tensor:
    """Each class's log-odds against the others, exact even where its probability rounds to 1."""
    logs = logits.log_softmax(1)
    is_top = torch.arange(logs.shape[1], device=logs.device) == logs.argmax(1, keepdim=True)
    others = logs.masked_fill(is_top, -torch.inf)
    return logs - torch.where(is_top, others.logsumexp(1, keepdim=True), torch.log1p(-others.exp()))


def _without_background(scores: Tensor) -> Tensor:
    return pad(scores[:, 1:], (1, 0), value=NO_SCORE)


def _clipped(boxes: Tensor, images: Tensor) -> Tensor:
    return boxes.clamp(min=0).minimum(_sides(images))


def _table(boxes: Tensor, labels: Tensor, scores: Tensor, images: Tensor) -> Tensor:
    return torch.cat([boxes / _sides(images), labels[:, None].to(scores), scores], 1)[None]


def _sides(images: Tensor) -> Tensor:
    return torch.tensor([*images.shape[:1:-1]] * 2, dtype=images.dtype, device=images.device)
