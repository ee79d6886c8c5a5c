"""The reference runtime: the live Keras model, and what is measured on it."""

import os

# Read once, when Keras is imported; a user's keras.json may name another backend.
os.environ["KERAS_BACKEND"] = "tensorflow"
