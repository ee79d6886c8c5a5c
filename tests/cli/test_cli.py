"""The command line itself, and the project's own rules."""

import ast
import os
import pty
import re
import subprocess
from contextlib import suppress

import pytest
import typer
from support import BOTH, COMMAND, MODELS, ROOT, STRIPES, imported_by

from cnnviz_cli.cli.app import make_app

COMMANDS = typer.main.get_command(make_app()).commands


@pytest.mark.parametrize(
    ("arguments", "code"),
    [(["--help"], 0), (["--version"], 0), (["gradcam", "--help"], 0), (["gradcam", "--nope"], 2)],
)
def test_help_imports_nothing_slow(arguments, code):
    modules, got = imported_by(*arguments)
    assert (got, modules & {"tensorflow", "keras", "numpy", "matplotlib", "PIL"}) == (code, set())


@pytest.mark.parametrize("name", COMMANDS)
def test_help_ends_in_an_example_and_the_docs_name_every_option(cli, name):
    assert re.search(r"Example: cnnviz[^│]*$", cli(name, "--help").out)
    reference = (ROOT / "docs" / "commands.md").read_text()
    flags = {flag for p in COMMANDS[name].params for flag in p.opts if flag.startswith("--")}
    assert {flag for flag in flags if not re.search(f"{flag}(?![\\w-])", reference)} == set()


def test_the_docs_name_no_option_that_does_not_exist():
    known = {flag for command in COMMANDS.values() for p in command.params for flag in p.opts}
    named = set(re.findall(r"--[a-z][a-z-]+", (ROOT / "docs" / "commands.md").read_text()))
    assert named - known == {"--version", "--help"}


@pytest.mark.parametrize(
    "wrong",
    [
        ["--alpha", "nan"],
        ["--alpha", "2"],
        ["--top", "0"],
        ["--shard", "0/2"],
        ["--range", "5,1"],
        ["--method", "gradcan"],
        ["--save", "gif"],
        ["--fit", "zoom"],
        ["--top", "2", "--class", "0"],
    ],
)
def test_wrong_options(cli, wrong):
    assert cli("gradcam", BOTH, "-m", STRIPES, *wrong).refused(wrong[0])


def test_listings(records):
    assert {"resnet50", "resnet18", "xception"} <= {record["name"] for record in records("models")}
    assert [(r["index"], r["wordnet_id"]) for r in records("classes", "chow")] == [
        (260, "n02112137")
    ]
    own = records("classes", "-m", STRIPES, "--labels", MODELS / "labels.txt")
    assert [record["label"] for record in own] == ["horizontal", "vertical", "plain"]
    (default,) = [r for r in records("layers", "-m", MODELS / "transfer.keras") if r["default"]]
    assert (default["name"], default["type"], default["shape"][-1]) == (
        "backbone/features",
        "ReLU",
        16,
    )


def test_the_environment_sets_options(cli, monkeypatch):
    for name, value in {"MODEL": STRIPES, "OUT": "there", "JSON": 1, "QUIET": 1}.items():
        monkeypatch.setenv(f"CNNVIZ_{name}", str(value))
    result = cli("gradcam", BOTH)
    assert (result.records[0]["outputs"][0].split("/")[0], result.err) == ("there", "")


def test_only_debug_shows_a_traceback(cli):
    assert "Traceback" in cli("predict", BOTH, "-m", "nope", "--debug").err


def test_a_terminal_gets_a_bar_with_time_left_and_no_colour_on_request(records):
    records("filters", "-m", STRIPES, "--steps", 1)
    ours, theirs = pty.openpty()
    environment = {**os.environ, "NO_COLOR": "1", "TERM": "xterm"}
    command = [*COMMAND, "filters", "-m", str(STRIPES), "--steps", "100000"]
    with subprocess.Popen(command, stderr=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while not re.search(rb"\d:\d\d:\d\d.*left", shown):
                shown += os.read(ours, 1000)
        process.kill()
    os.close(ours)
    assert b"%" in shown
    assert not re.search(rb"\x1b\[(\d+;)*3\d(;\d+)*m", shown)


def test_only_the_runtimes_import_tensorflow_and_only_the_cli_prints():
    package = ROOT / "cnnviz_cli"
    for path in package.rglob("*.py"):
        place, nodes = (
            path.relative_to(package).as_posix(),
            list(ast.walk(ast.parse(path.read_text()))),
        )
        imports = {
            alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names
        }
        imports |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
        if not place.startswith(("runtime/keras/", "runtime/litert/", "api/watch.py")):
            assert not {name.partition(".")[0] for name in imports} & {
                "tensorflow",
                "keras",
                "tf_keras",
            }, place
        if not place.startswith(("cli/", "__main__")):
            assert not any(
                name.startswith(("cnnviz_cli.cli", "typer", "rich")) for name in imports
            ), place
            assert not any(isinstance(node, ast.Name) and node.id == "print" for node in nodes), (
                place
            )


def test_the_short_help_starts_with_the_model_and_the_long_one_has_every_option(cli):
    short, long = (
        re.findall(r"^│[ *]+(--[\w-]+)", cli("gradcam", flag).out, re.M)
        for flag in ("--help", "--help-all")
    )
    assert (short[0], short[-2], len(short) < 16) == ("--model", "--help-all", True)
    assert set(long) >= {p.opts[0] for p in COMMANDS["gradcam"].params if p.opts[0][0] == "-"}
