"""Hosting operators in an ONNX Runtime session.

``session`` hands a model to ``opening``, which passes it as a ``Draft`` through its steps, and through
``remedies`` if the runtime refuses it. A ``Host`` then serves the operators: ``bridge`` or ``extensions``.
"""
