"""Each method's faithfulness and cost with ResNet-50, for the top class of a folder's photos."""

import argparse
import tempfile
from pathlib import Path
from statistics import mean, stdev

from timing import CNNVIZ, hardware, photos_in, run

from cnnviz_cli.engine import methods

METHODS = [name for name, method in methods.METHODS.items() if "attention" not in method.needs]
TIMED_PHOTOS = 4


def row(name, scores, prefix, cost):
    insertions, deletions = ([s[prefix + key] for s in scores] for key in ("insertion", "deletion"))
    gains = [a - b for a, b in zip(insertions, deletions, strict=True)]
    wins = sum(
        s["insertion"] - s["deletion"] > s["centre_insertion"] - s["centre_deletion"]
        for s in scores
    )
    print(
        f"| {name} | {mean(insertions):.2f} | {mean(deletions):.2f} "
        f"| {mean(gains):.2f} ± {stdev(gains) / len(gains) ** 0.5:.2f} "
        f"| {'' if prefix else f'{wins} of {len(scores)}'} | {cost} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of photos")
    parser.add_argument("--every", type=int, default=1, help="take only every Nth photo")
    options = parser.parse_args()
    photos = photos_in(options.photos)[:: options.every]
    with tempfile.TemporaryDirectory() as out:
        gradcam = [*CNNVIZ, "gradcam", "-o", out, "--json"]
        every_method = [part for name in METHODS for part in ("--method", name)]
        records = run(*gradcam, *photos, *every_method, "--score").records
        print(f"{hardware()}; {len(photos)} photos, {TIMED_PHOTOS} of them timed\n")
        print("| Method | Insertion | Deletion | Difference | Beats the centre | Seconds a photo |")
        print("|---|---|---|---|---|---|")
        for name in METHODS:
            scores = [r["faithfulness"] for r in records if r["method"] == name and not r["empty"]]
            cost = run(*gradcam, *photos[:TIMED_PHOTOS], "--method", name).seconds / TIMED_PHOTOS
            row(f"`{name}`", scores, "", f"{cost:.1f}")
        row(
            "the centre",
            [r["faithfulness"] for r in records if r["method"] == "gradcam"],
            "centre_",
            "",
        )


if __name__ == "__main__":
    main()
