"""A segmenter beside its masks. The models call a pixel by its strongest colour."""

from pathlib import Path

import colours
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import f1_score, jaccard_score

from cnnviz_cli.images.geometry import Box, Placement
from cnnviz_cli.support.arrays import Size
from cnnviz_cli.tasks.masks.evaluation import Answer

PALETTE = np.array(list(colours.COLOURS.values()), np.uint8)
IDENTITY = 20 * np.eye(3)


def blocks(seed, classes=3, shape=(4, 4)):
    return np.random.default_rng(seed).integers(0, classes, shape)


def enlarged(cells, times):
    return cells.repeat(times, 0).repeat(times, 1)


def write(count=8, classes=3, stored=lambda mask: mask, name="{}.png"):
    """Pictures whose masks the model matches exactly."""
    for number in range(count):
        cells = blocks(number, classes)
        colours.save(f"images/{number}.png", PALETTE[enlarged(cells, 8)])
        colours.save(Path("masks", name.format(number)), stored(enlarged(cells, 8)))


@pytest.fixture
def model():
    return [*colours.segmenter("model.onnx", IDENTITY), "--labels", "cat,dog,fox"]


@pytest.fixture
def binary():
    return colours.segmenter("binary.onnx", [[-20], [20], [0]], "Sigmoid")


def check_of(record, name):
    return next(check for check in record["checks"] if check["name"] == name)


@pytest.mark.parametrize("fit", ["stretch", "pad"])
def test_iou_and_dice_are_scikit_learns_at_the_masks_own_size(records, model, fit):
    true, predicted = [], []
    for number in range(4):
        cells, times = blocks(number, shape=(2, 4)), 8 * (number + 1)
        mask = np.roll(enlarged(cells, times), 3, axis=1)
        mask[0] = 255
        colours.save(f"images/{number}.png", PALETTE[enlarged(cells, 8)])
        colours.save(f"masks/{number}.png", mask)
        true += mask[1:].ravel().tolist()
        predicted += enlarged(cells, times)[1:].ravel().tolist()
    (record,) = records("audit", "images", "--truth", "masks", *model, "--fit", fit)
    for key, score in (("iou", jaccard_score), ("dice", f1_score)):
        found = [row[key] for row in record["classes"]]
        assert found == pytest.approx(score(true, predicted, average=None))
    assert record["mean_iou"] == pytest.approx(jaccard_score(true, predicted, average="macro"))
    assert len(record["mistakes"]) == 4
    assert "missed in blue" in Path(record["outputs"][0]).read_text()


@pytest.mark.parametrize(
    ("stored", "name"),
    [
        (lambda mask: mask, "{}_mask.png"),
        (lambda mask: mask + 1, "mask{}.png"),
        (lambda mask: mask * 127, "{}_L.tif"),
    ],
)
def test_masks_are_read_as_people_save_them(records, model, stored, name):
    write(3, stored=stored, name=name)
    assert records("check", "images", "--truth", "masks", *model, "--min-iou", 1)[0]["passed"]


@pytest.mark.parametrize("name", ["{}.png", "{}.jpg", "{}.gif"])
def test_white_is_the_object_of_a_binary_segmenter(records, binary, name):
    write(3, 2, lambda mask: mask * 255, name)
    assert records("check", "images", "--truth", "masks", *binary, "--min-iou", 1)[0]["passed"]


def test_a_palettes_indices_are_the_classes(records, model):
    write(3)
    for path in Path("masks").iterdir():
        mask = Image.open(path)
        mask.putpalette([0, 0, 0, 0, 128, 0, 128, 0, 0])
        mask.save(path)
    assert records("check", "images", "--truth", "masks", *model, "--min-iou", 1)[0]["passed"]


def test_independent_sigmoids_may_leave_the_background_out(records):
    write(3)
    model = colours.segmenter("two.onnx", IDENTITY[:, 1:], "Sigmoid", bias=-10)
    (record,) = records("audit", "images", "--truth", "masks", *model)
    assert [row["iou"] for row in record["classes"]] == [1, 1]


def test_colours_need_a_list_of_classes(cli, records, model):
    write(3, stored=lambda mask: PALETTE[mask][..., ::-1])
    command = ["check", "images", "--truth", "masks", *model, "--min-iou", 1]
    assert cli(*command).refused("(30, 30, 220)", "classes.csv")
    rows = "name,b,g,r\r\nfox, 30, 30, 220\r\ncat,220.0,30,30\r\n\r\ndog,30,220,30\r\n"
    Path("masks/class_dict.csv").write_text(rows, "utf-8-sig")
    assert records(*command)[0]["passed"]


def test_unclear_pairs_are_refused(cli, model):
    command = ["audit", "images", "--truth", "masks", *model]
    write(2, name="other_{}.png")
    assert cli(*command).refused("No mask is", "other_0.png")
    write(2, name="{}_liver.png")
    write(2, name="{}_tumour.png")
    assert cli(*command).refused("0_liver.png or 0_tumour.png")


