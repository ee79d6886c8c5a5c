"""Ways in which a gate could pass what it has not tested."""

import itertools
import shutil
import stat
from pathlib import Path

import colours
import numpy as np
import pytest
from colours import folder, folders, model
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import cnnviz
from cnnviz_cli.audit.ledger import Ledger
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.tasks.statistics import sign_flip_test

PURPLE = (140, 30, 120)  # a cat to the usual model, and a fox to one that leans to blue
LEANS_BLUE = np.diag([20, 20, 26])
NO_FOX = np.diag([20, 20, 0])


def test_the_ledger_and_the_verdict_end_a_check(cli):
    folders("data/train", 2)
    folders("data/val", 3)
    Path("data/val/cat/raw.dng").touch()
    check = ["check", "data", *model("m.onnx"), "--min-accuracy", 0.95]
    *_, ledger, verdict = cli(*check).out.splitlines()
    assert ledger.startswith("Found 16: 9 judged, 6 for training, 1 left out (1 file with a label")
    assert ledger.endswith("from class folders. Fed at size 32×32, fit stretch, preprocess unit.")
    assert verdict == "FAILED: with m.onnx, the accuracy check failed."
    expected = {"found": 16, "judged": 9, "training": 6, "left_out": 1}
    assert cli(*check, "--json").records[-1]["ledger"] == expected
    assert cli("audit", *check[1:-2], "--json").records[-1]["ledger"] == expected
    each = cli("check", "data/val/dog", *model("m.onnx"), "--json").records
    assert ["ledger" in record for record in each] == [False, False, True]


@pytest.mark.parametrize("gate", [["--against", "m.onnx"], ["--no-leaks", "--train", "train"]])
def test_a_file_that_was_not_judged_fails_every_gate(cli, gate):
    folders()
    folders("train", 1)
    check = ["check", "val", *model("m.onnx"), *gate]
    assert cli(*check).code == 0
    Path("val/cat/raw.dng").touch()
    assert cli(*check).code == 1


def test_a_picture_without_a_place_stops_the_run():
    first, second = InputFile("a.png", "a.png"), InputFile("b.png", "b.png")
    with pytest.raises(cnnviz.CnnvizError, match=r"b\.png was counted 0 times"):
        Ledger.of([first, second], [first], [], [])


def test_no_shortcuts_needs_folders_that_name_the_classes(cli):
    for name in colours.NAMES:
        folder(f"val/{name}s", name, 20)
    assert cli("check", "val", *model("m.onnx"), "--no-shortcuts").refused("folders")


def test_copies_of_one_picture_count_once_in_a_comparison(cli):
    folders()
    folder("val/cat", PURPLE, 1, start=10)
    for number in range(7):
        shutil.copy("val/cat/10.png", f"val/cat/copy{number}.png")
    model("old.onnx")
    result = cli("check", "val", *model("new.onnx", LEANS_BLUE), "--against", "old.onnx", "--json")
    against = result.records[-1]["against"]
    assert (result.code, against["broken"], against["p_value"]) == (0, 8, 1)


def test_a_loss_on_too_few_pictures_is_not_called_chance(cli):
    folders(count=1)
    model("old.onnx")
    check = ["check", "val", *model("new.onnx", NO_FOX), "--against", "old.onnx"]
    assert [cli(*check, *more).code for more in ([], ["--max-drop", 0.5])] == [1, 0]
    assert cli(*check, "--max-drop", 2).refused("between 0 and 1")


def test_beating_a_useless_or_misfed_model_is_no_pass(cli):
    folders(count=12)
    new = ["check", "val", *model("new.onnx", NO_FOX), "--allow-absent-classes", "--against"]
    model("constant.onnx", np.zeros((3, 3)), bias=[1, 0, 0])
    assert cli(*new, "constant.onnx").refused("no better than always answering")
    # It takes 0–255, and with 0–1 its bias turns every fox into a cat.
    model("raw.onnx", 0.1 * np.eye(3), bias=[0.02, 0, -0.2])
    assert cli(*new, "raw.onnx").refused("no comparison", "--preprocess", "--against-config")
    Path("old.toml").write_text('preprocess = "raw"\nlabels = "labels.txt"\n')
    result = cli(*new, "raw.onnx", "--against-config", "old.toml", "--json")
    assert (result.code, result.records[-1]["against"]["accuracy"]) == (1, 1)


