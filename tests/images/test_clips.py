"""Clips for a model that takes several frames, and videos for one that takes pictures."""

from pathlib import Path

import av
import numpy as np
import pytest
import stacks
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from stacks import frames, video

import cnnviz
from cnnviz_cli.images.clips import evenly_spaced, open_reel
from cnnviz_cli.render.plots import COLOURS, curves
from cnnviz_cli.support.errors import CnnvizError
from cnnviz_cli.support.parsing import parse_frames

quick = settings(max_examples=60, deadline=None, derandomize=True)
ends = st.none() | st.integers(-30, 30)


@pytest.fixture
def model():
    return stacks.model(shape=(12, 16, 24), channels=3, gain=20000)


@pytest.fixture
def picture_model():
    return stacks.model("flat.onnx", shape=(16, 24), channels=3)


def gif(path, values):
    first, *rest = map(Image.fromarray, values)
    first.save(path, save_all=True, append_images=rest, duration=100)


def folder(path, values):
    Path(path).mkdir(parents=True)
    for number, frame in enumerate(values):
        Image.fromarray(frame).save(f"{path}/frame_{number}.png")


WRITERS = {
    "a.mp4": video,
    "a.mkv": video,
    "a.ts": video,
    "a.avi": lambda path, values: video(path, values, "mpeg4"),
    "a.gif": gif,
    "frames": folder,
}


@quick
@given(ends, ends, st.none() | st.integers(1, 9))
def test_frames_are_a_python_slice(start, stop, step):
    text = ":".join("" if part is None else str(part) for part in (start, stop, step))
    assert parse_frames(text) == (start, stop, step)


@pytest.mark.parametrize("text", ["", "a", "1:2:0", "::-1", "1:2:3:4", "1.5:3"])
def test_other_frames_are_refused(text):
    with pytest.raises(CnnvizError, match="START:STOP:STEP"):
        parse_frames(text)


@quick
@given(st.integers(2, 400), st.integers(2, 40))
def test_evenly_spaced_frames_cover_the_clip(length, count):
    numbers = evenly_spaced(range(length), count)
    steps = np.diff(numbers)
    assert (len(numbers), numbers[0]) == (count, 0)
    assert np.ptp(steps) <= 1
    assert numbers[-1] < length <= (numbers[-1] + steps.max() + 1) / 0.8


@pytest.mark.parametrize("name", WRITERS)
def test_each_source_gives_the_frames_that_are_asked_for(name):
    values = frames(40, ()) * 6
    WRITERS[name](name, values)
    reel, numbers = open_reel(Path(name)), [1, 2, 17, 18, 30, 39]
    assert reel.count == 40
    greys = [np.asarray(frame).mean() / 6 for frame in reel.read(numbers)]
    np.testing.assert_allclose(greys, numbers, atol=0.45)


@pytest.mark.parametrize("name", ["a.mp4", "a.gif", "frames"])
def test_a_clips_peak_is_in_its_own_pixels_and_frames(records, model, name):
    WRITERS[name](name, frames(bright=range(8, 12)))
    (record,) = records("gradcam", name, *model, "--class", "block")
    assert stacks.holds(np.s_[8:16, 16:24, 8:12], record["peak"].values())
    assert record["frames"] == list(range(0, 24, 2))
    assert np.argsort(record["frame_weights"])[-2:].tolist() in ([4, 5], [5, 4])
    with Image.open(record["outputs"][1]) as animation:
        assert animation.n_frames == 12
    assert records("gradcam", name, *model, "--class", "block", "--skip-existing")[0]["skipped"]


def test_frames_choose_the_part_of_a_clip(cli, records, model):
    folder("clip", frames(bright=range(16, 20)))
    early, late = (records("gradcam", "clip", *model, "--frames", x)[0] for x in ("0:12", "-12:"))
    assert (early["class"]["label"], late["class"]["label"]) == ("clear", "block")
    assert late["peak"]["frame"] in range(16, 20)
    assert early["outputs"] != late["outputs"]
    assert "leaves 5 of its 24" in cli("predict", "clip", *model, "--frames", "0:5").err


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_videos_rotation_is_obeyed(turns):
    # The matrix says how far to turn the stored frames anticlockwise.
    video("a.mp4", np.rot90(frames(), -turns, (1, 2)), rotation=90 * turns)
    (frame,) = open_reel(Path("a.mp4")).read([8])
    assert np.abs(np.asarray(frame, float) - frames()[8]).mean() < 3


