"""The kernels of one node of a compiled body. The bridge asks for another when all that it has decline the shapes."""

import functools

from ort_lite._compiler.emitting.entry import CompiledProgram
from ort_lite._compiler.machine import loader
from ort_lite._compiler.program.program import Program
from ort_lite._defining.compiled_node import CompiledNode


class Variants:
    def __init__(self, node: CompiledNode, checked: bool) -> None:
        self._node, self._checked = node, checked
        usual = node.usual_programs("usual and large")
        if not usual or not node.has_fixed_shapes:
            node.check()
        self.first_address = self._load(usual[0]) if len(usual) == 1 else 0
        self.address_for = functools.lru_cache(maxsize=256)(self._address_for)

    def _address_for(self, *shapes: tuple[int, ...] | None) -> int:
        return self._load(self._node.program_for(shapes))

    def _load(self, program: Program) -> int:
        return loader.load(CompiledProgram(self._node.body.schema.title, program), self._checked)
