"""The runner that the command line and Python share: threads, shards, and user code that exits."""

import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import BOTH, EXPECTED, FORMS, HORIZONTAL, VERTICAL, by_index, copy

import cnnviz_cli as cnnviz
from cnnviz_cli.options.looking import PredictOptions
from cnnviz_cli.running.parallel import shard_of
from cnnviz_cli.running.runner import PictureCommand, run
from cnnviz_cli.running.session import find_inputs

ONNX = FORMS / "stripes.onnx"
MODEL = ["-m", ONNX, "--preprocess", "unit"]


def test_two_threads_on_one_lens_keep_their_own_progress_and_results():
    """Each call waits for the other before every picture, so their passes interleave."""
    heard, turn, is_together = {}, threading.Barrier(2, timeout=30), False

    def in_step(picture):
        if is_together:
            turn.wait()
        return picture

    def progress(label, share):
        heard.setdefault((threading.get_ident(), label), []).append(share)

    def call(command, *arguments, **options):
        results = command([BOTH, HORIZONTAL, VERTICAL], *arguments, **options)
        return threading.get_ident(), results

    lens = cnnviz.load(ONNX, preprocess="unit", transform=in_step, progress=progress)
    _, alone = call(lens.gradcam, 1, method="occlusion")
    (progress_alone,) = heard.values()
    heard.clear()
    is_together = True
    with ThreadPoolExecutor(2) as pool:
        calls = (
            pool.submit(call, lens.predict),
            pool.submit(call, lens.gradcam, 1, method="occlusion"),
        )
        (first, predictions), (second, maps) = (future.result() for future in calls)
    assert heard.keys() == {(first, "predict"), (second, "gradcam")}
    assert heard[first, "predict"] == pytest.approx([1 / 3, 1 / 3, 2 / 3, 2 / 3, 0.99, 0.99, 1])
    assert heard[second, "gradcam"] == progress_alone
    probabilities = [by_index(result.record) for result in predictions]
    np.testing.assert_allclose(probabilities, EXPECTED["stripes.onnx"], atol=1e-4)
    assert [result.record for result in maps] == [result.record for result in alone]


def test_each_call_gives_its_own_notices_once():
    notices = []
    lens = cnnviz.load(ONNX, preprocess="unit", notify=notices.append)
    notices.clear()
    for session in (lens.session, lens.session):
        session.say_once("Mind this.")
        session.say_once("Mind this.")
    assert notices == ["Mind this."] * 2


def test_a_new_command_needs_only_to_say_what_it_computes():
    class Width(PictureCommand):
        name = "width"

        def compute(self, image, batched=None):
            return image.photo.size.width

        def records(self, computed):
            return [{"width": computed}]

    command = Width(cnnviz.load(ONNX, preprocess="unit").session, PredictOptions())
    files = find_inputs([str(BOTH), "missing.png"])
    good, bad = (records[0] for records, _ in run(command, files))
    assert (good["command"], good["image"], good["width"]) == ("width", str(BOTH), 96)
    assert bad["error"].startswith("missing.png: ")
    in_python = run(command, files, make_result=lambda command, image, width: width)
    assert next(in_python)[1] == 96
    with pytest.raises(cnnviz.ImageError, match=r"^missing\.png: "):
        next(in_python)


@given(st.integers(0, 20), st.integers(1, 6))
def test_shards_deal_the_items_out_in_turn(count, parts):
    for part in range(1, parts + 1):
        expected = [n for n in range(count) if n % parts == part - 1]
        assert shard_of(range(count), (part, parts)) == expected


@pytest.mark.parametrize("leave", ["sys.exit()", "sys.exit(1)", "raise SystemExit('done')"])
def test_a_transform_that_exits_is_an_error_in_junit_too(cli, leave):
    """It exits only on a real picture, and so in a worker's thread."""
    lines = [
        "import sys",
        "def crop(image):",
        f"    if image.width == 96: {leave}",
        "    return image",
    ]
    Path("quits.py").write_text("\n".join(lines))
    copy(BOTH, "in/both.png")
    options = [*MODEL, "--transform", "quits.py:crop"]
    cause = "crop in quits.py, line 3, called sys.exit("
    assert cli("check", "in", *options, "--expect", 0, "--junit", "junit.xml").refused(cause)
    assert cause in ElementTree.parse("junit.xml").find(".//error").get("message")
    for command in ("predict", "gradcam", "audit"):
        assert cli(command, "in", *options).refused(cause)


def test_python_raises_an_error_for_an_exit_but_not_for_a_signal_handlers():
    def quits(picture):
        return sys.exit(0) if picture.width == 96 else picture

    lens = cnnviz.load(ONNX, preprocess="unit", transform=quits)
    cause = r"quits in test_runner\.py, line \d+, called sys\.exit\(0\)"
    with pytest.raises(cnnviz.CnnvizError, match=cause):
        lens.predict([BOTH] * 16)
    with pytest.raises(cnnviz.CnnvizError, match=cause):
        lens.check([BOTH], expect=0, junit="junit.xml")
    assert "sys.exit(0)" in Path("junit.xml").read_text()

    lens = cnnviz.load(
        ONNX, preprocess="unit", progress=lambda *_: signal.raise_signal(signal.SIGTERM)
    )
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
    try:
        with pytest.raises(SystemExit, match="3"):
            lens.predict(BOTH)
    finally:
        signal.signal(signal.SIGTERM, before)


def test_a_model_that_exits_is_an_error():
    nn = pytest.importorskip("torch").nn
    module = nn.Sequential(nn.Conv2d(3, 2, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    options = {"input_size": 8, "preprocess": "unit", "output": "logits"}
    lens = cnnviz.load(module, **options)
    module.register_forward_pre_hook(lambda *_: sys.exit())
    for call in (lambda: lens.predict([BOTH] * 2), lambda: cnnviz.load(module, **options)):
        with pytest.raises(cnnviz.CnnvizError, match=r"called sys\.exit\(\)"):
            call()
