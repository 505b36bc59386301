"""From LLVM IR to machine code in this process: optimizing, caching and loading.

``loader.load(job, checked)`` gives the address of a kernel's entry point. The cache has two levels:

    job ─ fingerprint ─▶ "kernel_3f9a…"    on a hit, nothing is emitted
    job ─ emit ─▶ IR ─▶ "code_81c2…"       on a hit, nothing is optimized
    IR ─ optimizer ─▶ object file          stored under the second key, whose name is stored under the first

So a new comment in a kernel's file, or a new numpy, costs emitting the IR again, but not compiling it.
``linking`` then maps the object file. Only ``optimizer`` imports LLVM, so a hit does not load it. For a model with
many kernels, ``workers`` runs it in other processes.
"""
