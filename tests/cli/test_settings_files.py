"""Settings that would otherwise be lost or misread."""

from pathlib import Path

import pytest

from cnnviz_cli.options.model import ModelOptions
from cnnviz_cli.options.settings import read_settings
from cnnviz_cli.support.errors import CnnvizError


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("cnnviz.toml", "[check]\nmin-accuracy = 0.9\n[tool.ruff]", r"Move its \[tool\] tables"),
        ("cnnviz.toml", "[tool.ruff]\nmin-accuracy = 0.9", r"no \[tool.cnnviz\]"),
        ("pyproject.toml", "[tool.cnnviz]\n[check]\nmin-accuracy = 0.9", "'check' stands outside"),
        ("pyproject.toml", "[tool.cnnviz-check]\nmin-accuracy = 0.9", "stands outside"),
    ],
)
def test_no_gate_is_dropped(name, text, cause):
    Path(name).write_text(text)
    with pytest.raises(CnnvizError, match=cause):
        read_settings(None)


def test_a_list_of_names_is_no_path():
    Path("project").mkdir()
    Path("project/cnnviz.toml").write_text('labels = "cat,dog"')
    settings = read_settings("project/cnnviz.toml")
    assert settings.defaults(ModelOptions, {}) == {"labels": ("cat", "dog")}
