"""Code generation for kernels: an operation on our objects is traced into numba's function."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from numba.core import ir, lowering

from ort_lite._compiler.numba.conversions import CompileTime, from_numba, is_ours, to_numba
from ort_lite._compiler.numba.inference import apply, is_traced
from ort_lite._compiler.vectors import failure, trace


class KernelLowering(lowering.Lower):
    unit: trace.Unit

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        place = f" ({self.loc.filename}:{self.loc.line} in {self.func_ir.func_id.func_name})"
        with trace.tracing(trace.Trace(self.unit, self.builder, place)):
            yield

    def _object(self, variable: Any) -> Any:
        return from_numba(self.context, self.loadvar(variable.name), self.typeof(variable.name))

    def _traced(self, result_type: Any, operation: Callable[..., Any], operands: Sequence[Any]) -> Any:
        with self._tracing():
            return to_numba(self.context, operation(*map(self._object, operands)), result_type)

    def lower_assign(self, result_type: Any, assignment: Any) -> Any:
        if isinstance(result_type, CompileTime) and isinstance(assignment.value, ir.Global | ir.FreeVar):
            return self.context.get_dummy_value()
        return super().lower_assign(result_type, assignment)

    def lower_inst(self, statement: Any) -> None:
        if isinstance(statement, ir.SetItem | ir.StaticSetItem) and is_ours(self.typeof(statement.target.name)):
            position = statement.index_var if isinstance(statement, ir.StaticSetItem) else statement.index
            with self._tracing():
                self._object(statement.target)[self._object(position)] = self._object(statement.value)
        else:
            super().lower_inst(statement)

    def lower_expr(self, result_type: Any, expression: Any) -> Any:
        if expression.op == "call":
            return self._lower_call(result_type, expression)
        if expression.op == "getattr":
            if is_ours(self.typeof(expression.value.name)):
                return self._traced(result_type, lambda owner: getattr(owner, expression.attr), [expression.value])
            if isinstance(result_type, CompileTime):
                return self.context.get_dummy_value()
        function, operands = _as_operator(expression)
        if function and is_traced(function, [self.typeof(operand.name) for operand in operands]):
            return self._traced(result_type, function, operands)
        return super().lower_expr(result_type, expression)

    def _lower_call(self, result_type: Any, call: Any) -> Any:
        operands = [*call.args, *(variable for _, variable in call.kws)]
        if not is_traced(self.typeof(call.func.name), [self.typeof(operand.name) for operand in operands]):
            return super().lower_expr(result_type, call)
        with self._tracing():
            rest = self._object(call.vararg) if call.vararg else ()
            named = {name: self._object(variable) for name, variable in call.kws}
            result = apply(self._object(call.func), *map(self._object, call.args), *rest, **named)
            return to_numba(self.context, result, result_type)

    def return_exception(self, exception_class: Any, exc_args: Any = None, loc: Any = None) -> None:
        """numba would pickle the exception, and only Python could read that."""
        with self._tracing():
            name = getattr(exception_class, "__name__", "RuntimeError")
            failure.fail(f"{name}: {', '.join(map(str, exc_args or ()))}{trace.current().place}")

    def return_dynamic_exception(self, *unused: Any, **ignored: Any) -> None:
        raise TypeError("a kernel can raise only a constant message; use require(condition, 'text {}', value)")


def _as_operator(expression: Any) -> tuple[Any, list[Any]]:
    if expression.op in ("binop", "inplace_binop"):
        function = expression.fn if expression.op == "binop" else expression.immutable_fn
        return function, [expression.lhs, expression.rhs]
    if expression.op == "unary":
        return expression.fn, [expression.value]
    if expression.op in ("getitem", "static_getitem"):
        position = expression.index if expression.op == "getitem" else expression.index_var
        return (operator.getitem, [expression.value, position]) if position else (None, [])
    return None, []
