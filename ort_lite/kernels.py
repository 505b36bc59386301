"""What a hand-written kernel is made of. docs/kernels.md is the reference.

A kernel's resize step runs once a run. It checks shapes with ``require``, allocates its outputs, and
hands ranges of work to a run step through ``parallel``. Any plain function that it calls is compiled too.
"""

from ort_lite._compiler.kernels.arguments import Output, Variadic
from ort_lite._compiler.kernels.elementwise import converted, elementwise
from ort_lite._compiler.kernels.resources import local, parallel, scratch
from ort_lite._compiler.kernels.shape import Shape
from ort_lite._compiler.kernels.sorting import partition, sort
from ort_lite._compiler.kernels.tensor import Tensor
from ort_lite._compiler.vectors.trace import inline

__all__ = [
    "Output",
    "Shape",
    "Tensor",
    "Variadic",
    "converted",
    "elementwise",
    "inline",
    "local",
    "parallel",
    "partition",
    "scratch",
    "sort",
]
