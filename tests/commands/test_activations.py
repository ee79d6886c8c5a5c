from pathlib import Path

import keras
import matplotlib
import numpy as np
import pytest
from keras import layers
from PIL import Image
from support import BOTH, STRIPES, pixels, stored

from cnnviz_cli.explain.activations import tiles
from cnnviz_cli.render.colours import colormap
from cnnviz_cli.render.sheets import LABEL, MARGIN, TITLE


def test_tiles_by_hand():
    maps = np.array(
        [[[1, 0, 0.1, 10], [3, 0, 0.1, 30]]], np.float32
    )  # varying, dead, constant, strong
    assert tiles(maps)[0].T.tolist() == [[64, 192], [0, 0], [128, 128], [64, 192]]
    together = tiles(maps, "layer")[0].T
    assert np.ptp(together[3]) > 5 * np.ptp(together[0])


@pytest.fixture
def model():
    body = [
        layers.Conv2D(19, 3, activation="relu", name="wide"),
        layers.DepthwiseConv2D(3, name="depthwise"),
        layers.SeparableConv2D(3, 3, name="separable"),
        layers.BatchNormalization(name="norm"),
        layers.AveragePooling2D(2, name="pool"),
    ]
    built = keras.Sequential([keras.Input((22, 42, 3)), layers.Rescaling(1 / 255), *body])
    strengths = np.arange(19, dtype=np.float32)  # channel 0 is dead, and 18 the strongest
    body[0].set_weights([np.ones((3, 3, 3, 19)) * strengths, np.zeros(19)])
    built.save("model.keras")
    return ["activations", BOTH, "-m", "model.keras"]


def test_every_kind_of_convolution_and_every_channel_is_drawn(records, model):
    found = records(*model)
    assert [record["layer"] for record in found] == ["wide", "depthwise", "separable", "pool"]
    wide = found[0]
    assert (wide["shape"], wide["channels"], wide["dead_channels"]) == (
        [20, 40, 19],
        list(range(19))[::-1],
        [0],
    )
    (wide,) = records(*model, "--layer", "wide")
    assert wide["channels"] == list(range(19))
    grid, top = pixels(wide["outputs"][0]), TITLE + LABEL
    assert grid[top : top + 40, MARGIN : MARGIN + 80].max() < 30, "a silent tile is dark, and 2:1"
    second_row = top + 40 + 1 + LABEL + 20
    assert [grid[second_row, MARGIN + 81 * n + 40].min() < 255 for n in range(4)] == [
        True,
        True,
        True,
        False,
    ]


def test_a_sheet_shows_the_photo_and_the_colour_scale(records, model):
    Image.new("RGB", (42, 22), (200, 30, 90)).save("red.png")
    (record,) = records(model[0], "red.png", *model[2:], "--layer", "pool")
    colours = {tuple(colour) for colour in pixels(record["outputs"][0]).reshape(-1, 3)}
    ends = matplotlib.colormaps["viridis"]([0, 255], bytes=True)[:, :3]
    assert {(200, 30, 90), *map(tuple, ends)} <= colours
    assert "overview" not in record


def test_the_overview_comes_first_and_leaves_each_record_its_own_sheet(cli, records, model):
    first, *rest = found = records(*model)
    assert [stored(one["outputs"][0])["layer"] for one in found] == [r["layer"] for r in found]
    assert first["overview"] == first["outputs"][-1] == str(min(Path("cnnviz-out").iterdir()))
    assert not any("overview" in one for one in rest)
    stages = stored(first["overview"])["stages"]
    assert (len(stages), stages[0]) == (4, {"layer": "wide", "channels": [18, 17, 16, 15]})
    shown = cli(*model, "--skip-existing").out
    assert shown.splitlines()[1].split() == ["kept", first["overview"]]
    assert "19 drawn, 1 silent" in shown
    Path(first["overview"]).unlink()
    assert records(*model, "--skip-existing") == found
    assert records("report", "cnnviz-out")[0]["results"] == 5


def test_choosing_layers_and_channels(records, cli, model):
    assert [r["layer"] for r in records(*model, "--layer", "n?rm", "--layer", "*wise")] == [
        "depthwise",
        "norm",
    ]
    assert len(records(*model, "--layer", "all")) == 4
    (top,) = records(*model, "--layer", "wide", "--top", 3)
    (alone,) = records(*model, "--layer", "wide", "--channels", 5)
    assert (top["channels"], alone["channels"]) == ([18, 17, 16], [5])
    assert top["outputs"] != alone["outputs"]
    assert pixels(alone["outputs"][0]).shape[0] > 256
    assert cli(*model, "--channels", 19).refused("out of range", "0 to 18")
    assert cli(*model, "--layer", "x*").refused("matches")


@pytest.mark.parametrize("name", ["jet", "viridis", "turbo", "inferno", "magma", "plasma", "gray"])
def test_colour_maps_are_matplotlib_s(name):
    assert colormap(name) == matplotlib.colormaps[name](np.arange(256), bytes=True)[:, :3].tobytes()


def test_an_unknown_colour_map(cli):
    assert cli("activations", BOTH, "-m", STRIPES, "--colormap", "virdis").refused("viridis")


def test_a_wide_stage_has_one_sheet_unless_it_is_named(records):
    command = ["activations", BOTH, "-m", "resnet18", "--weights", "random"]
    last = records(*command)[-1]
    (named,) = records(*command, "--layer", last["layer"])
    assert (len(last["channels"]), len(last["outputs"])) == (64, 1)
    assert (named["channels"], len(named["outputs"])) == (list(range(512)), 2)
