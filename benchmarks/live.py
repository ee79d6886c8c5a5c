"""A repeat Grad-CAM of a live ResNet-50, against the GradientTape recipe, and its memory.

python live.py [CALLS]
"""

import statistics
import sys
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from PIL import Image
from plain_keras import DEVIATION, MEAN, resnet50

import cnnviz_cli as cnnviz

ROUNDS = 15
PHOTO = Path(__file__).parents[1] / "sample_images" / "chelsea.png"


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**20


def main(calls=1000):
    model = resnet50(224)
    model.layers[-1].activation = None
    image = np.asarray(Image.open(PHOTO).convert("RGB").resize((224, 224)))
    both = keras.Model(model.input, [model.get_layer("layer4.2").output, model.output])
    lens = cnnviz.load(model, preprocess="imagenet", output="logits")

    def recipe():
        with tf.GradientTape() as tape:
            maps, logits = both((np.float32(image[None]) / 255 - MEAN) / DEVIATION)
            score = logits[:, tf.argmax(logits[0])]
        weights = tf.reduce_mean(tape.gradient(score, maps), (0, 1, 2))
        heat = np.maximum(tf.reduce_sum(maps[0] * weights, -1), 0)
        return heat / heat.max()

    def ours():
        return lens.gradcam(image).heatmap

    print(f"largest difference {np.abs(recipe() - ours()).max():.1e}")
    times = {recipe: [], ours: []}
    for _ in range(ROUNDS):  # in turns, so that both meet the same load
        for function, taken in times.items():
            start = time.perf_counter(), time.process_time()
            function()
            taken.append((time.perf_counter() - start[0], time.process_time() - start[1]))
    for function, taken in times.items():
        wall, cpu = (1000 * statistics.median(column) for column in zip(*taken, strict=True))
        print(f"{function.__name__:6} {wall:.0f} ms, {cpu:.0f} ms of CPU time", flush=True)
    for call in range(int(calls) + 1):
        if call % 250 == 0:
            print(f"after {call} more calls: {resident_megabytes():.0f} MB", flush=True)
        ours()


if __name__ == "__main__":
    main(*sys.argv[1:])
