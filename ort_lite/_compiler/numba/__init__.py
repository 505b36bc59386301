"""The front end for hand-written kernels, in which numba compiles the control flow."""
