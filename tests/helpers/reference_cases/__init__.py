"""Generated nodes for each operator that the fallback serves. A recipe takes a ``Draw`` and returns a ``Case``."""

from reference_cases import classical, elementwise, layout, networks, quantized, spatial  # noqa: F401
from reference_cases.drawing import RECIPES, Case, Draw

__all__ = ["RECIPES", "Case", "Draw"]
