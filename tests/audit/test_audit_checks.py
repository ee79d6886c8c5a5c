"""The checks that change pictures, on models whose habits are known because they are set here."""

from pathlib import Path

import colours
import numpy as np
import pytest
from colours import NAMES, model, picture, save
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from support import SAMPLES

import cnnviz_cli
from cnnviz_cli.audit import table
from cnnviz_cli.audit.checks import background as backgrounds
from cnnviz_cli.audit.checks.properties import cells_of, guess
from cnnviz_cli.audit.checks.robustness import corrupted, corruptions_for
from cnnviz_cli.audit.checks.slices import _excess_p_value

RADIUS = np.hypot(*(np.indices((32, 32)) - 15.5))
DISC, CENTRE, FRAME = RADIUS < 9, RADIUS < 6, backgrounds.frame((32, 32), 1 / 12)


@pytest.fixture
def audit(monkeypatch):
    """Runs `input` and one other check, and gives that one's row with the whole record."""

    def run(name, classes=3, **options):
        chosen = [check for check in table.CHECKS if check.name in ("input", name)]
        lens = cnnviz_cli.load("m.onnx", preprocess="unit", labels=NAMES[:classes])
        with monkeypatch.context() as patch:
            patch.setattr(table, "CHECKS", chosen)
            record = lens.audit("val", sample=16, **options).record
        return record["checks"][-1], record

    return run


def fill(draw, classes=3, count=30):
    for index, name in enumerate(NAMES[:classes]):
        for number in range(count):
            save(f"val/{name}/{number}.png", draw(index, np.random.default_rng([index, number])))


def on_tinted_paper(index, random):
    paper = picture(tuple(120 + 25 * np.eye(3)[index]), random)
    return np.where(DISC[..., None], picture(NAMES[index], random), paper)


def test_a_model_that_goes_by_the_background_fails_and_one_that_does_not_is_cleared(audit, cli):
    fill(on_tinted_paper)
    options = model("m.onnx", where=RADIUS > 14)
    check, record = audit("background")
    numbers = [record["background"][key] for key in ("swapped", "own_class", "other_class")]
    assert (check["status"], numbers) == ("problem", ["background", pytest.approx(1), 0])
    assert "follows the background" in cli("check", "val", *options, "--no-shortcuts").out
    model("m.onnx", where=CENTRE)
    assert audit("background")[0]["status"] == "clear"
    check, record = audit("properties")
    assert (check["status"], record["properties"][0]["property"]) == ("caution", "edge colour")


@pytest.mark.parametrize(("where", "status"), [(FRAME, "problem"), (1.0, "clear")])
def test_where_nothing_can_be_cut_out_only_the_frame_is_swapped(audit, where, status):
    def busy(index, random):
        return 100 * np.eye(3)[index] + np.kron(
            random.uniform(0, 150, (8, 8, 3)), np.ones((4, 4, 1))
        )

    fill(busy)
    model("m.onnx", where=where)
    check, record = audit("background")
    assert (check["status"], record["background"]["swapped"]) == (status, "outer frame")


def test_a_subject_is_cut_out_of_a_plain_background_and_never_of_a_photo():
    disc = np.kron(DISC, np.ones((4, 4), bool))
    pixels = np.where(disc[..., None], picture("cat", 0, 128), picture((120, 120, 120), 1, 128))
    subject = backgrounds.subject_of(pixels)
    assert (subject >= ndimage.binary_erosion(disc, iterations=2)).all()
    assert np.abs(backgrounds.opacity(pixels, subject) - disc).mean() < 0.04
    assert np.abs(backgrounds.without_subject(pixels, subject) - 120.0).max() < 45
    assert (
        backgrounds.subject_of(np.asarray(Image.open(SAMPLES / "chelsea.png").convert("RGB")))
        is None
    )


def test_a_giveaway_is_a_problem_only_if_the_model_follows_it(audit):
    fill(lambda index, random: picture(NAMES[index], random) * (0.4 + 0.6 * index), classes=2)
    model("m.onnx", 20 * np.eye(3)[:, :2])
    check, record = audit("properties", 2)
    (row,) = [row for row in record["properties"] if row["property"] == "brightness"]
    assert (check["status"], row["accuracy"] > 0.85, row["experiment"]["after"]) == (
        "caution",
        True,
        0,
    )
    model("m.onnx", [[0, 20]] * 3, bias=[15, 0])  # it goes by the sum of the channels
    check, record = audit("properties", 2)
    assert check["status"] == "problem"
    assert "with another class's brightness, 100% of pictures get that class" in check["summary"]


def test_one_class_s_shape_gives_it_away(audit):
    fill(lambda index, random: picture(NAMES[index], random)[: 20 if index else 32])
    model("m.onnx")
    rows = {row["property"]: row for row in audit("properties")[1]["properties"]}
    assert rows["shape"]["accuracy"] == pytest.approx(2 / 3)
    assert (rows["shape"]["gives_away"], rows["format"]["gives_away"]) == ("the class", None)


