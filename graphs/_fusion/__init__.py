"""Replaces regions of standard nodes with compiled kernels. docs/fusion.md is the guide.

For ``p = MatMul(x, w)  s = Sin(p)  y = Mul(s, s)``:

    legality      finds from the shapes that Sin and Mul can be in a region, and that MatMul is the runtime's
    partition     groups those two, which makes no cycle
    outliner      writes them as a function of p
    costs         estimates their time in the runtime, and that of the function's loops
    planner       keeps the region if it gains enough
    region_code   compiles the function
    replacement   puts one node in its place: y = Fused(p)

``fused_graph`` does this for a session or a compiled folder, and ``fused_file`` for a portable file.
``function_format`` is how a file stores a region, and ``stored_regions`` compiles those of such a file.
"""
