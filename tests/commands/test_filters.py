import shutil
import signal
import subprocess
from pathlib import Path

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers
from PIL import Image
from support import (
    BOTH,
    COMMAND,
    MODELS,
    PATCHES,
    STRIPES,
    by_index,
    copy,
    inside,
    pixels,
    stored,
    stripes_parts,
    tile_of,
)

from cnnviz_cli.commands import filters
from cnnviz_cli.explain.filters import Spectrum, Warp
from cnnviz_cli.render.sheets import STRENGTH_COLOUR
from cnnviz_cli.support.arrays import Size

METHODS = pytest.mark.parametrize("method", ["fourier", "pixel"])
sizes = st.builds(Size, st.integers(8, 24), st.integers(8, 24))


def one_layer(kernel, bias, stem=(), after=()):
    """A 1×1 convolution with a ReLU, named `conv`; `kernel` is channels × filters."""
    conv = layers.Conv2D(len(bias), 1, activation="relu", name="conv")
    keras.Sequential([keras.Input((32, 32, 3)), *stem, conv, *after]).save("model.keras")
    model = keras.models.load_model("model.keras")
    model.get_layer("conv").set_weights([np.float32(kernel)[None, None], np.float32(bias)])
    model.save("model.keras")
    return ["filters", "-m", "model.keras"]


@given(sizes, st.sampled_from([1, 3]))
def test_the_spectrum_s_gradient_matches_finite_differences(size, channels):
    rng, spectrum = np.random.default_rng(0), Spectrum(size, channels)
    at, step = (0.3 * rng.standard_normal(spectrum.shape, np.float32) for _ in range(2))
    picture = spectrum.pixels(at)
    assert picture.shape == (size.height, size.width, channels)
    change = (spectrum.pixels(at + 0.01 * step) - spectrum.pixels(at - 0.01 * step)) / 0.02
    assert np.vdot(spectrum.pull_back(picture, change), step) == pytest.approx(
        np.vdot(change, change), rel=0.01
    )


@given(sizes, st.integers(0, 99))
def test_a_warp_pulls_back_by_its_transpose(size, seed):
    rng = np.random.default_rng(seed)
    warp = Warp.random(size, rng)
    a, b = rng.random((2, size.height, size.width, 3), np.float32)
    assert np.vdot(warp.apply(a), b) == pytest.approx(np.vdot(a, warp.pull_back(b)), rel=1e-4)
    np.testing.assert_allclose(warp.apply(np.ones_like(a)), 1, atol=1e-5)


def test_an_enlarged_spectrum_passes_through_the_same_pixels():
    small, large = Spectrum(Size(9, 7), 3), Spectrum(Size(18, 14), 3)
    at = 0.3 * np.random.default_rng(0).standard_normal(small.shape, np.float32)
    enlarged = large.pixels(large.enlarged(at, small))
    np.testing.assert_allclose(enlarged[::2, ::2], small.pixels(at), atol=0.01)


@pytest.mark.parametrize(
    ("side", "options", "steps"),
    [(9, [], (22, 13)), (1, [], (None, 72)), (9, ["--steps", 2], (None, 2))],
)
def test_only_a_filter_that_sees_most_of_the_picture_is_sketched(records, side, options, steps):
    conv = layers.Conv2D(2, side, padding="same", use_bias=False)
    stem = [keras.Input((32, 32, 3)), layers.Rescaling(1 / 255), layers.AveragePooling2D(4)]
    model = keras.Sequential([*stem, conv])
    conv.set_weights([np.tile(np.float32([[1, 0], [-1, 0], [-1, 0]]), (side, side, 1, 1))])
    model.save("model.keras")
    (record,) = records("filters", "-m", "model.keras", *options)
    settings = stored(record["outputs"][0])["settings"]
    assert (settings.get("sketch_steps"), settings["steps"]) == steps
    assert [tile["dead"] for tile in record["filters"]] == [False, True]
    red, *others = tile_of(record, 0).mean(axis=(0, 1))
    assert red > max(others) + 10 * (not options)