@pytest.mark.parametrize("name", ["a.mp4", "fast.mp4", "a.mkv", "a.avi", "a.gif"])
def test_a_clip_that_is_cut_short_is_refused(cli, model, name):
    values = np.random.default_rng(0).integers(0, 255, (24, 32, 48, 3), np.uint8)
    if name == "fast.mp4":
        video(name, values, options={"movflags": "faststart"})
    else:
        WRITERS[name](name, values)
    Path(name).write_bytes(Path(name).read_bytes()[: Path(name).stat().st_size * 2 // 3])
    result = cli("predict", name, *model)
    assert result.code == 2
    assert "cut short" in result.err or "truncated" in result.err


@pytest.mark.parametrize(
    "text",
    [
        "ffconcat version 1.0\nfile real.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:2.4,\nreal.ts\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_opens_no_other_file(cli, model, text):
    video("real.ts", frames())
    Path("a.mp4").write_text(text)
    assert cli("predict", "real.ts", *model).code == 0
    assert "cannot read the video" in cli("predict", "a.mp4", *model).err


def test_clips_in_class_folders_are_judged(records, model):
    for number in range(2):
        folder(f"val/block/{number}", frames(24 + number, range(8, 12)))
    Path("val/clear").mkdir()
    video("val/clear/a.mp4", frames(bright=()))
    video("val/clear/wrong.mp4", frames(bright=range(8, 12)))
    (record,) = records("audit", "val", *model)
    assert record["accuracy"] == 0.75
    assert [mistake["image"] for mistake in record["mistakes"]] == ["val/clear/wrong.mp4"]


@pytest.mark.parametrize("name", ["a.mp4", "a.gif"])
def test_a_model_of_pictures_goes_frame_by_frame(records, picture_model, name):
    WRITERS[name](name, frames())
    found = records("predict", name, *picture_model, "--frames", "4:14")
    assert [record["frame"] for record in found] == list(range(4, 14))
    assert [x["frame"] for x in found if x["predictions"][0]["label"] == "block"] == [8, 9]


def test_a_video_gets_its_overlays_and_a_plot(records, picture_model):
    arguments = ["gradcam", video("a.mp4", frames()), *picture_model, "--class", "block"]
    found = records(*arguments)
    assert [record["frame"] for record in found if record["peak"]] == [8, 9]
    plot, film = found[-1]["outputs"]
    with av.open(film) as container:
        shown = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    assert len(shown) == 24
    red, _, blue = shown[8][shown[8].shape[0] * 5 // 8, shown[8].shape[1] // 4].astype(int)
    assert red > blue + 30
    assert records(*arguments)[-1]["outputs"] == [plot, film]
    assert records(*arguments, "--skip-existing")[0]["outputs"] == [plot, film]
    assert len(list(Path("cnnviz-out").iterdir())) == 2


def test_videos_among_photos_are_passed_over_and_python_gives_a_list(records, picture_model):
    folder("mixed", frames(2, ()))
    video("mixed/a.mp4", frames())
    assert len(records("predict", "mixed", *picture_model)) == 2
    lens = cnnviz.load("flat.onnx", preprocess="unit", frames=slice(7, 10))
    assert [(x.record["frame"], x[0].index) for x in lens.predict("mixed/a.mp4")] == [
        (7, 0),
        (8, 1),
        (9, 1),
    ]


def test_a_curve_has_a_gap_where_its_value_is_unknown():
    values = np.array([np.nan, np.nan, 0.5, 0.5, np.nan, 0.5, np.nan])
    plot = np.asarray(curves(range(7), {"a": values}, (664, 170), (0, 1), None))
    # The axes run from x 48 to 648 and from y 28 to 128, so a frame is 100 pixels.
    drawn = [tuple(plot[78, 48 + at]) == COLOURS[0] for at in (50, 250, 350, 500, 550)]
    assert drawn == [False, True, False, True, False]


def test_a_fragmented_video_gives_its_frames():
    video("a.mp4", frames(40, ()) * 6, options={"movflags": "frag_keyframe+empty_moov"})
    for numbers in ([8, 9], [0, 13, 26, 39], range(0, 40, 2)):
        greys = [np.asarray(frame).mean() / 6 for frame in open_reel(Path("a.mp4")).read(numbers)]
        np.testing.assert_allclose(greys, numbers, atol=0.45)


def test_a_deep_grey_video_obeys_the_range(records):
    model = stacks.model(shape=(12, 16, 24))
    with av.open("a.mkv", "w") as container:
        stream = container.add_stream("ffv1", 10, width=24, height=16, pix_fmt="gray16le")
        frame = np.full((16, 24), 4001, np.uint16)
        for _ in range(12):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "gray16le")))
        container.mux(stream.encode())
    (record,) = records("predict", "a.mkv", *model, "--range", "0,5000")
    assert record["predictions"][0]["logit"] == pytest.approx(2000 * (4001 / 5000 - 0.5), 1e-4)


@pytest.mark.parametrize(
    ("names", "words"), [(["0.0", "0.25", "0.5"], "decimals"), (["f1", "f2", "cover"], "cover.png")]
)
def test_frames_of_no_clear_order_are_refused(cli, model, names, words):
    Path("clip").mkdir()
    for name in names:
        Image.new("RGB", (8, 8)).save(f"clip/{name}.png")
    assert cli("predict", "clip", *model).refused(words)
