"""Volumes and bands, from their files to the records, pictures and NIfTI maps."""

import gzip
import json
import pickle
from itertools import permutations
from pathlib import Path

import nibabel
import numpy as np
import pytest
import stacks
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from stacks import BLOCK, SHAPE, holds, nifti, series, volume

import cnnviz
from cnnviz_cli.images.geometry import Box, Placement, enlarge
from cnnviz_cli.images.stacks import Volume
from cnnviz_cli.images.volumes import where_it_lies
from cnnviz_cli.store.records import read_record
from cnnviz_cli.support.arrays import Size

quick = settings(max_examples=40, deadline=None, derandomize=True)
axes = st.sampled_from(list(permutations(range(3))))
signs = st.tuples(*[st.sampled_from([1, -1])] * 3)


@pytest.fixture
def model():
    return stacks.model()


def block_logit(record):
    return next(entry["logit"] for entry in record["predictions"] if entry["index"] == 1)


def pages(path, values):
    first, *rest = map(Image.fromarray, values)
    first.save(path, save_all=True, append_images=rest, compression="tiff_lzw")


WRITERS = {
    "scan.nii.gz": nifti,
    "scan.nii": nifti,
    "scan.npy": np.save,
    "last.npy": lambda path, values: np.save(path, values[..., None]),
    "first.npy": lambda path, values: np.save(path, values[None]),
    "scan.tif": lambda path, values: tifffile.imwrite(path, values, imagej=True),
    "pages.tif": pages,
    "series": series,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_is_fed_in_its_stored_order(records, model, name):
    WRITERS[name](name, volume())
    (record,) = records("gradcam", name, *model, "--range", "0,255")
    assert block_logit(record) == pytest.approx(stacks.logit(volume()[..., None] / 255), 1e-4)
    assert holds(BLOCK, [record["peak"][axis] for axis in "xyz"])
    assert (record["size"], record["range"]) == (list(SHAPE), [0, 255])
    assert [read_record(Path(path))["product"] for path in record["outputs"]] == [
        "overlay",
        "slices",
    ]


def test_a_volume_is_clipped_to_its_range_and_then_resized(records, model):
    values = np.random.default_rng(0).normal(200, 400, (31, 9, 50)).astype(np.float32)
    (record,) = records("predict", nifti("a.nii", values), *model, "--range=-100,500")
    scaled = ((values + 100) / 600).clip(0, 1)
    fed = ndimage.zoom(
        scaled, np.divide(SHAPE, values.shape), order=1, mode="nearest", grid_mode=True
    )
    assert block_logit(record) == pytest.approx(stacks.logit(fed[..., None]), 1e-4)


def test_no_window_is_guessed(cli, records, model):
    nifti("a.nii", volume().astype(np.int16) - 20)
    assert "from -20 to 230" in cli("predict", "a.nii", *model).err
    (record,) = records("predict", "a.nii", *model[:2], "--preprocess", "raw")
    assert block_logit(record) == pytest.approx(stacks.logit(volume()[..., None] - 20.0), 1e-4)


def test_a_saved_map_has_the_grid_of_its_source_and_none_of_its_texts(records, model):
    affine = np.array([[0, -2, 0, 40], [0.5, 0, 0, -7], [0, 0, 3, 11], [0, 0, 0, 1]])
    block = np.s_[4:8, 20:28, 2:4]
    image = nibabel.Nifti1Image(volume(shape=(24, 32, 10), block=block), affine)
    image.header["descrip"] = b"Secret"
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"Secret"))
    nibabel.save(image, "a.nii.gz")
    arguments = ["gradcam", "a.nii.gz", *model, "--save", "nifti", "--skip-existing"]
    (record,) = records(*arguments)
    (path,) = record["outputs"]
    saved = nibabel.load(path)
    assert saved.shape == (24, 32, 10)
    np.testing.assert_allclose(saved.affine, affine)
    assert holds(block, np.unravel_index(saved.get_fdata().argmax(), saved.shape))
    assert record["orientation"] == "".join(nibabel.aff2axcodes(affine))
    assert b"Secret" not in gzip.decompress(Path(path).read_bytes()) + Path(path).read_bytes()
    assert records(*arguments)[0]["skipped"]
    Path(path).write_bytes(Path(path).read_bytes()[:-20])
    assert "skipped" not in records(*arguments)[0]
    assert len(list(Path("cnnviz-out").iterdir())) == 1


