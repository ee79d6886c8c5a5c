"""Reads the operation that ends LiteRT's SSD detectors, so that cnnviz can take its place.

The operation decodes and suppresses the boxes. What goes into it still holds every candidate.
"""

from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from cnnviz_cli.models.detectors import Detector
from cnnviz_cli.models.heads import Head
from cnnviz_cli.runtime.tflite.parts import real_values

OPERATION = "TFLite_Detection_PostProcess"
OUTPUTS = ("offsets", "scores")  # the names that its first two inputs get


def read_detection(model: Any, operator: Any) -> Head:
    """Describes the detector from that operation's anchors and options."""
    options = flexbuffers.Loads(bytes(operator.customOptions))
    anchors = real_values(model, model.subgraphs[0].tensors[operator.inputs[2]])
    assert anchors is not None
    by_class = bool(options.get("use_regular_nms"))
    detector = Detector(
        "offsets",
        OUTPUTS,
        iou=round(options["nms_iou_threshold"], 6),
        across_classes=not by_class,
        most=options["max_detections"],
        least_score=round(options["nms_score_threshold"], 6),
        background="left out",
        best_class_only=not by_class,
        anchors=tuple(np.ravel(anchors).tolist()),
        offset_scales=tuple(options[f"{field}_scale"] for field in "yxhw"),
    )
    return Head.of_detector("boxes", detector, np.size(anchors) // 4, options["num_classes"])
