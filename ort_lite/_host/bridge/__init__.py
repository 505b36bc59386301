"""The Python side of the bridge, which is the default host."""
