"""From a program to loops. Every choice here affects only speed, and depends on the program and the processor alone.

    >>> import numpy as np
    >>> from ort_lite._compiler.program import steps
    >>> from ort_lite._compiler.program.program import Program
    >>> from ort_lite._compiler.scheduling.schedule import schedule
    >>> from ort_lite._compiler.vectors.target import portable_targets
    >>> x = steps.Input((), np.dtype(np.float32), (512, 1000), 0)
    >>> sums = steps.reduce(np.add, x, [1])
    >>> y = steps.Map((x, sums), x.dtype, x.shape, np.divide)
    >>> (group,) = schedule(Program((), (), (), (), (y,)), portable_targets("x86_64")["avx512"]).groups

Both steps share the loop over rows, which is cut into tiles of 4. A thread sums a tile's rows into a scratch buffer,
and divides them while they are still in the cache. Each stage vectorizes its loop over columns:

    >>> [(axis.extent, axis.tile) for axis in group.axes]
    [(512, 4)]
    >>> [(stage.scratch_shape, stage.nests[0].vector.extent, stage.nests[0].lanes) for stage in group.stages]
    [((4,), 1000, 64), (None, 1000, 32)]

``schedule`` runs the passes in this order:

1. ``idioms`` picks quicker functions, and ``split_reduction`` cuts a long reduction into blocks for the threads.
2. ``materialization`` picks the steps that are stored. All others are inlined into their consumers.
3. ``nests`` lowers each stored step to a nest of loops around a ``loop_body``.
4. ``loop_fusion`` moves producers into the loops of their consumer.
5. ``tiling`` cuts those loops into tiles, and ``prefetch`` asks for the next tile's memory.
6. ``vectorization`` picks each nest's vector loop and register block, with ``loop_transforms``.

A contraction makes its own tiles. ``epilogues`` adds the maps after it, and ``chains`` the contractions after those.

That is all for a straight program. ``sequencing`` turns any other into ``statements``, and ``storing`` calls
``schedule`` for the steps between its barriers. ``liveness`` and ``updates`` let it write in place, and ``interchange``
and ``independence`` find work for the threads in a loop.
"""
