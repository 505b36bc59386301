from ort_lite._base.cache import read, write

__all__ = ["read", "write"]
