"""cnnviz against a plain Keras script and pytorch-grad-cam: whole processes, in turns.

It prints the first table of docs/speed.md, and takes about six minutes on two cores.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from timing import CNNVIZ, PLAIN, hardware, photos_in, run

HERE = Path(__file__).parent
PEER_PACKAGES = ["torch==2.14.1", "torchvision==0.29.1", "timm", "grad-cam"]
ROWS = [
    ("The default model's first call", "first", "plain"),
    ("Its second call", "second", "plain"),
    ("A repeat call", "repeat", "torch"),
    ("300 photos", "folder", "torch folder"),
    ("300 photos with `--fast`", "fast folder", "torch folder"),
    ("The same network from the hub, a repeat call", "hub repeat", "torch"),
    ("The same network as a `.keras` file, the first call", "own first", "plain own"),
    ("Its second call, which compiles", "own second", "plain own"),
]


def peer_python():
    """pytorch-grad-cam gets an environment of its own, and is never a dependency."""
    home = HERE.parent / ".venv-peer"
    if not (home / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([home / "bin/pip", "install", "--quiet", *PEER_PACKAGES], check=True)
        (home / "ready").touch()
    return home / "bin/python"


def measure(photos, scratch, peer, rounds):
    """Return the runs of each contestant."""
    many, out, photo, own = scratch / "many", scratch / "out", photos[0], scratch / "own.keras"
    many.mkdir()
    for number in range(300):
        source = photos[number % len(photos)]
        shutil.copy(source, many / f"{number:03}{source.suffix}")
    run(*PLAIN, "--save", own)
    gradcam, torch = [*CNNVIZ, "gradcam", "-o", out], [peer, HERE / "torch_gradcam.py", out]
    own_model = ["-m", own, "--preprocess", "imagenet"]

    def cold(*options):
        shutil.rmtree(scratch / "cold", ignore_errors=True)
        return again(*options)

    def again(*options):
        return run(*gradcam, photo, *options, CNNVIZ_CACHE_DIR=str(scratch / "cold"))

    contestants = {
        "first": cold,
        "second": again,
        "repeat": lambda: run(*gradcam, photo),
        "own first": lambda: cold(*own_model),
        "own second": lambda: again(*own_model),
        "hub repeat": lambda: run(*gradcam, photo, "-m", "timm/resnet50.a1_in1k"),
        "folder": lambda: run(*gradcam, many),
        "fast folder": lambda: run(*gradcam, many, "--fast"),
        "plain": lambda: run(*PLAIN, out, photo),
        "plain own": lambda: run(*PLAIN, out, photo, "--model", own),
        "torch": lambda: run(*torch, photo, HF_HUB_OFFLINE="1"),
        "torch folder": lambda: run(*torch, *photos_in(many), HF_HUB_OFFLINE="1"),
    }
    # Untimed: these download, compile and warm the disk.
    for name in ("repeat", "hub repeat", "hub repeat", "hub repeat", "torch"):
        contestants[name]()
    runs = {name: [] for name in contestants}
    for turn in range(rounds):
        for name, start in contestants.items():
            if name != "torch folder" or turn == rounds // 2:  # it takes a minute
                runs[name].append(result := start())
                print(f"{name}: {result.seconds:.2f} s", file=sys.stderr)
    return runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of photos")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", type=Path, help="a Python that has pytorch-grad-cam and timm")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CNNVIZ_CACHE_DIR"] = f"{scratch}/cache"
        runs = measure(
            photos_in(options.photos), Path(scratch), options.peer or peer_python(), options.rounds
        )
    seconds = {name: median(done.seconds for done in found) for name, found in runs.items()}

    def cell(name):
        return f"{seconds[name]:.2f} s, {median(done.megabytes for done in runs[name]):,.0f} MB"

    print(f"{hardware()}\n\n| `gradcam` | cnnviz | Rival | Its time | Times quicker |")
    print("|---|---|---|---|---|")
    for title, ours, rival in ROWS:
        who = "pytorch-grad-cam" if rival.startswith("torch") else "Keras script"
        ratio = seconds[rival] / seconds[ours]
        print(f"| {title} | {cell(ours)} | {who} | {cell(rival)} | {ratio:.1f} |")


if __name__ == "__main__":
    main()
