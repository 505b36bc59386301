"""What all stand-ins for arrays and numbers share: they pass for the real thing in a test of types.

``isinstance``, ``match``, ``singledispatch`` and abstract classes all ask an object for its ``__class__``, whatever
module they stand in. So that is where a stand-in answers ``np.ndarray`` or ``int``.
"""

import sys
from types import FrameType
from typing import Any

from ort_lite._compiler import bytecode
from ort_lite._compiler.reachability import is_compilers, is_installed
from ort_lite._compiler.tracing.assumptions import current_assumptions, refuse
from ort_lite._compiler.type_tests import StandIn

ARITHMETIC_METHODS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor")


class Recorded(StandIn):
    """What a body gets in place of an array, or of a number that only a run will show."""

    __array_priority__ = 100

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        asker = sys._getframe(1)
        module = asker.f_globals.get("__name__")
        if is_compilers(module):
            return type(self)
        if module in ("abc", "typing") and asker.f_code.co_name == "__instancecheck__":
            self._refuse_if_mistaken_for(asker.f_locals["cls"])
        return self.real_type

    @staticmethod
    def is_only_shown(caller: FrameType) -> bool:
        """Whether the text that this frame asks for goes into a message. It lacks the data, so no more may be done."""
        is_in_a_body = current_assumptions.get(None) and not is_installed(caller.f_globals)
        return not is_in_a_body or bytecode.discards_result(caller.f_code, caller.f_lasti)

    def __copy__(self) -> Any:
        """A number cannot change, so it is its own copy."""
        return self if self.real_type in (bool, int, float) else refuse("copy.copy of this array")

    def __deepcopy__(self, memo: Any) -> Any:
        return self.__copy__()

    def _refuse_if_mistaken_for(self, abstract: Any) -> None:
        """An abstract class also accepts an object for the methods of its actual class."""
        try:
            is_mistaken = issubclass(type(self), abstract) and not issubclass(self.real_type, abstract)
        except TypeError:  # a protocol with attributes, which are looked up on the object
            return
        if is_mistaken:
            refuse(f"a test for {abstract.__name__}", "test for int, float, np.generic or np.ndarray")


class Intercepting(Recorded):
    """One that no recording form knows. A call that has it among its arguments goes to the form of its class."""


class Proxy:
    """It stands for a function or a module, so the body may set its attributes."""
