"""The manual's Python examples, and the example notebook."""

import os
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from support import ROOT, SAMPLES, stored


@pytest.mark.slow
@pytest.mark.parametrize("page", ["docs/python.md", "README.md"])
def test_examples_print_what_their_comments_say(page, capfd):
    code = "".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S))
    Path(SAMPLES.name).symlink_to(SAMPLES)
    exec(code, {})
    expected = re.findall(r"print\(.*\)  # (.*)", code)
    assert expected
    assert capfd.readouterr().out.splitlines() == expected


@pytest.mark.slow
def test_the_notebook_runs_from_an_installed_wheel(tmp_path):
    def pip(*arguments):
        quick = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
        subprocess.run([sys.executable, "-m", "pip", *arguments, *quick], check=True)

    pip("wheel", ROOT, "--wheel-dir", "dist")
    pip("install", *Path("dist").iterdir(), "--target", "site")
    notebook = nbformat.read(ROOT / "examples" / "training.ipynb", 4)
    notebook.cells.append(nbformat.v4.new_code_cell("print(cnnviz.__file__)"))
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    NotebookClient(notebook, timeout=600, startup_timeout=300).execute(env=environment)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.text for output in outputs if output.get("name") == "stdout")
    assert printed.splitlines() == [
        "The peak is on the stripes: True",
        str(tmp_path / "site" / "cnnviz" / "__init__.py"),
    ]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 4
    assert stored("vertical.png")["class"]["probability"] > 0.9
