"""`cnnviz concepts`, on models whose logits are sums of the mean red, green and blue."""

from pathlib import Path

import colours
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import EXAMPLE, LOGO, stored

import cnnviz
from cnnviz_cli.explain.concepts import Evidence
from cnnviz_cli.explain.erasing import elsewhere, erased, hottest
from cnnviz_cli.images.geometry import Box, Placement
from cnnviz_cli.support.arrays import Size

# cat counts red three times as much as blue, and dog counts green.
WEIGHTS = [[300, 0], [0, 100], [100, 0]]
RED_LOGIT = 300 * 16 / 28**2


def scene(number, blue=True):
    """A red square of 4 pixels and a blue one on black, far apart."""
    pixels, (x, y) = (
        np.zeros((28, 28, 3), np.uint8),
        np.random.default_rng(number).integers(2, 7, 2),
    )
    pixels[y : y + 4, x : x + 4, 0] = 255
    pixels[x + 16 : x + 20, y + 16 : y + 20, 2] = 255 * blue
    return pixels


@pytest.fixture
def command():
    for number in range(16):
        colours.save(f"set/cat/{number}.png", scene(number))
        colours.save(f"set/dog/{number}.png", np.roll(scene(number, False), 1, 2))
    return ["concepts", "set", *colours.model("m.onnx", WEIGHTS, side=28)]


def test_each_class_s_evidence_is_split_as_its_weights_say(records, command):
    cat, dog = records(*command)
    assert [x["share"] for x in cat["concepts"]] == pytest.approx([0.75, 0.25], abs=0.01)
    assert [x["share"] for x in dog["concepts"]] == pytest.approx([1])
    red, blue = cat["concepts"]
    assert (red["erased"], blue["erased"]) == pytest.approx((RED_LOGIT, RED_LOGIT / 3), rel=0.05)
    assert abs(red["control"]) < RED_LOGIT / 4
    assert (red["confirmed"], red["tested"], red["agreement"]) == (True, 8, pytest.approx(1))
    for concept, channel in ((red, 0), (blue, 2)):
        for example in concept["examples"]:
            left, top, right, bottom = example["box"]
            crop = scene(int(Path(example["image"]).stem))[top:bottom, left:right]
            assert crop.any(axis=(0, 1)).tolist() == (np.arange(3) == channel).tolist()
    assert stored(cat["outputs"][0])["concepts"] == cat["concepts"]
    assert records("report", "cnnviz-out")[0]["results"] == 2


def test_a_class_s_result_does_not_depend_on_the_other_classes_pictures(records, command):
    options = [*command[2:], "--class", "dog", "--sample", 6]
    among, alone = (records("concepts", folder, *options)[0] for folder in ("set", "set/dog"))
    assert among["concepts"] == alone["concepts"]


def test_a_crop_at_the_edge_is_cut_off_and_not_moved_onto_the_subject():
    size = Size(120, 120)
    seen = Placement.over(Box.around(size))
    evidence = Evidence(np.ones((36, 1)), np.ones((6, 6)), Placement(), seen, size)
    assert evidence.crop(2 * 6 + 2) == (30, 30, 70, 70)
    assert evidence.crop(2 * 6 + 5) == (90, 30, 120, 70)


def test_a_class_named_to_a_model_without_names_asks_for_labels(cli, command):
    assert cli("why", "set/cat/0.png", *command[2:6], "--class", "cat").refused("--labels")


def test_the_same_seed_gives_the_same_file_in_python_too(records, command):
    (record,) = records(*command, "--class", "cat", "--versus", "dog", "--count", 1)
    content = Path(record["outputs"][0]).read_bytes()
    lens = cnnviz.load("m.onnx", preprocess="unit", labels=["cat", "dog"])
    found = lens.concepts("set", "cat", versus="dog", count=1)
    assert (len(found.concepts["cat"]), record["versus"]["label"]) == (1, "dog")
    assert found.save().read_bytes() == content


@pytest.mark.usefixtures("command")
def test_a_concept_of_one_picture_is_said_not_to_recur():
    lens = cnnviz.load("m.onnx", preprocess="unit", labels=["cat", "dog"])
    first = np.random.default_rng(0).permutation(4)[0]  # so that it is in the proposing half
    found = lens.concepts([scene(n, n == first) for n in range(4)], "cat")
    red, blue = found.concepts["cat"]
    assert (red["agreement"] > 0.9, blue["agreement"] < 0.1, blue["erased"]) == (True, True, None)
    assert any("does not give concept 2" in notice for notice in found.notices)


def test_without_labels_the_answers_choose_and_a_bad_picture_costs_only_itself(cli, command):
    Path("set/cat").rename("loose")
    Path("loose/bad.png").write_text("no picture")
    result = cli("concepts", "loose", *command[2:], "--json")
    error, cat = result.records
    assert (result.code, error["image"], cat["pictures"]) == (2, "loose/bad.png", 16)
    assert "No picture is of dog" in result.err
    assert cli("concepts", "nowhere", *command[2:]).refused("nowhere")


@pytest.mark.slow
def test_a_planted_logo_is_the_first_concept(records):
    (record,) = records(
        "concepts", EXAMPLE / "val", "-m", EXAMPLE / "model.keras", "--class", "cat"
    )
    first = record["concepts"][0]
    assert first["erased"] > 10 * abs(first["control"])
    for left, top, right, bottom in (example["box"] for example in first["examples"]):
        assert left < (LOGO[0] + LOGO[2]) / 2 < right
        assert top < (LOGO[1] + LOGO[3]) / 2 < bottom


@given(st.integers(4, 150), st.integers(4, 150), st.integers(0, 99))
def test_a_control_has_the_same_area_and_erasing_changes_only_the_region(rows, columns, seed):
    random = np.random.default_rng(seed)
    region = hottest(random.random((rows, columns)))
    assert 0 < region.sum() == elsewhere(region, random).sum() <= region.size / 4 + 1
    pixels = np.where(region[..., None], 200, np.float32(50))
    result = erased(pixels, region)
    assert (result[~region] == 50).all()
    assert result[region] == pytest.approx(50, abs=0.1) or region[::2, ::2].all()
