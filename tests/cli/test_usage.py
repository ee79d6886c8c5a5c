"""Wrong usage, and what a run that ends early leaves behind."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import BOTH, COMMAND, HORIZONTAL, MODELS, STRIPES, VERTICAL, copy

from cnnviz_cli.running.session import Session

MODEL = ["-m", STRIPES]
CI = ["--junit", "junit.xml", "--summary", "summary.md"]
PATHS = ("--baseline", "--masks", "--junit", "--summary", "--labels", "--weights", "-o")


@pytest.mark.parametrize(
    "arguments",
    [
        *(["check", BOTH, *MODEL, option, ""] for option in PATHS),
        ["check", BOTH, *MODEL, "--baseline="],
        ["predict", BOTH, "", *MODEL],
        ["layers", "-m", ""],
        ["filters", *MODEL, "--examples", ""],
        ["report", ""],
        ["report", ".", "--out", ""],
    ],
)
def test_an_empty_path_is_wrong_usage(cli, arguments):
    result = cli(*arguments)
    assert result.refused("empty")
    assert (result.out, os.listdir()) == ("", [])


@pytest.mark.parametrize("name", ["MODEL", "LABELS", "WEIGHTS", "OUT"])
def test_an_empty_path_in_the_environment_is_too(cli, monkeypatch, name):
    monkeypatch.setenv(f"CNNVIZ_{name}", "")
    assert cli("gradcam", BOTH, "--offline").refused(f"CNNVIZ_{name}")


def test_what_is_not_wrong_usage(cli, monkeypatch):
    for name in ("MODEL", "JSON", "SHARD"):
        monkeypatch.setenv(f"CNNVIZ_{name}", "")
    twice = [*MODEL, "--model", STRIPES, "--alpha", "0.5", "--alpha=.50", "-q", "-q"]
    assert cli("gradcam", BOTH, *twice, "-o", "out", "-o", "out/").code == 0
    assert cli("classes", "", *MODEL).code == 0


@pytest.mark.parametrize(
    "arguments",
    [
        ["predict", BOTH, "--model", MODELS / "sigmoid.keras"],
        ["predict", BOTH, "--top", 1, "--top=2"],
        ["check", BOTH, "--layer", "conv2d_1", "--layer", "features"],
        ["gradcam", BOTH, "-oa", "--out", "b"],
        ["filters", "--steps", 1, "--steps", 2],
    ],
)
def test_an_option_that_takes_one_value_refuses_two(cli, arguments):
    assert cli(*arguments, *MODEL).refused("one value")


def told():
    """The JUnit file's counts and last message, and the newest section of the summary."""
    suite = ElementTree.parse("junit.xml").find("testsuite")
    counts = [int(suite.get(key)) for key in ("tests", "failures", "errors")]
    return counts, "".join(suite[-1].itertext()), Path("summary.md").read_text().split("###")[-1]


@pytest.fixture
def _green(cli):
    assert cli("check", BOTH, *MODEL, *CI).code == 0
    assert told()[0] == [1, 0, 0]


@pytest.mark.usefixtures("_green")
@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        ([BOTH, "-m", "gone.keras"], "gone.keras"),
        ([BOTH, *MODEL, "--baseline", "nowhere"], "nowhere"),
        ([BOTH, *MODEL, "--baseline", ""], "empty"),
        ([BOTH, *MODEL, "--min-focus", 0.5], "masks"),
        ([BOTH, *MODEL, "--min-probability", "high"], "high"),
        ([BOTH, *MODEL, "--nope"], "nope"),
        (MODEL, "Missing"),
    ],
)
def test_a_run_that_dies_says_so_in_junit_and_the_summary(cli, arguments, word):
    assert cli("check", *arguments, *CI).code == 2
    counts, message, summary = told()
    assert (counts, word in message) == ([1, 0, 1], True)
    assert "failed" in summary
    assert word in summary


@pytest.mark.usefixtures("_green")
def test_an_interrupted_run_keeps_its_verdicts(cli, monkeypatch):
    read = Session.read

    def until_the_second(session, path):
        if path == VERTICAL:
            raise KeyboardInterrupt
        return read(session, path)

    monkeypatch.setattr(Session, "read", until_the_second)
    assert cli("check", HORIZONTAL, VERTICAL, *MODEL, *CI).code == 130
    counts, message, summary = told()
    assert (counts, message.strip(), "Interrupted" in summary) == ([2, 0, 1], "Interrupted.", True)


@pytest.mark.usefixtures("_green")
def test_a_killed_run_leaves_no_green_junit():
    for number in range(300):  # their records overflow the pipe, so the run cannot finish
        copy(BOTH, f"in/{number}.png")
    command = [*COMMAND, "check", "in", "-m", str(STRIPES), "--json", *CI]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.kill()
    assert told()[0] == [1, 0, 1]


@pytest.mark.usefixtures("_green")
def test_junit_is_rewritten_in_a_folder_that_takes_no_new_file(cli, monkeypatch):
    def refuse(path, content):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))

    monkeypatch.setattr("cnnviz_cli.store.folder.write_atomically", refuse)
    assert cli("check", HORIZONTAL, *MODEL, "--expect", 1, *CI).code == 1
    assert told()[0] == [1, 1, 0]


def test_wrong_usage_spoils_no_file(cli):
    Path("labels.txt").write_text("a\nb\nc")
    options = ["--labels", "labels.txt", "--summary", "labels.txt", "--junit", "labels.txt"]
    assert cli("check", BOTH, *options, "--nope").refused("--nope")
    assert Path("labels.txt").read_text() == "a\nb\nc"


def test_the_terminal_ends_with_the_totals(cli):
    arguments = ["check", HORIZONTAL, VERTICAL, "gone.png", *MODEL, "--expect", 0]
    for text in (cli(*arguments).out, cli(*arguments, "--json").err):
        assert text.splitlines()[-1].startswith("FAILED: 1 of 3 images passed")
        assert text.endswith("1 failed; 1 could not be used.\n")


@pytest.mark.parametrize("module", ["typer", "cnnviz_cli.cli.command"])
def test_ctrl_c_while_starting_shows_no_traceback(module):
    script = (
        "import os, runpy, sys\n"
        "def press(event, arguments):\n"
        f"    if event == 'import' and arguments[0] == {module!r}:\n"
        f"        os.kill(os.getpid(), {signal.SIGINT})\n"
        "sys.addaudithook(press)\n"
        "runpy.run_module('cnnviz_cli', run_name='__main__')"
    )
    done = subprocess.run([sys.executable, "-c", script, "models"], capture_output=True)
    assert (done.returncode, done.stderr) == (130, b"")
