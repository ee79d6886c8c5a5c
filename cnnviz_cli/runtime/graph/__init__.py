"""The only package that imports TensorFlow or Keras."""

import os

# Read once, when Keras is imported; a user's keras.json may name another backend.
os.environ["KERAS_BACKEND"] = "tensorflow"
