"""Turns a model that the runtime refuses into one of the same meaning that it runs. ``mending`` has the order."""
