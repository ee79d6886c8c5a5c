"""Keras models and SavedModels: loading them, running them on TensorFlow, and converting them."""
