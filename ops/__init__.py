"""The built-in operators, in the domain ``ai.ortlite``. docs/operators.md defines them.

Each private module or package here holds one: its numpy body, shape rule, standard form and compiled kernel.
"""

import importlib
import pkgutil
from typing import TYPE_CHECKING

from ort_lite import Operator

if TYPE_CHECKING:
    from ort_lite.ops._gather import gather as gather
    from ort_lite.ops._log_softmax import log_softmax as log_softmax
    from ort_lite.ops._pow_fusion import pow_fusion as pow_fusion
    from ort_lite.ops._roi_pooling import roi_pooling as roi_pooling
    from ort_lite.ops._unstack import unstack as unstack
else:
    _operators = {
        name: member
        for module in pkgutil.iter_modules(__path__)
        if module.name != "_foreign"
        for name, member in vars(importlib.import_module(f"{__name__}.{module.name}")).items()
        if isinstance(member, Operator)
    }
    globals().update(_operators)
    __all__ = sorted(_operators)
