"""Replaces regions of standard nodes with compiled kernels. docs/fusion.md is the guide.

For ``a = Conv(x, v)  r = Relu(a)  b = Conv(r, w)  y = Hardmax(b)``:

    legality      finds from the shapes that all but Hardmax can be in a region
    layouts       has r pass with its channels last
    partition     groups the first Conv with Relu, and leaves the second alone, which makes no cycle
    outliner      writes each group as a function
    costs         estimates its time in the runtime, and that of the function's loops, with ``layer_costs``
    planner       keeps the regions that gain enough
    region_code   compiles the functions
    replacement   puts one node in the place of each: r = Fused(x, v)  b = Fused(r, w)
    packing       gives those nodes v and w in the form that their kernels take

``fused_graph`` does this for a session or a compiled folder, and ``fused_file`` for a portable file.
``inner_model`` serves the inputs that a kernel declines. ``function_format`` is how a file stores a region, and
``stored_regions`` compiles those of such a file.
"""
