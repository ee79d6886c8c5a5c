"""The gates on a whole set. The models call red `cat`, green `dog` and blue `fox`."""

import csv
import io
import shutil
from pathlib import Path
from xml.etree import ElementTree

import colours
import numpy as np
import pytest
from colours import folder, folders, model
from support import EXAMPLE

import cnnviz_cli
from cnnviz_cli.audit import table
from cnnviz_cli.audit.context import Finding
from cnnviz_cli.render.exhibits import Grid
from cnnviz_cli.store.scores import Store

PURPLE = (140, 30, 120)  # a cat to the usual model, and a fox to one that leans to blue
LEANS_BLUE = np.diag([20, 20, 26])


def last(result):
    return result.records[-1]


def rows_of(record):
    with open(record["outputs"][2], newline="") as file:
        return {row["path"]: row for row in csv.DictReader(file)}


def test_accuracy_needs_every_class_and_more_than_the_commonest_answer(cli):
    folder("val/cat", "cat", 19)
    folder("val/dog", "cat", 1)
    check = ["check", "val", *model("m.onnx"), "--min-accuracy", 0.9, "--json"]
    commonest, absent = last(cli(*check))["failures"]
    assert "no better than always answering cat, which is right for 19 of 20" in commonest
    assert "no picture of fox" in absent
    folder("val/dog", "dog", 1)
    assert [cli(*check, *more).code for more in ([], ["--allow-absent-classes"])] == [1, 0]


def test_files_that_were_passed_over_count_as_wrong(cli, records):
    folders(count=2)
    for number in range(6):
        Path(f"val/dog/raw{number}.dng").touch()
    options = ["val", *model("m.onnx")]
    files = ["--junit", "j.xml", "--summary", "s.md"]
    result = cli("check", *options, "--min-accuracy", 0.6, "--min-recall", 0.3, "--json", *files)
    accuracy, recall = result.records[-2:]
    assert (result.code, accuracy["accuracy"], len(accuracy["passed_over"])) == (1, 0.5, 6)
    assert recall["failures"] == ["Recall is 25.0% for dog (2 of 8), below --min-recall 0.3."]
    assert all("raw5.dng" in Path(file).read_text() for file in files[1::2])
    assert records("audit", *options)[0]["accuracy_at_worst"] == 0.5


def test_the_training_split_is_not_pooled_with_the_held_out_one(cli, records):
    folders("data/train", 8)
    folders("data/test", 1)
    folder("data/test/cat", "dog", 1, start=5)
    options = ["data", *model("m.onnx")]
    (record,) = records("audit", *options)
    assert (record["images"], record["accuracy"]) == (4, 0.75)
    assert [list(split.values()) for split in record["splits"]] == [
        ["test", 4, 0.75, True],
        ["train", 24, 1, False],
    ]
    wrong = rows_of(record)["data/test/cat/5.png"]
    assert [wrong[key] for key in ("truth", "prediction", "correct", "split")] == [
        "cat",
        "dog",
        "0",
        "test",
    ]
    assert cli("check", *options, "--min-accuracy", 0.9).code == 1


def test_a_model_passes_against_one_that_is_no_better(cli):
    folders()
    folder("val/cat", PURPLE, 3, start=10)
    model("old.onnx")
    check = ["check", "val", *model("new.onnx", LEANS_BLUE), "--against", "old.onnx", "--json"]
    within_chance = cli(*check, "--summary", "s.md")
    verdict = last(within_chance)
    assert (within_chance.code, verdict["against"]["p_value"], len(verdict["outputs"])) == (
        0,
        0.25,
        3,
    )
    assert "old.onnx is fed by the first model's pipeline" in within_chance.err
    assert "Broken (3): val/cat/10.png" in Path("s.md").read_text()
    assert "from 100.0% to 90.9%" in last(cli(*check, "--max-drop", 0.05))["failures"][0]
    folder("val/cat", PURPLE, 5, start=13)
    assert "breaks 8: worse beyond chance" in last(cli(*check))["failures"][0]
    assert cli("check", "val", *model("old.onnx"), "--against", "new.onnx").code == 0


