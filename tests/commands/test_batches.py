"""Folders, names, and the rule that nothing else is ever replaced."""

import errno
import os
import re
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image
from support import (
    BOTH,
    COMMAND,
    HORIZONTAL,
    MODELS,
    STRIPES,
    VERTICAL,
    pixels,
    run_process,
    stored,
)

from cnnviz_cli.render import captions
from cnnviz_cli.running.parallel import ordered_map

GRADCAM = ["gradcam", "-m", STRIPES]


def put(*names, source=BOTH):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, name)


def outputs(folder="cnnviz-out"):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


def test_a_folder_search_is_sorted_and_skips_what_is_no_input(records):
    put(
        "in/b.PNG",
        "in/a/z.jpeg",
        "in/c.png",
        "in/.hidden.png",
        "in/.git/x.png",
        "in/notes.txt",
        "beside.png",
    )
    Path("in/a/loop").symlink_to("..")
    Path("in/up").symlink_to("..")
    Path("in/self").symlink_to("self")
    for _ in range(2):
        found = records(*GRADCAM, "in", "-o", "in/out")
        assert [record["image"] for record in found] == ["in/a/z.jpeg", "in/b.PNG", "in/c.png"]
    assert Path(found[0]["outputs"][0]).parent == Path("in/out/a")
    assert len(outputs("in/out")) == 3


def test_a_folder_search_reads_pictures_by_any_name_and_counts_the_rest(cli):
    put("in/bare", "in/photo.2024", source=VERTICAL)
    for name in ("a.ppm", "b.jp2"):
        Image.open(VERTICAL).save(f"in/{name}")
    Image.open(VERTICAL).save("in/raw.nef", "TIFF")
    for name in ("README", "scan.raw", "other.raw"):
        Path("in", name).write_text("P1 is no picture")
    os.mkfifo("in/pipe")
    result = cli("predict", "in", "-m", STRIPES, "--json")
    assert {r["image"]: r["predictions"][0]["index"] for r in result.records} == {
        f"in/{name}": 1 for name in ("a.ppm", "b.jp2", "bare", "photo.2024")
    }
    assert re.search("Passed over 5 files in in .* 2 .raw, 1 .nef", result.err)


def test_a_bad_file_costs_one_record(cli):
    put("in/a.png", "in/d.png")
    Path("in/b.png").write_bytes(BOTH.read_bytes()[:5000])
    Path("in/c.jpg").write_text("<html>")
    Path("nothing").mkdir()
    result = cli(*GRADCAM, "in", "gone.jpg", "nothing", "--json")
    assert result.refused("b.png", "truncated", "c.jpg", "gone.jpg: no such file", "no image found")
    assert ["error" in record for record in result.records] == [
        False,
        True,
        True,
        False,
        True,
        True,
    ]
    assert all(
        record["schema"] == 1 and record["command"] == "gradcam" for record in result.records
    )
    assert len(outputs()) == 2


def test_different_results_never_share_a_name(records):
    put("a/img.jpg", "b/img.jpg", "a/img.png")
    put("a/m.keras", source=STRIPES)
    put("b/m.keras", source=MODELS / "sigmoid.keras")
    Path("labels.txt").write_text("a/b\na_b\nA b\n")
    runs = [["a/img.jpg"], ["b/img.jpg"], ["a/img.png"]]
    runs += [["a/img.jpg", "-m", model] for model in ("a/m.keras", "b/m.keras")]
    runs += [["a/img.jpg", "--labels", "labels.txt", "--class", index] for index in (0, 1)]
    runs += [["a/img.jpg", "--layer", "conv2d_1"], ["a/img.jpg", "--method", "layercam"]]
    runs = [["gradcam", *run] if "-m" in run else [*GRADCAM, *run] for run in runs]
    first = [records(*run)[0]["outputs"] for run in runs]
    assert [records(*run)[0]["outputs"] for run in runs] == first
    assert len(outputs()) == len(runs)


