"""The standard patterns that the built-in operators can replace. One family a file.

A rule only matches. It gives a ``Match``, or raises ``NoMatch`` with the reason.
"""

from ort_lite.graphs._rewrites.rules import gather, log_softmax, power, roi_pooling, unbind

ONE_FOR_ONE = {
    "Gather": gather.convert,
    "LogSoftmax": log_softmax.convert,
    "MaxRoiPool": roi_pooling.convert,
    "Pow": power.convert,
}

__all__ = ["ONE_FOR_ONE", "gather", "log_softmax", "power", "roi_pooling", "unbind"]
