"""onnxruntime-extensions as the host."""
