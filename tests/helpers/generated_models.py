"""Seeded models of standard nodes, written in every way that the runtime accepts. It never imports ort_lite.

Functions and subgraphs draw on the same few names, so that a rewrite which confuses scopes gives wrong values.
"""

import itertools
import random
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

OPSETS = (11, 12, 13, 14, 17, 18, 21)
OLD_OPSETS = (7, 8, 9, 10)
DEEPEST = 2
TABLE_SIZE = 5000  # enough for a rewrite to leave it on disk


@dataclass(frozen=True)
class Value:
    """A float32 tensor."""

    name: str
    shape: tuple


@dataclass
class Settings:
    """What the scopes of one model share."""

    random: random.Random
    opset: int
    needs_fallback: bool
    functions: list = field(default_factory=list)
    callable_on: dict = field(default_factory=dict)  # for an input's shape, the functions and their outputs' shapes
    overrides: dict = field(default_factory=dict)

    def chance(self, probability):
        return self.random.random() < probability

    def array(self, shape):
        return np.random.default_rng(self.random.getrandbits(32)).uniform(-2, 2, shape).astype(np.float32)


class Scope:
    """A graph, a subgraph or a function under construction."""

    def __init__(self, settings, depth, values, in_function=False, outer=None):
        self.settings, self.random, self.chance, self.opset = settings, settings.random, settings.chance, settings.opset
        self.depth, self.values, self.in_function, self.outer = depth, list(values), in_function, outer
        self.nodes, self.initializers, self.declarations, self.overridable = [], [], [], []
        # A node may not hide an outer name, so each level has its own letter. A function starts at any.
        self.letter = (outer.letter + 1) % 3 if outer else self.random.randrange(3)
        self._numbers = itertools.count()

    def name(self):
        number = next(self._numbers)
        return "tuv"[self.letter] + (f"_{number}" if number else "")

    def node(self, op_type, *inputs, outputs=1, domain=None, **attributes):
        names = [self.name() for _ in range(outputs)]
        label = f"node_{len(self.nodes)}" if self.chance(0.5) else None
        self.nodes.append(helper.make_node(op_type, inputs, names, label, domain=domain, **attributes))
        return names[0] if outputs == 1 else names

    def constant(self, array, override=None):
        """``override`` is a value that the caller may feed in its place."""
        tensor = numpy_helper.from_array(np.asarray(array), "")
        if (self.in_function and not self.outer) or self.chance(0.3):
            return self.node("Constant", value=tensor)
        tensor.name = self.name()
        self.initializers.append(tensor)
        declaration = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        if override is not None and self.depth == 0 and self.chance(0.3):
            self.overridable.append(declaration)
            self.settings.overrides[tensor.name] = np.asarray(override)
        elif self.chance(0.4):
            self.declarations.append(declaration)
        return tensor.name

    def number(self, *choices):
        first, second = (np.float32(self.random.choice(choices)) for _ in range(2))
        return self.constant(first, second)

    def with_axes(self, op_type, name, axis):
        if self.opset < 13:
            return self.node(op_type, name, axes=[axis])
        return self.node(op_type, name, self.constant([axis]))

    def axis_of(self, value):
        return self.random.randrange(-len(value.shape) if self.opset >= 11 else 0, len(value.shape))

    def declared(self, value):
        """With all of its shape, some of it, or none."""
        dims = [size if self.chance(0.6) else None for size in value.shape] if self.chance(0.7) else None
        return helper.make_tensor_value_info(value.name, TensorProto.FLOAT, dims)

    def grow(self, steps):
        """Adds that many random steps, and returns the last one's result."""
        for _ in range(steps):
            x = self.values[-1] if self.chance(0.7) else self.random.choice(self.values)
            if len(x.shape) < 2:
                x = stack(self, x)
            plain, nesting = (STEPS, NESTING_STEPS) if self.opset >= 11 else (OLD_STEPS, [branches, call])
            result = self.random.choice(plain + nesting * (self.depth < DEEPEST))(self, x)
            self.values.append(result)
            if self.chance(0.3) and (self.outer or not self.in_function):
                self.declarations.append(self.declared(result))
        return self.values[-1]

    def inner(self, inputs=()):
        hidden = {value.name for value in inputs}
        visible = [value for value in self.values if value.name not in hidden]
        return Scope(self.settings, self.depth + 1, [*visible, *inputs], self.in_function, self)

    def input_name(self):
        """For an input of a subgraph, which may hide an outer value."""
        return self.random.choice(["x", "a", "state"])

    def result_like(self, like):
        """A new value of that one's shape, which depends on some random steps."""
        last = self.grow(self.random.randint(1, 2))
        other = last.name if last.shape == like.shape else self.node("ReduceMean", last.name, keepdims=0)
        return Value(self.node("Sub", self.node("Tanh", other), like.name), like.shape)

    def graph(self, inputs, outputs):
        inputs = [*inputs, *self.overridable]
        return helper.make_graph(self.nodes, "graph", inputs, outputs, self.initializers, value_info=self.declarations)


