"""CI's two runs, on a suite of the test's own."""

import os
import subprocess
import sys
from pathlib import Path

import selection

SUITE = {
    "test_plain.py": """
import pytest
def test_quick(): note("quick")
@pytest.mark.slow
def test_slow(): note("slow")
def test_inside(): pytest.importorskip("an_extra"); note("inside")
@pytest.mark.hardware
@pytest.mark.skip
def test_other_processor(): note("never")
""",
    "deeper/test_extra.py": """
import pytest
pytest.importorskip("an_extra")
def test_extra(): note("extra")
""",
}
NOTE = "def note(word): print(word, file=open('ran', 'a'), flush=True)"


def run(*options):
    """Returns pytest's exit code, and the tests that ran."""
    Path("ran").write_text("")
    paths = {"PYTHONPATH": str(Path(selection.__file__).parent)}
    command = [sys.executable, "-m", "pytest", "-p", "selection", "-p", "xdist", "-n", "1"]
    variables = os.environ | paths | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run([*command, *options], env=variables, capture_output=True)
    return done.returncode, sorted(Path("ran").read_text().split())


def test_the_two_runs_take_each_test_once_and_the_second_may_skip_none():
    Path("deeper").mkdir()
    for name, text in SUITE.items():
        Path(name).write_text(text + NOTE)
    assert run() == (0, ["quick"])
    assert run("--remaining", "deeper", "test_plain.py::test_slow") == (1, ["slow"])
    Path("an_extra.py").touch()
    assert run("--remaining") == (0, ["extra", "inside", "slow"])
