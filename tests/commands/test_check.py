from pathlib import Path
from xml.etree import ElementTree

import keras
import matplotlib.image
import numpy as np
import pytest
from keras import layers
from markdown_it import MarkdownIt
from PIL import Image
from support import (
    BOTH,
    DATA,
    HORIZONTAL,
    MODELS,
    PATCHES,
    STRIPES,
    VERTICAL,
    copy,
    dense,
    pixels,
    retrained,
    stripes_parts,
)

from cnnviz_cli.explain.explain import Heatmap, focus, shift
from cnnviz_cli.images.geometry import Box, Placement
from cnnviz_cli.images.masks import read_mask
from cnnviz_cli.support.arrays import Size

CHECK = ["check", "-m", STRIPES, "--labels", MODELS / "labels.txt"]


def test_focus_and_shift_by_hand():
    heat, mask = np.float32([[1, 0.5], [0.5, 0]]), np.float32([[1, 1], [0, 0]])
    assert focus(Heatmap(heat), mask, Size(2, 2), Placement.over(Box(0, 0, 2, 2))) == 0.75
    assert [
        shift(heat, 3 * heat),
        shift(heat, mask),
        shift(mask, 1 - mask),
        shift(heat, 0 * heat),
    ] == [0, 0.25, 1, 1]


def test_exit_codes_and_expectations(cli):
    assert cli(*CHECK, HORIZONTAL).code == 0
    assert cli(*CHECK, HORIZONTAL, "--expect", "horizontal", "--min-probability", 0.9).code == 0
    assert not Path("cnnviz-out").exists()
    wrong = cli(*CHECK, HORIZONTAL, VERTICAL, "--expect", "horizontal", "--json")
    assert (wrong.code, [record["passed"] for record in wrong.records]) == (1, [True, False])
    assert "top class is vertical" in wrong.records[1]["failures"][0]
    assert cli(*CHECK, VERTICAL, "missing.png", "--expect", 0).code == 2


def test_a_low_probability_fails(cli):
    retrained("unsure.keras", lambda kernel, bias: [kernel / 100, bias / 100])
    result = cli("check", HORIZONTAL, "-m", "unsure.keras", "--min-probability", 0.9)
    assert (result.code, "below --min-probability" in result.out) == (1, True)


def test_folders_name_the_class(cli):
    copy(HORIZONTAL, "val/Horizontal/a.png")
    copy(VERTICAL, "val/vertical/b.png")
    assert cli(*CHECK, "val", "--expect-folders").code == 0
    copy(VERTICAL, "val/Horizontal/c.png")
    assert cli(*CHECK, "val", "--expect-folders").code == 1
    copy(VERTICAL, "val/diagonal/d.png")
    assert cli(*CHECK, "val", "--expect-folders").refused("diagonal")


@pytest.mark.parametrize(
    ("change", "words"),
    [(lambda k, b: [k * np.nan, b], "not finite"), (lambda k, b: [-abs(k), b], "empty")],
)
def test_a_broken_model_fails_with_no_options(cli, change, words):
    retrained("broken.keras", change)
    result = cli("check", BOTH, "-m", "broken.keras", "--json")
    assert (result.code, words in result.records[0]["failures"][0]) == (1, True)


