"""From a region's nodes to its kernels.

A region gets one kernel, for the usual case: sizes that broadcast together are equal, and slices lie inside their
arrays. It takes such inputs at any size, and declines all others. Those go to the region's own nodes, which the
runtime runs as an inner model. Only where it cannot, or might be wrong, does the region get general kernels.
"""

import functools
import hashlib
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import onnx
from onnx import helper

from ort_lite import TensorSpec
from ort_lite._base.domains import REGION_DOMAIN
from ort_lite._base.element_types import DType, code_of
from ort_lite._base.errors import describe_exception
from ort_lite._base.kernel_faults import WRONG_ON_LARGE_INT64
from ort_lite._compiler.codegen.entry_point import CompiledProgram
from ort_lite._compiler.machine import loader
from ort_lite._compiler.program.program import Guard, Program
from ort_lite._compiler.scheduling.schedule import Schedule, schedule
from ort_lite._compiler.tracing.assumptions import SizeNeeded
from ort_lite._compiler.tracing.bodies import Kind
from ort_lite._compiler.vectors.target import Target, session_target
from ort_lite._host import failures
from ort_lite._host.regions import CompiledRegion
from ort_lite.graphs._definitions import nodes_on_data, region_operator
from ort_lite.graphs._model import runtime

_MAY_TRAP = ("Div", "Mod")  # an integer divided by zero ends the process in some runtimes
_INNER_IR_VERSION = 8


class Unfit(Exception):
    """The nodes stay with the runtime. The message says why."""

    @staticmethod
    def because_of(error: Exception) -> "Unfit":
        """Raises the error instead, if a signal's handler raised it."""
        if failures.is_interruption(error):
            raise error
        if "guard" in vars(error):  # a rule about sizes, in the compiler's own names for them
            return Unfit("its shapes, as far as they can be told before a run, do not fit together")
        return error if isinstance(error, Unfit) else Unfit(f"it does not compile: {describe_exception(error)}")


class Signature(NamedTuple):
    """The shapes are guesses. A kernel checks them, so only its speed depends on them.

    In a file, an initializer stays an input, so that options can replace it. A kernel holds its spec's ``value``.
    ``weights`` has the positions of the inputs that never change, so that a kernel may take them in another form.
    ``typical_shapes`` is empty, or has a shape for each input. It helps to choose a contraction's algorithm.
    """

    inputs: Sequence[TensorSpec]
    output_dtypes: Sequence[DType]
    weights: frozenset[int] = frozenset()
    typical_shapes: Sequence[Sequence[int]] = ()


def name_by_content(function: onnx.FunctionProto, signature: Signature) -> None:
    """Each gets a domain of its own, since options that have been used cannot gain an operator in an old one."""
    inputs = [(x.dtype, x.dims, None if x.value is None else x.value.tobytes()) for x in signature.inputs]
    facts = inputs, signature.output_dtypes, sorted(signature.weights), [*map(list, signature.typical_shapes)]
    content = function.SerializeToString(deterministic=True) + repr(facts).encode()
    digest = hashlib.sha256(content).hexdigest()[:16]
    function.domain, function.name = f"{REGION_DOMAIN}{digest}", f"Fused_{digest[:8]}"


