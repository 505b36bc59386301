"""The shape analysis: one pass over a model, subgraphs included, which gives each value a type and a shape.

Sizes are the compiler's polynomials. A short tensor of integers also has its contents, so ``Shape`` arithmetic is
followed. For inputs ``x`` of ``[b, n, 64]`` and ``mask`` of ``[m, 1]``:

    s = Shape(x)                    [3], which holds b, n and 64
    t = Concat(s[:1], [-1, 16])     [3], which holds b, -1 and 16
    y = Reshape(x, t)               [b, 4 * n, 16]
    z = Add(x, mask)                [b, ?1, 64], since either n or m may be 1

All that is proved, so repair may rely on it and a model may declare it. With ``speculates`` the pass assumes the
usual case instead: sizes are large, and those that broadcast together are equal. Then ``z`` is ``[b, n, 64]`` and
``mask`` is ``[n, 1]``. Only speed may depend on that.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from ort_lite import TensorSpec
from ort_lite._compiler.program.expressions import Atom, Expression, Size, Symbol, as_atom, nested_atoms, substituted
from ort_lite._compiler.program.sizes import USUAL_SIZE, value_of
from ort_lite.graphs._model import runtime
from ort_lite.graphs._model.catalog import Catalog
from ort_lite.graphs._model.inference import infer_node
from ort_lite.graphs._model.names import subgraphs_in
from ort_lite.graphs._model.shape_rules import CONTENTS_RULES, SHAPE_RULES, NotKnown, Operands, Sizes
from ort_lite.graphs._model.values import constant_of, set_type, spec_from, standard, subgraphs_of, type_from, type_of

_USUAL_BATCH = 1
_LONGEST_CONTENTS, _LONGEST_SCALES = 64, 16
_MOST_TERMS, _MOST_FACTORS, _DEEPEST, _LARGEST_FACTOR = 16, 8, 8, 2**31  # a more intricate size becomes a symbol
_FIRST_OPSET_WITH_BROADCASTING = 7
_RULE_DOES_NOT_APPLY = NotKnown, ArithmeticError, AttributeError, LookupError, TypeError, ValueError


class Inferred(NamedTuple):
    """What is known of a value. ``shape`` is None where the rank is not."""

    dtype: Any = None  # None unless it is a tensor of a known type
    shape: Sizes | None = None
    contents: NDArray[Any] | None = None  # a small constant's array, or an array of sizes and None
    other_type: bytes = b""  # the TypeProto of what is no tensor

    @property
    def is_fixed(self) -> bool:
        return self.shape is not None and all(isinstance(size, int) for size in self.shape)

    @property
    def constant(self) -> NDArray[Any] | None:
        if self.contents is None or self.contents.dtype != object or self.dtype == object:
            return self.contents
        return self.contents.astype(self.dtype) if all(isinstance(n, int) for n in self.contents.flat) else None

    def as_type(self, names: dict[Size, str]) -> onnx.TypeProto | None:
        if self.dtype is None:
            return onnx.TypeProto.FromString(self.other_type) if self.other_type else None
        dims = self.shape and [size if isinstance(size, int) else names.get(size) for size in self.shape]
        return type_from(TensorSpec(self.dtype, dims))

    @staticmethod
    def of(found: onnx.TypeProto | None, sizes: dict[str, Size]) -> "Inferred":
        """The inverse of ``as_type``."""
        if spec := spec_from(found):
            return Inferred(
                spec.dtype, spec.dims and tuple(sizes.get(n) if isinstance(n, str) else n for n in spec.dims)
            )
        if found is None or found.WhichOneof("value") in (None, "tensor_type"):
            return Inferred()
        inner = nameless = onnx.TypeProto.FromString(found.SerializeToString())
        while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
            inner = getattr(inner, kind).elem_type
        for dim in inner.tensor_type.shape.dim:
            dim.ClearField("dim_param")
        return Inferred(other_type=nameless.SerializeToString())


class ShapeAnalysis:
    def __init__(self, model: ir.Model, catalog: Catalog, prober: runtime.Prober, speculates: bool = False) -> None:
        self.values: dict[ir.Value, Inferred] = {}
        self.names: dict[Size, str] = {}  # of the sizes that the model's inputs name
        self._catalog, self._prober, self._speculates = catalog, prober, speculates
        self._usual: dict[str, int] = {}  # a number for each symbol
        self._equal: dict[Atom, Size] = {}  # what speculation has assumed
        self._broadcasts: dict[frozenset[Size], Size] = {}
        self._sources: dict[Size, frozenset[Size]] = {}  # the inverse
        self._answers: dict[Any, Sequence[onnx.TypeProto | None]] = {}  # a large model repeats the same few nodes
        self._visit(model.graph, [self._model_input(value) for value in model.graph.inputs])
        self.values = {value: self._read(value) for value in self.values}

    def usual_shape(self, shape: Sizes | None) -> list[int]:
        """Numbers to estimate costs with."""
        return [size if isinstance(size, int) else max(value_of(size, self._usual), 1) for size in shape or ()]

    def _model_input(self, value: ir.Value) -> Inferred:
        set_type(value, None)
        spec = spec_from(type_of(value))
        dims, sizes = (spec and spec.dims) or (), dict[Any, Size]()
        usual = [_USUAL_BATCH if axis == 0 and len(dims) > 1 else USUAL_SIZE for axis in range(len(dims))]
        for name, number in zip(dims, usual, strict=True):
            if isinstance(name, str):
                symbol = Symbol(name if name.isidentifier() else repr(name), 0, None)
                sizes[name], self.names[symbol.size] = symbol.size, name
                self._usual.setdefault(symbol.text, number)
        return self._with_symbols(Inferred.of(type_of(value), sizes), usual)

    def _new_symbol(self, usual: int) -> Size:
        symbol = Symbol(f"?{len(self._usual)}", 0, None)
        self._usual[symbol.text] = usual
        return symbol.size

    def _with_symbols(self, found: Inferred, like: Sizes | None = None) -> Inferred:
        """Each size that is not known gets a symbol, which is usually as large as the same axis of ``like``."""
        if found.shape is None or None not in found.shape:
            return found
        usual = self.usual_shape(like) if like and len(like) == len(found.shape) else [USUAL_SIZE] * len(found.shape)
        pairs = zip(found.shape, usual, strict=True)
        return found._replace(shape=tuple(self._new_symbol(number) if n is None else n for n, number in pairs))

    def _read(self, value: ir.Value | None) -> Inferred:
        found = self.values.get(value, Inferred())  # type: ignore[arg-type]
        if not self._equal or not found.shape:
            return found
        return found._replace(shape=tuple(map(self._simplified, found.shape)))

    def _simplified(self, size: Size) -> Size:
        return size if self._equal.keys().isdisjoint(_atoms_in(size)) else substituted(size, self._equal)

    def _broadcast(self, one: Any, other: Any) -> Size | None:
        if one == other or other == 1 or (isinstance(one, int) and one != 1):
            return one
        if one == 1 or isinstance(other, int):
            return other
        if self._speculates:
            return (one or other) if None in (one, other) else self._assume_equal(one, other)
        if None in (one, other):
            return None
        sources = frozenset().union(*(self._sources.get(size, {size}) for size in (one, other)))
        if sources not in self._broadcasts:
            self._broadcasts[sources] = self._new_symbol(USUAL_SIZE)
            self._sources[self._broadcasts[sources]] = sources
        return self._broadcasts[sources]

    def _assume_equal(self, one: Size, other: Size) -> Size:
        """A symbol that the pass made up gives way first."""
        one, other = self._simplified(one), self._simplified(other)
        for loser, winner in sorted([(other, one), (one, other)], key=lambda pair: pair[0] in self.names):
            symbol = as_atom(loser)
            is_free = loser not in self.names or winner in self.names
            if isinstance(symbol, Symbol) and is_free and symbol not in _atoms_in(winner):
                self._equal = {atom: substituted(size, {symbol: winner}) for atom, size in self._equal.items()}
                self._equal[symbol] = winner
                return winner
        return min(one, other, key=lambda size: len(str(size)))

    def _visit(self, graph: ir.Graph, inputs: Sequence[Inferred]) -> list[Inferred]:
        for value in graph.initializers.values():
            self.values[value] = Inferred.of(type_of(value), {})._replace(contents=constant_of(value))
        for value, found in zip(graph.inputs, inputs, strict=True):
            self.values[value] = self._with_symbols(found)
        for node in graph:
            given = [self._read(value) for value in node.inputs]
            for value, found in zip(node.outputs, self._outputs(node, given), strict=True):
                if found.dtype is None and not found.other_type:  # the runtime tolerates a stale shape, but no type
                    found = Inferred.of(type_of(value), {})._replace(shape=None)
                self.values[value] = self._with_symbols(found, given[0].shape if given else None)
        return [self._read(value) for value in graph.outputs]

    def _outputs(self, node: ir.Node, given: list[Inferred]) -> list[Inferred]:
        if any(True for _ in subgraphs_of(node)):
            return self._through_subgraphs(node, given)
        if standard(node, "Constant") and len(node.outputs) == 1 and (tensor := _tensor_of(node)) is not None:
            return [Inferred(tensor.dtype.numpy(), tensor.shape.numpy(), constant_of(node.outputs[0]))]
        outputs = self._infer(bare_proto(node), given)
        if standard(node, "Constant"):
            return [
                found._replace(contents=constant_of(value)) for found, value in zip(outputs, node.outputs, strict=True)
            ]
        has_rules = (
            self._speculates if node.domain else self._prober.opsets.get("", 0) >= _FIRST_OPSET_WITH_BROADCASTING
        )
        if outputs and outputs[0].dtype is not None and has_rules and node not in self._catalog:
            shapes, arrays = [found.shape for found in given], [_contents_of(found) for found in given]
            operands = Operands(node, shapes, arrays, self._speculates, self._broadcast)
            outputs[0] = _with_contents(_with_formulas(outputs[0], operands), operands)
        return outputs

    def _infer(
        self, node: onnx.NodeProto, given: Sequence[Inferred], results: Sequence[Inferred] = ()
    ) -> list[Inferred]:
        """The node's outputs, and then the inputs of its subgraphs. ``results`` are the outputs of those.

        Each open size goes in under a name, and comes out again wherever an output has it.
        """
        sizes = (size for found in (*given, *results) for size in found.shape or () if not isinstance(size, int))
        names = {size: f"s{position}" for position, size in enumerate(dict.fromkeys(sizes))}
        for declared, found in zip(
            (value for graph in subgraphs_in(node) for value in graph.output), results, strict=False
        ):
            declared.type.CopyFrom(found.as_type(names) or onnx.TypeProto())
        is_custom = node in self._catalog
        constants = [found.constant if is_custom or _is_a_setting(found) else None for found in given]
        key = node.SerializeToString(), *(_key_of(*pair, names) for pair in zip(given, constants, strict=True))
        if key not in self._answers:
            types, outputs = [found.as_type(names) for found in given], [None] * len(node.output)
            with contextlib.suppress(Exception):  # a faulty node stays untyped here, and is reported where it is used
                outputs = infer_node(
                    node, types, constants, self._prober, self._catalog, trusts_runtime=self._speculates
                )  # type: ignore[assignment]
            self._answers[key] = [*outputs, *(value.type for graph in subgraphs_in(node) for value in graph.input)]
        named = {name: size for size, name in names.items()}
        answers = [Inferred.of(found, named) for found in self._answers[key]]
        is_any_empty = any(0 in (found.shape or ()) for found in (*given, *results))
        return answers if is_any_empty or not names else list(map(_without_zeros, answers))

    def _through_subgraphs(self, node: ir.Node, given: list[Inferred]) -> list[Inferred]:
        """onnx sees only the inputs and outputs of each subgraph. It relates those to the node's own."""
        count = len(node.outputs)
        offered = iter(self._infer(bare_proto(node), given)[count:])
        results, carried = list[Inferred](), list[Inferred]()
        for graph in _subgraphs_by_name(node):
            inputs = [self._subgraph_input(value, next(offered, Inferred())) for value in graph.inputs]
            if standard(node, "Loop") and len(inputs) == len(given) >= 2:
                carried, outputs = self._fixed_point(graph, inputs, given[2:])
            else:
                outputs = self._visit(graph, inputs)
            results += outputs
        if standard(node, "Loop") and not self._speculates:  # with no turns, the runtime stacks only fixed sizes
            results = [self._with_symbols(Inferred.of(found.as_type({}), {})) for found in results]
        outputs = self._infer(bare_proto(node), given, results)[:count]
        return [*carried, *outputs[len(carried) :]][:count]

    def _subgraph_input(self, value: ir.Value, offered: Inferred) -> Inferred:
        set_type(value, None)
        declared = Inferred.of(type_of(value), {})
        return offered if offered.shape is not None or offered.other_type or not type_of(value) else declared

    def _fixed_point(
        self, body: ir.Graph, inputs: list[Inferred], first: list[Inferred]
    ) -> tuple[list[Inferred], list[Inferred]]:
        """What holds of a Loop's carried values in every turn, and the outputs of its body.

        The body may declare the shapes of one turn, which nothing checks.
        """
        carried = [
            Inferred(found.dtype, found.shape) if found.dtype is not None else declared._replace(shape=None)
            for found, declared in zip(first, inputs[2:], strict=True)
        ]
        if self._speculates:
            carried = [
                declared if found.shape is None else found for found, declared in zip(carried, inputs[2:], strict=True)
            ]
        while True:
            outputs = self._visit(body, [*inputs[:2], *carried])
            following = itertools.chain(outputs[1:], itertools.repeat(Inferred()))
            widened = [
                found if self._speculates and after.shape is None else _common(found, after)
                for found, after in zip(carried, following, strict=False)
            ]
            if widened == carried:
                return carried, outputs
            carried = widened


