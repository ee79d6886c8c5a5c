"""What a repeat call on a volume costs besides its passes, and the memory of a long video.

    python benchmarks/stacks.py SCAN.nii.gz [LONG_VIDEO]

The scan must hold bytes. Its model is a Keras one of 128×128×64 voxels, with seeded weights.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = """
import keras
from keras import layers

keras.utils.set_random_seed(0)
stages = [
    layer
    for width in (16, 32, 64, 128)
    for layer in (layers.Conv3D(width, 3, activation="relu"), layers.MaxPool3D(2))
]
head = [layers.GlobalAveragePooling3D(), layers.Dense(1, activation="sigmoid")]
keras.Sequential([keras.Input((128, 128, 64, 1)), *stages, *head]).save("model.keras")
"""
# The command line, which notes the seconds of each pass and the most memory so far.
WATCHED = """
import resource, time
from cnnviz_cli.__main__ import main
from cnnviz_cli.runtime.litert.program import CompiledProgram

run, log = CompiledProgram.run, open("passes.txt", "w", 1)

def timed(program, inputs):
    start, outputs = time.perf_counter(), run(program, inputs)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(time.perf_counter() - start, peak, file=log)
    return outputs

CompiledProgram.run = timed
main()
"""
PICTURE_MODEL = Path(__file__).parents[1] / "tests/data/user-models/sequential.keras"


def measured(folder, *arguments):
    start = time.perf_counter()
    command = [sys.executable, "-c", WATCHED, "gradcam", *map(str, arguments), "--quiet"]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    seconds, lines = (
        time.perf_counter() - start,
        Path(folder, "passes.txt").read_text().splitlines(),
    )
    passes = [list(map(float, line.split())) for line in lines] or [[0, 0]]
    return f"{seconds:.2f} s, {sum(x for x, _ in passes):.2f} s in passes, {passes[-1][1]:.0f} MB"


def main(scan, video=None):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-c", MODEL], cwd=folder, check=True, capture_output=True)
        for method in ("gradcam", "smoothgrad"):
            arguments = [scan, "-m", "model.keras", "--preprocess", "unit", "--method", method]
            *_, repeat = (measured(folder, *arguments) for _ in range(3))
            print(f"{method}: {repeat}", flush=True)
        if video:
            measured(folder, video, "-m", PICTURE_MODEL, "--frames", ":2")  # which compiles
            print(f"video: {measured(folder, video, '-m', PICTURE_MODEL)}")


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
