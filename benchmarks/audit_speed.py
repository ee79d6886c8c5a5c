"""`cnnviz audit` against `cnnviz predict`, on as many different crops of some photos as asked."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image


def make(photos, count, folder):
    random, sources = np.random.default_rng(0), sorted(photos.glob("*/*"))
    for number in range(count):
        source = sources[number % len(sources)]
        with Image.open(source) as picture:
            margins = random.uniform(0, 0.15, 4) * [*picture.size, *picture.size]
            crop = picture.convert("RGB").crop((*margins[:2], *(picture.size - margins[2:])))
        (folder / source.parent.name).mkdir(parents=True, exist_ok=True)
        crop.save(folder / source.parent.name / f"{number}.jpg", quality=90)


def measure(*arguments):
    """Seconds by the clock and of CPU, the peak in MB, and the last record."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "cnnviz_cli", *map(str, arguments), "--json", "--quiet"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE)
    last = process.stdout.read().splitlines()[-1]
    _, _, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, json.loads(last)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="class folders")
    parser.add_argument("count", type=int)
    parser.add_argument("options", nargs=argparse.REMAINDER, help="for both commands")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, out = Path(scratch, "val"), Path(scratch, "out")
        make(given.photos, given.count, folder)
        measure("gradcam", next(folder.glob("*/*")), *given.options, "-o", out)  # compiles
        for command in (["predict"], ["audit", "-o", out]):
            seconds, cpu, megabytes, record = measure(*command, folder, *given.options)
            print(f"{command[0]:8} {seconds:6.1f} s, {cpu:6.1f} s of CPU, {megabytes:5.0f} MB")
        print(f"page     {Path(record['outputs'][0]).stat().st_size / 1e6:.1f} MB")
        print(*record["findings"], sep="\n")


if __name__ == "__main__":
    main()