def annotate(model: ir.Model, catalog: Catalog, prober: runtime.Prober) -> None:
    """Puts what is proved on the values, for ``type_of`` and ``spec_of``. Only the model's own names are kept."""
    analysis = ShapeAnalysis(model, catalog, prober)
    as_type = functools.cache(lambda found: found.as_type(analysis.names))
    for value, found in analysis.values.items():
        if not value.is_initializer():
            set_type(value, as_type(found._replace(contents=None)))


def bare_proto(node: ir.Node) -> onnx.NodeProto:
    """With names that go by position, no metadata, and nothing in a subgraph but its inputs and outputs."""
    proto = onnx.NodeProto(
        domain=node.domain,
        op_type=node.op_type,
        input=["" if value is None else f"in{position}" for position, value in enumerate(node.inputs)],
        output=[f"out{position}" if value.name else "" for position, value in enumerate(node.outputs)],
    )
    for name, attribute in sorted(node.attributes.items()):
        if attribute.type is ir.AttributeType.GRAPH:
            graph = proto.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            graph.input.extend(onnx.ValueInfoProto(name=f"x{at}") for at in range(len(attribute.value.inputs)))
            graph.output.extend(onnx.ValueInfoProto(name=f"y{at}") for at in range(len(attribute.value.outputs)))
        elif attribute.type is not ir.AttributeType.GRAPHS:
            proto.attribute.append(ir.serde.serialize_attribute(attribute))
    return proto