def test_warps_by_hand():
    square = np.arange(16, dtype=np.float32).reshape(4, 4, 1)
    assert Warp(Size(4, 4), (1, 0), 1, 0).apply(square)[0].ravel().tolist() == [1, 0, 1, 2]
    np.testing.assert_allclose(
        Warp(Size(4, 4), (0, 0), 1, 90).apply(square), np.rot90(square), atol=1e-4
    )


@pytest.mark.parametrize(
    "model",
    [
        [STRIPES],
        pytest.param([MODELS / "sigmoid.keras"], marks=pytest.mark.slow),
        pytest.param([MODELS / "transfer.keras"], marks=pytest.mark.slow),
        pytest.param(
            [MODELS / "keras2_twice_nested.h5", "--preprocess", "signed"], marks=pytest.mark.slow
        ),
    ],
    ids=lambda model: model[0].name,
)
def test_classes_are_stripes_in_the_right_direction(records, model):
    (record,) = records("filters", "-m", *model, "--class", 0, "--class", 1)
    for index in (0, 1):
        grey = tile_of(record, index).mean(axis=2)
        across_stripes, along = (
            np.abs(np.diff(grey, axis=axis)).mean() for axis in (index, 1 - index)
        )
        assert across_stripes > 2 * along


@pytest.mark.slow
def test_examples_land_on_the_patch(records, cli, tmp_path):
    Path("photos").mkdir()
    shutil.copy(BOTH, "photos")
    Image.new("RGB", (50, 70), "grey").save("photos/plain.png")
    _, (kernel, _) = stripes_parts()
    detectors = ",".join(str((kernel[:, c] - kernel[:, 1 - c]).argmax()) for c in (0, 1))
    for choice in (["--class", 0, "--class", 1], ["--layer", "features", "--filters", detectors]):
        (record,) = records(
            "filters", "-m", STRIPES, *choice, "--steps", 2, "--examples", tmp_path / "photos"
        )
        for index, tile in enumerate(record["filters"]):
            best = tile["examples"][0]
            left, top, right, bottom = best["box"]
            assert best["image"] == str(tmp_path / "photos" / "both.png")
            assert inside({"x": (left + right) / 2, "y": (top + bottom) / 2}, PATCHES[index])
            assert right - left <= 48
        assert stored(record["outputs"][0])["filters"][0]["examples"][0]["image"] == "both.png"
    Path("photos/bad.png").write_text("no")
    result = cli("filters", "-m", STRIPES, "--steps", 1, "--examples", "photos", "--json")
    assert result.refused("bad.png")
    assert ["error" in record for record in result.records] == [True, False]


@METHODS
@pytest.mark.parametrize("runtime", ["auto", "tensorflow"])
def test_a_picture_depends_on_its_seed_and_index_alone(records, method, runtime):
    def draw(chosen, position, seed=0):
        options = ["--filters", chosen, "--seed", seed, "--method", method, "--runtime", runtime]
        (record,) = records(
            "filters", "-m", STRIPES, "--layer", "conv2d_1", "--steps", 4, "--size", 64, *options
        )
        return tile_of(record, position).astype(int)

    alone = draw("3", 0)
    assert np.abs(alone - draw("0-7", 3)).mean() <= (0 if runtime == "auto" else 0.5)
    assert np.abs(alone - draw("3", 0, seed=1)).mean() > 5


def test_a_closed_relu_is_opened_and_a_filter_that_cannot_move_is_dead(records):
    # Filter 1 fires only on nearly pure red, and filter 2 has no weights.
    command = one_layer(
        [[1, 1, 0], [1, -1, 0], [1, -1, 0]], [0, -0.6, 0], [layers.Rescaling(1 / 255)]
    )
    (fourier,), (pixel,) = records(*command), records(*command, "--method", "pixel")
    assert [tile["dead"] for tile in fourier["filters"]] == [False, False, True]
    assert fourier["filters"][1]["activation"] > 0
    assert [tile["dead"] for tile in pixel["filters"]] == [False, True, True]
    assert np.ptp(tile_of(pixel, 2)) == np.ptp(tile_of(fourier, 2)) == 0, "noise shown as a pattern"


@METHODS
def test_a_model_fed_bgr_is_shown_in_rgb(records, method):
    command = one_layer([[1], [-1], [-1]], [300])  # likes its first channel, which is blue
    (record,) = records(*command, "--preprocess", "caffe", "--method", method)
    red, green, blue = tile_of(record, 0).mean(axis=(0, 1))
    assert blue > max(red, green) + 60