def without(shape, axis):
    return shape[:axis] + shape[axis:][1:]


def stack(scope, x):
    row = scope.with_axes("Unsqueeze", x.name, 0)
    return Value(scope.node("Concat", row, scope.node("Neg", row), axis=0), (2, *x.shape))


def combine(scope, x):
    other = scope.random.choice([value for value in (*scope.values, x) if value.shape == x.shape])
    return Value(scope.node("Tanh", scope.node(scope.random.choice(["Add", "Mul"]), x.name, other.name)), x.shape)


def leaky_relu(scope, x):
    result = scope.node("LeakyRelu", x.name)
    if scope.in_function:
        scope.nodes[-1].attribute.add(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT)
    return Value(result, x.shape)


def softmax(scope, x):
    attributes = {"axis": scope.axis_of(x)} if scope.chance(0.8) else {}
    op_type = scope.random.choice(["Softmax", "LogSoftmax", "LogSoftmax"])
    return Value(scope.node(op_type, x.name, **attributes), x.shape)


def power(scope, x):
    base = scope.node("Sigmoid", x.name)
    for op_type in ("Mul", "Add"):
        if scope.chance(0.6):
            base = scope.node(op_type, *scope.random.sample([base, scope.number(0.25, 0.5, 1, 1.1)], 2))
    return Value(scope.node("Pow", base, scope.number(0.5, 1.5, 2, 3)), x.shape)


def float16_norm(scope, x):
    """Its squares overflow float16, and do not only because the runtime keeps them in float32."""
    half = scope.node("Cast", scope.node("Max", x.name, scope.constant(np.float32(512))), to=TensorProto.FLOAT16)
    mean = scope.node("ReduceMean", scope.node("Pow", half, scope.constant(np.float16(2))))
    ones = scope.node("Cast", scope.node("Div", half, scope.node("Sqrt", mean)), to=TensorProto.FLOAT)
    return Value(scope.node("Mul", x.name, ones), x.shape)


def gather(scope, x):
    axis, shape = scope.axis_of(x), scope.random.choice([(), (1,), (3,)])
    dtype, length = scope.random.choice([np.int32, np.int64]), x.shape[axis]
    draws = ([scope.random.randrange(-length if scope.opset >= 11 else 0, length) for _ in range(3)] for _ in range(2))
    indices = scope.constant(*(np.resize(draw, shape).astype(dtype) for draw in draws))
    return Value(scope.node("Gather", x.name, indices, axis=axis), x.shape[:axis] + shape + x.shape[axis:][1:])


def look_up(scope, x):
    table = scope.constant(scope.settings.array(TABLE_SIZE))
    places = np.array([scope.random.randrange(TABLE_SIZE) for _ in range(x.shape[-1])])
    return Value(scope.node("Add", x.name, scope.node("Gather", table, scope.constant(places, places[::-1]))), x.shape)


