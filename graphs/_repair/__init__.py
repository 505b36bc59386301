"""Turns a model that the runtime refuses, or would get wrong, into one of the same meaning that it runs.

Read in this order:

1. ``pipeline`` lists the repairs of a whole model: ``structure``, ``imports``, ``declarations``, ``locales`` and
   ``type_promotion``. Each notes what it did in ``changes``.
2. ``verdicts`` finds the nodes that are still refused, and the opset that each is written for.
3. ``node_repair`` lists the ways to serve one node: ``equivalents``, ``integers``, ``casts``, ``compiled`` and
   ``functions``. ``planner`` tries them at several opsets, and takes the best opset for the whole model.
4. ``standard_forms`` replaces custom nodes.
5. ``repair`` does all this for a file. ``diagnosis`` does it for a session and for ``inspect``, adds the fallback, and
   gives ``reports``. A session calls it through ``recovery`` and ``faulty_kernels``.
"""
