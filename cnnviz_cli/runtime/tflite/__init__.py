""".tflite files, on LiteRT."""