def test_a_map_of_a_series_lies_where_its_slices_do(records, model):
    series("ct", volume())
    (record,) = records("gradcam", "ct", *model, "--range", "0,255", "--save", "nifti")
    # Slice 2, row 4 and column 8 is at 16, 22, 36 in DICOM, whose x and y are NIfTI's reversed.
    saved = nibabel.load(record["outputs"][0])
    np.testing.assert_allclose(saved.affine @ [2, 4, 8, 1], [-16, -22, 36, 1])
    assert "Secret" not in json.dumps(record)


@quick
@given(axes, signs)
def test_the_left_of_the_body_is_drawn_at_the_left_however_it_is_stored(order, directions):
    body = np.zeros((10, 12, 14), np.uint8)
    body[1, 10, 12] = 255  # left, front and top
    spacing = np.array([1.0, 2.0, 3.0])
    values = body[tuple(np.s_[::sign] for sign in directions)].transpose(order)
    affine = np.eye(4)
    affine[:3, :3] = (np.diag(spacing * directions))[:, order]
    scan = Volume(values[..., None], tuple(spacing[list(order)]), affine, window=(0, 255))
    spot = np.argwhere(values)[0]
    cuts = [scan.cut(axis, spot[axis], 84) for axis in scan.planes]
    assert [cut.marks for cut in cuts] == ["LRAP", "LRSI", "PASI"]
    assert [cut.picture.size for cut in cuts] == [(20, 48), (20, 84), (48, 84)]
    for cut, expected in zip(cuts, [(3, 6), (3, 9), (42, 9)], strict=True):
        drawn = np.asarray(cut.picture)[..., 0]
        on_cut = Placement.over(Box.around(scan.size)).inside(cut.from_stack)
        heat = enlarge(values.astype(float), on_cut, Size(*cut.picture.size, 1))[0]
        for found in (drawn, heat):
            np.testing.assert_allclose(
                np.add(ndimage.center_of_mass(found), 0.5)[::-1], expected, atol=0.1
            )


@quick
@given(axes, signs, st.integers(0, 2), st.sampled_from([1, 2]))
def test_a_transform_is_followed_back_to_the_source(order, directions, margin, zoom):
    def moved(values):
        values = values[2 * margin :, :, : 28 - 2 * margin][
            tuple(np.s_[::sign] for sign in directions)
        ]
        return values.repeat(zoom, 1).transpose(*order, 3)

    def transform(values):
        return (moved(values) - values.mean()) / values.std()

    values = volume(shape=(20, 24, 28))[..., None].astype(np.float32)
    size = Size.of(moved(values))
    found = where_it_lies(transform, values, size).points(size[::-1])
    expected = [moved(index[..., None])[..., 0] + 0.5 for index in np.indices((20, 24, 28))[::-1]]
    np.testing.assert_allclose(found, expected, atol=0.26)


def test_a_map_is_on_the_source_after_a_transform_unless_that_cannot_be_followed(
    cli, records, model
):
    Path("t.py").write_text(
        "import numpy as np\n"
        "def turned(x): return np.rot90(x[::-1], axes=(1, 2))\n"
        "def shuffled(x): return np.random.default_rng(0).permuted(x)\n"
    )
    arguments = ["gradcam", nifti("a.nii", volume()), *model, "--save", "nifti", "--transform"]
    assert holds(BLOCK, records(*arguments, "t.py:turned")[0]["peak"].values())
    assert "cannot follow" in cli(*arguments, "t.py:shuffled").err


def cut_short(path):
    Path(path).write_bytes(Path(path).read_bytes()[: Path(path).stat().st_size * 2 // 3])


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "series"])
def test_a_file_that_is_cut_short_is_refused(cli, model, name):
    WRITERS[name](name, volume())
    cut_short(name)
    result = cli("predict", name, *model)
    assert result.code == 2
    assert any(words in result.err for words in ("cut short", "lacks some", "cannot read"))


