"""From a schedule to LLVM IR, written with the ``vectors`` layer.

For ``x / x.sum(-1, keepdims=True)`` on ``float32[n, 1000]`` and AVX-512, each module writes this part of the kernel:

    entry_point    decline unless x.shape[1] == 1000; allocate y
    groups         in parallel, for each tile of 4 rows: sums = scratch(4)
    loops              for each row: accumulate 64 lanes at a time, the last 40 under masks; fold the lanes
                       for each row: 32 lanes at a time, the last 8 under a mask:
    scope                  emit each index and value once, with sums[row] hoisted out of the loop
    memory                 load x, and store y
    functions              divide

A program with loops, branches or routines goes through ``statements``, with its arrays in ``cells``.
``elementwise_kernel`` is another way in, with no schedule, for the bodies that a library serves at any rank.
"""
