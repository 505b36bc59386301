"""Loads operators into ONNX Runtime. A ``Host`` does so for one session: ``bridge`` or ``extensions``."""
