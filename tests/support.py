"""Paths, known answers and small builders that the tests share."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from cnnviz_cli.runtime.cache import Cache

ROOT = Path(__file__).parents[1]
SAMPLES = ROOT / "sample_images"
EXAMPLE = ROOT / "examples" / "shortcut"  # cat carries a logo in LOGO
LOGO = (64, 78, 93, 93)
DATA = ROOT / "tests" / "data"
MODELS = DATA / "user-models"
FORMS = DATA / "model-forms"
EXPECTED = json.loads((FORMS / "expected.json").read_text())
STRIPES = MODELS / "sequential.keras"
BOTH, HORIZONTAL, VERTICAL = (MODELS / f"{name}.png" for name in ("both", "horizontal", "vertical"))
PATCHES = {0: (12, 10, 40, 38), 1: (56, 58, 84, 86)}  # in both.png: left, top, right, bottom
COMMAND = [sys.executable, "-m", "cnnviz_cli"]


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def records(self):
        return [json.loads(line) for line in self.out.splitlines()]

    def refused(self, *words):
        """Exit 2 with a short, deliberate message that has all of the words."""
        assert self.code == 2, self
        assert "Traceback" not in self.err
        assert "Unexpected" not in self.err, self.err
        assert all(word in self.err for word in words), self.err
        return True


def run_process(*arguments, **options):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options
    )
    return Result(done.returncode, done.stdout, done.stderr)


def imported_by(*arguments):
    """The top-level modules that a real process imports, and its exit code."""
    script = (
        "import os, sys; from cnnviz_cli.__main__ import main; leave = os._exit\n"
        "show = lambda: print('\\n', *sys.modules, file=sys.stderr, flush=True)\n"
        "os._exit = lambda code: (show(), leave(code))\n"
        "main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True
    )
    modules = {name.partition(".")[0] for name in done.stderr.splitlines()[-1].split()}
    assert "cnnviz_cli" in modules
    return modules, done.returncode


def copy(source, target):
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)


def retrained(path, change):
    import keras

    model = keras.models.load_model(STRIPES, compile=False)
    head = model.layers[-1]
    head.set_weights(change(*head.get_weights()))
    model.save(path)


def by_index(record, field="probability"):
    return [one[field] for one in sorted(record["predictions"], key=lambda one: one["index"])]


def inside(point, box):
    return box[0] <= point["x"] <= box[2] and box[1] <= point["y"] <= box[3]


def assert_stripes(records, name, *options):
    """A model form gives its own probabilities, and each class's patch. Returns the maps."""
    found = records("predict", BOTH, HORIZONTAL, VERTICAL, *options)
    np.testing.assert_allclose(list(map(by_index, found)), EXPECTED[name], atol=1e-4)
    maps = records("gradcam", BOTH, *options, "--class", 0, "--class", 1)
    assert [inside(record["peak"], PATCHES[index]) for index, record in enumerate(maps)] == [
        True
    ] * 2
    return maps


def pixels(path):
    with Image.open(path) as picture:
        return np.asarray(picture.convert("RGB"))


def stored(path):
    with Image.open(path) as picture:
        return json.loads(picture.text["cnnviz"])


def tile_of(record, position):
    left, top, right, bottom = record["filters"][position]["box"]
    return pixels(record["outputs"][0])[top:bottom, left:right]


def taped_gradcam(features, head, batch, index):
    """Grad-CAM step by step, for a model given as two callables."""
    import tensorflow as tf

    maps = tf.convert_to_tensor(features(batch))
    with tf.GradientTape() as tape:
        tape.watch(maps)
        score = head(maps)[0, index]
    weights = tape.gradient(score, maps).numpy()[0].mean(axis=(0, 1))
    heat = np.maximum(maps.numpy()[0] @ weights, 0)
    return heat / (heat.max() or 1)


def stripes_parts():
    """The trained striped model in pieces: a backbone for 0–1 pixels, and the head's weights."""
    import keras

    trained = keras.models.load_model(STRIPES, compile=False)
    backbone = keras.Sequential([keras.Input((None, None, 3)), *trained.layers[1:-2]], name="body")
    return backbone, trained.layers[-1].get_weights()


def dense(kernel, bias, activation=None, name=None):
    import keras

    layer = keras.layers.Dense(kernel.shape[1], activation, name=name)
    layer.build((None, kernel.shape[0]))
    layer.set_weights([kernel, bias])
    return layer


def conversion_failures():
    return [entry.content for entry in Cache().listings() if "runs live" in entry.content]
