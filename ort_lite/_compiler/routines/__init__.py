"""The algorithms that are no loops over independent elements, written in the inline kernel language.

A program calls one through a ``Routine`` step. ``control`` has the variables and loops that they share.
"""
