"""Which of a baseline's results are in force, and what else may not change unnoticed."""

import os
import shutil
import tracemalloc
from functools import cache
from pathlib import Path

import keras
import pytest
from PIL import Image
from support import BOTH, FORMS, HORIZONTAL, MODELS, STRIPES, VERTICAL, copy, retrained, stored

from cnnviz_cli.store.records import png_bytes

MODEL = ["-m", "model.keras"]
SAVE = ["gradcam", *MODEL, "-o", "baseline"]
CHECK = ["check", *MODEL, "--baseline", "baseline"]
PICTURES = {"val/a/x.png": HORIZONTAL, "val/a/y.png": BOTH, "val/b/x.png": VERTICAL}


@pytest.fixture(autouse=True)
def _project(_in_scratch_folder):
    copy(STRIPES, "model.keras")
    for name, source in PICTURES.items():
        copy(source, name)


def snapshot():
    return {path: path.read_bytes() for path in Path("baseline").rglob("*.*")}


def rewrite(change):
    for path in snapshot():
        path.write_bytes(png_bytes(Image.open(path).copy(), change(stored(path))))


def as_first_released(record):
    return {k: v for k, v in record.items() if k not in ("revision", "folders", "dropped")}


@cache
def _retrained_file(layer, name):
    """Each is made once, since a file with the same bytes is not compiled again."""
    retrained("made.keras", lambda kernel, bias: [kernel[:, [1, 0, 2]], bias[[1, 0, 2]]])
    model = keras.models.load_model("made.keras")
    model.get_layer("features").name, model.name = layer, name
    model.save("made.keras")
    return Path("made.keras").read_bytes()


def retrain(layer, name="retrained"):
    """Swaps two classes, and perhaps renames the layer as a second run in a notebook does."""
    Path("model.keras").write_bytes(_retrained_file(layer, name))


def failed(result):
    return [record["image"] for record in result.records if not record["passed"]]


RENEWALS = {
    "folder": [["val"]],
    "shards": [["val", "--shard", "2/2"], ["val", "--shard", "1/2"]],
    "loop": [[name] for name in PICTURES],
    "resumed": [["val/a"], ["val", "--skip-existing"]],
    "arrays": [["val", "--save", "npy"]],
}


@pytest.mark.parametrize(
    ("first", "layer", "renewal"),
    [([], "features_1", renewal) for renewal in RENEWALS]
    + [(["--top", 3], "features", "folder"), (["--class", 1], "features", "folder")],
)
@pytest.mark.slow
def test_a_renewed_baseline_means_only_its_newest_results(cli, records, first, layer, renewal):
    records(*SAVE, "val", *first)
    old = snapshot()
    retrain(layer)
    for arguments in RENEWALS[renewal]:
        records(*SAVE, *arguments)
    assert old.keys() <= snapshot().keys()
    for path in old:  # a checkout writes files in any order
        os.utime(path, (2**32, 2**32))
    retrain(layer, "saved_again")
    assert cli(*CHECK, "val").code == 0
    copy(STRIPES, "model.keras")
    assert failed(cli(*CHECK, "val", "--json")) == list(PICTURES)
    records(*SAVE, "val", *first, "--skip-existing")  # going back is a renewal too
    assert cli(*CHECK, "val").code == 0


def test_repeating_the_commands_changes_no_byte(cli, records):
    records(*SAVE, "val", "--top", 2)
    other = ["-m", MODELS / "sigmoid.keras"]
    snapshots = []
    for _ in range(2):
        records(*SAVE, "val")
        records("gradcam", "val", *other, "-o", "baseline")
        snapshots.append(snapshot())
    assert snapshots[0] == snapshots[1]
    assert all(record["skipped"] for record in records(*SAVE, "val", "--skip-existing"))
    assert cli(*CHECK, "val").code == cli("check", "val", *other, *CHECK[-2:]).code == 0


def test_a_folder_without_revisions_passes_and_asks_to_be_renewed(cli, records):
    records(*SAVE, "val")
    retrain("features_1")
    records(*SAVE, "val")
    rewrite(as_first_released)
    result = cli(*CHECK, "val")
    assert (result.code, "Renew it" in result.err) == (0, True)
    records(*SAVE, "val")
    assert "Renew it" not in cli(*CHECK, "val").err
    copy(STRIPES, "model.keras")
    assert cli(*CHECK, "val").code == 1


