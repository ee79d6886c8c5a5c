"""`cnnviz augment`, and the gate that takes its cure, on cues that are planted here."""

import base64
import io
import json
import pickle
from pathlib import Path

import colours
import numpy as np
import pytest
from colours import NAMES, model, picture, save
from PIL import Image
from support import EXAMPLE, LOGO, pixels

import cnnviz

RADIUS = np.hypot(*(np.indices((32, 32)) - 15.5))
PAPERS = 120 + 40 * np.eye(3)


def on_paper(root, count, start=0, odd=0):
    """Each class has its own paper. The first `odd` subjects have the next class's colour."""
    for index, name in enumerate(NAMES):
        for number in range(count):
            random = np.random.default_rng([index, start + number])
            subject = picture(NAMES[(index + (number < odd)) % 3], random)
            paper = picture(tuple(PAPERS[index]), random) // 2 + 60
            save(f"{root}/{name}/{number}.png", np.where((RADIUS < 9)[..., None], subject, paper))


def paper_of(values):
    edge = values[RADIUS > 14].mean(0)
    gaps = np.abs(PAPERS // 2 + 60 - edge).max(1)
    return int(gaps.argmin()) if gaps.min() < 4 else None


@pytest.fixture
def audited(records):
    on_paper("data/train", 10, start=100)
    on_paper("data/val", 30, odd=3)
    options = model("old.onnx", where=RADIUS > 14)
    return records("audit", "data", *options, "--only", "background")[0]["outputs"][1]


def test_backgrounds_are_swapped_and_made_plain_from_training_pictures_alone(cli, records, audited):
    for file in Path("data/val").rglob("*.png"):
        file.write_bytes(b"a held-out picture must not be read")
    (record,) = records("augment", "data", "--audit", audited, "-o", "extra")
    assert record["edits"] == {"swapped": 30, "plain": 30}
    for index, name in enumerate(NAMES):
        for file in Path("extra", name).iterdir():
            values = pixels(file)
            assert values[RADIUS < 6].mean(0).argmax() == index
            if "swapped" in file.name:
                assert paper_of(values) in {0, 1, 2} - {index}
            else:
                assert np.ptp(values[RADIUS > 14], axis=0).max() == 0
    first = {file: file.read_bytes() for file in Path("extra").rglob("*.png")}
    assert cnnviz.augment("data", audited, "extra")["images"] == 60
    assert {file: file.read_bytes() for file in Path("extra").rglob("*.png")} == first
    assert cli("augment", "data", "--audit", audited, "--seed", 1, "-o", "extra").refused("empty")
    assert cli("augment", "data/val", "--audit", audited, "-o", "more").refused("held out")


def test_a_class_without_a_new_picture_keeps_its_folder_and_its_number(records, audited):
    save("data/train/ant/0.png", np.full((32, 32, 3), 90, np.uint8))  # it has no subject
    Path("data/train/bee").mkdir()
    (record,) = records("augment", "data/train", "--audit", audited, "-o", "extra")
    assert sorted(x.name for x in Path("extra").iterdir() if x.is_dir()) == ["ant", "bee", *NAMES]
    assert "There is no new picture of ant." in record["notices"]
    records("augment", *(f"data/train/{x}" for x in NAMES), "--audit", audited, "-o", "named")
    assert sorted(x.name for x in Path("named").iterdir() if x.is_dir()) == [*NAMES]


def test_the_callable_makes_the_background_say_nothing(audited):
    edit = pickle.loads(pickle.dumps(cnnviz.augmenter("data/train", audited)))
    original = pixels("data/train/cat/0.png")
    edited = [edit(original) for _ in range(90)]
    assert {(x.shape, x.dtype.name) for x in edited} == {((32, 32, 3), "uint8")}
    assert all(list(map(paper_of, edited)).count(paper) > 8 for paper in (0, 1, 2, None))
    assert edit(Image.fromarray(original).convert("L")).mode == "L"
    with pytest.raises(cnnviz.CnnvizError, match="8 bits"):
        edit(Image.fromarray(original[..., 0].astype(np.uint16) * 257))


@pytest.mark.slow
def test_the_gate_takes_the_cure_but_keeps_its_limits(cli, records, audited):
    check = ["check", "data/val", *model("new.onnx", where=RADIUS < 6), "--against", "old.onnx"]
    assert cli(*check).code == 1
    result = cli(*check, "--no-shortcuts", "--json")
    record = result.records[-2]
    fair = record["against"]["without_shortcut"]
    assert (result.code, record["accuracy"], record["against"]["accuracy"]) == (0, 0.9, 1)
    assert (fair["accuracy"], fair["other_accuracy"]) == (0.9, pytest.approx(1 / 3, abs=0.15))
    for limit in (["--max-drop", 0.05], ["--min-accuracy", 0.95]):
        assert cli(*check, "--no-shortcuts", *limit).code == 1
    audit = cli("audit", *check[1:], "--only", "background").out
    assert "[before: problem]" in audit
    assert "worse than" not in audit


def test_the_gate_refuses_a_cure_that_has_learnt_nothing_else(cli, audited):
    """On the pictures without the shortcut, a guess does as well as the old model."""
    where = np.zeros((32, 32))
    where[16, 15:17] = 300, -299  # the difference of two neighbours is mostly noise
    options = model("new.onnx", np.eye(3), where=where)
    result = cli("check", "data/val", *options, "--against", "old.onnx", "--no-shortcuts", "--json")
    assert "On the plain pictures" in result.records[-2]["failures"][0]


def test_the_other_models_order_of_classes_does_not_matter(audited):
    model("turned.onnx", 20 * np.eye(3)[:, [1, 2, 0]], where=RADIUS > 14)
    model("new.onnx", where=RADIUS < 6)
    old = cnnviz.load("turned.onnx", preprocess="unit", labels=["dog", "fox", "cat"])
    new = cnnviz.load("new.onnx", preprocess="unit", labels=NAMES)
    assert new.check("data/val", against=old, no_shortcuts=True).passed


def test_a_record_without_a_finding_is_refused(cli, records):
    colours.folders("train", 2)
    (record,) = records("audit", "train", *model("m.onnx"))
    augment = ["augment", "train", "-o", "extra", "--audit"]
    assert cli(*augment, record["outputs"][1]).refused("nothing to add")
    assert cli(*augment, record["outputs"][0]).refused("Give the .json")
    Path("odd.json").write_text(json.dumps({"checks": [], "shortcuts": [3]}, indent=1))
    assert cli(*augment, "odd.json").refused("damaged")


def test_a_property_is_evened_out(records):
    colours.folder("train/cat", (60, 50, 50), 5)
    colours.folder("train/dog", (150, 160, 150), 5)
    followed = {"property": "brightness", "experiment": {"followed": True}}
    cnnviz.augment("train", {"checks": [], "properties": [followed]}, "extra")
    means = [np.mean([pixels(x) for x in Path("extra", name).iterdir()]) for name in NAMES[:2]]
    assert means == pytest.approx([153, 53], abs=3)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["at the bottom right", "at no fixed place"])
