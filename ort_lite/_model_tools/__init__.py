"""``inspect`` and ``optimize``, which open a real session to learn what becomes of a model."""

import ort_lite.graphs  # noqa: F401  first, since it lists these modules' names and they import its parts
