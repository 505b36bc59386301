"""Hosting operators in an ONNX Runtime session."""
