"""Runs the workflow of docs/ci.md over three trainings: a first, another, and a damaged one."""

import argparse
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import planted
import yaml
from PIL import Image

SIDE = 128
DOCS = Path(__file__).parents[1] / "docs" / "ci.md"


def probe(folder, most_each=None):
    """Returns a function that trains a new head on a frozen ResNet-18, and saves the model."""
    import keras
    from keras import layers

    groups = [sorted(group.iterdir())[:most_each] for group in sorted(folder.iterdir())]
    pictures = [Image.open(f).convert("RGB").resize((SIDE, SIDE)) for fs in groups for f in fs]
    labels = np.repeat(range(len(groups)), list(map(len, groups)))
    image = keras.Input((SIDE, SIDE, 3))
    scaled = layers.Rescaling(1 / 57.6, -114.5 / 57.6)(image)
    pooled = layers.GlobalAveragePooling2D()(planted.backbone(SIDE)(scaled))
    features = keras.Model(image, pooled).predict(np.float32(pictures), verbose=0)

    def train(path, seed, mislabelled=0.0):
        keras.utils.set_random_seed(seed)
        head = layers.Dense(len(groups), "softmax")
        trained = keras.Sequential([keras.Input(features.shape[1:]), head])
        trained.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy")
        given = np.where(np.random.default_rng(seed).random(len(labels)) < mislabelled, 0, labels)
        trained.fit(features, given, 16, 25, verbose=0)
        keras.Model(image, head(pooled)).save(path)

    return train


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder with train/ and val/ of two classes")
    parser.add_argument("work", type=Path, help="a new folder, which stands for the repository")
    options = parser.parse_args()
    workflow = yaml.safe_load(re.search(r"```yaml\n(.*?)```", DOCS.read_text(), re.DOTALL)[1])
    steps = workflow["jobs"]["check"]["steps"]
    (script,) = [step["run"] for step in steps if "cnnviz check" in step.get("run", "")]
    work = options.work
    shutil.copytree(options.photos / "val", work / "val")
    train = probe(options.photos / "train")
    for name, seed, mislabelled in (("first", 0, 0), ("retrained", 1, 0), ("damaged", 2, 0.5)):
        train(work / "model.keras", seed, mislabelled)
        summary = work / f"{name}.md"
        environment = {**os.environ, "GITHUB_STEP_SUMMARY": summary.name}
        done = subprocess.run(
            ["bash", "-ec", script], cwd=work, env=environment, capture_output=True
        )
        print(f"## {name}: exit {done.returncode}\n{summary.read_text()}", flush=True)
        if done.returncode == 0:  # it is merged, and so becomes the model to beat
            (work / "base").mkdir(exist_ok=True)
            shutil.copy(work / "model.keras", work / "base")


if __name__ == "__main__":
    main()
