"""Replaces regions of standard nodes with compiled kernels. docs/fusion.md is the guide.

``survey`` learns each value's shape and each node's role, ``grouping`` finds the candidates, ``outlining`` writes one
as a function, ``costs`` judges it, and ``planning`` chooses and replaces. ``regions`` is what a function means as an
operator. ``sessions`` and ``files`` are the two ways in.
"""
