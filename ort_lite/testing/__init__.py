"""One call that tests an operator through real sessions."""

from ort_lite.testing._check import check_op

__all__ = ["check_op"]
