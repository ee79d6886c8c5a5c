"""How faithful the default map of a model is, beside another, by default textbook Grad-CAM.

python benchmarks/default_map.py MODEL FOLDER... [--preprocess NAME] [--count 120] [--beside METHOD]

With --fills, a model of 224 pixels is also scored on other blanks than the blurred copy.
"""

import argparse
import random
from pathlib import Path

import fills
import numpy as np

import cnnviz

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("folders", nargs="+", type=Path)
parser.add_argument("--preprocess")
parser.add_argument("--count", type=int, default=120)
parser.add_argument("--beside", nargs="+", default=["gradcam"])
parser.add_argument("--fills", action="store_true")
arguments = parser.parse_args()

files = sorted(path for folder in arguments.folders for path in folder.rglob("*.*"))
files = random.Random(2).sample(files, min(arguments.count, len(files)))
lens = cnnviz.load(arguments.model, preprocess=arguments.preprocess)
for method in (None, *arguments.beside):
    results = lens.gradcam(files, method=method, score=True)
    scores = [result.record["faithfulness"] for result in results]
    # An empty map ranks nothing, and scores 0.
    gains = [(score["insertion"] or 0) - (score["deletion"] or 0) for score in scores]
    first, error = results[0], np.std(gains) / len(gains) ** 0.5
    print(
        f"{first.method} at {first.layer} {first.heatmap.shape}: {np.mean(gains):.3f} ± {error:.3f}"
    )
    if arguments.fills:
        maps = [
            (f, r.record["class"]["index"], r.heatmap) for f, r in zip(files, results, strict=True)
        ]
        for name, gain in zip(fills.FILLS, fills.gains(arguments.model, maps).mean(0), strict=True):
            print(f"    {name}: {gain:.3f}")