FAULTS = {
    "a slice is missing": lambda paths: paths[5].unlink(),
    "missing between": lambda paths: [paths[n].unlink() for n in (1, 3)],
    "cut short": lambda paths: cut_short(paths[0]),
    "or damaged": lambda paths: paths[-1].write_bytes(paths[-1].read_bytes()[:400]),
    "where another slice does": lambda paths: Path("ct/x").write_bytes(paths[3].read_bytes()),
    "2 DICOM series": lambda paths: series("other", volume())[0].rename("ct/x"),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_broken_series_is_refused(cli, model, words):
    FAULTS[words](series("ct", volume()))
    result = cli("predict", "ct", *model, "--range", "0,255")
    assert (result.code, words in result.err) == (2, True), result.err


def test_a_series_whose_step_changes_is_read_but_has_no_grid(cli, records, model):
    series("ct", volume(), [0, 4, 8, 12, 16, 17, 24, 31, 38, 45, 52, 59])
    arguments = ["gradcam", "ct", *model, "--range", "0,255"]
    assert any("unevenly" in notice for notice in records(*arguments)[0]["notices"])
    assert "unevenly" in cli(*arguments, "--save", "nifti").err


def test_a_huge_volume_is_refused_by_its_header(cli, model):
    header = nibabel.Nifti1Header()
    header.set_data_shape((2000, 2000, 2000))
    Path("a.nii").write_bytes(header.binaryblock + bytes(100))
    assert "past the limit" in cli("predict", "a.nii", *model).err


def labelled(root, count, start=0):
    for seed in range(start, start + count):
        nifti(f"{root}/block/b{seed}.nii.gz", volume(True, seed))
        nifti(f"{root}/clear/c{seed}.nii.gz", volume(False, 100 + seed))


def test_an_audit_of_volumes_finds_mistakes_and_identical_copies_only(cli, records, model):
    labelled("val", 4)
    labelled("train", 4, start=4)
    series("val/block/missed", volume(False, 50))
    gate = ["check", "val", "--train", "train", *model, "--range", "0,255"]
    assert cli(*gate, "--no-leaks", "--min-accuracy", "0.85").code == 0
    assert cli(*gate, "--no-shortcuts").code == 2
    nifti("train/clear/again.nii", volume(False, 100), np.diag([2, 2, 2, 1]))
    stacks.model("blind.onnx", gain=0)
    (record,) = records("audit", *gate[1:], "--against", "blind.onnx")
    assert record["accuracy"] == pytest.approx(8 / 9)
    assert [mistake["image"] for mistake in record["mistakes"]] == ["val/block/missed"]
    assert record["leaks"] == [{"image": "val/clear/c0.nii.gz", "copy_of": "train/clear/again.nii"}]
    ran = {check["name"] for check in record["checks"] if check["status"] != "not_run"}
    assert ran <= {"leaks", "groups", "duplicates"}
    assert (record["against"]["fixed"], record["against"]["broken"]) == (4, 0)


def test_a_segmenter_is_scored_on_its_scans_voxels(cli, records):
    model = stacks.segmenter()
    for name, marked in (("a", BLOCK), ("b", np.s_[2:4, 10:14, 6:12])):
        mask = np.zeros(SHAPE, np.uint8)
        mask[marked] = 1
        nifti(f"scans/{name}.nii.gz", volume())
        nifti(f"masks/{name}_mask.nii.gz", mask)
    (record,) = records("audit", "scans", "--truth", "masks", *model)
    # Of 32 + 32 predicted voxels and 32 + 48 true ones, 32 + 16 are shared.
    assert record["classes"][1]["iou"] == pytest.approx(48 / 96)
    assert [(x["image"], x["missed"], x["added"]) for x in record["mistakes"]] == [
        ("scans/b.nii.gz", 32, 16)
    ]
    gate = ["check", "scans", "--truth", "masks", *model, "--min-iou"]
    assert [cli(*gate, least).code for least in (0.7, 0.8)] == [0, 1]
    nifti("masks/b_mask.nii.gz", mask, np.diag([-1, 1, 1, 1]))
    result = cli(*gate, 0.7)
    assert result.code != 0
    assert "stored as LAS" in result.out + result.err


def test_a_table_names_volumes_and_their_patients(cli, model):
    rows = ["id,label,patient,split"]
    for seed in range(6):
        nifti(f"all/s{seed}.nii.gz", volume(seed % 2, seed))
        rows.append(
            f"s{seed},{['clear', 'block'][seed % 2]},p{seed // 2},{'test' if seed > 2 else 'train'}"
        )
    Path("t.csv").write_text("\n".join(rows))
    gate = ["check", "all", "--truth", "t.csv", *model]
    assert cli(*gate, "--min-accuracy", "1").code == 0
    assert cli(*gate, "--no-leaks", "--group", "patient").code == 1


def test_a_baseline_of_volumes_holds_until_a_scan_changes_or_goes(cli, records, model):
    labelled("scans", 2)
    records("gradcam", "scans/block", *model, "-o", "base")
    gate = ["check", "scans/block", *model, "--baseline", "base"]
    assert cli(*gate).code == 0
    nifti("scans/block/b0.nii.gz", volume(block=np.s_[8:10, 2:6, 12:16]))
    assert "heatmap for block moved" in cli(*gate).out
    labelled("scans", 2)
    Path("scans/block/b1.nii.gz").unlink()
    assert cli(*gate).code == 1
    assert records("report", "base")[0]["results"] == 4


@pytest.mark.parametrize(
    "method", ["hirescam", "scorecam", "smoothgrad", "occlusion", "integrated-gradients", "guided"]
)
def test_each_method_finds_the_block_from_python(model, method):
    lens = cnnviz.load("blocks.onnx", preprocess="unit")
    result = pickle.loads(pickle.dumps(lens.gradcam(volume(), 1, method=method, score=True)))
    assert holds(np.s_[0:5, 9:15, 3:9], result.peak)
    assert result.on_image().shape == SHAPE
    assert result.save("a.png") == Path("a.png")


def test_activations_keep_three_axes(model):
    lens = cnnviz.load("blocks.onnx", preprocess="unit")
    result = lens.activations(nibabel.Nifti1Image(volume(), np.eye(4)), "features")
    assert result.maps["features"].shape == (6, 8, 10, 1)
    assert result.maps["features"].max() == pytest.approx(250 / 255 - 0.5)
    assert result.picture.width > 100


@pytest.mark.parametrize("layout", ["npy", "first", "planar", "contig"])
def test_a_model_may_take_any_number_of_bands(cli, records, layout):
    model = stacks.model(shape=(16, 20), channels=5)
    values = np.random.default_rng(0).integers(0, 3000, (16, 20, 5), np.uint16)
    values[10:14, 4:8] = 9000
    Path("tiles").mkdir()
    stored = np.moveaxis(values, 2, 0) if layout in ("first", "planar") else values
    if layout in ("npy", "first"):
        np.save("tiles/a.npy", stored)
    else:
        kind = "separate" if layout == "planar" else "contig"
        tifffile.imwrite("tiles/a.tif", stored, photometric="minisblack", planarconfig=kind)
    (record,) = records("gradcam", "tiles", *model, "--range", "0,10000")
    assert block_logit(record) == pytest.approx(stacks.logit(values / 10000), 1e-4)
    assert holds(BLOCK[1:], (record["peak"]["y"], record["peak"]["x"]))
    Image.new("RGB", (20, 16)).save("a.png")
    assert "the model takes 5" in cli("predict", "a.png", *model).err


@pytest.mark.parametrize("channels", [1, 3])
def test_a_picture_of_16_bits_keeps_its_precision(records, channels):
    model = stacks.model(shape=(16, 20), channels=channels)
    # 40,000 and 40,100 are the same level at 8 bits.
    for level in (40000, 40100):
        Image.fromarray(np.full((33, 47), level, np.uint16)).save("a.png")
        (record,) = records("predict", "a.png", *model)
        assert block_logit(record) == pytest.approx(2000 * (level / 65535 - 0.5), 1e-4)


def test_three_volumes_are_not_taken_for_one_in_colour(model):
    lens = cnnviz.load("blocks.onnx", preprocess="unit")
    for axis in (0, 3):
        with pytest.raises(cnnviz.ImageError, match="channel"):
            lens.predict(np.stack([volume()] * 3, axis))
    assert len(lens.predict(np.stack([volume()] * 3)[:, None])) == 3


def test_a_split_keeps_each_series_whole_and_identical_scans_together(records):
    for seed in range(6):
        series(f"all/block/s{seed}", volume(True, seed))
        nifti(f"all/clear/{seed}/scan.nii.gz", volume(False, 100 + seed // 2))
    records("split", "all", "--stacks", "--copy", "--shares", "34,33,33", "-o", "parts")
    assert [len(list(x.iterdir())) for x in Path("parts").glob("*/block/*")] == [12] * 6
    for part in ("train", "val", "test"):
        first, second = (
            nibabel.load(x).get_fdata() for x in Path("parts", part).glob("clear/*.nii.gz")
        )
        np.testing.assert_array_equal(first, second)
