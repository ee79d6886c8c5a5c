"""The check `groups`, and choosing checks."""

import shutil
from pathlib import Path

import colours
import numpy as np
import pytest
from colours import NAMES, model
from support import imported_by

from cnnviz_cli.tasks.statistics import cluster_interval, wilson_interval

PATTERN = r"^([a-z]+\d+)_"


def slides(alike=True, shared=range(8), count=12):
    """Four pictures a slide. The last of a `shared` slide is held out, as are two whole ones."""
    for name, slide in ((name, slide) for name in NAMES for slide in range(count)):
        random = np.random.default_rng([slide, *name.encode()])
        for number in range(4):
            if not (alike and number):
                tint = tuple(np.clip(colours.COLOURS[name] + random.integers(-30, 30, 3), 0, 255))
            is_held_out = slide >= 10 or (slide in shared and number == 3)
            colour = "dog" if (name, slide) == ("cat", 11) else tint
            path = f"data/{'val' if is_held_out else 'train'}/{name}/{name}{slide}_{number}.png"
            colours.save(path, colours.picture(colour, random))


def groups_of(record):
    return next(check for check in record["checks"] if check["name"] == "groups")


def test_a_named_group_on_both_sides_is_a_problem_and_fails_the_gate(cli, records):
    slides()
    options = ["data", *model("m.onnx"), "--group", PATTERN]
    (record,) = records("audit", *options, "--only", "groups,input")
    found = record["groups"]
    assert (groups_of(record)["status"], found["shared"], found["seen_images"]) == (
        "problem",
        24,
        24,
    )
    cat = found["classes"][0]
    assert [
        [cat[side][key] for key in ("images", "groups", "accuracy")] for side in ("seen", "unseen")
    ] == [[8, 8, 1], [8, 2, 0.5]]
    # Two slides, one all right and one all wrong, are worth two pictures.
    assert cat["unseen"]["interval"] == pytest.approx([0.0945, 0.9055], abs=1e-4)
    assert "100.0% on seen groups, and 83.3% on unseen groups" in groups_of(record)["summary"]
    assert cli("check", *options, "--no-leaks").code == 1
    assert cli("check", *options, "--min-accuracy", 0.5).refused("nothing without --no-leaks")


@pytest.mark.parametrize(("alike", "status"), [(True, "caution"), (False, "clear")])
def test_a_proposal_is_kept_only_if_its_pictures_are_alike(cli, records, alike, status):
    slides(alike)
    assert groups_of(records("audit", "data", "--only", "groups")[0])["status"] == status
    assert cli("check", "data", *model("m.onnx"), "--no-leaks").code == 0


def test_a_picture_without_a_group_passes_no_gate(cli):
    slides(shared=())
    check = ["check", "data", *model("m.onnx"), "--no-leaks", "--group"]
    assert cli(*check, PATTERN).code == 0
    colours.save("data/val/cat/unknown.png", colours.picture("cat", 0))
    assert cli(*check, PATTERN).code == 1
    assert cli(*check, "folder").refused("class folders")
    assert cli(*check, "patient").refused("no column")


def test_a_column_names_the_groups_of_the_training_folder_too(cli):
    slides(shared=[0])
    rows = [f"{x},{x.parent.name},{x.name.split('_')[0]}" for x in Path("data").rglob("*.png")]
    Path("t.csv").write_text("\n".join(["path,label,slide", *rows]))
    options = ["data/val", "--train", "data/train", "--truth", "t.csv", "--group", "slide"]
    record = cli("check", *options, *model("m.onnx"), "--no-leaks", "--json").records[-1]
    assert (record["passed"], record["groups"]["shared"]) == (False, 3)


def test_independent_pictures_get_wilsons_interval():
    merits = np.arange(200) < 150
    interval = cluster_interval(merits.astype(float), list(map(str, range(200))))
    assert interval == pytest.approx(wilson_interval(150, 200), abs=1e-3)


def test_leaks_are_compared_class_by_class_and_other_labels_are_named(records):
    colours.folders("data/train", 4)
    colours.folders("data/val", 2)
    colours.folder("data/val/fox", "dog", 6, start=2)
    for number in range(4):
        shutil.copy(f"data/train/cat/{number}.png", f"data/val/cat/copy{number}.png")
    shutil.copy("data/train/dog/0.png", "data/val/cat/relabelled.png")
    (record,) = records("audit", "data", *model("m.onnx"), "--only", "leaks,input")
    assert record["leaks_with_another_label"] == ["data/val/cat/relabelled.png"]
    assert "80.0% on copies, and 100.0% on the others" in record["checks"][1]["summary"]
    assert "problems with leaks and the weakest class" in record["verdict"]


def test_checks_of_the_data_load_no_model(cli, records):
    colours.folders("data/train", 2)
    colours.folders("data/val", 2)
    modules, code = imported_by("audit", "data", "--only", "leaks,groups,duplicates")
    assert (code, modules & {"tensorflow", "ai_edge_litert", "huggingface_hub"}) == (0, set())
    (record,) = records("audit", "data", "-m", "absent.keras", "--only", "leaks")
    assert [x["name"] for x in record["checks"] if x["status"] != "not_run"] == ["leaks"]
    assert (record["model"], record["accuracy"], len(record["checks"])) == (None, None, 10)
    (record,) = records("audit", "data", *model("m.onnx"), "--skip", "leaks")
    assert (record["checks"][1]["status"], record["accuracy"]) == ("not_run", 1)
    assert cli("audit", "data", "--only", "leak").refused("Did you mean leaks")