@pytest.mark.parametrize("product", ["overlay", "npy"])
def test_a_file_that_cnnviz_did_not_write_is_kept(records, product):
    (taken,) = records(*GRADCAM, BOTH, "--save", product)[0]["outputs"]
    assert records(*GRADCAM, BOTH, "--save", product)[0]["outputs"] == [taken]
    put(taken, source=VERTICAL)
    (second,) = records(*GRADCAM, BOTH, "--save", product)[0]["outputs"]
    assert records(*GRADCAM, BOTH, "--save", product)[0]["outputs"] == [second] != [taken]
    assert Path(taken).read_bytes() == VERTICAL.read_bytes()


def test_an_earlier_result_given_as_input_is_kept(records):
    (earlier,) = records(*GRADCAM, BOTH)[0]["outputs"]
    content = Path(earlier).read_bytes()
    records(*GRADCAM, BOTH, earlier, "--alpha", 0.9)
    assert Path(earlier).read_bytes() == content


def test_each_png_holds_its_record(records):
    (record,) = records(*GRADCAM, BOTH, "--save", "npy", "--save", "heatmap", "--save", "overlay")
    overlay, heatmap, array = record["outputs"]
    np.testing.assert_allclose(np.load(array), record["heatmap"], atol=1e-4)
    for path in (overlay, heatmap):
        assert all(
            stored(path)[key] == record[key] for key in ("class", "heatmap", "peak", "layer")
        )


@pytest.mark.parametrize(
    "command",
    [
        GRADCAM,
        [*GRADCAM, "--top", 2, "--save", "panel"],
        [*GRADCAM, "--save", "npy"],
        ["activations", "-m", STRIPES],
    ],
)
def test_skipped_images_give_the_same_records(records, command):
    made = records(*command, BOTH)
    stamps = [path.stat().st_ino for path in outputs()]
    assert records(*command, BOTH, "--skip-existing") == [
        {**record, "skipped": True} for record in made
    ]
    assert [path.stat().st_ino for path in outputs()] == stamps


def test_only_the_same_source_model_and_settings_are_skipped(records, monkeypatch):
    put("first/img.png")
    put("first/m.keras", source=STRIPES)
    monkeypatch.chdir("first")

    def skipped(*options):
        return (
            "skipped"
            in records("gradcam", "img.png", "-m", "m.keras", "--skip-existing", *options)[0]
        )

    assert [skipped(), skipped()] == [False, True]
    for options in (["--alpha", 0.5], ["--fit", "pad"], ["--preprocess", "unit"], ["--score"]):
        assert [skipped(*options), skipped(*options), skipped()] == [False, True, False]
    put("img.png", source=HORIZONTAL)
    assert not skipped()
    put("m.keras", source=MODELS / "sigmoid.keras")
    assert not skipped()
    (result,) = outputs()
    result.write_bytes(result.read_bytes()[:-100])
    assert not skipped()
    monkeypatch.chdir(shutil.copytree(".", "../moved"))
    assert skipped()


def test_shards_cover_everything_once(records):
    put(*(f"in/{n}.png" for n in range(4)))
    for count in (3, 6):
        parts = [
            records("predict", "in", "-m", STRIPES, "--shard", f"{k + 1}/{count}")
            for k in range(count)
        ]
        assert sorted(r["image"] for part in parts for r in part) == [
            f"in/{n}.png" for n in range(4)
        ]


def test_paths_on_standard_input(records):
    put("a b.png", "고양이.png")
    records("predict", BOTH, "-m", STRIPES)
    result = run_process(
        "predict", "-", "-m", STRIPES, "--json", input="\ufeffa b.png\r\n\r\n고양이.png"
    )
    assert [record["image"] for record in result.records] == ["a b.png", "고양이.png"]
    assert run_process("predict", "-", input="").refused("No image")