def test_a_mark_is_pasted_on_the_others_and_erased_from_its_own(where):
    record = cnnviz.load(EXAMPLE / "model.keras").audit(EXAMPLE / "val", only="marks").record
    record["shortcuts"][0]["where"] = where
    for name in ("cat", "coffee"):
        for file in sorted((EXAMPLE / "val" / name).iterdir())[:12]:
            save(f"train/{name}/{file.stem}.png", pixels(file))
    cnnviz.augment("train", record, "extra")
    left, top, right, bottom = LOGO
    logo = np.median([pixels(x)[top:bottom, left:right] for x in Path("train/cat").iterdir()], 0)
    for file in Path("extra").glob("*/*"):
        gap = np.abs(pixels(file)[top:bottom, left:right] - logo).mean()
        assert (gap < 15) == ("marked" in file.name), (file, gap)
    counts = [
        len(list(Path("extra").glob(pattern))) for pattern in ("cat/*erased*", "coffee/*marked*")
    ]
    assert counts == [12, 12]


def test_several_marks_make_no_more_pictures_and_each_reaches_every_class():
    inks, corners = 255 * np.eye(3, dtype=int), [4, 40, 76]
    record = {"checks": [], "shortcuts": []}
    for name, ink, at in zip(NAMES, inks, corners, strict=True):
        Image.new("RGBA", (16, 16), (*ink, 255)).save(buffer := io.BytesIO(), "PNG")
        template = {"left": at, "top": at, "png": base64.b64encode(buffer.getvalue()).decode()}
        record["shortcuts"].append({"label": name, "where": "at the top", "template": template})
        for number in range(40):
            values = np.full((96, 96, 3), 100 + number, np.uint8)
            values[at : at + 16, at : at + 16] = ink
            save(f"train/{name}/{number}.png", values)
    cnnviz.augment("train", record, "extra")
    for name in NAMES:
        made = np.array([pixels(file) for file in Path("extra", name).iterdir()])
        assert 40 <= len(made) <= 80
        for ink, at in zip(inks, corners, strict=True):
            share = (made[:, at + 8, at + 8] == ink).all(1).mean()
            assert 0.25 < share < 0.75, (name, ink)


@pytest.mark.parametrize(("is_mark", "reached"), [(True, [1, 0, 0, 0]), (False, [1, 1, 1, 1])])
def test_a_region_is_pasted_on_every_side_and_a_mark_in_its_own_place(is_mark, reached):
    ink = (255, 0, 0)
    Image.new("RGBA", (16, 16), (*ink, 255)).save(buffer := io.BytesIO(), "PNG")
    template = {"left": 4, "top": 4, "png": base64.b64encode(buffer.getvalue()).decode()}
    found = {"label": NAMES[0], "where": "at the top", "template": template, "same_pixels": is_mark}
    for name in NAMES:
        for number in range(40):
            values = np.full((96, 96, 3), 100 + number, np.uint8)
            if name == NAMES[0]:
                values[4:20, 4:20] = ink
            save(f"train/{name}/{number}.png", values)
    cnnviz.augment("train", {"checks": [], "shortcuts": [found]}, "extra")
    made = np.array([pixels(file) for file in Path("extra", NAMES[1]).iterdir()])
    corners = made[:, [12, 12, -13, -13], [12, -13, 12, -13]]
    assert (corners == ink).all(2).any(0).tolist() == reached
