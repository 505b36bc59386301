"""The parts of ``ort_lite.export``: which kernels a library needs, and linking them with the bridge."""