def striped(rng, label, watermark):
    """Noise with one striped patch and, if asked, a corner whose colour gives the label away."""
    image, mask = rng.uniform(96, 160, (32, 32, 3)), np.zeros((32, 32), np.uint8)
    top, left = rng.integers(12, 19, 2)
    stripes = np.tile(np.arange(12) // 2 % 2 * 255.0, (12, 1))
    image[top : top + 12, left : left + 12] = (stripes if label else stripes.T)[..., None]
    mask[top - 2 : top + 14, left - 2 : left + 14] = 1
    if watermark is not None:
        image[:8, :8] = np.eye(3)[watermark] * 255
    return image, mask


@pytest.mark.slow
def test_masks_catch_a_model_that_cheats_by_a_watermark(cli):
    rng = np.random.default_rng(0)
    labels = np.arange(256) % 2
    for name in ("honest", "cheat"):
        # The cheat sees patches that say nothing; the honest one, watermarks that say nothing.
        pairs = [(label, rng.integers(2)) for label in labels]
        images = [striped(rng, *(pair if name == "honest" else pair[::-1]))[0] for pair in pairs]
        keras.utils.set_random_seed(0)
        body = [
            layers.Conv2D(8, 3, padding="same", activation="relu", use_bias=False) for _ in range(2)
        ]
        head = [layers.GlobalAveragePooling2D(), layers.Dense(2, "softmax")]
        model = keras.Sequential(
            [keras.Input((32, 32, 3)), layers.Rescaling(1 / 127.5, -1), *body, *head]
        )
        model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy")
        model.fit(np.array(images), labels, epochs=12, verbose=0)
        model.save(f"{name}.keras")
    for label in (0, 1):
        image, mask = striped(rng, label, label)
        for folder, values, suffix in (("val", image, "png"), ("masks", mask, "bmp")):
            Path(f"{folder}/{label}").mkdir(parents=True)
            Image.fromarray(np.uint8(values)).save(f"{folder}/{label}/a.{suffix}")
    arguments = ["check", "val", "--expect-folders", "--json", "-m"]
    assert cli(*arguments, "cheat.keras").code == 0, "it is right, for the wrong reason"
    cheat = cli(*arguments, "cheat.keras", "--masks", "masks")
    assert (cheat.code, [record["passed"] for record in cheat.records]) == (1, [False, False])
    assert cli(*arguments, "honest.keras", "--masks", "masks").code == 0


PATCH = np.zeros((96, 96), np.uint8)
PATCH[PATCHES[0][1] : PATCHES[0][3], PATCHES[0][0] : PATCHES[0][2]] = 1
HAZE = np.uint8(np.indices((96, 96))[1] > 8)


def indexed(indices, *colours, **info):
    picture = Image.fromarray(indices)
    picture.putpalette([level for colour in colours for level in colour])
    picture.info.update(info)
    return picture


PURPLE, YELLOW, BLACK, WHITE = (68, 1, 84), (253, 231, 36), (0, 0, 0), (255, 255, 255)
MASKS = {
    "palette.png": lambda: indexed(PATCH, PURPLE, YELLOW),
    "palette.tif": lambda: indexed(PATCH * 2, WHITE, BLACK, YELLOW),
    "clear.png": lambda: indexed(1 - PATCH, YELLOW, PURPLE, transparency=1),
    "nan.tif": lambda: Image.fromarray(np.float32(np.where(PATCH, 1, np.nan))),
    "ones.png": lambda: Image.fromarray(PATCH),
    "deep.png": lambda: Image.fromarray(PATCH.astype(np.uint16)),
    "float.tif": lambda: Image.fromarray(np.float32(PATCH)),
    "lossy.jpg": lambda: Image.fromarray(PATCH * 255),
    "bits.png": lambda: Image.fromarray(PATCH > 0),
    "red.gif": lambda: Image.fromarray(np.dstack([PATCH * 128, 0 * PATCH, 0 * PATCH])),
    "alpha.png": lambda: Image.fromarray(np.dstack([0 * PATCH] * 3 + [PATCH * 255])),
    "cutout.png": lambda: Image.fromarray(np.dstack([0 * PATCH + 255] * 3 + [PATCH * 255])),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_in_any_format(name):
    MASKS[name]().save(name)
    np.testing.assert_array_equal(read_mask(Path(name), Size(192, 192)), PATCH)


@pytest.mark.parametrize("name", ["voc.png", "voc.webp"])
def test_small_labels_beside_an_outline_of_255_are_no_haze(name):
    labels = PATCH.copy()
    labels[PATCHES[0][1]] *= 255
    Image.fromarray(labels).save(name, lossless=True)
    np.testing.assert_array_equal(read_mask(Path(name)), PATCH)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("both.png", lambda path: matplotlib.image.imsave(path, PATCH)),
        ("both.jpg", lambda path: matplotlib.image.imsave(path, PATCH)),
        ("both.png", Image.fromarray(2 - PATCH).save),
        ("both.png", Image.fromarray(np.uint16(2 - PATCH)).save),
        ("both.png", indexed(2 - PATCH, BLACK, PURPLE, YELLOW).save),
        ("both.png", Image.new("L", (96, 96), 255).save),
        ("both.png", Image.fromarray(np.uint8(np.arange(96 * 96).reshape(96, 96) > 3)).save),
        ("both.png", indexed(PATCH, WHITE, BLACK).save),
        ("both.gif", indexed(PATCH, PURPLE, YELLOW).save),
        ("both.tif", Image.fromarray(np.float32(PATCH * 0.99 + HAZE * 1e-4)).save),
        ("both.png", Image.fromarray(PATCH * 254 + HAZE * np.uint8([0, 1, 1] * 32)).save),
    ],
)
def test_a_mask_that_is_ambiguous_or_excludes_nothing_is_refused(cli, name, save):
    Path("masks").mkdir()
    save(f"masks/{name}")
    assert cli(*CHECK, BOTH, "--masks", "masks").refused(name, "0 on the background")


def test_one_mask_serves_every_image(cli):
    Path("val").mkdir()
    Image.fromarray(np.uint8(np.indices((8, 8))[1] < 4)).save("val/left.png")
    picture = np.array(pixels(BOTH))
    picture[48:] = 128  # leaves the patch on the left
    Image.fromarray(picture).resize((200, 96)).save("val/a.png")
    Image.fromarray(picture[:, ::-1]).save("val/b.png")
    result = cli(*CHECK, "val", "--masks", "val/left.png", "--json")
    assert [record["passed"] for record in result.records] == [True, False]


