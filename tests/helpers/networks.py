"""Small convolutional networks of many shapes, with random weights and open sizes."""

import itertools
import math

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

TO_LAST, FROM_LAST = [0, 2, 3, 1], [0, 3, 1, 2]


class Network:
    """``net.Relu(x)`` adds a node, which is named after its output. An operand that is no name becomes a weight."""

    def __init__(self, *dims, seed=0):
        self.random, self.dims = np.random.default_rng(seed), dims
        self.nodes, self.weights, self.numbers = [], [], itertools.count()

    def __getattr__(self, op_type):
        def add(*inputs, outputs=1, **attributes):
            names = [f"{op_type}{next(self.numbers)}" for _ in range(outputs)]
            given = [x if isinstance(x, str) else self.weight(x) for x in inputs]
            self.nodes.append(helper.make_node(op_type, given, names, names[0], **attributes))
            return names[0] if outputs == 1 else names

        return add

    def weight(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def normal(self, *shape, terms=1):
        return self.random.standard_normal(shape, np.float32) / np.float32(math.sqrt(terms))

    def conv(self, x, channels, outputs, taps=3, stride=1, group=1, rank=2, **attributes):
        shape = channels // group, *[taps] * rank
        if not attributes:
            attributes["pads"] = [(taps - 1) // 2] * 2 * rank
        weights = self.normal(outputs, *shape, terms=math.prod(shape))
        return self.Conv(x, weights, self.normal(outputs), strides=[stride] * rank, group=group, **attributes)

    def dense(self, x, channels, outputs):
        return self.Add(self.MatMul(x, self.normal(channels, outputs, terms=channels)), self.normal(outputs))

    def batch_norm(self, x, channels):
        scale, bias, mean, deviation = self.normal(4, channels)
        return self.BatchNormalization(x, scale, bias, mean, 1 + deviation**2)

    def group_norm(self, x, channels, groups):
        """As PyTorch exports it."""
        normalized = self.InstanceNormalization(self.Reshape(x, [0, groups, -1]), *self.normal(2, groups))
        return self.Mul(self.Reshape(normalized, self.Shape(x)), self.normal(channels, 1, 1))

    def gelu(self, x):
        curve = self.Add(self.Erf(self.Div(x, np.float32(math.sqrt(2)))), np.float32(1))
        return self.Mul(self.Mul(x, curve), np.float32(0.5))

    def unfused(self, x):
        return self.LRN(x, size=3)

    def doubled(self, x):
        return self.Resize(x, "", np.float32([1, 1, 2, 2]))

    def shuffled(self, x, channels):
        pairs = self.Reshape(x, self.Concat([0, 2, channels // 2], self.Shape(x, start=2), axis=0))
        return self.Reshape(self.Transpose(pairs, perm=[0, 2, 1, 3, 4]), self.Shape(x))

    def subgraph(self, make_result):
        outer, self.nodes = self.nodes, []
        result = helper.make_tensor_value_info(make_result(), TensorProto.FLOAT, None)
        inner, self.nodes = self.nodes, outer
        return helper.make_graph(inner, result.name, [], [result])

    def model(self, *outputs):
        inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, self.dims)]
        results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "network", inputs, results, self.weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
        return onnx.shape_inference.infer_shapes(model)


def images(channels, seed=0):
    return Network("batch", channels, "height", "width", seed=seed)


def residual(width):
    net = images(3)
    x = net.MaxPool(net.Relu(net.conv("x", 3, width)), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for _ in range(2):
        x = net.Relu(net.Add(net.conv(net.Relu(net.conv(x, width, width)), width, width), x))
    return net.model(net.dense(net.Flatten(net.GlobalAveragePool(x)), width, 10))


def dense_block(width):
    net, growth = images(3), width // 2
    x = net.conv("x", 3, width, stride=2)
    for channels in range(width, width + 3 * growth, growth):
        narrow = net.conv(net.Relu(net.batch_norm(x, channels)), channels, 2 * width, 1)
        x = net.Concat(x, net.conv(net.Relu(narrow), 2 * width, growth), axis=1)
    return net.model(net.GlobalAveragePool(net.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2])))


def pyramid(width):
    net = images(3)
    fine = net.Relu(net.conv("x", 3, width, stride=2))
    top = net.conv(net.Relu(net.conv(fine, width, 2 * width, stride=2)), 2 * width, width, 1)
    merged = net.Add(net.conv(fine, width, width, 1), net.doubled(top))
    return net.model(net.conv(merged, width, width), top)


def generator(width):
    net, x = images(2 * width), "x"
    for channels, outputs in [(2 * width, width), (width, width // 2)]:
        x = net.ConvTranspose(x, net.normal(channels, outputs, 4, 4, terms=4 * channels), strides=[2, 2], pads=[1] * 4)
        x = net.LeakyRelu(net.group_norm(x, outputs, 2))
    padded = net.Pad(x, [0, 0, 1, 1] * 2, mode="reflect")
    return net.model(net.Tanh(net.DepthToSpace(net.conv(padded, width // 2, 12, auto_pad="VALID"), blocksize=2)))


def speech_stem(width):
    net = Network("batch", 1, "samples")
    x = net.conv("x", 1, width, 10, 5, rank=1, auto_pad="VALID")
    x = net.gelu(net.InstanceNormalization(x, *net.normal(2, width)))
    for taps in (3, 2):
        x = net.gelu(net.conv(x, width, width, taps, 2, rank=1, auto_pad="VALID"))
    tokens = net.LayerNormalization(net.Transpose(x, perm=[0, 2, 1]), *net.normal(2, width))
    return net.model(net.dense(tokens, width, width))


def from_tensorflow(width):
    net, x = Network("batch", "height", "width", 3), "x"
    for channels, outputs, stride, group in [(3, width, 2, 1), (width, width, 1, width), (width, 2 * width, 2, 1)]:
        planes = net.Transpose(x, perm=FROM_LAST)
        x = net.Transpose(net.conv(planes, channels, outputs, 3, stride, group, auto_pad="SAME_UPPER"), perm=TO_LAST)
        x = net.Clip(net.Mul(x, net.normal(outputs)), np.float32(0), np.float32(6))
    return net.model(x)


def shuffle_units(width):
    net, half = images(3), width // 2
    x = net.Relu(net.conv("x", 3, width, stride=2))
    for _ in range(2):
        kept, changed = net.Split(x, [half, half], axis=1, outputs=2)
        changed = net.conv(net.conv(net.Relu(net.conv(changed, half, half, 1)), half, half, group=half), half, half, 1)
        x = net.shuffled(net.Concat(kept, net.Relu(changed), axis=1), width)
    return net.model(net.GlobalMaxPool(net.conv(x, width, width, 1)))


def mixed_with_tokens(width):
    net = images(3)
    image = net.conv("x", 3, width, 4, 4, auto_pad="VALID")
    tokens = net.Transpose(net.Reshape(image, [0, width, -1]), perm=[0, 2, 1])
    tokens = net.LayerNormalization(tokens, *net.normal(2, width))
    planes = net.Reshape(net.Transpose(tokens, perm=[0, 2, 1]), net.Shape(image))
    mixed = net.Reshape(net.conv(planes, width, width, group=width), [0, width, -1])
    return net.model(net.Add(net.dense(net.gelu(net.Transpose(mixed, perm=[0, 2, 1])), width, width), tokens))


NETWORKS = {
    make.__name__: make
    for make in (
        residual,
        dense_block,
        pyramid,
        generator,
        speech_stem,
        from_tensorflow,
        shuffle_units,
        mixed_with_tokens,
    )
}


def feeds_for(model, batch, side):
    sizes = {"batch": batch, "height": side, "width": side + 4, "samples": 4 * side * side}
    shape = [sizes.get(dim.dim_param, dim.dim_value) for dim in model.graph.input[0].type.tensor_type.shape.dim]
    return {"x": np.random.default_rng(1).standard_normal(shape, np.float32)}


def random_network(seed, steps=10):
    """Layers, maps, cuts, joins, views and nodes that do not fuse, on images of 8 channels. Any may be an output."""
    net = images(8, seed)
    values = ["x"]

    def pick():
        return values[-min(net.random.geometric(0.5), len(values))]

    def as_tokens(x):
        tokens = net.dense(net.Transpose(net.Reshape(x, [0, 8, -1]), perm=[0, 2, 1]), 8, 8)
        return net.Reshape(net.Transpose(tokens, perm=[0, 2, 1]), net.Shape(pick()))

    def in_halves(x):
        one, other = net.Split(x, [4, 4], axis=1, outputs=2)
        return net.Concat((net.Neg if net.random.random() < 0.5 else net.unfused)(one), net.conv(other, 4, 4), axis=1)

    def in_a_branch(x):
        one, other = (net.subgraph(lambda: net.Add(net.conv(x, 8, 8, 1), pick())) for _ in range(2))
        return net.If(net.Greater(net.Size(pick()), 500), then_branch=one, else_branch=other)

    makers = [
        lambda x: net.conv(x, 8, 8),
        lambda x: net.conv(x, 8, 8, 1),
        lambda x: net.conv(x, 8, 8, group=8),
        lambda x: net.conv(net.Pad(x, [0, 0, 2, 0, 0, 0, 0, 2]), 8, 8, auto_pad="VALID"),
        lambda x: net.conv(net.Slice(x, [2], [6], [1]), 4, 8, 1),
        lambda x: net.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4),
        lambda x: net.Add(x, pick()),
        lambda x: net.Mul(x, net.Sigmoid(net.conv(net.GlobalAveragePool(pick()), 8, 8, 1))),
        lambda x: net.Transpose(net.dense(net.Transpose(x, perm=TO_LAST), 8, 8), perm=FROM_LAST),
        lambda x: net.Reshape(net.Tanh(net.Flatten(x)), net.Shape(pick())),
        lambda x: net.Squeeze(net.conv(net.Unsqueeze(x, [2]), 8, 8, 1, rank=3), [2]),
        lambda x: net.shuffled(x, 8),
        lambda x: net.group_norm(x, 8, 2),
        net.unfused,
        net.Relu,
        net.Identity,
        as_tokens,
        in_halves,
        in_a_branch,
    ]
    for _ in range(steps):
        values.append(makers[net.random.integers(len(makers))](pick()))
    read = {name for node in net.nodes for name in node.input}
    return net.model(*(name for name in values[1:] if name not in read or net.random.random() < 0.1))
