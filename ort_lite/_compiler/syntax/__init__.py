"""Rewrites a function so that its control flow calls a backend, which may run it or record it.

    for t in range(n):                def then(): return Jump.BREAK
        if x[t] < 0:                  def otherwise(): nonlocal total; total += x[t]
            break                     def body(item): nonlocal t; t = item; return backend.branch(x[t] < 0, then, ...)
        total += x[t]                 backend.iterate(range(n), body, None, [t, total])

``source`` finds the tree, ``rewrite`` and ``expressions`` change it, and ``backend`` is the interface.
"""
