"""Each method's faithfulness with ResNet-50, for the top class of a folder's photos."""

import argparse
import tempfile
from pathlib import Path
from statistics import mean, stdev

import numpy as np
from fills import FILLS, gains
from timing import CNNVIZ, hardware, photos_in, run

from cnnviz_cli.explain.methods import METHODS


def row(name, scores, prefix=""):
    insertions, deletions = ([s[prefix + key] for s in scores] for key in ("insertion", "deletion"))
    differences = [a - b for a, b in zip(insertions, deletions, strict=True)]
    wins = sum(
        s["insertion"] - s["deletion"] > s["centre_insertion"] - s["centre_deletion"]
        for s in scores
    )
    print(
        f"| {name} | {mean(insertions):.2f} | {mean(deletions):.2f} "
        f"| {mean(differences):.3f} ± {stdev(differences) / len(scores) ** 0.5:.2f} "
        f"| {'' if prefix else f'{wins} of {len(scores)}'} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of photos")
    parser.add_argument("--every", type=int, default=1, help="take only every Nth photo")
    options = parser.parse_args()
    photos = photos_in(options.photos)[:: options.every]
    with tempfile.TemporaryDirectory() as out:
        methods = [
            name
            for name, method in METHODS.items()
            if {"attention", "boxes"}.isdisjoint(method.needs)
        ]
        options = ["--score", "--save", "npy", *(f"--method={name}" for name in methods)]
        records = run(*CNNVIZ, "gradcam", *photos, "-o", out, "--json", *options).records
        by_method = {
            name: [r for r in records if r["method"] == name and not r["empty"]] for name in methods
        }
        print(f"{hardware()}; {len(photos)} photos\n")
        print("| Method | Insertion | Deletion | Difference | Beats the centre |")
        print("|---|---|---|---|---|")
        for name, own in by_method.items():
            row(f"`{name}`", [record["faithfulness"] for record in own])
        row("the centre", [record["faithfulness"] for record in by_method["gradcam"]], "centre_")
        print(f"\n| Map | {' | '.join(FILLS)} |\n|---|---|---|", flush=True)
        for name, label in (("gradcam", "Grad-CAM, plainly enlarged"), ("refined", "`refined`")):
            maps = [
                (Path(r["image"]), r["class"]["index"], np.load(r["outputs"][-1]))
                for r in by_method[name]
            ]
            found = gains("resnet50", maps)
            print(f"| {label} | {' | '.join(f'{gain:.3f}' for gain in found.mean(axis=0))} |")


if __name__ == "__main__":
    main()
