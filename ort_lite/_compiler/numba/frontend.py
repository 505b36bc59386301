"""Compiles a kernel's Python functions to LLVM with numba, stopping short of machine code.

numba would optimize and emit every function for this processor, with wrappers that need Python.
Here its modules are only collected; ``backend`` links and optimizes them once, for any target.
"""

import functools
import inspect
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numba  # noqa: F401 (before its parts, or this could deadlock with another thread's import)
from llvmlite import ir
from numba.core import compiler, errors, funcdesc, registry, typed_passes, untyped_passes
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import LoweringPass, PassManager, register_pass

from ort_lite._compiler.numba.conversions import from_numba, to_numba, type_of
from ort_lite._compiler.numba.inference import TypingContext
from ort_lite._compiler.numba.lowering import KernelLowering
from ort_lite._compiler.vectors import trace

_NOISE = re.compile(
    r"\x1b\[[0-9;]*m|^(Failed in .* pipeline|During: |This error may have been caused).*$", re.MULTILINE
)
_CANDIDATES = re.compile(r"There are \d+ candidate implementations.*(?=\nFile )", re.DOTALL)
_NO_ARRAYS = "A kernel has no numpy arrays: it has numbers, vectors, its tensors, and kernels.scratch."


class _Collector:
    """Stands in for numba's code library."""

    def __init__(self, unit: trace.Unit) -> None:
        self.unit = unit
        self.numbers = itertools.count()  # for names that are the same in every compilation

    def create_ir_module(self, name: str) -> Any:
        return ir.Module()  # the name counts compilations, and would make the same kernel read differently each time

    def add_ir_module(self, module: Any) -> None:
        self.unit.modules.append(module)

    def add_linking_library(self, library: Any) -> None:
        """One of numba's own implementations, such as that of ``divmod``."""
        if library is not self and (module := library._get_module_for_linking()) not in self.unit.modules:
            self.unit.modules.append(module)


@register_pass(mutates_CFG=True, analysis_only=False)
class _Lower(LoweringPass):
    _name = "ort_lite_lowering"

    def __init__(self) -> None:
        LoweringPass.__init__(self)

    def run_pass(self, state: Any) -> bool:
        state.cr = funcdesc.PythonFunctionDescriptor.from_specialized_function(
            state.func_ir, state.typemap, state.return_type, state.calltypes,
            mangler=lambda name, *unused, **ignored: f"{name}.{next(state.library.numbers)}",
            inline=False, noalias=False, abi_tags=(),
        )  # fmt: skip
        with state.targetctx.push_code_library(state.library):
            lowering = KernelLowering(state.targetctx, state.library, state.cr, state.func_ir, metadata=state.metadata)
            lowering.unit = state.library.unit
            lowering.lower()
        return True


class _Pipeline(compiler.CompilerBase):
    """Only the passes that kernels need."""

    def define_pipelines(self) -> list[Any]:
        passes = PassManager("kernel")
        for compiler_pass in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            untyped_passes.IRProcessing,
            untyped_passes.GenericRewrites,
            untyped_passes.RewriteDynamicRaises,
            untyped_passes.DeadBranchPrune,
            untyped_passes.ReconstructSSA,
            typed_passes.NopythonTypeInference,
            typed_passes.PreLowerStripPhis,
            _Lower,
        ):
            passes.add_pass(compiler_pass, compiler_pass.name())
        passes.finalize()
        return [passes]


@functools.cache
def _typing_context() -> TypingContext:
    return TypingContext()


class Helpers:
    """The compiled functions of one unit, one for each combination of argument types."""

    def __init__(self, unit: trace.Unit) -> None:
        self._collector = _Collector(unit)
        self._context = registry.cpu_target.target_context
        self._typing = _typing_context()
        self._typing.start(unit, self._context)
        self._typing.refresh()  # these two import the rest of numba
        self._context.refresh()
        self._compiled: dict[Any, Any] = {}

    def call(self, function: Callable[..., Any], arguments: Sequence[Any], constants: Mapping[str, Any]) -> Any:
        """Integers passed by keyword stay compile-time constants in the function."""
        bound = inspect.signature(function).bind(*arguments, **constants)
        bound.apply_defaults()
        argument_types = tuple(type_of(item, literal=name in constants) for name, item in bound.arguments.items())
        compiled, code = self._compile(function, argument_types), trace.builder()
        values = [to_numba(self._context, *pair) for pair in zip(bound.arguments.values(), argument_types, strict=True)]
        declared = self._context.declare_function(code.module, compiled)
        status, result = self._context.call_conv.call_function(code, declared, compiled.restype, argument_types, values)
        trace.return_if(status.is_error)
        return from_numba(self._context, result, compiled.restype)

    def _compile(self, function: Callable[..., Any], argument_types: tuple[Any, ...]) -> Any:
        key = function, argument_types
        if key not in self._compiled:
            self._compiled[key] = TypeError(f"{function.__name__} calls itself, and kernels cannot recurse")
            flags = compiler.Flags()
            flags.nrt, flags.error_model, flags.no_compile = False, "numpy", True
            flags.boundscheck = self._collector.unit.checked  # for a global array, which numba indexes itself
            try:
                with global_compiler_lock:
                    self._compiled[key] = compiler.compile_extra(
                        self._typing,
                        self._context,
                        function,
                        argument_types,
                        None,
                        flags,
                        {},
                        self._collector,
                        _Pipeline,
                    )
            except (errors.NumbaError, errors.UnsupportedBytecodeError, errors.NumbaRuntimeError) as error:
                reason = re.sub(r"\n\s*\n", "\n", _NOISE.sub("", str(error))).strip()
                reason = _CANDIDATES.sub(_NO_ARRAYS, reason)
                self._compiled[key] = TypeError(f"{function.__name__} does not compile: {reason}")
            except Exception as error:
                self._compiled[key] = error
        if isinstance(self._compiled[key], Exception):
            raise self._compiled[key]
        return self._compiled[key]