@pytest.mark.parametrize(("stop", "code"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_stopped_run_leaves_whole_files_and_can_be_finished(records, stop, code):
    put(*(f"in/{n:03}.png" for n in range(300)))
    records(*GRADCAM, BOTH, "-o", "warm")
    # Its records overflow the pipe, so it cannot finish before the signal.
    with subprocess.Popen(
        [*COMMAND, *map(str, GRADCAM), "in", "--json"], stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        process.send_signal(stop)
        process.communicate()
    assert process.returncode == code
    done = list(Path("cnnviz-out").glob("*.png"))
    assert 0 < len(done) < 300
    assert all(pixels(path).shape == (96, 96, 3) for path in done)
    assert sum("skipped" in r for r in records(*GRADCAM, "in", "--skip-existing")) == len(done)
    assert len(list(Path("cnnviz-out").glob("*.png"))) == 300


def test_a_closed_pipe_is_quiet_and_does_not_hide_a_failed_check(records):
    records(*GRADCAM, BOTH)
    for arguments, code in (
        (["classes"], 0),
        (["check", HORIZONTAL, VERTICAL, "-m", STRIPES, "--expect", 0], 1),
    ):
        reader, writer = os.pipe()
        os.close(reader)
        done = subprocess.run(
            [*COMMAND, *map(str, arguments), "-q"], stdout=writer, stderr=subprocess.PIPE
        )
        os.close(writer)
        assert (done.returncode, done.stderr) == (code, b"")


def test_a_full_disk_ends_the_run_with_one_message(cli, records, monkeypatch):
    records("predict", BOTH, "-m", STRIPES)

    def write_some(path, content):
        path.write_text("half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", write_some)
    result = cli(*GRADCAM, BOTH, HORIZONTAL, VERTICAL, "-q")
    assert result.refused("No space left")
    assert len(result.err.splitlines()) == 1
    assert outputs() == []


def test_an_unwritable_output_folder(cli):
    put("file")
    assert cli(*GRADCAM, BOTH, "-o", "file").refused("output folder file")
    assert cli(*GRADCAM, BOTH, "-o", "file/below").refused("output folder")


def test_users_text_stays_text(cli, tmp_path):
    labels, name = (
        ["../../[bold]x[/bold]", "/tmp/$x$ $\\bad{$", "고양이 猫"],
        "[red]사진 ..$y$ " + "긴" * 70 + ".png",
    )
    Path("labels.txt").write_text("\n".join(labels), encoding="utf-8")
    put(f"in/{name}")
    arguments = [
        *GRADCAM,
        "in",
        "--labels",
        "labels.txt",
        "--save",
        "overlay",
        "--save",
        "panel",
        "-o",
        "x/y/out",
    ]
    arguments += [part for label in labels for part in ("--class", label)]
    shown, found = cli(*arguments), cli(*arguments, "--json")
    assert all(text in shown.out for text in [name, *labels])
    assert [(r["image"], r["class"]["label"]) for r in found.records] == [
        (f"in/{name}", label) for label in labels
    ]
    assert {path.parent for path in outputs("x")} == {Path("x/y/out")}
    assert len(outputs("x")) == 4


def test_control_characters_and_broken_names_do_not_reach_the_terminal(cli):
    put("in/a\x1b[2J\n.png", os.fsdecode(b"in/caf\xe9.png"))
    shown, found = cli(*GRADCAM, "in", "--save", "panel"), cli(*GRADCAM, "in", "--json")
    assert shown.code == 0
    assert "\x1b" not in shown.out
    assert all(os.path.exists(record["image"]) for record in found.records)


def test_without_a_font_for_it_a_caption_shows_code_points_not_boxes(monkeypatch):
    monkeypatch.setattr(captions, "_system_fonts", list)

    def drawn(text):
        picture = Image.new("RGB", (200, 30))
        captions.write(picture, (0, 0), text, 16, 200)
        return picture.tobytes()

    assert drawn("고") == drawn("\\uace0") != drawn("猫")


def test_an_empty_map_is_reported_and_not_coloured(records):
    model = keras.models.load_model(STRIPES, compile=False)
    model.layers[-1].kernel.assign(-abs(model.layers[-1].kernel))
    model.save("negative.keras")
    (record,) = records("gradcam", BOTH, "-m", "negative.keras", "--score")
    assert (record["empty"], record["peak"], np.max(record["heatmap"])) == (True, None, 0)
    assert record["faithfulness"]["insertion"] is None
    np.testing.assert_array_equal(pixels(record["outputs"][0])[20:], pixels(BOTH)[20:])


def test_work_stays_in_order_and_a_bounded_way_ahead():
    taken, second_done = [], threading.Event()

    def work(n):
        assert n != 0 or second_done.wait(10)
        second_done.set()
        return n

    def items():
        for n in range(100):
            taken.append(n)
            yield n

    for position, result in enumerate(ordered_map(work, items(), 2)):
        assert result == position
        assert len(taken) <= position + 6
