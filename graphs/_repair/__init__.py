"""Turns a model that the runtime refuses into one of the same meaning that it runs. ``pipeline`` has the order."""