def test_labels_may_be_left_out_but_not_changed(cli, records):
    labels = ["--labels", "labels.txt"]
    Path("labels.txt").write_text("horizontal\nvertical\nplain")
    records(*SAVE, "val")
    assert cli(*CHECK, "val", *labels).code == 0
    records(*SAVE, "val", *labels)
    rewrite(as_first_released)
    assert cli(*CHECK, "val", *labels).code == cli(*CHECK, "val").code == 0
    Path("labels.txt").write_text("horizontal\nplain\nvertical")
    assert (
        "class 1 was vertical in the baseline and is now plain" in cli(*CHECK, "val", *labels).out
    )
    # As with many classes, where a record names only the likeliest.
    rewrite(lambda record: record | {"predictions": record["predictions"][:1]})
    result = cli(*CHECK, "val/a/x.png", *labels)
    assert (result.code, "labels of other classes" in result.out) == (1, True)


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("given", ["folder", "absolute", "files", "absolute files"])
def test_a_picture_that_has_gone_fails_until_the_baseline_is_renewed(cli, records, given, old):
    copy(BOTH, "train/a/z.png")
    names = [*PICTURES, "train/a/z.png"] if "files" in given else ["val", "train"]
    records(*SAVE, *(Path(name).absolute() if "absolute" in given else name for name in names))
    if old:
        rewrite(as_first_released)
    shutil.rmtree("train")
    assert cli(*CHECK, "val").code == 0
    os.remove("val/a/y.png")
    for folder in ("val", "val/a"):
        assert failed(cli(*CHECK, folder, "--json")) == ["val/a/y.png"]
    assert cli(*CHECK, "val/b", "val/a/x.png").code == 0
    assert [cli(*CHECK, "val", "--shard", f"{k}/2").code for k in (1, 2)] == [1, 0]
    files = snapshot().keys()
    for k in (1, 2):
        records(*SAVE, "val", "--skip-existing", "--shard", f"{k}/2")
    assert cli(*CHECK, "val").code == cli(*CHECK, "val/a").code == 0
    assert files <= snapshot().keys()
    shutil.rmtree("val/b")
    assert failed(cli(*CHECK, "val", "--json")) == ["val/b/x.png"]


def test_a_whole_subfolder_is_missed_even_if_no_record_names_it(cli, records):
    records(*SAVE, *(Path(name).absolute() for name in PICTURES))
    shutil.rmtree("val/b")
    assert failed(cli(*CHECK, "val", "--json")) == ["val/…/x.png"]


def test_renaming_moving_and_selecting_are_not_losses(cli, records):
    records(*SAVE, "val")
    copy(BOTH, "few/a/y.png")
    assert cli(*CHECK, "few").code == 0
    os.rename("val/a/y.png", "val/b/renamed.png")
    assert cli(*CHECK, "val").code == 0
    os.rename("val", "moved")
    assert cli(*CHECK, "moved").code == 0
    os.remove("moved/a/x.png")
    assert failed(cli(*CHECK, "moved", "--json")) == ["moved/a/x.png"]


@pytest.mark.parametrize("channels", [(1, 64), (64, 2)])
def test_score_cam_is_computed_again_with_its_own_channels(cli, records, channels):
    for index, count in enumerate(channels):
        options = ["--method", "scorecam", "--scorecam-channels", count, "--class", index]
        records(*SAVE, "val", *options)
    rewrite(as_first_released)  # which leaves both in force
    assert cli(*CHECK, "val", "--heatmap-tolerance", 0.001).code == 0


@pytest.mark.parametrize("command", [[*CHECK, "val/a/x.png"], ["report", "baseline"]])
def test_stored_maps_are_not_all_held_in_memory(records, command):
    (path,) = records(*SAVE, "val/a/x.png")[0]["outputs"]
    record, count = stored(path), 200
    record |= {"heatmap": [[0.5] * 32] * 32, "source": {"path_id": "other", "digest": "other"}}
    records(*command)  # for its imports
    for number in range(count):
        Path(f"baseline/{number}.png").write_bytes(png_bytes(Image.open(path), record))
    tracemalloc.start()
    try:
        records(*command)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < count * 32 * 32 * 24 * 0.75  # a Python float takes 24 bytes


def test_integrated_gradients_keep_the_start_that_they_were_made_with(cli, records):
    method = ["-m", STRIPES, "--method", "integrated-gradients", "-o", "baseline"]
    (blur,) = records("gradcam", BOTH, *method)
    (black,) = records("gradcam", BOTH, *method, "--integrate-from", "black")
    assert blur["heatmap"] != black["heatmap"]
    exactly = ["--baseline", "baseline", "--heatmap-tolerance", 0.001]
    assert cli("check", BOTH, "-m", STRIPES, *exactly).code == 0


@pytest.mark.slow
def test_a_first_release_s_result_is_compared_at_its_own_branch_after_training(cli, records):
    copy(FORMS / "two_backbones.keras", "model.keras")
    *_, last = (one["name"] for one in records("layers", *MODEL) if one["default"])
    records(*SAVE, "val/a/y.png", "--class", 0, "--class", 1, "--layer", last)

    def by_default(record):
        del record["transform"]
        return as_first_released(record) | {
            "settings": record["settings"] | {"automatic_layer": True}
        }

    rewrite(by_default)
    model = keras.models.load_model("model.keras")
    model.set_weights([1.0001 * weights for weights in model.get_weights()])
    model.save("model.keras")
    assert cli(*CHECK, "val/a/y.png").code == 0