class RegionCode:
    """Raises an exception if the function is no region, or holds a node that cannot be in one.

    With ``checks_values``, a run fails if an input differs from the value that the signature gives for it. With
    ``is_a_repair``, the runtime's own nodes may be wrong.
    """

    def __init__(
        self, function: onnx.FunctionProto, signature: Signature, checks_values: bool = False, is_a_repair: bool = False
    ) -> None:
        self.function, self.signature, self._is_a_repair = function, signature, is_a_repair
        inputs, output_dtypes = signature.inputs, signature.output_dtypes
        named = zip(function.input, inputs, strict=True)
        self._values = {name: spec.value for name, spec in named if spec.value is not None}
        dtypes, name = [spec.dtype for spec in inputs], (function.domain, function.name)
        dims = [spec.dims or () for spec in inputs]
        self.operator = region_operator(function, dtypes, output_dtypes, *name, self._values, checks_values, dims)
        node = self.operator._compiled_node([TensorSpec(x.dtype, x.dims) for x in inputs], {}, len(output_dtypes))
        if node is None:
            raise Unfit("no compiled kernel serves its types")
        self._node = node

    def usual_program(self, kind: Kind) -> Program:
        try:
            return next(program for program in self._node.programs(kind) if program.outputs)
        except SizeNeeded as need:
            raise Unfit(f"it {need}, so each size would need a kernel") from None

    @functools.cached_property
    def program(self) -> Program:
        return self.usual_program("usual")

    @functools.cached_property
    def schedule(self) -> Schedule:
        """Of ``program``, if that is straight."""
        return schedule(self.program, session_target())

    def shapes_for(self, shapes: Sequence[Sequence[int]]) -> Sequence[Sequence[int]]:
        """Those of the inputs of ``program``, from those of the function's."""
        return shapes

    @functools.cached_property
    def programs(self) -> list[Program]:
        """In the order in which a run tries them."""
        # The first declines shapes that break a rule, since the runtime's own nodes accept some of those.
        usual = replace(self.program, guards=tuple(Guard(guard.margin) for guard in self.program.guards))
        if self.inner_model:
            return [usual]
        try:
            return [usual, *self._node.with_dims(lambda _, dims: [None] * len(dims or ())).programs("general")]
        except SizeNeeded as need:
            raise Unfit(f"it {need}, so each size would need a kernel") from None

    @functools.cached_property
    def inner_model(self) -> bytes:
        """Empty if the runtime lacks one of the nodes, or cannot be trusted with it."""
        if self._is_a_repair:
            return b""
        model = _as_model(self.function, self.signature)
        doubtful = {
            node.output[0]: node.op_type
            for node in nodes_on_data(model.graph, [f"x{list(self.function.input).index(x)}" for x in self._values])
            if node.op_type in (*_MAY_TRAP, *WRONG_ON_LARGE_INT64)
        }
        serialized = model.SerializeToString()
        shown = doubtful.keys() - {output.name for output in model.graph.output}
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, sorted(shown)))
        try:
            types = {output.name: output.type for output in runtime.open_unoptimized(model).get_outputs()}
        except Exception as error:
            failures.reraise_interrupt(error)
            return b""
        is_safe = all(("int" if op in _MAY_TRAP else "int64") not in types[name] for name, op in doubtful.items())
        return serialized if is_safe else b""

    @property
    def jobs(self) -> list[CompiledProgram]:
        return [CompiledProgram(self.function.name, program) for program in self.programs]


def _as_model(function: onnx.FunctionProto, signature: Signature) -> onnx.ModelProto:
    """With the names that the bridge expects, and with no shapes."""
    names = {"": "", **{name: f"x{position}" for position, name in enumerate(function.input)}}
    nodes = []
    for position, name in enumerate(function.output):
        if name in names:
            nodes.append(helper.make_node("Identity", [names[name]], [f"y{position}"]))
        names.setdefault(name, f"y{position}")

    def renamed(given: Iterable[str]) -> list[str]:
        return [names.setdefault(name, f"v{len(names)}") for name in given]

    def declared(letter: str, dtypes: Iterable[DType]) -> list[onnx.ValueInfoProto]:
        return [helper.make_tensor_value_info(f"{letter}{at}", code_of(x), None) for at, x in enumerate(dtypes)]

    graph = helper.make_graph(
        [], "region", declared("x", (x.dtype for x in signature.inputs)), declared("y", signature.output_dtypes)
    )
    for node in function.node:
        operands = {"input": renamed(node.input), "output": renamed(node.output)}
        graph.node.add(domain=node.domain, op_type=node.op_type, attribute=node.attribute, **operands)
    graph.node.extend(nodes)
    return onnx.ModelProto(ir_version=_INNER_IR_VERSION, graph=graph, opset_import=function.opset_import)


class Compiled(NamedTuple):
    regions: dict[RegionCode, CompiledRegion]
    failures: dict[RegionCode, str]  # with the reasons


def compile_all(codes: Iterable[RegionCode], target: Target, checked: bool = False) -> Compiled:
    distinct, compiled = list(dict.fromkeys(codes)), Compiled({}, {})
    show = _progress()
    for number, code in enumerate(distinct, 1):
        show(f"ort-lite: compiling region {number} of {len(distinct)}")
        try:
            keyed = ((job, loader.key_of(job, target, checked)) for job in code.jobs)
            kernels = tuple(loader.object_code(job, target, key, checked) for job, key in keyed)
            compiled.regions[code] = CompiledRegion(code.operator.schema, kernels, code.inner_model)
        except Exception as error:  # whatever went wrong, the runtime still has the nodes
            compiled.failures[code] = f"in its region, {Unfit.because_of(error)}"
    show("")
    return compiled


def _progress() -> Callable[[str], None]:
    if sys.stderr and sys.stderr.isatty():
        return lambda line: print(f"\r\033[K{line}", end="", file=sys.stderr, flush=True)
    return lambda line: None
