"""The reference runtime: the live Keras model, and what is measured on it."""