def test_a_property_that_is_noise_seldom_passes_for_a_giveaway():
    random, classes = np.random.default_rng(0), np.arange(90) % 3 // 2
    guesses = [guess(cells_of(random.normal(size=90)), classes) for _ in range(400)]
    assert np.mean([found.accuracy for found in guesses]) == pytest.approx(0.5, abs=0.02)
    assert np.mean([found.p_value < 0.05 for found in guesses]) < 0.05


def test_robustness_names_the_change_and_the_class_that_goes_first(audit):
    fill(lambda index, random: picture([(124, 120, 0), (60, 200, 0)][index], random), classes=2)
    model("m.onnx", 20 * np.eye(3)[:, :2])
    check, _ = audit("robustness", 2)
    assert check["status"] == "problem"
    assert (
        "a cool colour cast, mean recall falls from 100% to 50%. cat goes first" in check["summary"]
    )
    fill(lambda index, random: picture(NAMES[index], random), classes=2)
    assert audit("robustness", 2)[0]["status"] == "clear"


@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from([1, 3]))
def test_every_mild_change_keeps_the_shape_and_stays_mild(height, width, channels):
    pixels = np.full((height, width, channels), 100, np.float32)
    for name in corruptions_for(channels):
        changed = corrupted(pixels, name)
        assert changed.shape == pixels.shape
        assert np.abs(changed - pixels).mean() < 15.1


@pytest.mark.parametrize(("hard", "found"), [("site", ["pictures whose site is B"]), ("class", [])])
def test_a_site_that_fails_is_a_slice_and_a_hard_class_is_not(audit, hard, found):
    rows, random = ["image,label,site"], np.random.default_rng(0)
    for number in range(240):
        name = NAMES[number % 3]
        site = "B" if random.random() < (0.7 if name == "fox" else 0.15) else "A"
        at_risk = site == "B" if hard == "site" else name == "fox"
        shown = NAMES[number % 3 - 1] if at_risk and random.random() < 0.5 else name
        save(f"val/{number}.png", picture(shown, number))
        rows.append(f"{number}.png,{name},{site}")
    Path("truth.csv").write_text("\n".join(rows))
    model("m.onnx")
    _, record = audit("slices", truth="truth.csv")
    assert [row["slice"] for row in record["slices"] if "site" in row["slice"]] == found


def test_the_test_of_a_slice_by_hand():
    wrong, inside = np.arange(20) < 8, np.isin(np.arange(20), [0, 1, 2, 3, 4, 5, 6, 17, 18, 19])
    # 7 mistakes inside where 4 are expected, with a variance of 8·12·10·10 / (20²·19).
    assert _excess_p_value(wrong, inside, np.zeros(20, int)) == pytest.approx(0.01306, abs=1e-4)


def test_a_model_trained_on_crops_is_told_so_and_cleared_of_nothing(audit, cli):
    fill(
        lambda i, random: np.where((RADIUS < 5)[..., None], picture(NAMES[i], random), 0), classes=2
    )
    options = model("m.onnx", 20 * np.eye(3)[:, :2], where=(RADIUS > 10) & (RADIUS < 13))
    check, record = audit("marks", 2)
    assert "crops each picture to its subject" in record["better_input"]["options"]
    assert check["status"] != "clear"
    assert "not fed as in training" in cli("check", "val", *options, "--no-shortcuts").out


def test_too_few_pictures_run_no_experiment():
    colours.folders(count=3)
    model("m.onnx")
    record = cnnviz_cli.load("m.onnx", preprocess="unit", labels=NAMES).audit("val").record
    statuses = {check["name"]: (check["status"], check["advice"]) for check in record["checks"]}
    for name in ("marks", "background", "properties", "robustness", "slices"):
        assert statuses[name] == ("not_run", "Add pictures.")
    assert "cannot say" in record["verdict"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["multilabel", "no truth", "regression", "one pixel", "one class"])
def test_every_check_runs_or_says_why_not(kind):
    random = np.random.default_rng(0)
    present = random.random((150, 3)) < 0.4
    side = 1 if kind == "one pixel" else 32
    pictures = [picture(tuple(30 + 190 * row), number, side) for number, row in enumerate(present)]
    noisy = present ^ (random.random(present.shape) < 0.05)
    truth = {
        "multilabel": noisy,
        "no truth": None,
        "regression": 1.0 * noisy,
        "one class": [0] * 150,
    }
    activation = {"multilabel": "Sigmoid", "regression": "Identity"}.get(kind, "Softmax")
    model("m.onnx", activation=activation, bias=-10.0)
    output = "values" if kind == "regression" else None
    lens = cnnviz_cli.load("m.onnx", preprocess="unit", labels=NAMES, output=output)
    audit = lens.audit(pictures, truth=truth.get(kind, noisy.argmax(1)), against=lens)
    assert [check["name"] for check in audit.record["checks"]] == [c.name for c in table.CHECKS]
    assert all(check["summary"] in audit.findings for check in audit.record["checks"])
    if kind == "multilabel":
        assert audit.accuracy == (present == noisy).all(1).mean()
    assert audit.save("out").with_suffix(".csv").read_text().count("\n") == 151
