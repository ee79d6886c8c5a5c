"""The time and memory that finding leaks takes, against decoding the same pictures.

    python benchmarks/leak_speed.py PICTURES WORK [--training 100000]

It writes that many 500×375 collages of PICTURES to WORK, once, and a tenth as many held-out
ones, of which every hundredth is a turned copy. It then times the `leaks` check's own steps
or, with --split, a split of them all.
"""

import argparse
import os
import resource
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

import cnnviz
from cnnviz_cli.audit.copies.search import search
from cnnviz_cli.images.decode import decode
from cnnviz_cli.images.find import InputFile
from cnnviz_cli.running.session import NoModel
from cnnviz_cli.store.scores import PictureCache
from cnnviz_cli.support import machine


def collage(sources, seed, size):
    """Three by three tiles, each cut from anywhere in any picture."""
    rng, picture = np.random.default_rng(seed), Image.new("RGB", size)
    width, height = -(-size[0] // 3), -(-size[1] // 3)
    for row, column in np.ndindex(3, 3):
        source = sources[rng.integers(len(sources))]
        left, top = (int(rng.integers(n)) for n in (source.width - width, source.height - height))
        tile = source.crop((left, top, left + width, top + height))
        picture.paste(tile, (column * width, row * height))
    return picture


def timed(name, step):
    wall, cpu = time.perf_counter(), time.process_time()
    result = step()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"{name:16}{wall:7.1f} s, {cpu:7.1f} s of CPU")
    return result, np.array([wall, cpu])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--training", type=int, default=100_000)
    parser.add_argument("--size", type=int, nargs=2, default=(500, 375))
    parser.add_argument("--split", action="store_true", help="time `cnnviz split` of them all")
    options = parser.parse_args()
    size = tuple(options.size)
    paths = sorted(options.pictures.rglob("*.[jJ][pP][gG]"))[:200]
    sources = [Image.open(path).convert("RGB").resize(size) for path in paths]
    options.work.mkdir(parents=True, exist_ok=True)

    def write(split, number):
        path = options.work / f"{split}-{number}.jpg"
        if not path.exists():
            is_copy = split == "val" and number % 100 == 0
            picture = collage(sources, [number, split == "val" and not is_copy], size)
            (picture.rotate(10) if is_copy else picture).save(path, quality=90)
        return InputFile(str(path), path.name)

    with ThreadPoolExecutor(machine.cores()) as pool:
        training = list(pool.map(lambda n: write("train", n), range(options.training)))
        held_out = list(pool.map(lambda n: write("val", n), range(options.training // 10)))
    sources.clear()
    both = [image.path for image in (*training, *held_out)]

    def decoded():
        with ThreadPoolExecutor(machine.cores()) as pool:
            return timed("decoding", lambda: list(pool.map(lambda x: decode(x).size, both)))[1]

    def report(spent):
        """A shared machine drifts, so decoding is timed on both sides."""
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        wall, cpu = 2 * spent / (before + decoded())
        print(f"{wall:.2f} times decoding ({cpu:.2f} in CPU time), and {peak:.2f} GB at most.")

    os.sync()  # or writing the pictures would slow their first reading
    before = decoded()
    if options.split:
        with tempfile.TemporaryDirectory() as out:
            return report(timed("splitting", lambda: cnnviz.split(both, out))[1])
    cache = PictureCache(NoModel.of(None, print))
    stacks, reading = timed(
        "fingerprinting",
        lambda: [cache.thumbnails(part).values for part in (held_out, training)],
    )
    matches, searching = timed("searching", lambda: search(cache, *stacks))
    right = {match.query for match in matches if match.query == match.original}
    print(
        f"{len(right)} of {len(held_out[::100])} copies found, {len(matches) - len(right)} others."
    )
    return report(reading + searching)


if __name__ == "__main__":
    main()
