"""Options are the same on the command line, in Python and in a settings file."""

import inspect
import os
from pathlib import Path

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st
from support import BOTH, MODELS, STRIPES, copy

import cnnviz
from cnnviz_cli.cli.app import make_app
from cnnviz_cli.options.looking import FiltersOptions, GradcamOptions
from cnnviz_cli.options.model import ModelOptions
from cnnviz_cli.options.review import CheckOptions
from cnnviz_cli.options.settings import read_settings

COMMANDS = typer.main.get_command(make_app()).commands
IN_PYTHON = {
    **{
        name: [getattr(cnnviz.Lens, name), cnnviz.load]
        for name in ("predict", "gradcam", "activations", "filters", "figure", "audit", "check")
    },
    "why": [cnnviz.Lens.why, cnnviz.load],
    "concepts": [cnnviz.Lens.concepts, cnnviz.load],
    "classes": [cnnviz.Lens.classes, cnnviz.load],
    "layers": [cnnviz.load],
    "report": [cnnviz.report],
    "split": [cnnviz.split],
    "augment": [cnnviz.augment],
    "models": [cnnviz.list_models],
}
# Python prints nothing: `records` and `notify` stand for these.
PRINTING = {"json", "quiet", "help_all"}


@pytest.mark.parametrize("name", sorted(COMMANDS.keys() - {"cache"}))
def test_every_option_is_in_python_with_the_same_default(name):
    keywords = {}
    for function in reversed(IN_PYTHON[name]):
        keywords |= inspect.signature(function).parameters
    printing = PRINTING if "model" in keywords else {*PRINTING, "debug", "config"}
    for option in COMMANDS[name].params:
        if option.param_type_name != "option" or option.name in printing:
            continue
        keyword = (
            option.opts[0]
            .removeprefix("--")
            .replace("-", "_")
            .replace("class", "target", option.opts[0] == "--class")
        )
        default = keywords[keyword].default
        if keyword == "out":  # Python writes nothing unless it is told to
            saved = inspect.signature(cnnviz.Gradcam.save).parameters["path"].default
            assert (default, option.default in (None, saved)) == (None, True)
        else:
            assert (default if default != () else None) == option.default, keyword


@given(st.integers(1, 4096), st.integers(1, 4096))
def test_text_and_python_values_give_the_same_options(width, height):
    options = ModelOptions.of(input_size=f"{width}x{height}", range=f"0,{width}")
    assert (options.input_size, options.range) == ((width, height), (0, width))
    assert ModelOptions.of(input_size=[width, height], range=(0, width)) == options
    assert ModelOptions.of(**vars(options)) == options


@pytest.fixture
def project():
    copy(MODELS / "unscaled.keras", "project/model.keras")
    Path("project/names.txt").write_text("a\nb\nc\n")
    text = 'model = "model.keras"\npreprocess = "unit"\nlabels = "names.txt"\n'
    Path("project/cnnviz.toml").write_text(text + "[predict]\ntop = 2\n")
    return text


def test_flags_beat_the_environment_which_beats_the_file(project, cli, monkeypatch):
    def labels(*flags):
        result = cli("predict", BOTH, "--json", *flags)
        assert "from cnnviz.toml" in result.err
        return sorted(entry["label"] for entry in result.records[0]["predictions"])

    monkeypatch.chdir("project")
    assert labels() == ["a", "b"]
    assert sorted(entry.label for entry in cnnviz.load().predict(BOTH)) == ["a", "b"]
    for name in "xy":
        Path(f"{name}.txt").write_text(f"{name}0\n{name}1\n{name}2\n")
    monkeypatch.setenv("CNNVIZ_LABELS", "x.txt")
    assert labels() == ["x0", "x1"]
    assert labels("--labels", "y.txt", "--top", 3) == ["y0", "y1", "y2"]
    assert cnnviz.load(STRIPES, config=False).labels[0] == "class 0"