def _subgraphs_by_name(node: ir.Node) -> list[ir.Graph]:
    """In the order of ``bare_proto``."""
    single = [found.value for _, found in sorted(node.attributes.items()) if found.type is ir.AttributeType.GRAPH]
    return single or list(subgraphs_of(node))


def _tensor_of(constant: ir.Node) -> Any:
    attribute = constant.attributes.get("value")
    return attribute.value if attribute and attribute.type is ir.AttributeType.TENSOR else None


def _key_of(found: Inferred, constant: NDArray[Any] | None, names: dict[Size, str]) -> Any:
    dims = found.shape and tuple(names.get(size, size) for size in found.shape)
    return found.dtype, found.other_type, dims, None if constant is None else tuple(constant.ravel().tolist())


def _is_a_setting(found: Inferred) -> bool:
    """Whether a shape may depend on its elements."""
    return found.contents is not None and (found.contents.size <= _LONGEST_SCALES or found.dtype.kind == "i")


def _holds_sizes(found: Inferred) -> bool:
    is_whole = found.dtype is not None and found.dtype.kind in "ib"
    return is_whole and found.is_fixed and math.prod(found.shape or ()) <= _LONGEST_CONTENTS


def _contents_of(found: Inferred) -> NDArray[Any] | None:
    return np.full(found.shape or (), None) if found.contents is None and _holds_sizes(found) else found.contents


