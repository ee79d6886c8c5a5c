"""How many planted copies are found, and how many other pairs are named.

    python benchmarks/copies.py PICTURES WORK
    python benchmarks/copies.py PICTURES WORK --cleanvision

Copies of 200 of the pictures are written to WORK, once, and looked for among all of PICTURES. The
second form needs only CleanVision, so it can run in an environment of its own.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

PLANTED = 200


def trimmed(picture, left, top, right, bottom):
    width, height = picture.size
    return picture.crop((width * left, height * top, width * (1 - right), height * (1 - bottom)))


EDITS = {
    "half size": lambda picture: picture.reduce(2),
    "JPEG at quality 30": lambda picture: picture,
    "mirrored": lambda picture: picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    "on its side": lambda picture: picture.transpose(Image.Transpose.ROTATE_90),
    "30% brighter": lambda picture: ImageEnhance.Brightness(picture).enhance(1.3),
    "a tenth off two sides": lambda picture: trimmed(picture, 0.1, 0.1, 0, 0),
    "a tenth off every side": lambda picture: trimmed(picture, 0.1, 0.1, 0.1, 0.1),
    "turned by 10 degrees": lambda picture: picture.rotate(10, Image.Resampling.BILINEAR),
}


def plant(originals, work):
    """Return each copy's path, with its edit and the row of its original."""
    copies = {}
    for row in np.random.default_rng(1).permutation(len(originals))[:PLANTED].tolist():
        for number, (name, edit) in enumerate(EDITS.items()):
            path = work / f"{row}-{number}.jpg"
            if not path.exists():
                picture = edit(Image.open(originals[row]).convert("RGB"))
                picture.save(path, quality=30 if "JPEG" in name else 90)
            copies[path] = name, row
    return copies


def by_cnnviz(paths, count):
    """Return the pairs of a planted row and an original, and the groups among the originals."""
    from cnnviz_cli.audit.copies.keypoints import SIDE
    from cnnviz_cli.audit.copies.search import copy_groups, find_copies
    from cnnviz_cli.images.decode import thumbnail

    thumbnails = np.array([thumbnail(path, SIDE, "L") for path in paths])
    own = [match[:2] for match in find_copies(thumbnails[:count])]
    found = find_copies(thumbnails[count:], thumbnails[:count])
    return [(count + match.query, match.original) for match in found], copy_groups(count, own)


def by_cleanvision(paths, count):
    from cleanvision import Imagelab

    lab = Imagelab(filepaths=list(map(str, paths)), verbose=False)
    kinds = {"exact_duplicates": {}, "near_duplicates": {}}
    lab.find_issues(kinds, n_jobs=1, verbose=False)
    rows = {str(path): row for row, path in enumerate(paths)}
    groups = [{rows[name] for name in names} for kind in kinds for names in lab.info[kind]["sets"]]
    pairs = [(a, b) for group in groups for a in group for b in group if a >= count > b]
    own = [{row for row in group if row < count} for group in groups]
    own = [group for group in own if len(group) > 1]
    return pairs, {frozenset(a) for a in own if not any(a < b for b in own)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", type=Path, nargs="+")
    parser.add_argument("work", type=Path)
    parser.add_argument("--cleanvision", action="store_true")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    found = (path.absolute() for folder in options.pictures for path in folder.rglob("*"))
    originals = sorted(path for path in found if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    copies = plant(originals, options.work.absolute())
    finder = by_cleanvision if options.cleanvision else by_cnnviz
    pairs, groups = finder([*originals, *copies], len(originals))
    # A set may hold copies of its own, and any of those is a right answer.
    group_of = {row: min(group) for group in groups for row in group}
    named = {(copy, group_of.get(original, original)) for copy, original in pairs}
    for edit in EDITS:
        hits = [
            (position, group_of.get(row, row)) in named
            for position, (name, row) in enumerate(copies.values(), len(originals))
            if name == edit
        ]
        print(f"{edit:24}{np.mean(hits):.1%}")
    repeats = sum(len(group) - 1 for group in groups)
    print(f"Unplanted, {repeats:,} of the {len(originals):,} pictures repeat another.")


if __name__ == "__main__":
    main()