@pytest.mark.parametrize(
    ("text", "kind", "flags", "kept"),
    [
        ('preprocess = "unit"', ModelOptions, {"mean": 0.1, "std": 0.3}, {}),
        ("mean = 0.1\nstd = 0.5", ModelOptions, {"preprocess": "unit"}, {}),
        ("mean = 0.1\nstd = 0.5", ModelOptions, {"mean": 0.2}, {"std": (0.5,)}),
        ("crop = 0.9", ModelOptions, {"fit": "pad"}, {}),
        ("top = 3", GradcamOptions, {"target": "cat"}, {}),
        ('truth = "a.csv"\ntruth-column = "y"', CheckOptions, {"expect": "cat"}, {}),
    ],
)
def test_a_flag_beats_the_file_s_other_way_of_saying_it(text, kind, flags, kept):
    Path("cnnviz.toml").write_text(text)
    assert read_settings(None).defaults(kind, flags) == kept


def test_paths_are_relative_to_the_file(project, records):
    copy(STRIPES, "model.keras")  # not the one that is meant
    Path("project/pyproject.toml").write_text(f'[tool.cnnviz]\n{project}out = "maps"\n')
    (record,) = records("gradcam", BOTH, "--config", "project/pyproject.toml")
    assert record["model"] == "project/model.keras"
    assert record["outputs"][0].startswith("project/maps/")


def test_a_general_key_does_not_reach_a_command_that_means_something_else_by_it():
    Path("cnnviz.toml").write_text('\ufeffmethod = "layercam"\r\nclass = 1\r\nfilters = "0-3"\r\n')
    settings = read_settings(None)
    assert settings.defaults(GradcamOptions, {}) == {
        "method": ("layercam",),
        "target": ("index:1",),
    }
    assert settings.defaults(FiltersOptions, {}) == {"filters": "0-3"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("input_size = 160", ["input_size", "Did you mean input-size"]),
        ("[check]\nmin-acuracy = 0.9", ["[check]", "Did you mean min-accuracy"]),
        ('[check]\npreprocess = "unit"', ["above the first table"]),
        ("min-accuracy = 90", ["between 0 and 1"]),
        ('fast = "yes"', ["true or false"]),
        ("model = my.keras", ["line 1", 'key = "text"']),
        ('model = "C:\\Users\\my.keras"', ["single quotes"]),
        ("[cnnviz]\nfast = true", ["no [cnnviz] heading"]),
        ('code = "layers.py"', ["runs code", "--config"]),
        ("trust-model = true", ["runs code", "--config"]),
        ('out = "../elsewhere"', ["outside its own folder"]),
        ('summary = "link/summary.md"', ["outside its own folder"]),
    ],
)
def test_a_found_file_is_refused(cli, tmp_path, text, words):
    os.symlink(tmp_path.parent, "link")
    Path("cnnviz.toml").write_text(text)
    assert cli("check", BOTH, "-m", STRIPES, "--junit", "junit.xml").refused("cnnviz.toml", *words)
    assert 'errors="1"' in Path("junit.xml").read_text()


def test_a_named_file_may_run_code_and_write_elsewhere(records):
    for name in ("custom_layer.keras", "own_code.py"):
        copy(MODELS.parent / "model-forms" / name, f"project/{name}")
    text = 'model = "custom_layer.keras"\ncode = ["own_code.py"]\nout = "../maps"'
    Path("project/cnnviz.toml").write_text(text)
    records("gradcam", BOTH, "--config", "project/cnnviz.toml", "--runtime", "tensorflow")
    assert len(os.listdir("maps")) == 1


def test_another_project_s_file_is_not_read(records):
    Path("pyproject.toml").write_text("not even = TOML =")
    assert records("models")


def test_labels_may_be_typed_with_commas_unless_they_look_like_a_path(cli, records):
    command = ["classes", "-m", STRIPES, "--labels"]
    assert [r["label"] for r in records(*command, "a, b c,1.5")] == ["a", "b c", "1.5"]
    for missing in ("a,b,c.txt", "data/a,b,c", "a,,c"):
        assert cli(*command, missing).refused("No such file")
    Path("a,b").write_text("x\ny\nz\n")
    assert [r["label"] for r in records(*command, "a,b")] == ["x", "y", "z"]
