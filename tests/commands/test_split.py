"""`cnnviz split`, against what an audit and a count of the table say."""

import csv
import json
import shutil
from collections import Counter
from pathlib import Path

import colours
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from support import SAMPLES, imported_by

import cnnviz
from cnnviz_cli.commands.split import assign
from cnnviz_cli.options.review import SplitOptions

PARTS = ("train", "val", "test")


def rows_of(folder="out"):
    with open(f"{folder}/split.csv", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def sides(rows, key):
    found = {}
    for row in rows:
        found.setdefault(key(row), set()).add(row["split"])
    return found


def patients(count=10, each=4):
    """Each patient has a tint of their own."""
    for name in colours.NAMES:
        for patient in range(count):
            random = np.random.default_rng([patient, *name.encode()])
            tint = tuple(np.clip(colours.COLOURS[name] + random.integers(-30, 30, 3), 0, 255))
            for number in range(each):
                path = f"data/{name}/{name}{patient}_{number}.png"
                colours.save(path, colours.picture(tint, random))


def test_old_splits_are_pooled_and_every_class_is_spread(records):
    colours.folders("data/Training", 17)
    colours.folders("data/Testing", 3)
    (record,) = records("split", "data", "-o", "out")
    rows = rows_of()
    assert list(rows[0]) == ["path", "label", "split", "group"]
    assert all(Path("out", row["path"]).parent.name == row["label"] for row in rows)
    wanted = {
        (name, part): n for name in colours.NAMES for part, n in zip(PARTS, (14, 3, 3), strict=True)
    }
    assert Counter((row["label"], row["split"]) for row in rows) == wanted
    assert record["splits"] == {"train": 42, "val": 9, "test": 9}
    audit = records("audit", "data", "--truth", "out/split.csv", *colours.model("m.onnx"))[-1]
    assert audit["ledger"] == {"found": 60, "judged": 18, "training": 42, "left_out": 0}


def test_a_seed_gives_one_split_and_another_split_is_never_replaced(cli):
    colours.folders("data")
    for seed, out in ((0, "a"), (0, "b"), (1, "c"), (0, "a")):
        assert cli("split", "data", "--seed", seed, "--copy", "-o", out).code == 0
    assert rows_of("a") == rows_of("b") != rows_of("c")
    assert cli("split", "data", "--seed", 1, "-o", "a").refused("another split")
    Path("a/split.csv").unlink()
    assert cli("split", "data", "--seed", 1, "--copy", "-o", "a").refused("not of this split")
    assert cli("split", "data", "--copy", "-o", "data/out").refused("lies inside")


def test_copies_stay_together_and_those_with_two_labels_are_set_aside(cli, records):
    colours.folders("data", 6)
    cat, cup = (Image.open(SAMPLES / f"{x}.png").convert("RGB") for x in ("chelsea", "coffee"))
    for number, copy in enumerate(
        [cat, ImageOps.mirror(cat), cat.resize((200, 130)), cat.rotate(8)]
    ):
        copy.save(f"data/cat/photo{number}.jpg")
    cup.save("data/dog/cup.png")
    cup.resize((300, 200)).save("data/fox/cup.jpg")
    (record,) = records("split", "data", "--copy", "-o", "out")
    by_name = sides(rows_of(), lambda row: Path(row["path"]).stem.rstrip("0123"))
    assert (len(by_name["photo"]), by_name["cup"]) == (1, {"set-aside"})
    assert [one["image"] for one in record["set_aside"]] == ["data/dog/cup.png", "data/fox/cup.jpg"]
    assert len(list(Path("out").glob("*/*/*"))) == 22
    for data in (["data", "--truth", "out/split.csv"], ["out"]):
        assert cli("check", *data, *colours.model("m.onnx"), "--no-leaks", "--json").records[-1][
            "passed"
        ]


@pytest.mark.parametrize("group", [[], ["--group", r"^([a-z]+\d+)_"]])
def test_named_and_proposed_groups_stay_on_one_side(records, group):
    patients()
    records("split", "data", *group, "-o", "out")
    by_patient = sides(rows_of(), lambda row: Path(row["path"]).name.split("_")[0])
    assert {len(parts) for parts in by_patient.values()} == {1}
    assert set(map(frozenset, sides(rows_of(), lambda row: row["label"]).values())) == {
        frozenset(PARTS)
    }


def test_a_class_with_too_few_groups_is_named(cli):
    colours.folders("data", 6)
    lines = [
        f"data/{x}/{n}.png,{x},{x}{n % 2 if x == 'fox' else n}"
        for x in colours.NAMES
        for n in range(6)
    ]
    Path("t.csv").write_text("\n".join(["file,diagnosis,patient", *lines]))
    result = cli("split", "data", "--truth", "t.csv", "--group", "patient", "-o", "out")
    assert "fox has too few groups to split (2)" in result.err
    assert "train" in sides(rows_of(), lambda row: row["label"])["fox"]
    assert cli("split", "data", "--truth", "t.csv", "-o", "o").refused("--truth-column")
    assert cli("split", "data", "--group", "(7)", "-o", "o").refused("no picture a group")
    assert cli("split", "data", "--group", "(1)", "-o", "o").refused("no group to 15 pictures")


def test_a_part_without_a_class_numbers_the_others_as_training_does(records):
    for name, count in zip(colours.NAMES, (1, 10, 10), strict=True):
        colours.folder(f"data/{name}", name, count)
    for _ in range(2):
        records("split", "data", "--copy", "-o", "out")
    for part in PARTS:
        assert sorted(folder.name for folder in Path("out", part).iterdir()) == [*colours.NAMES]
    assert not any(Path("out/test/cat").iterdir())
    colours.model("m.onnx")
    assert cnnviz.load("m.onnx", preprocess="unit").audit("out/test").record["accuracy"] == 1


def test_no_class_is_lost_without_a_word(cli):
    colours.folders("data", 6)
    assert cli("split", "data/cat", "data/dogs", "data/fox", "-o", "out").refused("data/dogs")
    assert not Path("out").exists()
    Path("data/zebra").mkdir()
    shutil.copy("data/cat/0.png", "data/zebra")
    assert "zebra has too few groups to split (0)" in cli("split", "data", "-o", "out").err


def test_odd_names_come_back_from_the_table(records):
    for name in ("=sum", 'a,"b"'):
        colours.folder(name, "cat" if name[0] == "=" else "dog", 4)
    records("split", "=sum", 'a,"b"', "--shares", "50,50", "-o", ".")
    assert not any(cell.startswith("=") for row in rows_of(".") for cell in row.values())
    colours.model("m.onnx", 20 * np.eye(3)[:, :2])
    lens = cnnviz.load("m.onnx", preprocess="unit", labels=["=sum", 'a,"b"'])
    record = lens.audit(["=sum", 'a,"b"'], truth="split.csv").record
    assert (record["images"], record["accuracy"]) == (4, 1)


@pytest.mark.parametrize("form", ["yolo", "coco"])
def test_boxes_are_split_and_their_labels_go_along(records, form):
    colours.folder("data/images", "cat", 20)
    Path("data/labels").mkdir()
    coco = {
        "images": [],
        "annotations": [],
        "categories": [{"id": 3, "name": "a"}, {"id": 7, "name": "b"}],
    }
    for n in range(20):
        coco["images"].append({"id": n, "file_name": f"{n}.png", "width": 32, "height": 32})
        coco["annotations"].append(
            {"image_id": n, "category_id": 3 + 4 * (n < 5), "bbox": [8, 8, n + 2, 9]}
        )
        if form == "yolo":
            Path(f"data/labels/{n}.txt").write_text(f"{int(n < 5)} 0.5 0.5 0.{n + 10} 0.3\n")
    Path("data/classes.txt").write_text("a\nb\n")
    Path("c.json").write_text(json.dumps(coco))
    truth = ["--truth", "c.json"] * (form == "coco")
    (record,) = records(
        "split", "data/images", *truth, "--shares", "60,20,20", "--copy", "-o", "out"
    )
    assert [[row[part] for part in PARTS] for row in record["classes"]] == [[9, 3, 3], [3, 1, 1]]
    again = records("audit", "out", "--only", "leaks")[-1]
    assert {row["label"]: row["count"] for row in again["classes"] if row["count"]} == {
        "a": 6,
        "b": 2,
    }


@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(1, 30)), min_size=1, max_size=40),
    st.integers(0, 9),
)
def test_a_class_with_three_groups_is_in_every_part(groups, seed):
    strata = [[label] for label, size in groups for _ in range(size)]
    units = np.split(np.arange(len(strata)), np.cumsum([size for _, size in groups])[:-1])
    places = assign([unit.tolist() for unit in units], strata, np.array([0.7, 0.15, 0.15]), seed)
    assert all(len(set(places[unit])) == 1 for unit in units)
    for label, count in Counter(label for label, _ in groups).items():
        own = places[np.ravel(strata) == label]
        assert (len(set(own)), own.min()) == (min(count, 3), 0)


