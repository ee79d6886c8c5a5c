"""How often `cnnviz audit` finds a planted shortcut, and how often one that is not there."""

import argparse
import json
from collections import Counter
from pathlib import Path

import planted

import cnnviz

USED = 0.3  # a model uses a mark that wins this share of other classes' pictures over


def is_the_mark(shortcut, case):
    """The right class, and most of the example boxes on the mark: a quarter of their union."""

    def area(left, top, right, bottom):
        return max(right - left, 0) * max(bottom - top, 0)

    def on_mark(example):
        box, mark = (
            example["box"],
            case["boxes"]["/".join(Path(example["image"]).parts[-2:])] or [0] * 4,
        )
        shared = area(*map(max, box[:2], mark[:2]), *map(min, box[2:], mark[2:]))
        return shared >= (area(*box) + area(*mark) - shared) / 4

    hits = list(map(on_mark, shortcut["examples"]))
    return shortcut["class"] == case["marked"] and 2 * sum(hits) > len(hits)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder with train/ and val/ of two classes")
    parser.add_argument("others", type=Path, help="a folder of other JPEGs, for a third class")
    parser.add_argument("work", type=Path, help="where the models are kept between runs")
    parser.add_argument("--seeds", type=int, nargs="+", default=[5, 6, 7, 8, 9])
    parser.add_argument("--hard", action="store_true", help="small, faint or varying marks")
    parser.add_argument("--clean", action="store_true", help="only the models without a mark")
    options = parser.parse_args()
    kinds = planted.HARD_KINDS if options.hard else planted.KINDS_AND_CLEAN
    tally = Counter()
    for case in (one for seed in options.seeds for one in planted.cases(seed, kinds)):
        if options.clean and case.kind:
            continue
        folder = options.work / case.name
        if not (folder / "case.json").exists():
            planted.build(case, options.photos, options.others, folder)
        known = json.loads((folder / "case.json").read_text())
        lens = cnnviz.load(folder / "model.keras", preprocess="raw")
        record = lens.audit(folder / "val").record
        right = [is_the_mark(one, known) for one in record["shortcuts"]]
        before, after = known["effect"] or (0, 0)
        group = "clean" if not case.kind else "used" if after - before >= USED else "barely used"
        tally.update({group: 1, (group, "found"): any(right), (group, "stray"): not all(right)})
        problems = [check for check in record["checks"] if check["status"] == "problem"]
        tally[group, "problem"] += bool(problems)
        said = [(one["label"], one["where"]) for one in record["shortcuts"]]
        print(f"{case.name:30} {group:12} {after - before:.2f} {right} {said}", flush=True)
        for check in problems:
            print(f"    {check['name']}: {check['summary']}", flush=True)
    print("\n| Mark | Models | Found | Any other mark | Any problem |\n|---|---|---|---|---|")
    for group in ("used", "barely used", "clean"):
        counts = [tally[group], *(tally[group, key] for key in ("found", "stray", "problem"))]
        print(f"| {group} | {' | '.join(map(str, counts))} |")


if __name__ == "__main__":
    main()