def test_pixel_steps_are_the_same_whether_scaling_is_inside_or_outside(records):
    backbone, _ = stripes_parts()
    keras.Sequential([keras.Input((96, 96, 3)), backbone]).save("outside.keras")
    options = ["--method", "pixel", "--layer", "features", "--steps", 3]
    (within,) = records("filters", "-m", STRIPES, *options)
    (without,) = records("filters", "-m", "outside.keras", "--preprocess", "unit", *options)
    got = [[tile["activation"] for tile in record["filters"]] for record in (within, without)]
    assert got[0] == pytest.approx(got[1], rel=0.01)
    assert max(got[0]) > 1


def test_a_map_smaller_than_the_border_still_has_an_objective(records):
    command = one_layer(
        [[1], [1], [1]], [0], [layers.Rescaling(1 / 255), layers.AveragePooling2D(4)]
    )
    (record,) = records(*command, "--method", "pixel", "--size", 8)
    assert record["filters"][0]["activation"] > 1.5  # where the noise starts


def test_a_flatten_keeps_its_size(records, cli):
    command = one_layer(
        [[1], [1], [1]], [0], [layers.Rescaling(1 / 255)], [layers.Flatten(), layers.Dense(2)]
    )
    assert records(*command, "--class", 0, "--steps", 2)[0]["size"] == [32, 32]
    assert records(*command, "--method", "pixel", "--steps", 2)[0]["size"] == [200, 200]
    for size in (48, 64):
        result = cli(*command, "--class", 0, "--size", size)
        assert result.refused("--size")
        assert "Exception encountered" not in result.err


def test_sheets_hold_64_in_rows_of_8_with_5_pixel_margins(records):
    command = one_layer(np.ones((3, 70)), np.zeros(70), [layers.Rescaling(1 / 255)])
    (default,) = records(*command, "--method", "pixel", "--steps", 1)
    boxes = np.array([tile["box"] for tile in default["filters"]])
    assert (len(boxes), boxes[1, 0] - boxes[0, 2], boxes[8, 0], boxes[0, 2] - boxes[0, 0]) == (
        64,
        5,
        boxes[0, 0],
        150,
    )
    assert Path(default["outputs"][0]).name.startswith("filters_for_layer_conv.")
    assert [len(r["filters"]) for r in records(*command, "--filters", "0-99", "--steps", 1)] == [
        64,
        6,
    ]


def test_interrupting_keeps_the_finished_filters(cli, monkeypatch):
    ascend = filters.ascend_spectrum

    def interrupted_at_the_third(probe, targets, *rest):
        if targets[0].index == 2:
            raise KeyboardInterrupt
        return ascend(probe, targets, *rest)

    monkeypatch.setattr(filters, "ascend_spectrum", interrupted_at_the_third)
    result = cli("filters", "-m", STRIPES, "--steps", 2, "--json")
    (record,) = result.records
    assert (result.code, [tile["index"] for tile in record["filters"]]) == (130, [0, 1])
    assert pixels(record["outputs"][0]).size


def test_ctrl_c_does_not_wait_for_a_long_filter(records):
    records("filters", "-m", STRIPES, "--steps", 1)
    command = [*COMMAND, "filters", "-m", str(STRIPES), "--steps", "100000"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130


def test_a_class_s_examples_have_their_probability_and_a_bar_as_long(records):
    for path in (MODELS / "horizontal.png", MODELS / "vertical.png"):
        copy(path, f"photos/{path.name}")
    model = ["-m", STRIPES]
    (record,) = records("filters", *model, "--class", 0, "--steps", 1, "--examples", "photos")
    expected = [by_index(one)[0] for one in records("predict", "photos", *model)]
    (tile,) = record["filters"]
    assert [x["probability"] for x in tile["examples"]] == pytest.approx(expected, abs=1e-4)
    left, _, right, bottom = tile["box"]
    strip = pixels(record["outputs"][0])[bottom]
    assert (strip == STRENGTH_COLOUR).all(axis=1).sum() == round(sum(expected) * (right - left))
