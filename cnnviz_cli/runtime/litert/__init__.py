"""Running LiteRT programs, which needs no TensorFlow."""
