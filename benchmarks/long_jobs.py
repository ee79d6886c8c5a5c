"""The long jobs as whole processes, each beside what it is measured against.

    python benchmarks/long_jobs.py PHOTOS [--own MODEL DATA] [--only NAME ...]

PHOTOS has `train` and `val`, each with class folders that `resnet50` knows. With --own, the audit
of DATA by MODEL is given in passes. `leak_speed.py --split` times a split.
"""

import argparse
import tempfile
from pathlib import Path

from timing import CNNVIZ, SUFFIXES, hardware, run

ROWS, FEW, MANY = 36, 8, 108
JOBS = ("audit", "filters", "figure", "guided", "own")


def pictures_in(folder):
    return sorted(path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES)


def report(name, done, remark=""):
    costs = f"{done.seconds:6.1f} s, {done.cpu_seconds:6.1f} s of CPU, {done.megabytes:5.0f} MB"
    print(f"{name:10}{costs}  {remark}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--own", nargs=2, type=Path, metavar=("MODEL", "DATA"))
    parser.add_argument("--only", nargs="+", choices=JOBS, default=JOBS)
    options = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        out, val = Path(scratch, "out"), options.photos / "val"
        photos = pictures_in(val)

        def cnnviz(*arguments):
            return run(*CNNVIZ, *arguments, "--json", CNNVIZ_CACHE_DIR=f"{scratch}/cache")

        def compared(name, *arguments):
            done = cnnviz(name, *arguments, "-o", out)
            ratios = done.seconds / predict.seconds, done.cpu_seconds / predict.cpu_seconds
            report(name, done, "{:.1f} times predict ({:.1f} in CPU time)".format(*ratios))

        cnnviz("predict", photos[0])  # writes the program
        if {"audit", "filters"} & set(options.only):
            report("predict", predict := cnnviz("predict", val))
        if "audit" in options.only:
            compared("audit", options.photos)
        if "filters" in options.only:
            cnnviz("filters", "--filters", "0-1", "-o", out)  # compiles
            compared("filters")
        if "figure" in options.only:
            pdf = out / "figure.pdf"
            cnnviz("figure", photos[0], "-o", pdf)  # lists the fonts
            done = cnnviz("figure", *photos[:ROWS], "-o", pdf)
            report("figure", done, f"a file of {pdf.stat().st_size / 1e6:.1f} MB")
        if "guided" in options.only:
            for _ in range(2):
                done = cnnviz("gradcam", photos[0], "--method", "guided", "-o", out)
            report("guided", done, "the call that compiles")
        if options.own and "own" in options.only:
            model, data = options.own
            some = pictures_in(data)
            for _ in range(2):  # the second compiles
                cnnviz("gradcam", some[0], "-m", model, "-o", out)
            cnnviz("predict", *some[:MANY], "-m", model)
            few, many = (cnnviz("predict", *some[:count], "-m", model) for count in (FEW, MANY))
            done = cnnviz("audit", data, "-m", model, "-o", out)
            passes = (
                (MANY - FEW) * getattr(done, key) / (getattr(many, key) - getattr(few, key))
                for key in ("seconds", "cpu_seconds")
            )
            report("own audit", done, "{:,.0f} passes ({:,.0f} in CPU time)".format(*passes))


if __name__ == "__main__":
    main()