def test_a_class_that_is_worse_fails_though_the_accuracy_is_the_same(cli):
    folders()
    for name in ("cat", "fox"):
        folder(f"val/{name}", PURPLE, 8, start=10)
    model("old.onnx")
    check = ["check", "val", *model("new.onnx", LEANS_BLUE), "--against", "old.onnx", "--json"]
    verdict = last(cli(*check))
    assert verdict["accuracy"] == verdict["against"]["accuracy"]
    assert verdict["against"]["worse_classes"] == [
        {
            "index": 0,
            "label": "cat",
            "fixed": 0,
            "broken": 8,
            "p_value": pytest.approx(3 * 2 / 2**8),
        }
    ]
    assert not verdict["passed"]


def test_the_other_model_is_matched_by_name_and_keeps_a_fixed_size():
    folders(count=2)
    model("any.onnx", side="side")
    model("fixed.onnx", side=24)
    model("turned.onnx", 20 * np.eye(3)[:, [1, 2, 0]])
    lens = cnnviz_cli.load("any.onnx", preprocess="unit", labels=colours.NAMES, input_size=16)
    turned = cnnviz_cli.load("turned.onnx", preprocess="unit", labels=["Dog", "Fox", "Cat"])
    assert lens.check("val", against=turned).records[-1]["against"]["disagreements"] == 0
    for other, size in (("any.onnx", "16×16"), ("fixed.onnx", "24×24")):
        notices = " ".join(lens.check("val", against=other).notices)
        assert f"the first model's pipeline: size {size}, fit stretch, preprocess unit" in notices
    strange = cnnviz_cli.load("turned.onnx", preprocess="unit", labels=["dog", "fox", "hen"])
    with pytest.raises(cnnviz_cli.CnnvizError, match="has no 'cat'"):
        lens.check("val", against=strange)


def test_the_other_models_nan_is_its_own_mistake(records):
    folders(count=2)
    colours.save("val/cat/bright.png", colours.picture((250, 9, 150), 0))
    model("old.onnx", np.array([[3e38, 0, 0], [0, 20, 0], [3e38, 0, 20]]))
    (record,) = records("audit", "val", *model("new.onnx"), "--against", "old.onnx")
    assert (record["images"], record["accuracy"]) == (7, 1)
    assert record["against"]["unanswered"] == 1


def test_a_threshold_is_shown_and_applied(cli, records):
    folder("val/cat", "cat", 3)
    folder("val/dog", (130, 120, 30), 2)  # about 31% dog
    options = ["val", *model("m.onnx", 20 * np.eye(3)[:, :2])]
    (usual,), (moved,) = records("audit", *options), records("audit", *options, "--threshold", 0.2)
    shown = {row["threshold"]: row["accuracy"] for row in usual["thresholds"]}
    assert (usual["accuracy"], shown[0.5], shown[0.2], moved["accuracy"]) == (0.6, 0.6, 1, 1)
    assert usual["outputs"] != moved["outputs"]
    assert cli("check", *options, "--expect-folders", "--threshold", 0.2).code == 0
    assert cli("audit", "val", *model("three.onnx"), "--threshold", 0.2).refused("two classes")


@pytest.mark.parametrize(("cats", "cups", "code"), [(10, 10, 2), (8, 40, 1)])
@pytest.mark.slow
def test_too_few_pictures_never_pass_for_no_shortcuts(cli, cats, cups, code):
    for name, count in (("cat", cats), ("coffee", cups)):
        Path("val", name).mkdir(parents=True)
        for file in sorted((EXAMPLE / "val" / name).iterdir())[:count]:
            shutil.copy(file, f"val/{name}")
    assert cli("check", "val", "-m", EXAMPLE / "model.keras", "--no-shortcuts").code == code