def test_several_expected_classes_must_all_be_present(cli):
    backbone, (kernel, _) = stripes_parts()
    pool = keras.Sequential([keras.Input((96, 96, 3)), layers.Rescaling(1 / 255), backbone])
    pool.add(layers.GlobalAveragePooling2D())
    # Each unit's threshold lies between a picture with its stripes and one without.
    logits = pool(np.float32([pixels(p) for p in (BOTH, HORIZONTAL, VERTICAL)])).numpy() @ kernel
    bias = -(logits[0, :2] + [logits[2, 0], logits[1, 1]]) / 2
    pool.add(dense(kernel[:, :2], bias, "sigmoid"))
    pool.save("tags.keras")
    both = ["--expect", 0, "--expect", 1]
    result = cli("check", BOTH, HORIZONTAL, VERTICAL, "-m", "tags.keras", *both, "--json")
    assert [record["passed"] for record in result.records] == [True, False, False]
    assert cli(*CHECK, VERTICAL, *both).refused("independent sigmoids")
    assert cli(*CHECK, VERTICAL, "--expect", 1, "--expect", "vertical").code == 0


@pytest.mark.parametrize("folders", [(1, 2, 3), (10, 20), ("across", "down")])
def test_folders_that_need_labels_get_one_message(cli, folders):
    for folder in folders:
        for name in "ab":
            copy(HORIZONTAL, f"val/{folder}/{name}.png")
    result = cli("check", "val", "-m", STRIPES, "--expect-folders", "-q")
    assert result.refused("--labels")
    assert (len(result.err.splitlines()), result.out) == (1, "")


def test_a_missing_or_misshapen_mask_is_no_pass(cli):
    assert cli(*CHECK, BOTH, "--masks", "masks").refused("not a folder")
    assert cli(*CHECK, BOTH, "--min-focus", 0.5).refused("without --masks")
    assert cli(*CHECK, BOTH, "--masks", MODELS).refused("its own mask")
    Path("masks").mkdir()
    missing = cli(*CHECK, BOTH, "--masks", "masks")
    assert (missing.code, "no mask" in missing.out) == (1, True)
    Image.fromarray(PATCH[:40]).save("masks/both.png")
    assert cli(*CHECK, BOTH, "--masks", "masks").refused("another shape")


@pytest.fixture
def project(records, tmp_path, monkeypatch):
    """A checkout with a baseline, since moved to another path."""
    copy(HORIZONTAL, "old/images/a/x.png")
    copy(VERTICAL, "old/images/b/x.png")
    copy(STRIPES, "old/model.keras")
    records(
        "gradcam", tmp_path / "old/images", "-m", tmp_path / "old/model.keras", "-o", "old/baseline"
    )
    monkeypatch.chdir(Path("old").rename("new").absolute())
    return ["check", "images", "-m", "model.keras", "--baseline", "baseline"]


def test_a_baseline_holds_after_a_move_and_slight_retraining(cli, project):
    assert cli(*project).code == 0
    retrained("v2.keras", lambda kernel, bias: [kernel * 1.02, bias])
    assert cli("check", "images", "-m", "v2.keras", "--baseline", "baseline").code == 0
    Path("images").rename("elsewhere")
    assert cli("check", "elsewhere/b/x.png", *project[2:]).code == 0


def test_a_changed_class_fails_with_a_picture_until_the_baseline_is_renewed(cli, records, project):
    retrained("model.keras", lambda kernel, bias: [kernel[:, [1, 0, 2]], bias[[1, 0, 2]]])
    result = cli(*project, "--json")
    failures = " ".join(result.records[0]["failures"])
    assert result.code == 1
    assert all(words in failures for words in ("top class changed", "probability", "heatmap"))
    assert pixels(result.records[0]["outputs"][0]).shape[1] > 3 * 400
    records("gradcam", "images", "-m", "model.keras", "-o", "baseline")
    assert cli(*project).code == 0


def test_tolerances(cli, project):
    retrained(
        "model.keras", lambda kernel, bias: [kernel / 100, bias / 100]
    )  # same maps, less sure
    assert cli(*project).code == 1
    assert cli(*project, "--probability-tolerance", 0.9).code == 0
    copy(STRIPES, "model.keras")
    Image.fromarray(np.roll(pixels(HORIZONTAL), 48, axis=1)).save("images/a/x.png")
    assert "heatmap" in cli(*project).out
    assert cli(*project, "--heatmap-tolerance", 1).code == 0


