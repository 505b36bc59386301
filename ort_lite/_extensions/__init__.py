"""Working with onnxruntime-extensions: its declarations, its library, and it as a host."""
