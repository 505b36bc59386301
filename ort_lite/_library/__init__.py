"""The parts of ``ort_lite.export``: choosing a library's kernels, linking them, and writing compiled folders."""