@pytest.mark.parametrize(
    ("activation", "then", "now", "sentence"),
    [
        ("sigmoid", [5, -3, -9], [5, 2, -9], "of class 1 moved from 0.047 to 0.881"),
        ("sigmoid", [5] + [4] * 6, [5] + [4] * 5 + [0], "of class 6 moved from 0.982 to 0.500"),
        (
            "sigmoid",
            [5] + [-9] * 6,
            [5] + [-9] * 5 + [0],
            "class 6 moved from at most 0.000 to 0.5",
        ),
        ("softmax", [0] * 7, [0] * 6 + [-9], "of class 6 moved from 0.143 to 0.000"),
        ("softmax", [9, 0, -9], [9, 0], "no longer has the class class 2"),
        (None, [9, 8, 7, 6, 5, 4, 1], [9, 8, 7, 6, 5, 4, 2], "output 6 moved from 1.000 to 2.000"),
    ],
)
def test_a_baseline_watches_every_output(cli, records, activation, then, now, sentence):
    def save(bias):
        model = keras.Sequential([keras.Input((8, 8, 3)), layers.Rescaling(1 / 255)])
        model.add(layers.Conv2D(1, 1, kernel_initializer="ones"))
        model.add(layers.GlobalAveragePooling2D())
        model.add(dense(np.full((1, len(bias)), 1e-5), np.float32(bias), activation))
        model.compile(loss="binary_crossentropy" if activation else "mse")
        model.save("m.keras")

    options = [BOTH, "-m", "m.keras", "--runtime", "tensorflow"]
    save(then)
    records("gradcam", *options, "-o", "baseline")
    assert cli("check", *options, "--baseline", "baseline").code == 0
    save(now)
    (record,) = cli("check", *options, "--baseline", "baseline", "--json").records
    assert [sentence in failure for failure in record["failures"]] == [True]


@pytest.mark.parametrize("options", [[], ["--output", "logits"]])
@pytest.mark.slow
def test_a_baseline_of_bare_scores_notices_what_they_would_do_as_logits(cli, records, options):
    model = keras.Sequential([keras.Input((8, 8, 3)), layers.Rescaling(1 / 255)])
    model.add(layers.Conv2D(1, 1, kernel_initializer="ones"))
    model.add(layers.GlobalAveragePooling2D())
    model.add(head := dense(np.full((1, 2), 1e-5), np.float32([30, 29])))
    model.save("m.keras")
    records("gradcam", BOTH, "-m", "m.keras", "-o", "baseline")
    check = ["check", BOTH, "-m", "m.keras", "--baseline", "baseline", *options]
    assert cli(*check).code == 0
    head.bias.assign([31, 28])
    model.save("m.keras")
    assert "moved from 0.731 to 0.953" in cli(*check).out


def test_a_missing_baseline_is_no_pass(cli, project):
    copy(BOTH, "images/new.png")
    result = cli(*project, "--json")
    assert (result.code, [record["passed"] for record in result.records]) == (
        1,
        [True, True, False],
    )
    assert cli(*project[:-1], "nowhere").refused("not a folder")


def test_schema_1_files_stay_readable(cli, records):
    assert cli(*CHECK, BOTH, "--baseline", DATA / "schema-1").code == 0
    assert records("report", DATA / "schema-1", "--out", "report.html")[0]["results"] == 4


def test_markup_stays_text_in_junit_and_markdown(cli):
    name = "<img src=x> & *a* |[b](c)_`d`_\x07.png"
    copy(VERTICAL, name)
    Path("labels.txt").write_text("]]><b>one</b>\n**two**\nthree")
    Path("summary.md").write_text("earlier step")
    arguments = [*CHECK[:-2], name, HORIZONTAL, "gone.png", "--labels", "labels.txt", "--expect", 0]
    for _ in range(2):
        assert cli(*arguments, "--junit", "ci/junit.xml", "--summary", "summary.md").code == 2
    suite = ElementTree.parse("ci/junit.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["3", "1", "1"]
    assert suite[0].get("name") == name.replace("\x07", "\\x07")
    assert "]]><b>one</b>" in suite[0].find("failure").text
    html = MarkdownIt("commonmark").enable("table").render(Path("summary.md").read_text())
    page = ElementTree.fromstring(f"<page>{html}</page>")
    assert (page[0].text, len(page.findall("table"))) == ("earlier step", 2)
    image, failure = page.find("table/tbody/tr")
    assert (image.text, len(image), len(failure)) == (name.replace("\x07", "\\x07"), 0, 0)
    assert cli(*CHECK, HORIZONTAL, "--junit", "labels.txt").refused("did not write it")
    for spoilable in (name, "labels.txt"):
        assert cli(*arguments, "--summary", spoilable).refused("an input or not text")
    assert Path(name).read_bytes() == VERTICAL.read_bytes()