def unbind(scope, x):
    axis, form = scope.axis_of(x), scope.random.choice(["Split", "Slice", "Gather"])
    length = x.shape[axis]
    if form == "Split" and length > 1:
        sizing = {"num_outputs": length} if scope.opset >= 18 else {}
        parts = scope.node("Split", x.name, outputs=length, axis=axis, **sizing)
        parts = [scope.with_axes("Squeeze", part, axis) for part in parts]
    elif form == "Slice" and scope.opset < 10:
        parts = [scope.node("Slice", x.name, starts=[at], ends=[at + 1], axes=[axis]) for at in range(length)]
        parts = [scope.with_axes("Squeeze", part, axis) for part in parts]
    elif form == "Slice":
        bounds = ([scope.constant([number]) for number in (at, at + 1, axis)] for at in range(length))
        parts = [scope.with_axes("Squeeze", scope.node("Slice", x.name, *ends), axis) for ends in bounds]
    else:
        parts = [scope.node("Gather", x.name, scope.constant(at, 0), axis=axis) for at in range(length)]
    total = scope.node("Tanh", parts[0])
    for part in parts[1:]:
        total = scope.node("Tanh", scope.node("Sub", total, part))
    return Value(total, without(x.shape, axis))


def transpose(scope, x):
    return Value(scope.node("Transpose", x.name), x.shape[::-1])


def reshape(scope, x):
    flat = scope.node("Reshape", x.name, scope.constant([-1]))
    like = transpose(scope, x) if scope.chance(0.5) else x
    return Value(scope.node("Reshape", scope.node("Neg", flat), scope.node("Shape", like.name)), like.shape)


def rectify(scope, x):
    """The runtime has no Where on bool, and And gives the same here."""
    low, high = (scope.node("Greater", x.name, scope.constant(np.float32(limit))) for limit in (-1, 0))
    op_type, inputs = ("Where", [low, high, low]) if scope.settings.needs_fallback else ("And", [low, high])
    mask = scope.node("Cast", scope.node(op_type, *inputs), to=TensorProto.FLOAT)
    return Value(scope.node("Mul", x.name, mask), x.shape)


def branches(scope, x):
    def branch():
        inner = scope.inner()
        return inner.graph([], [inner.declared(inner.result_like(x))])

    flag = scope.constant(scope.chance(0.5), scope.chance(0.5)) if scope.in_function or scope.chance(0.3) else "flag"
    return Value(scope.node("If", flag, then_branch=branch(), else_branch=branch()), x.shape)


def guarded_bad_index(scope, x):
    taken, never = scope.inner(), scope.inner()
    index = never.constant([-9])
    picked = never.node("Gather", x.name, never.node("Neg", index) if scope.chance(0.5) else index, axis=-1)
    results = Value(taken.node("Neg", x.name), x.shape), Value(never.node("Add", x.name, picked), x.shape)
    graphs = [inner.graph([], [inner.declared(result)]) for inner, result in zip((taken, never), results, strict=True)]
    always = scope.node("Less", scope.node("ReduceMax", x.name, keepdims=0), scope.constant(np.float32(1e9)))
    return Value(scope.node("If", always, then_branch=graphs[0], else_branch=graphs[1]), x.shape)


def loop(scope, x):
    state = Value(scope.input_name(), x.shape)
    inner = scope.inner([state])
    result = inner.result_like(state)
    scalars = (("turn", TensorProto.INT64), ("going", TensorProto.BOOL))
    inputs = [helper.make_tensor_value_info(name, kind, []) for name, kind in scalars]
    going = helper.make_tensor_value_info(inner.node("Identity", "going"), TensorProto.BOOL, [])
    body = inner.graph([*inputs, inner.declared(state)], [going, inner.declared(result)])
    return Value(scope.node("Loop", scope.constant(2), scope.constant(True), x.name, body=body), x.shape)


