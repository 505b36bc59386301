"""Working with onnxruntime-extensions: beside its library, and with it as the host."""
