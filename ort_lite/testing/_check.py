"""Compares everything that is attached to an operator with its body."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from ort_lite import InferenceSession, TensorSpec, graphs, operators
from ort_lite._base.dependencies import check_runtime_version
from ort_lite._base.element_types import STRING, canonical
from ort_lite._custom_ops.operator import AnyOperator
from ort_lite.ops import _foreign
from ort_lite.testing import _cases, _compiled
from ort_lite.testing._cases import Case

_TOLERANCES = {2: 4e-3, 4: 1e-5, 8: 1e-12}  # by item size
_MOST_OUTPUTS = 100
_LONGEST_PLAIN_SUM = 2000  # the runtime adds one by one, which over a longer axis loses more than the tolerance


class _Fault(Exception):
    pass


def check_op(
    operator: AnyOperator,
    /,
    *inputs: Any,
    threads: Sequence[int] = (1, 2, 5),
    tolerance: float | None = None,
    **attributes: Any,
) -> None:
    """Raise ``AssertionError``, with the smallest failing input, unless every path agrees with the body.

    The paths are the numpy path, the compiled kernel (with bounds checks first), the shape rule and the
    standard form. Given ``inputs`` are also tried in other types and sizes; without any, they are generated.
    Where the body raises, a session must raise too. Floats may differ by ``tolerance``, relative to the
    larger of 1 and their size: by default 4e-3, 1e-5 and 1e-12 for 16, 32 and 64 bits. With
    ``compiled=True`` they may also differ by as much as that change in the inputs would make, since sums can cancel.
    """
    check_runtime_version()
    name = operator.schema.key
    is_foreign = name[1] in _foreign.names_in(name[0]) and operator is _foreign.load(*name)
    if operator not in operators() and not is_foreign:
        raise ValueError(f"{operator!r} is not a registered operator, or has been redefined since")
    checker = _Checker(operator, attributes, threads, tolerance)
    example = _cases.as_case(operator.schema.padded(inputs))
    if inputs:
        checker.call_body(example)  # an example that the body refuses is the caller's mistake
    cases = (
        [example, *_cases.variations(operator.schema, example)] if inputs else list(_cases.generated(operator.schema))
    )
    for case in sorted(cases, key=_cases.size_of):
        is_made_up = checker.is_traced and case is not example
        if is_made_up and not _compiled.is_affordable(operator, checker.attributes, case, _cases.lengths_in(example)):
            continue
        if fault := checker.fault_in(case):
            raise AssertionError(checker.report(*_shrunk(checker, case, fault)))
    if not checker.accepted:
        raise AssertionError(f"the body refused every generated input ({checker.refusal!r}); give check_op an example")


def _shrunk(checker: "_Checker", case: Case, fault: str) -> tuple[Case, str]:
    for length in _cases.lengths_in(case):
        for size in sorted({1, 2, length // 2, length * 7 // 8, length - 1} & set(range(1, length))):
            smaller = _cases.resized(case, length, size)
            if smaller_fault := checker.fault_in(smaller):
                return _shrunk(checker, smaller, smaller_fault)
    return case, fault


def _graph_with_inputs(specs: list[TensorSpec | None]) -> tuple[graphs.Graph, list[Any]]:
    graph = graphs.Graph()
    return graph, [spec and graph.input(f"x{at}", spec.dtype, spec.dims) for at, spec in enumerate(specs)]


class _Checker:
    def __init__(
        self, operator: AnyOperator, attributes: dict[str, Any], threads: Sequence[int], tolerance: float | None
    ) -> None:
        self._operator, self._given, self._threads, self._tolerance = operator, attributes, threads, tolerance
        self.attributes = operator.schema.complete_attributes(attributes)
        for found in operator.schema.attributes:  # a model holds floats in 32 bits
            if found.kind is float and attributes.get(found.name) is not None:
                self.attributes[found.name] = np.array(attributes[found.name], np.float32).tolist()
        self._sessions: dict[Any, Any] = {}
        self._output_count = 1 if operator.schema.outputs[-1].variadic else len(operator.schema.outputs)
        self.accepted, self.refusal = 0, Exception()
        self.is_traced = bool(operator._compiled and operator._compiled.has_standard_form)

    def call_body(self, case: Case) -> Any:
        def private(position: int, x: NDArray[Any]) -> NDArray[Any]:
            wants_unicode = self._operator.schema.input_slot(position).wants_unicode
            return x.astype(str) if wants_unicode and x.dtype == STRING else x.copy()

        arrays = [None if x is None else private(at, x) for at, x in enumerate(case)]
        return self._operator(*arrays, **self.attributes)

    def _output_of_body(self, position: int, case: Case) -> NDArray[Any]:
        returned = self.call_body(case)
        return np.asarray(returned[position] if self._operator.schema.returns_sequence else returned)

    def report(self, case: Case, fault: str) -> str:
        with np.printoptions(threshold=40):
            shown = [
                f"  {self._operator.schema.input_slot(at).name} = {x!r}"
                + ("" if x is None else f"  # {x.dtype}, shape {x.shape}")
                for at, x in enumerate(case)
            ]
        return "\n".join(
            [
                f"{self._operator.schema.title}: {fault}",
                "The smallest failing input found:",
                *shown,
                f"  attributes: {self._given}",
            ]
        )

    def fault_in(self, case: Case) -> str | None:
        with warnings.catch_warnings(action="ignore"):
            try:
                self._check(case)
            except _Fault as fault:
                return str(fault)
        return None

    def _check(self, case: Case) -> None:
        is_compiled = self._operator.is_compiled([None if x is None else canonical(x.dtype) for x in case])
        try:
            returned = self.call_body(case)
        except Exception as error:
            self.refusal = error
            if is_compiled and not isinstance(self._outcome(case, self._output_count, "checked", 1), Exception):
                raise _Fault(f"the body raises {error!r}, but the compiled kernel gives a result") from None
            return
        is_several = self._operator.schema.returns_sequence and isinstance(returned, list | tuple)
        expected = [np.asarray(result) for result in (returned if is_several else [returned])]
        if not 0 < len(expected) <= _MOST_OUTPUTS:
            return
        self.accepted += 1
        self._check_shape_rule(case, expected)
        count = len(expected) if self._operator.schema.outputs[-1].variadic else self._output_count
        self._compare("the numpy path", case, self._outcome(case, count, "numpy", 1), expected)
        if is_compiled:
            self._compare("the compiled kernel", case, self._outcome(case, count, "checked", 1), expected)
            results = [self._outcome(case, count, "compiled", threads) for threads in self._threads]
            for threads, result in zip(self._threads, results, strict=True):
                self._compare(f"the compiled kernel on {threads} threads", case, result, expected)
                if [array.tobytes() for array in result] != [array.tobytes() for array in results[0]]:
                    raise _Fault(
                        f"the compiled kernel gives other bits on {threads} threads than on {self._threads[0]}"
                    )
        if self._operator._has_standard_form:
            self._check_standard_form(case, count, expected)

    def _check_standard_form(self, case: Case, count: int, expected: list[NDArray[Any]]) -> None:
        least_tolerance = 0.0
        if self._operator._standard_form is None:
            if max(_cases.lengths_in(case), default=0) > _LONGEST_PLAIN_SUM:
                return
        elif any(x is not None and not x.size for x in case):  # the runtime is unreliable on empty inputs
            return
        elif self._operator.standard_difference:
            least_tolerance = _TOLERANCES[4]
        result = self._outcome(case, count, "standard", 1)
        if isinstance(result, NotImplementedError):  # perhaps only for want of the sizes
            result = self._outcome(case, count, "standard", 1, declares_sizes=True)
        if not isinstance(result, NotImplementedError | onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented):
            self._compare("the standard form", case, result, expected, least_tolerance)

    def _check_shape_rule(self, case: Case, expected: list[NDArray[Any]]) -> None:
        """With every size known, with the values known too, and with every size unknown."""
        views: list[Callable[[Any], TensorSpec]] = [
            lambda x: TensorSpec(x.dtype, x.shape),
            lambda x: TensorSpec(x.dtype, x.shape, x),
            lambda x: TensorSpec(x.dtype, [str(size) for size in x.shape]),
        ]
        for describe in views:
            try:
                specs = self._operator.infer(
                    [None if x is None else describe(x) for x in case], self.attributes, len(expected)
                )
            except Exception as error:
                raise _Fault(f"the shape rule or the signature refuses what the body gives: {error!r}") from None
            for position, (spec, array) in enumerate(zip(specs, expected, strict=True)):
                dims = array.shape if spec.dims is None else spec.dims
                if len(dims) != array.ndim or any(
                    size is not None and int(size) != found for size, found in zip(dims, array.shape, strict=True)
                ):
                    raise _Fault(
                        f"the shape rule gives {list(dims)} for output {position}, but the body {list(array.shape)}"
                    )

    def _outcome(self, case: Case, count: int, path: Any, threads: int, declares_sizes: bool = False) -> Any:
        """The outputs, or the exception."""
        specs = [
            None if x is None else TensorSpec(x.dtype, x.shape if declares_sizes else [None] * x.ndim) for x in case
        ]
        key = repr(specs), count, path, threads
        try:
            if key not in self._sessions:
                self._sessions[key] = self._open(specs, count, path, threads)
            session = self._sessions[key]
            arrays = (x.astype(canonical(x.dtype), order="C") for x in case if x is not None)
            quiet = onnxruntime.RunOptions()
            quiet.log_severity_level = 4
            return session.run(
                None, dict(zip((found.name for found in session.get_inputs()), arrays, strict=True)), quiet
            )
        except Exception as error:
            return error

    def _open(self, specs: list[TensorSpec | None], count: int, path: Any, threads: int) -> Any:
        counted = {"outputs": count} if self._operator.schema.outputs[-1].variadic else {}
        model = graphs.one_node_model(self._operator, *specs, **self._given, **counted)
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if path == "standard":
            if self._operator._standard_form is None:
                self._operator.expand(*_graph_with_inputs(specs), self._given, count)  # raises NotImplementedError
            return onnxruntime.InferenceSession(
                graphs.lower(model).model.SerializeToString(), options, ["CPUExecutionProvider"]
            )
        return InferenceSession(model, options, ["CPUExecutionProvider"], kernels=path)

    def _compare(
        self, path: str, case: Case, results: Any, expected: list[NDArray[Any]], least_tolerance: float = 0
    ) -> None:
        if isinstance(results, Exception):
            raise _Fault(f"{path} fails where the body does not: {results}")
        for position, (found, wanted) in enumerate(zip(results, expected, strict=True)):
            if (found.shape, canonical(found.dtype)) != (wanted.shape, canonical(wanted.dtype)):
                raise _Fault(
                    f"{path} gives {found.dtype} {list(found.shape)} for output {position}, "
                    f"but the body {wanted.dtype} {list(wanted.shape)}"
                )
            agrees = np.asarray(found == wanted)
            if wanted.dtype.kind == "f":
                tolerance = (
                    max(_TOLERANCES[wanted.itemsize], least_tolerance) if self._tolerance is None else self._tolerance
                )
                excess = abs(found.astype(float) - wanted) - tolerance * np.maximum(abs(wanted), 1)
                if self.is_traced and (excess > 0).any():
                    excess -= _compiled.rounding_margin(partial(self._output_of_body, position), case, tolerance)
                agrees = agrees | ((excess <= 0) & np.isfinite(wanted)) | (np.isnan(found) & np.isnan(wanted))
            if not agrees.all():
                place = tuple(map(int, np.unravel_index(agrees.argmin(), agrees.shape)))
                raise _Fault(
                    f"{path} gives {found[place]} at {list(place)} of output {position}, but the body {wanted[place]}"
                )