def scan(scope, x):
    row = Value(scope.input_name(), x.shape[1:])
    inner = scope.inner([row])
    result = inner.grow(1) if scope.chance(0.5) else inner.result_like(row)
    ranked = helper.make_tensor_value_info(row.name, TensorProto.FLOAT, row.shape)
    body = inner.graph([ranked], [inner.declared(result)])
    return Value(scope.node("Scan", x.name, body=body, num_scan_inputs=1), (x.shape[0], *result.shape))


def call(scope, x):
    settings = scope.settings
    known = settings.callable_on.setdefault((x.shape, scope.depth), [])
    if not known or scope.chance(0.4):
        parameter = Value(scope.input_name(), x.shape)
        inner = Scope(settings, scope.depth + 1, [parameter], in_function=True)
        result = inner.grow(scope.random.randint(1, 3))
        imports = [helper.make_opsetid("", scope.opset), helper.make_opsetid("local", 1)]
        name = f"F{len(settings.functions)}"
        function = helper.make_function("local", name, [parameter.name], [result.name], inner.nodes, imports)
        if scope.chance(0.5):
            function.attribute_proto.append(helper.make_attribute("slope", 0.75))
        else:
            function.attribute.append("slope")
        settings.functions.append(function)
        known.append((name, result.shape))
    name, shape = scope.random.choice(known)
    attributes = {"slope": scope.random.choice([0.25, 0.5])} if scope.chance(0.6) else {}
    return Value(scope.node(name, x.name, domain="local", **attributes), shape)


def old_clip(scope, x):
    bounds = {name: bound for name, bound in (("min", -0.5), ("max", 0.75)) if scope.chance(0.7)}
    return Value(scope.node("Clip", x.name, **bounds), x.shape)


def old_pad(scope, x):
    mode, rank = scope.random.choice(["constant", "edge", "reflect"]), len(x.shape)
    pads = [scope.random.randrange(min(size, 2)) for size in x.shape * 2]
    shape = tuple(size + pads[axis] + pads[rank + axis] for axis, size in enumerate(x.shape))
    return Value(scope.node("Pad", x.name, mode=mode, pads=pads, value=0.5), shape)


def old_upsample(scope, x):
    scales = [1.0] * (len(x.shape) - 1) + [scope.random.choice([1.5, 2.0])]
    shape = (*x.shape[:-1], int(x.shape[-1] * scales[-1]))
    if scope.opset < 9:
        return Value(scope.node("Upsample", x.name, scales=scales), shape)
    op_type = "Upsample" if scope.opset == 9 else "Resize"
    return Value(scope.node(op_type, x.name, scope.constant(np.float32(scales))), shape)


OLD_STEPS = [combine, leaky_relu, transpose, reshape, softmax, power, gather, unbind, old_clip, old_pad, old_upsample]
STEPS = [combine, leaky_relu, transpose, reshape, look_up, float16_norm, rectify, *[softmax, power, gather, unbind] * 2]
NESTING_STEPS = [branches, guarded_bad_index, loop, scan, call, call]


