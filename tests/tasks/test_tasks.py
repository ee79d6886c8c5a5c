"""A new kind of output is one subclass of Task, and one row in the table."""

from dataclasses import dataclass
from pathlib import Path

import colours
import keras
import numpy as np
import pytest
from keras import layers

import cnnviz
from cnnviz_cli.tasks import table
from cnnviz_cli.tasks.evaluation import Evaluation, Measure
from cnnviz_cli.tasks.task import Task


@dataclass(frozen=True)
class Mixture:
    """Class scores that are a fixed mixture of the raw outputs."""

    matrix: np.ndarray
    notice: str = "The votes are pooled."
    box, is_blank = None, False

    def weights(self, class_weights):
        return class_weights @ self.matrix.T

    def scores(self, raw):
        return raw @ self.matrix

    logits = scores


class Votes(Task):
    """Unit 0 votes for class 1 and unit 1 for class 0, each with twice its value."""

    mixture = Mixture(np.float32([[0, 2], [2, 0]]))

    @staticmethod
    def fits(head):
        return head.name == "votes"

    def logits(self, raw):
        return self.mixture.logits(raw)

    def focus(self, raw, target):
        return self.mixture


def test_a_toy_task_reaches_every_command(monkeypatch):
    monkeypatch.setattr(table, "TASKS", [Votes, *table.TASKS])
    model = keras.Sequential(
        [
            keras.Input((8, 8, 3)),
            layers.Conv2D(2, 1, use_bias=False),
            layers.GlobalAveragePooling2D(name="votes"),
        ]
    )
    model.set_weights([np.eye(3, 2)[None, None]])
    image = np.zeros((8, 8, 3), np.uint8)
    image[1, 2, 0], image[6, 5, 1] = 255, 51  # red for unit 0, and green for unit 1
    lens = cnnviz.load(model, preprocess="unit", output="logits")
    assert [(said.index, said.logit) for said in lens.predict(image)] == [
        (1, pytest.approx(2 / 64)),
        (0, pytest.approx(0.4 / 64)),
    ]
    found = lens.gradcam(
        image, [1, 0], method=["gradcam", "integrated-gradients"], integrate_from="black"
    )
    assert [made.peak for made in found.maps] == [(2, 1), (2, 1), (5, 6), (5, 6)]
    assert "The votes are pooled." in found.notices


class Nearness(Evaluation):
    """A toy measure: the answer is half right if it is next to the true class."""

    kind, limits = "nearness", ("min_accuracy",)
    measure = Measure("nearness", "nearness", ".2f")

    def merits_of(self, outputs, rows):
        true = [self.dataset.truths[self.images[row]].classes[0] for row in rows]
        return 1 - np.abs(outputs.argmax(1) - true) / 2


class Ordinal(Task):
    evaluation = Nearness


def test_a_toy_task_is_audited_gated_and_compared(cli, records, monkeypatch):
    monkeypatch.setattr(table, "TASKS", [Ordinal])
    colours.folders(count=8)
    colours.model("old.onnx")
    # It calls every fox a dog.
    options = ["val", *colours.model("new.onnx", [[20, 0, 0], [0, 20, 0], [0, 20, 0]])]
    (record,) = records("audit", *options, "--against", "old.onnx")
    assert (record["kind"], record["nearness"]) == ("nearness", pytest.approx(20 / 24))
    assert [Path(row["image"]).parent.name for row in record["mistakes"]] == ["fox"] * 8
    assert (record["against"]["nearness"], record["against"]["p_value"]) == (1, 2 / 2**8)
    assert "it is worse than old.onnx" in record["verdict"]
    assert "Nearness is 0.83 on 24 pictures" in Path(record["outputs"][0]).read_text()
    gates = [["--min-accuracy", 0.8], ["--min-accuracy", 0.9], ["--against", "old.onnx"]]
    assert [cli("check", *options, *gate).code for gate in gates] == [0, 1, 1]
    assert cli("check", *options, "--min-recall", 0.1).refused("does not apply", "nearness")
