"""The ways in which a body gives no program, for code that must tell them apart without importing the tracer."""

from ort_lite._base.signals import is_interruption


class SizeNeeded(BaseException):
    """The body needs a number for an open size. It is no ``Exception``, so that the body does not catch it."""


def is_refusal(error: BaseException) -> bool:
    """Whether it says that the body does not compile. Any other error is one that numpy would raise too."""
    return "is_refusal" in vars(error)


def is_accident(error: BaseException) -> bool:
    """Whether another trace might not raise it. Nothing may be concluded from it, since that would be cached."""
    return isinstance(error, MemoryError) or is_interruption(error)