def generate(seed, needs_fallback=False, opsets=OPSETS):
    """A model, and several feeds for it. With ``needs_fallback``, one like it with nodes that the runtime lacks."""
    choices = random.Random(seed)
    settings = Settings(choices, choices.choice(opsets), needs_fallback)
    x = Value("x", tuple(choices.randint(2, 4) for _ in range(choices.randint(2, 3))))
    scope = Scope(settings, 0, [x])
    scope.values.append(rectify(scope, x))
    scope.grow(choices.randint(3, 7))
    # Only an open size makes so small a node worth optimizing.
    dims = [size if settings.chance(0.5) else choices.choice([None, f"size{at}"]) for at, size in enumerate(x.shape)]
    inputs = [
        helper.make_tensor_value_info("x", TensorProto.FLOAT, dims if settings.chance(0.9) else None),
        helper.make_tensor_value_info("flag", TensorProto.BOOL, []),
    ]
    results = [value for value in scope.values[2:-1] if settings.chance(0.5)]
    results += [scope.values[1], scope.values[-1]]
    graph = scope.graph(inputs, [scope.declared(value) for value in results])
    if settings.chance(0.2):
        for node in graph.node:
            node.domain = node.domain or "ai.onnx"
    pairs = [("", 11)] * settings.chance(0.2) + [(choices.choice(["", "", "ai.onnx"]), settings.opset), ("local", 1)]
    imports = [helper.make_opsetid(*pair) for pair in pairs]
    model = helper.make_model(graph, opset_imports=imports, ir_version=10, functions=settings.functions)
    feeds = [{"x": settings.array(x.shape), "flag": np.array(flag)} for flag in (True, False)]
    feeds[1] |= settings.overrides
    return model, feeds


def graphs_of(graph):
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            yield from graphs_of(attribute.g)


def make_stale(model, seed):
    """Gives some declarations a wrong size or rank, as is left when a model's inputs are resized."""
    choices = random.Random(seed)
    for graph in graphs_of(model.graph):
        made = {name for node in graph.node for name in node.output}
        for declared in (*graph.value_info, *graph.output):
            dims = declared.type.tensor_type.shape.dim
            if declared.name in made and dims and choices.random() < 0.4:
                if choices.random() < 0.2:
                    dims.add(dim_value=1)
                else:
                    choices.choice(dims).dim_value = choices.choice([1, 9])


class Options:
    """Seeded SessionOptions for a model. Its initializers that they inject become external, with no file."""

    def __init__(self, model, feeds, seed):
        choices = random.Random(seed)
        self.level = choices.choice(list(onnxruntime.GraphOptimizationLevel.__members__.values()))
        self._is_parallel, self._reuses_memory = choices.random() < 0.2, choices.random() < 0.8
        dims = zip(model.graph.input[0].type.tensor_type.shape.dim, feeds["x"].shape, strict=False)
        self._sizes = {dim.dim_param: size for dim, size in dims if dim.dim_param and choices.random() < 0.5}
        self._shared, self._injected = {}, {}
        used = {name for graph in graphs_of(model.graph) for node in graph.node for name in node.input}
        for tensor in model.graph.initializer:
            if tensor.data_type == TensorProto.FLOAT and tensor.name in used and choices.random() < 0.6:
                value = onnxruntime.OrtValue.ortvalue_from_numpy(np.array(numpy_helper.to_array(tensor) * 1.25))
                if choices.random() < 0.5:
                    self._shared[tensor.name] = value
                else:
                    self._injected[tensor.name] = value
                    onnx.external_data_helper.set_external_data(tensor, "absent.bin")
                    tensor.ClearField("raw_data")

    def make(self, injects=True):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.graph_optimization_level, options.log_severity_level = self.level, 4
        options.enable_mem_reuse = self._reuses_memory
        if self._is_parallel:
            options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
        for name, size in self._sizes.items():
            options.add_free_dimension_override_by_name(name, size)
        for name, value in self._shared.items():
            options.add_initializer(name, value)
        if self._injected and injects:
            options.add_external_initializers(list(self._injected), list(self._injected.values()))
        return options


def save(model, path, seed):
    """For some seeds the larger tensors go to a second file, with or without their lengths."""
    choices, model = random.Random(seed), onnx.load_model_from_string(model.SerializeToString())
    is_external = choices.random() < 0.5
    onnx.save(model, path, save_as_external_data=is_external, location=f"{path.stem}.weights", size_threshold=100)
    if is_external and choices.random() < 0.5:
        for tensor in model.graph.initializer:
            places = [entry for entry in tensor.external_data if entry.key != "length"]
            tensor.ClearField("external_data")
            tensor.external_data.extend(places)
        path.write_bytes(model.SerializeToString())
    return path
