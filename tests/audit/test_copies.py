"""The `leaks` and `duplicates` checks, on copies that are planted here."""

import csv
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance
from scipy import ndimage
from support import FORMS, SAMPLES

from cnnviz_cli.audit.copies.index import PatchIndex
from cnnviz_cli.audit.copies.keypoints import SIDE, sampled
from cnnviz_cli.audit.copies.search import copy_groups, find_copies
from cnnviz_cli.images.decode import thumbnail

MODEL = ["-m", FORMS / "stripes.onnx", "--preprocess", "unit", "--labels", "labels.txt"]


def recompressed(picture):
    picture.save(buffer := io.BytesIO(), "JPEG", quality=30)
    return Image.open(buffer)


def cropped(picture):
    width, height = picture.size
    return picture.crop((width // 10, height // 10, width, height))


EDITS = {
    "halved": lambda picture: picture.reduce(2),
    "stretched": lambda picture: picture.resize((150, 100)),
    "recompressed": recompressed,
    "mirrored": lambda picture: picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    "on its side": lambda picture: picture.transpose(Image.Transpose.ROTATE_90),
    "brightened": lambda picture: ImageEnhance.Brightness(picture).enhance(1.3),
    "cropped": cropped,
    "turned": lambda picture: picture.rotate(10, Image.Resampling.BILINEAR),
    "turned and enlarged": lambda picture: picture.rotate(-10, Image.Resampling.BILINEAR, True),
}


def scene(seed):
    """Clouds inside one and the same disc, as alike at a glance as scans of heads are."""
    noise = np.random.default_rng(seed).standard_normal((160, 160))
    clouds = sum(sigma * ndimage.gaussian_filter(noise, sigma) for sigma in (2, 6))
    inside = np.hypot(*np.mgrid[-80:80, -80:80]) < 70
    return Image.fromarray(np.uint8(inside * (110 + 25 * clouds / clouds.std()).clip(0, 255)))


def thumbnails(pictures):
    square = (SIDE, SIDE), Image.Resampling.BILINEAR
    return np.array([picture.convert("L").resize(*square) for picture in pictures])


@pytest.fixture(scope="module")
def library():
    photos = [Image.open(SAMPLES / f"{name}.png").convert("RGB") for name in ("chelsea", "coffee")]
    return [*photos, *map(scene, range(60))]


@pytest.mark.parametrize("edit", EDITS)
def test_each_kind_of_copy_is_traced_to_its_original(library, edit):
    queries = [*map(EDITS[edit], library[:12]), *map(scene, range(100, 112))]
    found = find_copies(thumbnails(queries), thumbnails(library))
    assert sorted(match[:2] for match in found) == [(row, row) for row in range(12)]


@pytest.mark.parametrize("edit", EDITS)
def test_each_kind_of_copy_is_found_within_one_set(library, edit):
    found = find_copies(thumbnails([*library, *map(EDITS[edit], library[:12])]))
    assert {tuple(sorted(match[:2])) for match in found} == {(n, n + 62) for n in range(12)}


def test_a_shared_logo_plain_shapes_and_blank_pictures_are_no_copies():
    rng, pictures = np.random.default_rng(0), [Image.new("L", (96, 96), n) for n in (0, 9, 255)]
    for seed in range(20):
        pictures.append(marked := scene(seed))
        marked.paste(scene(99).crop((50, 50, 110, 110)), (40, 40))
        pictures.append(plain := Image.new("L", (96, 96), 200))
        draw = ImageDraw.Draw(plain)
        corner, side = (8 + 2 * seed, int(rng.integers(8, 45))), rng.integers(28, 40)
        (draw.ellipse if seed % 2 else draw.rectangle)([*corner, *(corner + side)], 30)
    assert find_copies(thumbnails(pictures)) == []


def test_copies_of_copies_make_one_group():
    first = scene(0)
    pictures = [first, scene(1), cropped(first), scene(2), EDITS["turned"](first), scene(1)]
    pairs = [match[:2] for match in find_copies(thumbnails(pictures))]
    assert copy_groups(6, pairs) == [[0, 2, 4], [1, 5]]


def test_a_picture_s_closest_copies_do_not_hide_its_others(library):
    edited = [edit(picture) for picture in library[2:4] for edit in (cropped, EDITS["turned"])]
    pairs = [match[:2] for match in find_copies(thumbnails(edited).repeat(60, 0))]
    assert copy_groups(240, pairs) == [list(range(120)), list(range(120, 240))]


def test_the_order_of_a_library_does_not_change_what_its_index_finds():
    rng, rows = np.random.default_rng(0), np.arange(200)
    patches, queries = rng.standard_normal((200, 1, 40), "f"), rng.standard_normal((50, 40), "f")
    forwards, backwards = (
        PatchIndex(patches[::step], rows[::step], map).search(queries, 1, np.full(50, -1), rows)[0]
        for step in (1, -1)
    )
    assert len(np.unique(forwards)) > 25
    np.testing.assert_array_equal(199 - backwards, forwards)


def test_sampling_is_scipy_s():
    rng = np.random.default_rng(0)
    pictures, (x, y) = rng.random((3, 9, 9), "f"), rng.uniform(-2, 11, (2, 3, 50)).astype("f")
    for row, ours in enumerate(sampled(pictures, x, y)):
        theirs = ndimage.map_coordinates(pictures[row], [y[row], x[row]], order=1, mode="nearest")
        np.testing.assert_allclose(ours, theirs, atol=2e-3)


@pytest.mark.parametrize("name", ["large.jpg", "large.png"])
def test_a_thumbnail_is_the_same_from_any_format(name):
    picture = scene(0).resize((1203, 907))
    picture.save(name, quality=95)
    difference = np.int16(thumbnail(Path(name), SIDE, "L")) - thumbnails([picture])[0]
    assert np.abs(difference).mean() < 1


@pytest.fixture
def splits():
    """Two training scenes recur in val/, one as the same file. A val/ scene has both labels."""
    Path("labels.txt").write_text("a\nb")
    for seed in range(16):
        folder = Path("data", "train" if seed < 10 else "val", "ab"[seed % 2])
        folder.mkdir(parents=True, exist_ok=True)
        scene(seed).save(folder / f"{seed}.png")
    shutil.copy("data/train/a/0.png", "data/val/a/same.png")
    EDITS["turned"](scene(3)).save("data/val/b/turned.jpg")
    scene(10).save("data/val/b/relabelled.jpg", quality=95)


def statuses(record):
    return {check["name"]: check["status"] for check in record["checks"]}


@pytest.mark.usefixtures("splits")
@pytest.mark.parametrize("given", [["data"], ["data/val", "--train", "data/train"]])
def test_the_audit_names_leaks_and_conflicting_copies(records, given):
    (record,) = records("audit", *given, *MODEL)
    assert record["leaks"] == [
        {"image": "data/val/a/same.png", "copy_of": "data/train/a/0.png"},
        {"image": "data/val/b/turned.jpg", "copy_of": "data/train/b/3.png"},
    ]
    assert record["duplicates"] == [["data/val/a/10.png", "data/val/b/relabelled.jpg"]]
    assert (statuses(record)["leaks"], statuses(record)["duplicates"]) == ("problem", "problem")
    others = [
        Path(row["image"]).parent.name == row["predictions"][0]["label"]
        for row in records("predict", "data/val", *MODEL)
        if Path(row["image"]).stem not in ("same", "turned")
    ]
    assert record["accuracy_without_leaks"] == pytest.approx(np.mean(others))
    (table,) = (path for path in record["outputs"] if path.endswith(".csv"))
    rows = csv.DictReader(Path(table).read_text("utf-8-sig").splitlines())
    assert sorted(Path(row["path"]).stem for row in rows if row["leaks"]) == ["same", "turned"]


@pytest.mark.usefixtures("splits")
def test_the_gate_passes_only_when_every_picture_was_compared(cli):
    gate = ["check", "data/val", "--train", "data/train", "--no-leaks", *MODEL]
    assert cli(*gate).code == 1
    Path("data/val/a/same.png").unlink()
    Path("data/val/b/turned.jpg").unlink()
    assert cli(*gate).code == 0
    Path("data/train/a/cut.jpg").write_bytes(b"\xff\xd8\xff")
    result = cli(*gate)
    assert (result.code, "cut.jpg" in result.out + result.err) == (1, True)


@pytest.mark.usefixtures("splits")
def test_without_training_pictures_leaks_are_not_cleared(records):
    Path("data/val/b/relabelled.jpg").rename("data/val/a/again.jpg")
    (record,) = records("audit", "data/val", *MODEL)
    assert (statuses(record)["leaks"], record["leaks"]) == ("not_run", [])
    assert statuses(record)["duplicates"] == "caution"


@pytest.mark.usefixtures("splits")
def test_shards_leave_the_merging_run_nothing_to_fingerprint(records, monkeypatch):
    audit = ["audit", "data/val", "--train", "data/train", *MODEL, "--skip-existing"]
    for shard in ("1/2", "2/2"):
        records(*audit, "--shard", shard)
    monkeypatch.setattr("cnnviz_cli.store.scores.thumbnail", None)
    assert len(records(*audit)[0]["leaks"]) == 2
