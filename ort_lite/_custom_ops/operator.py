"""An operator: its numpy body, and what can be attached to it."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Protocol, TypeVar, overload

import numpy as np
from numpy.typing import DTypeLike

from ort_lite._base.element_types import STRING, DType
from ort_lite._base.errors import message_of, place_of
from ort_lite._base.schema import Schema
from ort_lite._compiler.kernels.entry import Specialization
from ort_lite._compiler.machine.fingerprint import python_fingerprint
from ort_lite._compiler.refusals import SizeNeeded
from ort_lite._compiler.vectors.target import session_target
from ort_lite._custom_ops import node_cache
from ort_lite._custom_ops.body_types import with_compiled_types
from ort_lite._custom_ops.compiled_body import CompiledBody
from ort_lite._custom_ops.compiled_node import CompiledNode
from ort_lite._custom_ops.dimension import NotKnownYet
from ort_lite._custom_ops.kernel import Kernel
from ort_lite._custom_ops.shapes import TensorSpec, declared, dtypes_of

if TYPE_CHECKING:
    from ort_lite._compiler.program.program import Program

_FOLDED_DOMAINS = ("", "com.microsoft")  # the runtime replaces their nodes by the result, if the inputs are constant

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result", covariant=True)
Function = TypeVar("Function", bound=Callable[..., Any])


class Builder(Protocol):
    """What a standard form may use of ``graphs.Graph``."""

    opset: int

    def call(self, operator: Any, /, *inputs: Any, **attributes: Any) -> Any: ...
    def constant(self, value: Any, dtype: DTypeLike | None = None) -> Any: ...
    def spec(self, value: Any) -> TensorSpec: ...
    # For the loops and branches of a compiled body.
    def _subgraph(self, parameters: Any, build: Any) -> Any: ...
    def _control_flow(self, op_type: str, inputs: Any, results: Any, **graphs: Any) -> Any: ...


class Attachment:
    """A function that takes only those attributes that it names."""

    def __init__(self, function: Callable[..., Any], schema: Schema, leading: int, role: str) -> None:
        signature = inspect.signature(function)
        offered = [attribute.name for attribute in schema.attributes] + ["output_count"]
        kinds = {parameter.kind: None for parameter in signature.parameters.values()}
        named = [name for name, found in signature.parameters.items() if found.kind is found.KEYWORD_ONLY]
        self.function = function
        self.takes_all = inspect.Parameter.VAR_KEYWORD in kinds
        self.keywords = offered[:-1] if self.takes_all else []
        self.keywords += [name for name in named if name in offered and name not in self.keywords]
        try:
            if misplaced := [name for name in offered if name in signature.parameters and name not in named]:
                raise TypeError(f"'{misplaced[0]}' stands before the *")
            signature.bind(*[None] * (leading + len(schema.inputs)), **dict.fromkeys(self.keywords))
        except TypeError as error:
            expected = ["graph"] * leading + [slot.name for slot in schema.inputs]
            raise TypeError(
                f"the {role} of {schema.title} must take ({', '.join(expected)}), and after a * "
                f"any of {', '.join(offered)}: {error}"
            ) from None

    def __call__(self, arguments: Sequence[Any], attributes: Mapping[str, Any], output_count: int | None) -> Any:
        offered = {"output_count": output_count, **attributes}
        named = {name: offered[name] for name in self.keywords}
        return self.function(*arguments, **({**attributes, **named} if self.takes_all else named))


class Operator(Generic[Parameters, Result]):
    """What ``onnx_op`` returns. It is still a plain function of arrays."""

    def __init__(self, body: Callable[Parameters, Result], schema: Schema, *, copy_inputs: bool = False) -> None:
        functools.update_wrapper(self, body, updated=())
        self.schema = schema
        self._body = body
        self._copy_inputs = copy_inputs
        self._shape_rule: Attachment | None = None
        self._standard_form: Attachment | None = None
        self._kernels: list[Kernel] = []  # hand-written, latest first
        self._compiled: CompiledBody | None = None
        self._kernel_for_any_rank: Kernel | None = None
        # Declared with onnxruntime-extensions' keywords: one name may then have a body for each type.
        self._is_overload = False

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        for attribute in self.schema.attributes:
            if attribute.choices and kwargs.get(attribute.name) is not None:
                converted = attribute.convert(kwargs[attribute.name])
                if attribute.kind is not np.ndarray:
                    kwargs[attribute.name] = converted
        return self._body(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<operator {self.schema.title}>"

    def __reduce__(self) -> str:
        return self._body.__qualname__

    def shape(self, rule: Function) -> Function:
        """Attach the shape rule. It takes a ``TensorSpec`` for each input, and returns what the body
        does with a shape in place of each array."""
        self._shape_rule = Attachment(rule, self.schema, 0, "shape rule")
        return rule

    def standard(self, form: Function) -> Function:
        """Attach the same computation in standard ONNX. It takes a ``Builder`` and a value for each input.

        Its docstring, if it has one, says where its results differ, and is shown by ``lower`` and ``optimize``.
        """
        self._standard_form = Attachment(form, self.schema, 1, "standard form")
        return form

    @overload
    def kernel(self, resize: Function, /) -> Function: ...
    @overload
    def kernel(
        self, /, *, types: Collection[DTypeLike] | None = None, untyped: Collection[str] = ()
    ) -> Callable[[Function], Function]: ...
    def kernel(
        self,
        resize: Callable[..., Any] | None = None,
        /,
        *,
        types: Collection[DTypeLike] | None = None,
        untyped: Collection[str] = (),
    ) -> Any:
        """Attach a compiled kernel by its resize step, which takes the inputs, the outputs and the attributes.

        ``types`` limits it to those types of the first input. The inputs named in ``untyped`` show
        their type only at run time, so one compilation serves them all. The latest kernel that fits is used.
        """

        def attach(function: Function) -> Function:
            self._kernels.insert(0, Kernel.hand_written(function, self.schema, types, untyped))
            return function

        return attach if resize is None else attach(resize)

    def infer(
        self,
        inputs: Sequence[TensorSpec | None],
        attributes: Mapping[str, Any],
        output_count: int | None = None,
    ) -> list[TensorSpec]:
        """Check a node as far as it is known, and describe its outputs.

        The list is empty if the outputs are variadic and nothing tells how many there are.
        """
        inputs = self.schema.padded(inputs)
        dtypes = self.schema.output_dtypes(dtypes_of(inputs))
        complete = self.schema.complete_attributes(attributes)
        if self._shape_rule is None and (node := self._compiled_node(inputs, complete, output_count)):
            shapes = node_cache.shapes(node)
        else:
            shapes = self._apply_rule(inputs, complete, output_count)
        variadic = self.schema.outputs[-1].variadic
        if shapes is None:
            shapes = [None] * ((output_count or 0) if variadic else len(dtypes))
        shapes, dtypes = self.schema.listed(shapes, output_count), self.schema.listed(dtypes, output_count)
        if output_count not in (None, len(shapes)):
            raise ValueError(f"the node has {output_count} outputs, but the operator gives {len(shapes)}")
        dtypes *= len(shapes) if variadic else 1
        return [TensorSpec(dtype, shape) for dtype, shape in zip(dtypes, shapes, strict=True)]

    def expand(
        self, graph: Builder, inputs: Sequence[Any], attributes: Mapping[str, Any], output_count: int
    ) -> list[Any]:
        """Add the standard form to ``graph``, and return its outputs. NotImplementedError if there is none."""
        if not self._has_standard_form:
            raise NotImplementedError(f"{self.schema.title} has no standard form; attach one with .standard")
        complete = self.schema.complete_attributes(attributes)
        if self._standard_form is None:
            values = self._expand_body(graph, self.schema.padded(inputs), complete, output_count)
            return self.schema.listed(values, output_count)
        values = self._standard_form([graph, *self.schema.padded(inputs)], complete, output_count)
        values = self.schema.listed(list(values) if isinstance(values, list | tuple) else [values], output_count)
        if len(values) != output_count:
            raise ValueError(f"the standard form gives {len(values)} outputs, but the node has {output_count}")
        return values

    @property
    def standard_difference(self) -> str:
        """Where the standard form's results differ from the body's, or an empty string."""
        if self._standard_form is None:
            from ort_lite._compiler.standard_form import translation

            return translation.DIFFERENCE if self._has_standard_form else ""
        return " ".join((self._standard_form.function.__doc__ or "").split())

    def is_compiled(self, input_dtypes: Sequence[DType | None]) -> bool:
        """Whether a compiled kernel serves inputs of these types."""
        dtypes = self.schema.padded(input_dtypes)
        return self._specialize(dtypes, {}) is not None or bool(self._compiled and self._compiled.serves(dtypes))

    def explain(self, /, *inputs: Any, **attributes: Any) -> str:
        """How a session computes it for these arrays or ``TensorSpec``s: the loops, the memory, the vectors and
        the threads. With ``assembly=True`` the machine code follows."""
        from ort_lite._compiler.codegen.entry_point import CompiledProgram
        from ort_lite._compiler.machine import backend
        from ort_lite._compiler.scheduling.explanation import explanation

        is_own = any(attribute.name == "assembly" for attribute in self.schema.attributes)
        with_assembly = not is_own and attributes.pop("assembly", False)
        specs = [
            x if x is None or isinstance(x, TensorSpec) else TensorSpec(x.dtype, x.shape)
            for x in self.schema.padded(inputs)
        ]
        complete = self.schema.complete_attributes(attributes)
        self.infer(specs, complete)
        job: backend.Job
        if kernel := self._specialize(dtypes_of(specs), complete):
            job, text = kernel, f"{self.schema.title} runs its hand-written kernel, {kernel.resize.__name__}()."
        elif node := self._compiled_node(specs, complete, None):
            job = CompiledProgram(self.schema.title, program := node.likeliest_program())
            text = f"{self.schema.title} is compiled.\n\n{explanation(program, session_target())}"
        else:
            advice = self._how_to_compile(specs, complete, None)
            return f"{self.schema.title} runs its numpy body. To compile it, {advice}."
        return f"{text}\n\nAssembly\n{backend.assembly(job, session_target())}" if with_assembly else text

    def _renamed(self, domain: str, op_type: str) -> "Operator[Parameters, Result]":
        """The same operator, with all that is attached to it, under another name."""
        renamed: Operator[Parameters, Result] = object.__new__(type(self))
        vars(renamed).update(vars(self), schema=dataclasses.replace(self.schema, domain=domain, op_type=op_type))
        return renamed

    @property
    def _has_standard_form(self) -> bool:
        return self._standard_form is not None or bool(self._compiled and self._compiled.has_standard_form)

    def _expand_body(
        self, graph: Builder, inputs: Sequence[Any], attributes: Mapping[str, Any], output_count: int
    ) -> list[Any]:
        from ort_lite._compiler.standard_form import translation

        specs = [None if value is None else graph.spec(value) for value in inputs]
        try:
            if (node := self._compiled_node(specs, attributes, output_count)) is None:
                raise NotImplementedError("its body compiles only for numbers and booleans")
            return translation.write(_only_program(node), graph, inputs)
        except NotImplementedError as error:
            raise NotImplementedError(f"{self.schema.title} has no standard form here: {error}") from None

    def _compiled_node(
        self, specs: Sequence[TensorSpec | None], attributes: Mapping[str, Any], output_count: int | None
    ) -> CompiledNode | None:
        serves = self._compiled and self._compiled.serves(dtypes_of(specs))
        return CompiledNode(self._compiled, specs, attributes, output_count) if self._compiled and serves else None

    @property
    def _library_kernels(self) -> list[Kernel]:
        """Those that serve every shape, and read attributes from the node."""
        return [*self._kernels, *filter(None, [self._kernel_for_any_rank])]

    def _how_to_compile(
        self, specs: Sequence[TensorSpec | None], attributes: Mapping[str, Any], output_count: int | None
    ) -> str:
        """Advice for an operator that has only a numpy body for these inputs."""
        dtypes = dtypes_of(specs)
        if STRING in (dtype for dtype in (*dtypes, *self.schema.output_dtypes(dtypes)) if dtype is not None):
            return "no kernel can handle strings, so do that step outside the model"
        first = "define it with ort_lite.onnx_op and annotations, then " if self._is_overload else ""
        trial = CompiledBody(with_compiled_types(self._body, self.schema, False), self.schema, self._copy_inputs, False)
        if not trial.serves(dtypes):
            return f"{first}attach a .kernel that serves these types"
        try:
            CompiledNode(trial, specs, attributes, output_count).check()
        except Exception as error:  # the body is the user's code
            reason = message_of(error) + place_of(error)
            return f"{first}attach a .kernel, since compiled=True would not be enough: {reason}"
        return f"{first}pass compiled=True to onnx_op, which is enough for this body"

    def _specialize(self, dtypes: Sequence[DType | None], attributes: Mapping[str, Any]) -> Specialization | None:
        fitting = (kernel for kernel in self._kernels if kernel.serves(dtypes))
        return next((kernel.specialize(dtypes, attributes) for kernel in fitting), None)

    def _apply_rule(
        self, inputs: Sequence[TensorSpec | None], attributes: Mapping[str, Any], output_count: int | None
    ) -> list[Any] | None:
        if self._shape_rule is None:
            return None
        try:
            shapes = self._shape_rule(inputs, attributes, output_count)
        except NotKnownYet:
            return None
        if shapes is None:
            return None
        shapes = [declared(shape) for shape in (shapes if self.schema.returns_sequence else [shapes])]
        if not self.schema.outputs[-1].variadic and len(shapes) != len(self.schema.outputs):
            raise ValueError(f"the shape rule gave {len(shapes)} shapes for {len(self.schema.outputs)} outputs")
        return shapes


def _only_program(node: CompiledNode) -> "Program":
    """The one that serves every size that the model allows."""
    way_out = "declare the inputs' shapes in the model, or attach a form with .standard"
    try:
        programs = [program for program in node.without_names().programs("general") if program.outputs]
    except SizeNeeded as error:
        raise NotImplementedError(f"its body {error}; {way_out}") from None
    except Exception as error:  # the body is the user's code
        raise NotImplementedError(message_of(error) + place_of(error)) from error
    if len(programs) > 1:
        raise NotImplementedError(f"its body branches on a size that the model leaves open; {way_out}")
    return programs[0]


AnyOperator = Operator[..., Any]


def operator_fingerprint(operator: AnyOperator) -> str | None:
    """A digest of all that can change a model's shapes, constants or machine code. None if some cannot be hashed.

    Under ``sharing_globals``, a compiled body counts with the globals that its kernels are made from.
    """
    body: Any = None
    if operator._compiled:
        if (body := operator._compiled.frozen().fingerprint) is None:
            return None
    elif operator.schema.domain in _FOLDED_DOMAINS:
        body = operator._body
    rules = {name: found.function for name, found in vars(operator).items() if isinstance(found, Attachment)}
    settings = operator.schema, operator._copy_inputs, operator._is_overload, operator._has_standard_form
    return python_fingerprint(body, rules, settings, compiled_parts=operator._kernels)
