"""What can be tested of detectors without PyTorch."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from squares import SIDE, assert_boxes

from cnnviz_cli.images.geometry import Box
from cnnviz_cli.models.detectors import Detector
from cnnviz_cli.tasks.boxes.candidates import picked
from cnnviz_cli.tasks.boxes.task import OneBox

UNIT = ("--preprocess", "unit")


def test_literts_ssd_gives_the_boxes_of_its_own_last_operation(records):
    import tensorflow as tf
    from ai_edge_litert.interpreter import Interpreter

    options = {"max_detections": "i: 6", "max_classes_per_detection": "i: 1", "num_classes": "i: 2"}
    options |= {"use_regular_nms": "b: false", "nms_score_threshold": "f: 0.01"}
    options |= {"nms_iou_threshold": "f: 0.3", "y_scale": "f: 10", "x_scale": "f: 8"}
    options |= {"h_scale": "f: 5", "w_scale": "f: 4"}
    attributes = (f'attr {{ key: "{key}" value {{ {value} }} }}' for key, value in options.items())

    @tf.function(
        experimental_implements=f'name: "TFLite_Detection_PostProcess" {" ".join(attributes)}'
    )
    def last_operation(offsets, scores, anchors):
        return tuple(tf.constant(0.0) for _ in range(4))

    rng = np.random.default_rng(0)
    kernels = [rng.normal(0, 0.2, shape).astype("f4") for shape in ((16, 16, 3, 4), (3, 3, 4, 7))]
    anchors = np.c_[(np.indices((6, 6)).reshape(2, -1).T + 0.5) / 6, np.tile([0.3, 0.2], (36, 1))]

    @tf.function(input_signature=[tf.TensorSpec((1, SIDE, SIDE, 3))])
    def ssd(image):
        maps = tf.nn.relu(tf.nn.conv2d(image, kernels[0], 16, "SAME"))
        fields = tf.reshape(tf.nn.conv2d(maps, kernels[1], 1, "SAME"), (1, 36, 7))
        return last_operation(
            fields[..., :4], tf.sigmoid(fields[..., 4:]), tf.constant(anchors, "float32")
        )[::-1]

    tf.saved_model.save(tf.Module(), "ssd", ssd.get_concrete_function())
    converter = tf.lite.TFLiteConverter.from_saved_model("ssd")
    converter.allow_custom_ops = True
    Path("ssd.tflite").write_bytes(converter.convert())
    pixels = rng.integers(0, 256, (SIDE, SIDE, 3), np.uint8)
    Image.fromarray(pixels).save("noise.png")
    own = Interpreter("ssd.tflite")
    own.allocate_tensors()
    own.set_tensor(own.get_input_details()[0]["index"], (pixels[None] / 255).astype("f4"))
    own.invoke()
    (last,) = (op for op in own._get_ops_details() if op["op_name"].startswith("TFLite"))
    boxes, classes, scores, _ = (own.get_tensor(index)[0] for index in last["outputs"])
    expected = list(zip(range(6), classes, scores, SIDE * boxes[:, [1, 0, 3, 2]], strict=True))
    assert_boxes(
        records("predict", "noise.png", "-m", "ssd.tflite", *UNIT)[0]["detections"], expected
    )


def test_a_box_is_followed_by_its_place_and_not_its_row():
    focus = OneBox((3, 6), 0, Box(0, 0, 0.2, 0.2))
    altered = [
        [0, 0, 0.2, 0.2, 0, np.log(0.1 / 0.9)],
        [0, 0, 0.2, 0.1, 0, np.log(0.8 / 0.2)],  # covers half of it
        [0.5, 0.5, 0.7, 0.7, 0, 9],  # a twin elsewhere
    ]
    assert focus.logits(np.array([altered]))[0, 0] == pytest.approx(np.log(0.4 / 0.6), 1e-5)


def test_a_model_gives_no_box_below_its_own_threshold():
    raw = np.array([[0, 0, 1, 1, 0, np.log(p / (1 - p))] for p in (0.9, 0.5, 0.4)])
    detector = Detector("offsets", (), iou=None, least_score=0.5)
    assert [box.row for box in picked(raw, detector, 0.001)] == [0, 1]
