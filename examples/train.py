"""Trains a small classifier on class folders: `python train.py MODEL.keras FOLDER...`."""

import sys

import keras
import numpy as np
from keras import layers

SIDE, STEPS = 64, 2400

keras.utils.set_random_seed(0)
path, *folders = sys.argv[1:]
sets = [keras.utils.image_dataset_from_directory(x, image_size=(SIDE, SIDE)) for x in folders]
batches = [batch for one in sets for batch in one.as_numpy_iterator()]
pictures, labels = map(np.concatenate, zip(*batches, strict=True))
counts = np.bincount(labels)

body = [keras.Input((SIDE, SIDE, 3)), layers.Rescaling(1 / 127.5, -1)]
body += [layers.Conv2D(filters, 3, 2, "same", activation="relu") for filters in (16, 32, 48)]
model = keras.Sequential([*body, layers.GlobalMaxPooling2D(), layers.Dense(len(counts), "softmax")])
rate = keras.optimizers.schedules.CosineDecay(4e-3, STEPS)
model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
weights = dict(enumerate(counts.mean() / counts))
model.fit(pictures, labels, epochs=round(STEPS * 32 / len(labels)), class_weight=weights, verbose=0)
model.save(path)
