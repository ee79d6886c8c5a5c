"""What ONNX and .tflite files share: a list of operations, which runs forwards only."""
