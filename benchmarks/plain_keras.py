"""The classic recipes as a notebook runs them, on cnnviz's ResNet-50 weights.

python plain_keras.py gradcam OUT IMAGE...
python plain_keras.py filters OUT LAYER COUNT
"""

import sys
from pathlib import Path

import keras
import matplotlib
import numpy as np
import tensorflow as tf

from cnnviz_cli.runtime.keras.resnet import build_resnet
from cnnviz_cli.runtime.locating import locate
from cnnviz_cli.support.arrays import Size

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def resnet50(side):
    _, weights = locate("resnet50", None, False, print)
    return build_resnet("resnet50", Size(side, side), weights)


def gradcam(out, *paths):
    model = resnet50(224)
    model.layers[-1].activation = None
    both = keras.Model(model.input, [model.get_layer("layer4.2").output, model.output])
    jet = matplotlib.colormaps["jet"](np.arange(256))[:, :3]
    for number, path in enumerate(paths):
        small = keras.utils.img_to_array(keras.utils.load_img(path, target_size=(224, 224)))
        with tf.GradientTape() as tape:
            maps, logits = both((small[None] / 255 - MEAN) / DEVIATION)
            score = logits[:, tf.argmax(logits[0])]
        weights = tf.reduce_mean(tape.gradient(score, maps), (0, 1, 2))
        heat = np.maximum(tf.reduce_sum(maps[0] * weights, -1), 0)
        photo = keras.utils.load_img(path)
        coloured = keras.utils.array_to_img(jet[np.uint8(255 * heat / heat.max())])
        mixed = 0.4 * np.float32(coloured.resize(photo.size)) + np.float32(photo)
        keras.utils.array_to_img(mixed).save(Path(out, f"{number}.png"))


def filters(out, layer, count):
    model = resnet50(200)
    features = keras.Model(model.input, model.get_layer(layer).output)

    @tf.function
    def step(image, index):
        with tf.GradientTape() as tape:
            tape.watch(image)
            objective = tf.reduce_mean(features(image)[:, 2:-2, 2:-2, index])
        return image + 10 * tf.math.l2_normalize(tape.gradient(objective, image))

    sheet = np.zeros((8 * 155 - 5, 8 * 155 - 5, 3), np.uint8)
    for index in range(int(count)):
        image = tf.random.uniform((1, 200, 200, 3), 0.4, 0.6)
        for _ in range(30):
            image = step(image, index)
        image = image[0].numpy()
        tile = np.clip((image - image.mean()) / image.std() * 64 + 128, 0, 255)[25:-25, 25:-25]
        top, left = 155 * (index // 8), 155 * (index % 8)
        sheet[top : top + 150, left : left + 150] = tile
    keras.utils.save_img(Path(out, f"filters_for_layer_{layer}.png"), sheet, scale=False)


if __name__ == "__main__":
    Path(sys.argv[2]).mkdir(parents=True, exist_ok=True)
    {"gradcam": gradcam, "filters": filters}[sys.argv[1]](*sys.argv[2:])
