"""Defining an operator: ``onnx_op``, signatures, shape rules and the registry. Nothing here opens a session."""
