"""The classic Grad-CAM recipe as a notebook runs it, on cnnviz's ResNet-50 weights.

python plain_keras.py OUT IMAGE... [--model FILE.keras]
python plain_keras.py --save FILE.keras
"""

import argparse
from pathlib import Path

import keras
import matplotlib
import numpy as np
import tensorflow as tf

from cnnviz_cli.runtime.keras.applications import build_resnet
from cnnviz_cli.runtime.opening import locate
from cnnviz_cli.support.arrays import Size

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def resnet50(side):
    _, weights = locate("resnet50", None, False, print)
    return build_resnet("resnet50", Size(side, side), weights)


def gradcam(model, out, paths):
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("images", nargs="*")
    parser.add_argument("--model", help="load this file, and do not build the network")
    parser.add_argument("--save", action="store_true", help="only save the network to OUT")
    options = parser.parse_args()
    model = keras.models.load_model(options.model) if options.model else resnet50(224)
    if options.save:
        model.save(options.out)
    else:
        options.out.mkdir(parents=True, exist_ok=True)
        gradcam(model, options.out, options.images)


if __name__ == "__main__":
    main()
