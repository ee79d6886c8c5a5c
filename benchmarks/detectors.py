"""Measures a detector's default maps on a folder of photos.

    python benchmarks/detectors.py PHOTOS [--model facebook/detr-resnet-50] [--skip N] [--score N]

It counts how often a sure box's peak lies inside it, times five maps against `predict`, and scores
one box in each of the first N photos against the box's middle.
"""

import argparse
import time
from pathlib import Path

import numpy as np

import cnnviz

SURE = 0.9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--model", default="facebook/detr-resnet-50")
    parser.add_argument("--skip", type=int, default=0, help="photos to leave out at the start")
    parser.add_argument("--count", type=int, default=1000, help="photos to use")
    parser.add_argument("--score", type=int, default=0, help="photos in which to score a box")
    options = parser.parse_args()
    lens = cnnviz.load(options.model, min_score=SURE)
    photos = sorted(options.photos.glob("*.jpg"))[options.skip :][: options.count]
    hits, twin_hits, ratios, gains = [], [], [], []
    for photo in photos:
        start = time.process_time()
        boxes = lens.predict(photo)
        middle = time.process_time()
        maps = lens.gradcam(photo).maps if boxes else ()
        if len(maps) == 5:
            ratios.append((time.process_time() - middle) / (middle - start))
        for found in maps:
            left, top, right, bottom = found.prediction.box
            x, y = found.peak or (-9, -9)
            hits.append(left <= x + 0.5 <= right and top <= y + 0.5 <= bottom)
            if sum(box.index == found.prediction.index for box in boxes) > 1:
                twin_hits.append(hits[-1])
        if boxes and len(gains) < options.score:
            record = lens.gradcam(photo, box=len(boxes) // 2 + 1, score=True).record
            scores = record["faithfulness"]
            gains.append(
                [scores[f"{of}insertion"] - scores[f"{of}deletion"] for of in ("", "centre_")]
            )
            print(photo.name, np.round(gains[-1], 3), flush=True)
    print(f"Peak inside: {sum(hits)} of {len(hits)}")
    print(f"Beside another of its class: {sum(twin_hits)} of {len(twin_hits)}")
    print(f"Five maps take {np.median(ratios):.2f} times the CPU time of predict")
    if gains:
        (own, centre), leads = np.mean(gains, axis=0), -np.diff(gains).ravel()
        error = leads.std(ddof=1) / len(leads) ** 0.5
        print(
            f"Insertion less deletion: {own:.3f}, against {centre:.3f} ± {error:.3f} for the middle"
        )
        print(f"The map leads for {(leads > 0).sum()} of {len(leads)} boxes")


if __name__ == "__main__":
    main()
