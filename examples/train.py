"""Trains a small classifier on class folders: `python train.py MODEL.keras FOLDER...`."""

import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers

SIDE, STEPS = 64, 2400

keras.utils.set_random_seed(0)
path, *folders = sys.argv[1:]
names = sorted(folder.name for folder in Path(folders[0]).iterdir() if folder.is_dir())
files = [
    (x, i) for i, name in enumerate(names) for f in folders for x in sorted(Path(f, name).glob("*"))
]
pictures = np.array(
    [keras.utils.load_img(x, target_size=(SIDE, SIDE), interpolation="bilinear") for x, _ in files]
)
labels = np.array([index for _, index in files])

body = [keras.Input((SIDE, SIDE, 3)), layers.RandomFlip(), layers.Rescaling(1 / 127.5, -1)]
body += [layers.Conv2D(filters, 3, 2, "same", activation="relu") for filters in (16, 32, 48)]
model = keras.Sequential([*body, layers.GlobalMaxPooling2D(), layers.Dense(len(names), "softmax")])
rate = keras.optimizers.schedules.CosineDecay(4e-3, STEPS)
model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
weights = dict(enumerate(len(labels) / len(names) / np.bincount(labels)))
model.fit(pictures, labels, epochs=round(STEPS * 32 / len(labels)), class_weight=weights, verbose=0)
model.save(path)
