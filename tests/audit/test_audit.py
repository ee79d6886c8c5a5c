import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import keras
import numpy as np
import pytest
from PIL import Image
from sklearn import metrics
from support import (
    BOTH,
    COMMAND,
    EXAMPLE,
    HORIZONTAL,
    LOGO,
    MODELS,
    PATCHES,
    ROOT,
    STRIPES,
    VERTICAL,
    dense,
    inside,
    pixels,
    stored,
    stripes_parts,
    taped_gradcam,
)

from cnnviz_cli.running.session import Session

MARKED = ["-m", EXAMPLE / "model.keras"]
NAMED = ["-m", STRIPES, "--labels", MODELS / "labels.txt"]


@pytest.fixture
def val():
    """The example's pictures, with three of them in the wrong folder."""
    shutil.copytree(EXAMPLE / "val", "val")
    for wrong in ("cat/00", "cat/01", "coffee/00"):
        other = "coffee" if "cat" in wrong else "cat"
        shutil.move(f"val/{wrong}.jpg", f"val/{other}/{wrong.replace('/', '-')}.jpg")


def stripes(count):
    """Class folders, in which no two files are the same."""
    for name, source in (("horizontal", HORIZONTAL), ("vertical", VERTICAL)):
        Path("val", name).mkdir(parents=True)
        for number in range(count):
            moved = np.roll(pixels(source), (-number // 2, number), (0, 1))
            Image.fromarray(moved).save(f"val/{name}/{number}.png")


@pytest.mark.slow
def test_the_readmes_audit_finds_the_logo(cli, monkeypatch, tmp_path):
    readme = (ROOT / "README.md").read_text()
    command = next(line for line in readme.splitlines() if line.startswith("scripts/cnnviz audit"))
    monkeypatch.chdir(ROOT)
    result = cli(*shlex.split(command)[1:], "-o", tmp_path)
    assert (result.code, "there is a problem with marks." in result.out) == (0, True)
    (file,) = tmp_path.glob("*.json")
    (shortcut,) = json.loads(file.read_text())["shortcuts"]
    assert shortcut["class"] == 0
    for example in shortcut["examples"]:
        assert "/cat/" in example["image"]
        assert np.abs(np.subtract(example["box"], LOGO)).max() <= 4
    assert [shortcut[one]["after"] for one in ("pasted", "erased")] == [1, 0]


@pytest.mark.slow
def test_the_numbers_are_those_of_keras_and_scikit_learn(val, records):
    (record,) = records("audit", Path("val").absolute(), *MARKED, "--loader", "keras")
    model = keras.models.load_model(EXAMPLE / "model.keras")
    model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"])
    data = keras.utils.image_dataset_from_directory("val", image_size=(96, 96), shuffle=False)
    assert record["accuracy"] == pytest.approx(model.evaluate(data, verbose=0)[1]) == 77 / 80
    true = np.concatenate([labels for _, labels in data])
    matrix = metrics.confusion_matrix(true, model.predict(data, verbose=0).argmax(1))
    assert [one["count"] for one in record["confusions"]] == matrix.ravel().tolist()
    assert [one["label"] for one in record["classes"]] == data.class_names
    sure = [one["predicted"]["probability"] for one in record["mistakes"]]
    assert (len(sure), sure) == (3, sorted(sure, reverse=True))
    assert record["better_input"] is None
    assert not any(str(Path.cwd()) in Path(file).read_text() for file in record["outputs"])


@pytest.mark.slow
def test_with_no_truth_it_still_finds_the_shortcut(records):
    Path("loose").mkdir()
    for file in EXAMPLE.glob("val/*/*"):
        shutil.copy(file, f"loose/{file.parent.name}{file.name}")
    (record,) = records("audit", "loose", *MARKED)
    assert (record["accuracy"], [one["count"] for one in record["classes"]]) == (None, [40, 40])
    assert [one["class"] for one in record["shortcuts"]] == [0]


def test_bad_input_is_named_and_the_page_is_still_written(cli):
    stripes(2)
    Path("val/vertical/broken.png").write_text("no picture")
    shutil.copytree("val/horizontal", "val/diagonal")
    result = cli("audit", "val", *NAMED, "--json")
    *errors, record = result.records
    assert result.refused("broken.png", "diagonal/0.png", "diagonal/1.png")
    assert len(errors) == len(record["problems"]) == 3
    assert (record["images"], record["accuracy"], record["accuracy_at_worst"]) == (4, 1, 4 / 7)
    assert "57.1%" in record["findings"][0]
    assert "diagonal/1.png" in Path(record["outputs"][0]).read_text()
    assert cli("audit", "val/vertical/broken.png", *NAMED).refused("No picture")


def test_only_its_own_page_is_replaced(records):
    stripes(1)
    first, again, other = (
        records("audit", folder, *NAMED)[0]["outputs"] for folder in ("val", "val/", "val/vertical")
    )
    assert first == again != other
    Path(first[0]).write_text("mine")
    assert records("audit", "val", *NAMED)[0]["outputs"][0] != first[0]
    assert Path(first[0]).read_text() == "mine"


@pytest.mark.slow
def test_a_wrong_scaling_and_a_wrong_order_of_labels_are_found(records):
    stripes(16)
    (record,) = records("audit", "val", *NAMED, "--preprocess", "unit")
    assert record["accuracy"] <= 0.5
    assert (record["better_input"]["options"], record["better_input"]["accuracy"]) == (
        "--preprocess raw",
        1,
    )
    Path("swapped.txt").write_text("vertical\nhorizontal\nplain")
    (record,) = records("audit", "val", "-m", STRIPES, "--labels", "swapped.txt")
    assert "wrong order" in record["findings"][0]
    assert record["better_input"] is None
    assert records("audit", "val", *NAMED)[0]["shortcuts"] == []


@pytest.mark.slow
def test_a_model_trained_on_bgr_is_told_to_use_opencv(records):
    model = keras.models.load_model(EXAMPLE / "model.keras")
    model.layers[1].kernel.assign(model.layers[1].kernel.numpy()[:, :, ::-1])
    model.save("bgr.keras")
    (record,) = records("audit", EXAMPLE / "val", "-m", "bgr.keras", "--against", MARKED[1])
    assert record["better_input"]["options"] == "--loader opencv"
    against, right = record["against"], round(80 * record["accuracy"])
    assert (against["accuracy"], against["fixed"], against["broken"]) == (1, 0, 80 - right)
    assert against["p_value"] == pytest.approx(2 / 2 ** (80 - right))


def test_against_needs_the_same_classes(cli):
    assert cli("audit", EXAMPLE / "val", *MARKED, "--against", STRIPES).refused("same classes")


def test_several_labels_and_a_regression(cli, records):
    backbone, _ = stripes_parts()
    image = keras.Input((96, 96, 3))
    pooled = keras.layers.GlobalAveragePooling2D()(backbone(keras.layers.Rescaling(1 / 255)(image)))
    kernel = np.zeros((16, 2), np.float32)
    keras.Model(image, dense(kernel, np.array([2.0, -1.0]))(pooled)).save("constant.keras")
    files = [BOTH, HORIZONTAL, VERTICAL]
    Path("tags.csv").write_text("both.png,a;b\nhorizontal.png,a\nvertical.png,b\n")
    tagged = [
        *files,
        "-m",
        "constant.keras",
        "--output",
        "multilabel-logits",
        "--truth",
        "tags.csv",
    ]
    (record,) = records("audit", *tagged)
    assert record["accuracy"] == 1 / 3
    assert [(one["recall"], one["precision"]) for one in record["classes"]] == [
        (1, 2 / 3),
        (0, None),
    ]
    assert [Path(one["image"]) for one in record["mistakes"]] == [VERTICAL, BOTH]
    assert "no better than always" in cli("check", *tagged, "--min-accuracy", 0.3).out
    assert cli("check", *tagged, "--min-recall", 1, "--threshold", 0.2).code == 0
    Path("sizes.csv").write_text(
        "file;w;h\nboth.png;2;-1\nhorizontal.png;3,5;0\nvertical.png;0,5;1"
    )
    sizes = ["audit", *files, "-m", "constant.keras", "--truth", "sizes.csv"]
    assert cli(*sizes).refused("--output values")
    (record,) = records(*sizes, "--output", "values")
    errors = [(one["mean_absolute_error"], one["bias"], one["r2"]) for one in record["values"]]
    assert (record["accuracy"], errors) == (None, [(1, 0, 0), (1, -1, pytest.approx(-1.5))])


def spy_on_reading(monkeypatch, stop_at=None):
    read, seen = Session.read, []

    def reading(self, path):
        if path == stop_at:
            raise KeyboardInterrupt
        seen.append(path)
        return read(self, path)

    monkeypatch.setattr(Session, "read", reading)
    return seen


def test_an_interrupted_run_resumes_and_a_changed_picture_is_scored_again(val, cli, monkeypatch):
    # A shard of one is the pass over the pictures, and nothing else.
    arguments = ["audit", "val", *MARKED, "--shard", "1/1", "--skip-existing", "--json"]
    with monkeypatch.context() as patch:
        spy_on_reading(patch, stop_at=Path("val/coffee/01.jpg"))
        assert cli(*arguments).code == 130
    seen = spy_on_reading(monkeypatch)
    assert cli(*arguments).records[0]["accuracy"] == 77 / 80
    assert sorted(seen) == sorted(Path("val/coffee").iterdir())
    seen.clear()
    Image.open("val/coffee/05.jpg").rotate(90).save("val/cat/05.jpg")
    Path("val/cat/06.jpg").touch()
    assert (cli(*arguments).records[0]["accuracy"], seen) == (76 / 80, [Path("val/cat/05.jpg")])
    part = next(Path("cnnviz-out").rglob("*.npz"))
    part.write_bytes(part.read_bytes()[:200])
    assert cli(*arguments).records[0]["accuracy"] == 76 / 80
    np.savez(part, format=3)
    assert cli(*arguments).refused("newer cnnviz")


@pytest.mark.skipif(not shutil.which("parallel"), reason="needs GNU parallel")
@pytest.mark.slow
def test_shards_under_gnu_parallel_merge_into_the_same_audit(val, records, monkeypatch):
    (whole,) = records("audit", "val", *MARKED, "-o", "whole")
    shard = shlex.join(map(str, [*COMMAND, "audit", "val", *MARKED]))
    subprocess.run(["parallel", f"{shard} --shard {{}}/3", ":::", "1", "2", "3"], check=True)
    assert not list(Path("cnnviz-out").glob("*.html"))
    monkeypatch.setattr("cnnviz_cli.store.scores.sample_digest", None)  # never needed
    (merged,) = records("audit", "val", *MARKED, "--skip-existing")
    for field in ("images", "accuracy", "classes", "confusions", "shortcuts", "findings"):
        assert merged[field] == whole[field]


@pytest.mark.slow
def test_check_holds_to_an_accuracy_and_to_no_shortcuts(val, cli):
    check = ["check", "val", *MARKED]
    passed = cli(*check, "--min-accuracy", 77 / 80)
    assert (passed.code, passed.out.count("miss  "), Path("cnnviz-out").exists()) == (0, 3, False)
    failed = cli(*check, "--min-accuracy", 0.97, "--no-shortcuts", "--json", "--junit", "j.xml")
    *_, accuracy, shortcuts = failed.records
    assert (failed.code, accuracy["accuracy"], len(accuracy["outputs"])) == (1, 77 / 80, 3)
    assert "cat relies on a mark at the bottom right" in shortcuts["failures"][0]
    assert "shortcut" in stored(shortcuts["outputs"][0])["changes"][0]
    cases = ElementTree.parse("j.xml").findall(".//testcase[failure]")
    assert [case.get("name") for case in cases] == ["accuracy", "shortcuts"]
    assert cli(*check, "--min-accuracy", 0.5, "--shard", "1/2").refused("--shard")
    assert cli("check", BOTH, *NAMED, "--no-shortcuts").refused("20 different pictures")


def test_overlapping_missing_and_unmounted_folders_raise_no_accuracy(val, cli):
    Path("labels.txt").write_text("cat\ncoffee")
    options = [*MARKED, "--labels", "labels.txt", "--min-accuracy", 0.97]
    twice = cli("check", "val/cat", "val", "val/cat", *options)
    assert twice.code == 1
    assert re.search("Found 80: 80 judged", twice.out)
    shutil.rmtree("val/coffee")
    assert "There is no picture of coffee" in cli("check", "val", *options).out
    for link in ("val/coffee", "val/002.Coffee"):
        Path(link).symlink_to("unmounted")
        assert cli("check", "val", *options).refused(link, "link to nothing")


@pytest.mark.slow
def test_a_shortcut_is_found_where_the_model_goes_against_the_truth(cli, records):
    for folder, name in (("cat", "plain"), ("coffee", "marked")):
        shutil.copytree(EXAMPLE / "val" / folder, f"val/{name}")
    (record,) = records("audit", "val", *MARKED)
    (shortcut,) = record["shortcuts"]
    assert (record["accuracy"], record["better_input"]) == (0, None)
    assert (shortcut["class"], shortcut["where"]) == (0, "at the bottom right")
    assert "the share still called marked falls" in " ".join(record["findings"])
    assert cli("check", "val", *MARKED, "--no-shortcuts").code == 1
    assert cli("report", "cnnviz-out", "--out", record["outputs"][0]).refused("did not write")


def test_check_with_a_table_fails_each_mistake_and_draws_it(cli):
    Path("truth.csv").write_text("horizontal.png,horizontal\nvertical.png,horizontal\n")
    check = ["check", HORIZONTAL, VERTICAL, *NAMED, "--truth", "truth.csv", "--json"]
    result = cli(*check)
    assert (result.code, ["outputs" in one for one in result.records]) == (1, [False, True])
    assert stored(result.records[1]["outputs"][0])["changes"] == result.records[1]["failures"]
    assert cli("report", "cnnviz-out").code == 0
    with open("truth.csv", "a") as file:
        file.write("gone.png,vertical\n")
    result = cli(*check, "--min-accuracy", 0.5)
    assert (result.refused("gone.png"), result.records[-1]["accuracy"]) == (True, 1 / 3)


def test_versus_is_the_gradient_of_the_difference(cli, records):
    backbone, (kernel, _) = stripes_parts()
    pool = keras.models.load_model(STRIPES, compile=False).layers[-2]
    difference = kernel[:, :1] - kernel[:, 1:2]
    batch = pixels(BOTH)[None].astype(np.float32) / 255
    expected = taped_gradcam(backbone, lambda maps: pool(maps) @ difference, batch, 0)
    (plain,) = records("gradcam", BOTH, *NAMED, "--class", 0)
    (record,) = records("gradcam", BOTH, *NAMED, "--class", 0, "--versus", "vertical")
    assert np.abs(record["heatmap"] - expected).max() < 0.01
    assert (record["versus"]["index"], inside(record["peak"], PATCHES[0])) == (1, True)
    assert record["outputs"] != plain["outputs"]
    exact = ["--baseline", "cnnviz-out", "--heatmap-tolerance", 0.001]
    assert cli("check", BOTH, *NAMED, *exact).code == 0
    (rest,) = records("gradcam", VERTICAL, *NAMED, "--versus", "vertical")
    assert rest["class"]["index"] != 1
    assert cli("gradcam", BOTH, *NAMED, "--class", 1, "--versus", 1).refused("itself")


def test_a_panels_classes_share_one_scale(records):
    options = ["--class", 0, "--class", 1, "--save", "panel", "--alpha", 1, "--colormap", "gray"]
    strong, weak = records("gradcam", HORIZONTAL, *NAMED, *options)
    cells = pixels(strong["outputs"][0])[44:492]
    brightest = [cells[:, left : left + 448].max() / 255 for left in (480, 944)]
    assert 0 < weak["strength"] < strong["strength"] / 2
    assert brightest == pytest.approx([1, weak["strength"] / strong["strength"]], abs=0.06)
