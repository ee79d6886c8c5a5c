"""cnnviz against a plain Keras script and pytorch-grad-cam: whole processes, in turns."""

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


def peer_python():
    """pytorch-grad-cam gets an environment of its own, and is never a dependency."""
    home = HERE.parent / ".venv-peer"
    if not (home / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([home / "bin/pip", "install", "--quiet", *PEER_PACKAGES], check=True)
        (home / "ready").touch()
    return home / "bin/python"


def measure(photos, scratch, peer, rounds):
    """Each job's runs, by contestant."""
    many = scratch / "many"
    many.mkdir()
    for number in range(300):
        photo = photos[number % len(photos)]
        shutil.copy(photo, many / f"{number:03}{photo.suffix}")
    out, one = scratch / "out", photos[0]
    torch = [peer, HERE / "torch_gradcam.py", out]

    def first(*options):
        cache = tempfile.mkdtemp(dir=scratch)
        return run(*CNNVIZ, "gradcam", one, "-o", out, *options, CNNVIZ_CACHE_DIR=cache)

    jobs = {
        "one": {
            "repeat": lambda: run(*CNNVIZ, "gradcam", one, "-o", out),
            "first": first,
            "first guided": lambda: first("--method", "guided"),
            "first, another layer": lambda: first("--layer", "layer3.5"),
            "plain": lambda: run(*PLAIN, out, one),
            "torch": lambda: run(*torch, one, HF_HUB_OFFLINE="1"),
        },
        "folder": {
            "default": lambda: run(*CNNVIZ, "gradcam", many, "-o", out),
            "--fast": lambda: run(*CNNVIZ, "gradcam", many, "-o", out, "--fast"),
            "torch": lambda: run(*torch, *photos_in(many), HF_HUB_OFFLINE="1"),
        },
    }
    for name in ("repeat", "repeat", "torch"):  # untimed: downloads, compiles and warms the disk
        jobs["one"][name]()
    runs = {}
    for job, contestants in jobs.items():
        for _ in range(rounds):
            for name, start in contestants.items():
                runs.setdefault((job, name), []).append(result := start())
                print(
                    f"{job}, {name}: {result.seconds:.2f} s, {result.megabytes:.0f} MB",
                    file=sys.stderr,
                )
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
    seconds = {key: median(one.seconds for one in found) for key, found in runs.items()}
    memory = {key: median(one.megabytes for one in found) for key, found in runs.items()}
    print(f"{hardware()}\n\n| Job | cnnviz | Rival | Rival's time ÷ cnnviz's |\n|---|---|---|---|")
    for ours, name in [
        (("one", "repeat"), "plain"),
        (("one", "repeat"), "torch"),
        (("one", "first"), "plain"),
        (("one", "first guided"), "plain"),
        (("one", "first, another layer"), "plain"),
        (("folder", "default"), "torch"),
        (("folder", "--fast"), "torch"),
    ]:
        job, rival = ", ".join(ours), (ours[0], name)
        print(
            f"| {job} | {seconds[ours]:.2f} s, {memory[ours]:.0f} MB "
            f"| {rival[1]}: {seconds[rival]:.2f} s, {memory[rival]:.0f} MB "
            f"| {seconds[rival] / seconds[ours]:.2f} |"
        )


if __name__ == "__main__":
    main()