@given(st.integers(1, 100), st.integers(0, 100))
def test_shares_as_people_type_them(train, rest):
    val = min(rest, 100 - train)
    shares = (train, val, 100 - train - val)
    for text in ("{},{},{}", "{}/{}/{}", "{}%, {}%, {}%"):
        assert SplitOptions.of(shares=text.format(*shares)).shares == shares
    with pytest.raises(cnnviz.CnnvizError, match="sum of 100"):
        SplitOptions.of(shares=f"{train + 5},{val},{shares[2]}")


def test_it_loads_no_framework_and_python_gives_the_same():
    colours.folders("data", 4)
    modules, code = imported_by("split", "data", "-o", "out")
    assert (code, modules & {"tensorflow", "ai_edge_litert", "onnxruntime", "torch"}) == (0, set())
    shutil.move("out", "first")
    assert cnnviz.split("data", "out")["images"] == 12
    assert rows_of() == rows_of("first")


TABLES = {
    "bars": lambda n, own: [f"{n},{'|'.join(own)}"],
    "list": lambda n, own: [f'{n},"{own}"'],
    "rows": lambda n, own: [f"{n},{name}" for name in own],
}


@pytest.mark.parametrize("form", TABLES)
def test_several_labels_in_any_form(records, form):
    truth = {f"{n}.png": [["cat"], ["dog"], ["cat", "dog"]][n % 3] for n in range(12)}
    colours.folder("data", "cat", 12)
    lines = [line for name, own in truth.items() for line in TABLES[form](name, own)]
    Path("truth.csv").write_text("\n".join(["file,labels", *lines]))
    records("split", "data", "--truth", "truth.csv", "-o", "out")
    assert {Path(row["path"]).name: row["label"].split(";") for row in rows_of()} == truth


