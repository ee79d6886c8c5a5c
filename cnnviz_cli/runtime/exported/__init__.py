"""What ONNX and .tflite files share. Each is a list of operations that only runs forwards."""
