"""The reference runtime: the live Keras model, and what is measured on it."""

import os
import platform

# Read once, when Keras is imported; a user's keras.json may name another backend.
os.environ["KERAS_BACKEND"] = "tensorflow"
# TensorFlow leaves oneDNN off on older CPUs, and with it channels-first and grouped convolutions.
if platform.machine() in ("x86_64", "AMD64"):
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