def test_the_other_model_takes_the_whole_pipeline_that_suits_it(cli):
    for number, name in itertools.product(range(8), colours.NAMES):
        halves = [colours.picture(name, number) // 2, colours.picture("cat", number + 50)]
        colours.save(f"val/{name}/{number}.png", np.hstack(halves))
    Path("steps.py").write_text("def left(picture):\n    return picture.crop((0, 0, 32, 32))\n")
    model("old.onnx")
    new = [*model("new.onnx", NO_FOX), "--transform", "steps.py:left"]
    result = cli("check", "val", *new, "--against", "old.onnx", "--against-preprocess", "unit")
    assert (result.code, "transform steps.py:left" in result.err) == (1, True)
    assert "Against old.onnx (100.0%)" in result.out


def test_a_regression_is_compared_by_its_error(cli):
    levels = [*range(40, 200, 10), 250, 255]
    for level in levels:
        colours.save(f"val/{level}.png", np.full((32, 32, 3), (level, 0, 255 * (level > 200))))
    Path("t.csv").write_text("path,level\n" + "".join(f"val/{n}.png,{n}\n" for n in levels))
    model("old.onnx", [[255], [0], [0]], "Identity", bias=1)
    model("new.onnx", [[255], [0], [900]], "Identity")  # exact, but for two that are 900 off
    check = ["check", "val", "-m", "new.onnx", "--truth", "t.csv", "--against", "old.onnx"]
    check += ["--preprocess", "unit", "--output", "values", "--json"]
    record = cli(*check).records[-1]
    errors = record["mean_absolute_error"], record["against"]["mean_absolute_error"]
    assert errors == pytest.approx((100, 1), abs=1e-3)
    assert "more than doubled" in record["failures"][0]
    assert [cli(*check, "--max-drop", drop).code for drop in (98, 100)] == [1, 0]


@given(st.lists(st.integers(-9, 9), min_size=2, max_size=9))
def test_the_paired_test_is_scipys(gaps):
    gaps = np.array(gaps, float)
    expected = stats.permutation_test([gaps], np.sum, permutation_type="samples").pvalue
    assert sign_flip_test(gaps) == pytest.approx(expected)


def test_stored_scores_do_not_outlive_a_file_that_the_users_code_reads(records):
    folders(count=4)
    Path("steps.py").write_text(
        "import numpy as np\n"
        "def swap(picture):\n"
        "    is_real = np.asarray(picture).shape[0] == 32\n"
        "    order = [int(n) for n in open('order.txt').read()] if is_real else [0, 1, 2]\n"
        "    return np.asarray(picture)[..., order]\n"
    )
    audit = ["audit", "val", *model("m.onnx"), "--transform", "steps.py:swap"]
    accuracies = []
    for order, more in (("012", []), ("021", ["--skip-existing"]), ("012", ["--skip-existing"])):
        Path("order.txt").write_text(order)
        accuracies.append(records(*audit, *more)[-1]["accuracy"])
    assert accuracies == [1, pytest.approx(1 / 3), 1]


def test_no_thumbnail_is_kept_in_the_output_folder(cli, records, own_cache):
    folders(count=2)
    for shard in ("1/2", "2/2"):
        records("audit", "val", *model("m.onnx"), "--shard", shard)
    assert {np.load(x)["values"].shape for x in Path("cnnviz-out").rglob("*.npz")} == {(3, 3)}
    (kept,) = own_cache.glob("thumbnails/*")
    parts = sorted(kept.iterdir())
    assert (len(parts), stat.S_IMODE(kept.stat().st_mode)) == (2, 0o700)
    records("audit", "val", *model("m.onnx"), "--skip-existing")
    assert sorted(kept.iterdir()) == parts
    assert (cli("cache", "clear").code, kept.exists()) == (0, False)


def test_trust_is_not_passed_on_to_the_other_model(cli):
    torch = pytest.importorskip("torch")

    class Touch:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    folders(count=1)
    torch.save({"state_dict": Touch()}, "old.pth")
    trusting = ["val", *model("m.onnx"), "--trust-model"]
    assert cli("check", *trusting, "--against", "old.pth").refused("--against-config")
    figure = cli("figure", *trusting, "-m", "old.pth", "-o", "f.png")
    assert (figure.code, Path("ran").exists()) == (2, False)


@pytest.mark.parametrize("data", [["data"], ["data/val", "--train", "data/train"]])
def test_a_training_file_that_was_not_searched_fails_the_leaks_gate(cli, data):
    folders("data/train", 2)
    folders("data/val", 2)
    check = ["check", *data, *model("m.onnx"), "--no-leaks"]
    assert cli(*check).code == 0
    Path("data/train/cat/raw.dng").touch()
    result = cli(*check)
    assert (result.code, "raw.dng" in result.out) == (1, True)


@pytest.mark.parametrize(
    ("ours", "settings", "expected"),
    [(0.99, None, 1), (0.99, "", 1), (0.5, "threshold = 0.99", 0.5), (0.5, "threshold = 0.7", 1)],
)
def test_the_other_model_keeps_its_own_threshold(cli, ours, settings, expected):
    """A dog gets a probability of 0.95, so at 0.99 every picture is a cat."""
    folder("val/cat", "cat", 10)
    folder("val/dog", "dog", 10)
    check = ["check", "val", *model("m.onnx", 4 * np.eye(3, 2)), "--against", "m.onnx"]
    if settings is not None:
        Path("old.toml").write_text(f'preprocess = "unit"\n{settings}')
        check += ["--against-config", "old.toml"]
    result = cli(*check, "--threshold", ours, "--json")
    assert result.records[-1]["against"]["accuracy"] == expected
