"""The language of hand-written kernels: the plain functions that a kernel calls, as opposed to the inline ones.

Such a function is traced too, once for each combination of its arguments' types (``functions``). First its operators,
subscripts and calls become calls of ``operations`` (``preparation``), and ``syntax`` hands its branches and loops to
``control``, which writes them as LLVM's blocks:

    total = 0                   entry:  br head
    for at in range(x.size):    head:   %total = phi double [0.0, entry], [%sum, body]
        total += x[at]          body:   %sum = fadd double %total, (fpext x[at])

``values`` says what a variable can hold, and which type it has where paths meet: here an int64 and a float64.
"""
