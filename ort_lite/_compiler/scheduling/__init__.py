"""From a program to loops: what is kept in memory, which loops share a tile, and which axis fills a vector.

Every choice here affects only speed, and depends on the program and the processor alone.
"""
