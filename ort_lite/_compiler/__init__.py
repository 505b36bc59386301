"""Compiles kernels to machine code.

numba compiles the control flow. Everything else (vectors, tensors, the bridge's services) is a
plain Python object whose methods write LLVM instructions when they run: see ``trace``.
"""