@pytest.mark.parametrize(
    ("headings", "cells", "label"),
    [
        ("is_cat", lambda n: f"{n % 2}", False),
        ("dog,cat", lambda n: f"{n % 3 - 1},{n % 2}", False),
        ("dog,cat", lambda n: f"{1 - n % 2},{n % 2}", True),
        ("y,x", lambda n: f"{n}.5,{-n}.25", False),
    ],
)
def test_a_truth_keeps_its_own_columns(records, headings, cells, label):
    colours.folder("data", "cat", 30)
    truth = {f"{n}.png": cells(n) for n in range(30)}
    Path("truth.csv").write_text("\n".join([f"file,{headings}", *map(",".join, truth.items())]))
    names = headings.split(",")
    columns = [word for name in names for word in ("--truth-column", name)]
    (record,) = records("split", "data", "--truth", "truth.csv", *columns, "-o", "out")
    assert {Path(x["path"]).name: ",".join(x[key] for key in names) for x in rows_of()} == truth
    assert {bool(row["label"]) for row in rows_of()} == {label}
    assert record["splits"]["train"] == pytest.approx(21, abs=3)


def test_spellings_of_a_class_or_group_are_one(cli):
    colours.folder("data", "cat", 12)
    patients = ["7", "007", "7.0", "p8", "P8", *"abcdefg"]
    lines = [f"{n}.png,{'cat' if n else 'CAT'},{name}" for n, name in enumerate(patients)]
    command = ["split", "data", "--truth", "truth.csv", "--group", "patient", "-o", "out"]
    Path("truth.csv").write_text("\n".join(["file,label,patient", *lines]).replace(",g", ",NaN"))
    assert cli(*command).refused("no group")
    Path("truth.csv").write_text("\n".join(["file,label,patient", *lines]))
    assert cli(*command).code == 0
    assert {row["label"] for row in rows_of()} == {"cat"}
    assert sorted(Counter(row["group"] for row in rows_of()).values()) == [1] * 7 + [2, 3]
