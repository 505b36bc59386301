"""Compiles numpy bodies and hand-written kernels to machine code. A body passes through these folders in order:

    tracing ─▶ program ─▶ scheduling ─▶ codegen ─▶ machine
                  └─▶ standard_form (ONNX nodes, in place of machine code)

A hand-written kernel goes from ``language`` straight to ``machine``. Both ways have their control flow rewritten by
``syntax``, and write LLVM through ``vectors``, ``maths`` and ``kernels``: plain Python objects whose methods emit
instructions when they run.
"""