def test_a_class_that_was_not_searched_fails_no_shortcuts(cli):
    folders(count=20)
    check = ["check", "val", *model("m.onnx"), "--no-shortcuts", "--json"]
    assert cli(*check).code == 0
    Path("val/fox/0.png").unlink()
    assert "such as fox" in last(cli(*check))["failures"][0]


def test_a_passing_check_removes_its_own_earlier_failures(cli):
    folders(count=1)
    folder("val/cat", "dog", 2, start=1)
    for name in ("m.onnx", "other.onnx"):
        assert cli("check", "val", *model(name), "--expect-folders").code == 1
    folder("val/cat", "cat", 1, start=1)
    Path("val/cat/2.png").unlink()
    assert cli("check", "val", *model("m.onnx"), "--expect-folders").code == 0
    assert [file.name.split(".")[1] for file in Path("cnnviz-out").rglob("*.png")] == ["other"] * 2


def test_an_edited_csv_is_kept_and_no_name_becomes_a_formula(records):
    colours.save("=1+1.png", colours.picture("cat", 0))
    audit = ["audit", "=1+1.png", *model("m.onnx")]
    (first,) = records(*audit)
    assert (list(rows_of(first)), records(*audit)[0]["outputs"]) == (
        ["'=1+1.png"],
        first["outputs"],
    )
    Path(first["outputs"][2]).write_text("my corrections")
    assert records(*audit)[0]["outputs"] != first["outputs"]
    assert Path(first["outputs"][2]).read_text() == "my corrections"


@pytest.mark.parametrize("old_format", [False, True])
def test_no_flipped_bit_changes_a_stored_score(records, old_format):
    folders(count=1)
    records("audit", "val", *model("m.onnx"), "--shard", "1/1")
    (part,) = Path("cnnviz-out").glob("*/m.*/*.npz")
    with np.load(part) as arrays:
        kept = {
            "stamps": arrays["stamps"],
            "digests": arrays["digests"],
            "logits": arrays["values"],
        }
    if old_format:
        np.savez(buffer := io.BytesIO(), format=1, **kept)
        part.write_bytes(buffer.getvalue())
    content = part.read_bytes()
    assert len(Store(part.parent).by_digest) == 3
    for place in range(0, len(content), 3):
        part.write_bytes(content[:place] + bytes([content[place] ^ 2]) + content[place + 1 :])
        read = [row.values.tolist() for row in Store(part.parent).by_digest.values()]
        assert read in ([], kept["logits"].tolist())


def test_a_new_check_is_one_function_and_one_row(cli, monkeypatch):
    def first_picture(context):
        image = context.scored.images[0]
        shown = [Grid("Toys", ["Toy", "Share"], [["a kite", 0.25]])]
        return Finding(
            "problem", "A toy was found.", "Tidy up.", {"toy": image}, {image: "kite"}, shown
        )

    toy = table.CheckRow("toys", "Any toys?", first_picture, "leaks", uses_model=False)
    monkeypatch.setattr(table, "CHECKS", [toy])
    folders(count=1)
    options = ["val", *model("m.onnx")]
    assert "PROBLEM  toys  A toy was found. Tidy up." in cli("audit", *options).out
    record = last(cli("audit", *options, "--json"))
    assert (record["toy"], record["checks"][0]["status"]) == ("val/cat/0.png", "problem")
    assert record["verdict"] == "Mend this data before you train on it: see toys."
    assert rows_of(record)["val/cat/0.png"]["toys"] == "kite"
    assert all(text in Path(record["outputs"][0]).read_text() for text in ("Any toys?", "25.0%"))
    gate = cli("check", *options, "--no-leaks", "--train", "val", "--junit", "j.xml", "--json")
    assert (gate.code, len(last(gate)["outputs"])) == (1, 1)
    assert ElementTree.parse("j.xml").find(".//failure").text == "A toy was found. Tidy up."
