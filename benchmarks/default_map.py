"""How faithful the default map of a model is, beside another, by default textbook Grad-CAM.

python benchmarks/default_map.py MODEL FOLDER... [--preprocess NAME] [--count 120] [--beside METHOD]
"""

import argparse
import random
from pathlib import Path

import numpy as np

import cnnviz

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("folders", nargs="+", type=Path)
parser.add_argument("--preprocess")
parser.add_argument("--count", type=int, default=120)
parser.add_argument("--beside", default="gradcam")
arguments = parser.parse_args()

files = sorted(path for folder in arguments.folders for path in folder.rglob("*.*"))
files = random.Random(2).sample(files, min(arguments.count, len(files)))
lens = cnnviz.load(arguments.model, preprocess=arguments.preprocess)
for method in (None, arguments.beside):
    results = lens.gradcam(files, method=method, score=True)
    scores = [result.record["faithfulness"] for result in results]
    # An empty map ranks nothing, and scores 0.
    gains = [(score["insertion"] or 0) - (score["deletion"] or 0) for score in scores]
    first, error = results[0], np.std(gains) / len(gains) ** 0.5
    print(
        f"{first.method} at {first.layer} {first.heatmap.shape}: {np.mean(gains):.3f} ± {error:.3f}"
    )
