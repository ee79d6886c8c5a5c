"""`cnnviz why`, on models whose logits are 20 times the mean red, green and blue."""

import pickle
from pathlib import Path

import colours
import numpy as np
import pytest
from support import FORMS, stored

import cnnviz
from cnnviz_cli.running.session import Session

LEFT = np.repeat([1.0, 0.0], 16)  # a model with these weights sees only the left half


def cat_probability(red, green, blue):
    weights = np.exp(20 * np.array([red, green, blue]) / 255)
    return weights[0] / weights.sum()


@pytest.fixture
def halves():
    pixels = np.full((32, 32, 3), 100)
    pixels[:, :16, 0], pixels[:, 16:, 1] = 140, 120
    colours.save("halves.png", pixels)
    return ["why", "halves.png", *colours.model("m.onnx", where=LEFT)]


def test_each_edit_has_the_explained_class_s_probability(cli, records, halves):
    (record,) = records(*halves, "--versus", "dog")
    edits = {entry["edit"]: entry for entry in record["edits"]}
    assert (record["class"]["label"], record["rival"]["label"]) == ("cat", "dog")
    assert edits["grey"]["probability"] == pytest.approx(1 / 3, abs=1e-4)
    assert edits["mirror"]["probability"] == pytest.approx(cat_probability(100, 120, 100), abs=1e-4)
    assert edits["darker"]["probability"] == pytest.approx(cat_probability(119, 85, 85), abs=1e-4)
    assert edits["turn"]["probability"] == pytest.approx(cat_probability(120, 110, 100), abs=1e-4)
    assert (edits["mirror"]["predicted"]["label"], edits["mirror"]["changes_answer"]) == (
        "dog",
        True,
    )
    assert not edits["darker"]["changes_answer"]
    assert stored(record["outputs"][0])["edits"] == record["edits"]
    assert "Mirrored, the answer changes: dog" in cli(*halves).out
    assert records("report", "cnnviz-out")[0]["results"] == 2


def test_a_region_may_have_fractions_and_is_filled_from_around_it(cli, records, halves):
    (record,) = records(*halves, "--region", "0,0,16.25,31.75", "--class", "fox")
    assert (record["region"], record["rival"]["label"]) == ([0, 0, 16.25, 31.75], "cat")
    assert record["edits"][-1]["edit"] == "region-erased"
    assert record["edits"][-1]["probability"] == pytest.approx(
        cat_probability(100, 120, 100), abs=1e-3
    )
    assert cli(*halves, "--region", "40,40,50,50").refused("outside")
    assert cli(*halves, "--region", "0.2,0.2,0.6,0.6").refused("in pixels")


def test_the_nearest_training_pictures_of_both_classes_are_read_once(records, halves, monkeypatch):
    shades = {"cat/a": (250, 0, 0), "cat/b": (120, 100, 100), "dog/c": (120, 110, 100)}
    for name, colour in {**shades, "fox/d": (120, 110, 101)}.items():
        colours.save(f"train/{name}.png", np.full((32, 32, 3), colour))
    command = [*halves, "--versus", "dog", "--train", Path("train").absolute()]
    (record,) = records(*command)
    own = np.array([140, 100, 100])  # the last map has only the left half
    expected = [own @ x / np.linalg.norm(own) / np.linalg.norm(x) for x in shades.values()]
    assert [x["similarity"] for x in record["neighbours"]] == pytest.approx(
        sorted(expected)[::-1], abs=1e-4
    )
    assert [x["truth"]["label"] for x in record["neighbours"]] == ["cat", "dog", "cat"]
    assert stored(record["outputs"][0])["neighbours"][0]["image"] == "cat/b.png"
    assert list(map(str, Path("cnnviz-out").rglob("*"))) == record["outputs"]
    read, seen = Session.read, []
    monkeypatch.setattr(
        Session, "read", lambda self, path: seen.append(path.stem) or read(self, path)
    )
    assert (records(*command), "d" in seen) == ([record], False)


def test_python_gives_the_same_and_writes_nothing(records, halves):
    found = cnnviz.load("m.onnx", preprocess="unit", labels=colours.NAMES).why("halves.png")
    assert not Path("cnnviz-out").exists()
    (record,) = records(*halves)
    assert (found.record["edits"], list(found.summary)) == (record["edits"], record["summary"])
    assert str(pickle.loads(pickle.dumps(found)).save()) == record["outputs"][0]


def test_an_independent_class_changes_by_its_own_threshold(records, halves):
    model = colours.model("multi.onnx", activation="Sigmoid", bias=-9)  # yes above 115
    (record,) = records("why", "halves.png", *model)
    changing = {x["edit"] for x in record["edits"][:7] if x["changes_answer"]}
    assert changing == {"grey", "darker"}


def test_what_is_refused(cli, halves):
    assert cli(*halves, "--class", "cat", "--versus", 0).refused("itself")
    assert cli(*halves, "--train", "nowhere").refused("not a folder")
    assert cli(*halves[:2], "-m", FORMS / "segmenter.keras").refused("gradcam")
