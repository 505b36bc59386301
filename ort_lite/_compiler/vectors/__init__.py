"""Emitting LLVM: the trace that collects instructions, and the vector type whose methods write them."""