def test_what_has_no_partner_or_another_shape_fails_the_gate(cli, model):
    write(5)
    Path("masks/0.png").unlink()
    Path("images/1.png").unlink()
    colours.save("masks/2.png", np.zeros((32, 64)))
    result = cli("check", ".", "--truth", "masks", *model, "--min-iou", 0.5, "--json")
    assert result.records[-1]["ledger"] == {"found": 5, "judged": 2, "training": 0, "left_out": 3}
    assert not result.records[-1]["passed"]
    assert all(words in result.out for words in ("no mask", "missing picture", "its mask is 64"))


def test_the_masks_of_a_split_that_was_not_asked_for_are_no_fault(records, model):
    for split, number in (("train", 0), ("train", 1), ("val", 0)):
        cells = enlarged(blocks([number, len(split)]), 8)
        colours.save(f"images/{split}/{number}.png", PALETTE[cells])
        colours.save(f"masks/{split}/{number}.png", cells)
    (record,) = records("check", "images/val", "--truth", "masks", *model, "--min-iou", 1)
    assert record["ledger"] == {"found": 3, "judged": 1, "training": 0, "left_out": 2}


def test_a_large_background_does_not_carry_a_model_that_finds_nothing(cli):
    write(3, 1, lambda mask: np.pad([[255]], (0, 31)))
    model = colours.segmenter("blind.onnx", [[-20], [0], [0]], "Sigmoid")
    result = cli("check", "images", "--truth", "masks", *model, "--min-iou", 0.4, "--json")
    assert result.records[-1]["mean_iou"] == pytest.approx(1023 / 1024 / 2)
    assert result.code == 1


def test_against_matches_classes_by_name_and_fails_a_worse_model(cli, records, model):
    write()
    colours.segmenter("turned.onnx", IDENTITY[:, [1, 2, 0]])
    Path("turned.toml").write_text('preprocess = "unit"\nlabels = ["dog", "fox", "cat"]')
    against = ["--truth", "masks", "--against", "turned.onnx", "--against-config", "turned.toml"]
    assert records("check", "images", *model, *against)[0]["against"]["mean_iou"] == 1
    colours.segmenter("model.onnx", IDENTITY, bias=[0, 0, -30])
    result = cli("check", "images", *model, *against, "--json")
    assert result.code == 1
    assert result.records[-1]["against"]["p_value"] == pytest.approx(2 / 2**8)


def test_classes_in_another_order_are_named(records, model):
    write(stored=lambda mask: (mask + 1) % 3)
    (record,) = records("audit", "images", "--truth", "masks", *model, "--mistakes", 0)
    assert record["better_order"] == {"called": [[1, 0], [2, 1], [0, 2]], "accuracy": 1}
    assert check_of(record, "input")["status"] == "problem"


def test_a_wrong_scaling_is_found_and_a_shift_costs_a_perfect_model_nothing(records):
    write(24, 2)
    model = colours.segmenter("bright.onnx", [[0], [20], [0]], "Sigmoid", bias=-10)
    command = ["audit", "images", "--truth", "masks", "--mistakes", 0, *model]
    (record,) = records(*command)
    assert min(row["after"] for row in record["robustness"]) > 0.9
    (record,) = records(*command[:-1], "raw")
    assert record["better_input"]["accuracy"] == 1


def test_split_takes_the_masks_and_their_list_of_classes_along(records, model):
    write(9, stored=lambda mask: PALETTE[mask], name="{}_mask.png")
    Path("classes.csv").write_text("cat,220,30,30\ndog,30,220,30\nfox,30,30,220")
    split = ["split", "images", "--truth", "masks", "--shares", "67,33,0", "--copy", "-o", "parts"]
    (record,) = records(*split)
    assert [row["label"] for row in record["classes"]] == colours.NAMES
    Path("classes.csv").replace("masks/classes.csv")
    for data, truth in (("images", "parts/split.csv"), ("parts/val", "parts/val/masks")):
        (gate,) = records("check", data, "--truth", truth, *model, "--min-iou", 1)
        assert gate["ledger"]["judged"] == record["splits"]["val"] == 3


def test_without_masks_the_audit_says_what_to_give(records, model):
    write(2)
    assert "masks as --truth" in " ".join(records("audit", "images", *model)[0]["findings"])


@given(st.integers(2, 300), st.integers(1, 7), st.integers(1, 7), st.integers(1, 3), st.booleans())
def test_an_answer_survives_packing_and_follows_a_turn(classes, rows, columns, times, is_turned):
    cells = blocks(classes, classes, (rows, columns)).astype(np.int16)
    placement = Placement((0, -1, 1, 1, 0, 0)) if is_turned else Placement()
    wanted = enlarged(np.rot90(cells, -1) if is_turned else cells, times)
    answer = Answer.of(Answer(cells[None], Size(5, 9), placement).packed(classes))
    assert (answer.size, answer.placement.view) == ((5, 9), Box(0, 0, 1, 1))
    assert np.array_equal(answer.on(wanted.shape)[0], wanted)