def _with_formulas(found: Inferred, operands: Operands) -> Inferred:
    rule = SHAPE_RULES.get(operands.node.op_type)
    if rule is None or (found.is_fixed and not operands.speculates):
        return found
    with contextlib.suppress(*_RULE_DOES_NOT_APPLY):
        formulas = [None if isinstance(size, int) and size < 0 else _if_simple(size) for size in rule(operands)]
        pairs = zip([None] * len(formulas) if found.shape is None else found.shape, formulas, strict=True)
        return found._replace(shape=tuple(n if isinstance(n, int) or size is None else size for n, size in pairs))
    return found


def _with_contents(found: Inferred, operands: Operands) -> Inferred:
    rule = None if operands.node.domain else CONTENTS_RULES.get(operands.node.op_type)
    if rule is None or not _holds_sizes(found):
        return found
    least, most = (0, 1) if found.dtype.kind == "b" else (np.iinfo(found.dtype).min, np.iinfo(found.dtype).max)
    holds_any_size = found.dtype == np.int64 or (operands.speculates and found.dtype == np.int32)

    def held(size: Any) -> Size | None:
        if isinstance(size, int):
            return int(size) if least <= size <= most else None
        return _if_simple(size) if holds_any_size else None

    with contextlib.suppress(*_RULE_DOES_NOT_APPLY):
        items = [held(size) for size in np.array(rule(operands), object).flat]
        return found._replace(contents=np.array(items, object).reshape(found.shape or ()))
    return found


def _if_simple(size: Any) -> Size | None:
    if not isinstance(size, Expression):
        return size if isinstance(size, int) else None
    is_simple = len(size.terms) <= _MOST_TERMS and all(atom.depth <= _DEEPEST for atom in size.atoms)
    has_small_terms = all(len(term) <= _MOST_FACTORS and abs(n) < _LARGEST_FACTOR for term, n in size.terms.items())
    return size if is_simple and has_small_terms else None


@functools.lru_cache(maxsize=1024)
def _atoms_in(size: Size) -> frozenset[Atom]:
    return frozenset(nested_atoms(size))


def _without_zeros(found: Inferred) -> Inferred:
    """For some operators, such as Attention, onnx computes with 0 in place of an open size."""
    return found._replace(shape=found.shape and tuple(size or None for size in found.shape))


def _common(one: Inferred, other: Inferred) -> Inferred:
    if one.shape is None or other.shape is None or len(one.shape) != len(other.shape):
        return one._replace(shape=None)
    return one._replace(shape=tuple(a if a == b else None for a, b in zip(one.shape, other.shape, strict=True)))
