"""Seeded models of a convolution or a pool, or a short chain of them, and their check against ``direct_layers``."""

import math
import random

import numpy as np
from direct_layers import evaluate
from onnx import helper

from ort_lite import InferenceSession
from ort_lite._host.regions import CompiledRegion
from support import model_of, quiet_options

TOLERANCE = 2e-5  # of a layer's peak
LAYERS = ("AveragePool", "Conv", "ConvTranspose", "LpPool", "MaxPool")
CHANNELS = (1, 2, 3, 4, 5, 7, 8, 12, 15, 16, 17, 24, 31, 32, 33, 48, 58, 64, 70)
LONGEST = {1: 300, 2: 24, 3: 7}  # beyond the least that fits, for each rank


class Network:
    """``least`` has the smallest sizes that every window fits. Each method adds nodes, and gives the last's result."""

    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        self.nodes, self.constants, self.weight_shapes = [], {}, {}
        self.is_open, self.longest, self.outputs = self.chance(0.75), None, []
        self.is_channels_last = self.chance(0.5)  # as between regions
        result = KINDS[seed % len(KINDS)](self)
        if self.is_channels_last:
            result = self.add("Transpose", result, perm=[0, *range(2, 2 + self.rank), 1])
        self.outputs.append(result)
        self.sizes = [self.draw_sizes() for _ in range(2 if self.is_open else 1)]
        if self.is_open:
            self.sizes.append((1, *self.least))

    def __str__(self):
        nodes = "\n".join(map(helper.printable_node, self.nodes))
        return f"seed {self.seed}, open {self.is_open}, sizes {self.sizes}, weights {self.weight_shapes}\n{nodes}"

    def chance(self, share):
        return self.random.random() < share

    def pick(self, *choices):
        return self.random.choice(choices)

    def each(self, *choices):
        return [self.pick(*choices) for _ in range(self.rank)]

    def draw_sizes(self):
        longest = self.longest or LONGEST[self.rank]
        return self.pick(1, 1, 2, 3), *(least + self.random.randint(0, longest) for least in self.least)

    def add(self, op_type, *inputs, **attributes):
        name = f"{op_type}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def constant(self, value):
        self.constants[name := f"c{len(self.constants)}"] = np.asarray(value)
        return name

    def weight(self, *shape):
        self.weight_shapes[name := f"w{len(self.weight_shapes)}"] = shape
        return name

    def start(self, rank, channels):
        """The input, or some of its channels."""
        self.rank, self.least = rank, [1] * rank
        before, after = (self.pick(0, 3, 16), self.pick(0, 5)) if self.chance(0.15) else (0, 0)
        self.channels = before + channels + after
        x = self.add("Transpose", "x0", perm=[0, rank + 1, *range(1, rank + 1)]) if self.is_channels_last else "x0"
        if before or after:
            x = self.add("Slice", x, *map(self.constant, ([before], [before + channels], [1])))
        return self.add("LeakyRelu", x, alpha=0.5) if self.chance(0.15) else x

    def window(self, most_pad=None, is_dilated=True):
        """Attributes of any window. ``most_pad`` gives the largest pad for a count of taps."""
        kernel = self.each(*[(1, 2, 3, 4, 5, 7, 11, 16), (1, 2, 3, 3, 4, 5, 7), (1, 2, 3)][self.rank - 1])
        attributes = {"kernel_shape": kernel, "strides": self.each(1, 1, 2, 2, 3, 8 if self.rank == 1 else 1)}
        attributes["dilations"] = self.each(1, 2, 3, 9 if self.rank == 1 else 1) if is_dilated else [1] * self.rank
        if self.chance(0.25):
            return attributes | {"auto_pad": self.pick("VALID", "SAME_UPPER", "SAME_LOWER")}
        return attributes | {"pads": [self.random.randint(0, most_pad(taps)) for taps in kernel * 2]}

    def fit(self, attributes):
        pads = np.reshape(attributes.get("pads", [0] * 2 * self.rank), (2, -1)).sum(0)
        if not attributes.get("auto_pad", "").startswith("SAME"):
            self.least = np.maximum(spans(attributes) - pads, 1).tolist()

    def convolution(self, x, groups, channels, outputs, attributes, op_type="Conv"):
        shape = (groups * outputs, channels) if op_type == "Conv" else (groups * channels, outputs)
        weights = [self.weight(*shape, *attributes["kernel_shape"])]
        weights += [self.weight(groups * outputs)] if self.chance(0.8) else []
        if self.chance(0.5):
            attributes = attributes | {"kernel_shape": None}
        return self.add(op_type, x, *weights, group=groups, **attributes)

    def centred(self, taps, stride=1):
        """Attributes of a square window that keeps the sizes, but for its stride."""
        rank = self.rank
        return {"kernel_shape": [taps] * rank, "strides": [stride] * rank, "pads": [taps // 2] * 2 * rank}

    def activated(self, x):
        match self.pick("Relu", "Clip", "LeakyRelu", None):
            case "Relu":
                return self.add("Relu", x)
            case "Clip":
                return self.add("Clip", x, self.constant(np.float32(0)), self.constant(np.float32(6)))
            case "LeakyRelu":
                return self.add("LeakyRelu", x, alpha=0.25)
        return x

    def any_convolution(self):
        groups = self.pick(1, 1, 1, 2, 3, 8)
        channels, outputs = (self.pick(*CHANNELS[: 19 if groups == 1 else 11]) for _ in range(2))
        x = self.start(self.pick(1, 2, 2, 3), groups * channels)
        self.fit(attributes := self.window(lambda taps: taps + 1, self.chance(0.4)))
        return self.activated(self.convolution(x, groups, channels, outputs, attributes))

    def three_taps(self):
        """Wide and large enough for Winograd's algorithm."""
        channels = self.pick(16, 32, 33, 48, 64, 70)
        outputs, x = self.pick(channels, 16, 32, 40, 64, 81), self.start(self.pick(1, 2, 2, 2, 3), channels)
        attributes, self.longest = self.centred(3), {1: 500, 2: 45, 3: 12}[self.rank]
        if is_shifted := self.chance(0.4):
            attributes |= {"pads": self.each(0, 1, 2, 3) + self.each(0, 1, 2), "dilations": [1] * self.rank}
            self.fit(attributes)
        y = self.convolution(x, 1, channels, outputs, attributes)
        return self.activated(self.add("Add", y, x) if outputs == channels and not is_shifted else y)

    def depthwise(self):
        groups = self.pick(*CHANNELS[1:], 144)
        x = self.start(self.pick(1, 2, 2, 3), groups)
        attributes = self.centred(self.pick(3, 5), self.pick(1, 2))
        if self.chance(0.6):
            self.fit(attributes := self.window(lambda taps: taps, self.chance(0.3)))
        return self.activated(self.convolution(x, groups, 1, self.pick(1, 1, 1, 2, 3), attributes))

    def transposed(self):
        groups = self.pick(1, 1, 1, 2, 20)
        channels, outputs = (self.pick(*CHANNELS[: {1: 16, 2: 10, 20: 1}[groups]]) for _ in range(2))
        x = self.start(self.pick(1, 1, 2, 2, 3), groups * channels)
        attributes, self.longest = self.window(lambda taps: taps, self.chance(0.25)), LONGEST[self.rank] // 2
        attributes["output_padding"] = [self.random.randrange(stride) for stride in attributes["strides"]]
        self.least = [1 + sum(attributes.get("pads", [])[axis :: self.rank]) for axis in range(self.rank)]
        if "pads" not in attributes and self.chance(0.4):  # an output's shape suits few sizes of the input
            self.is_open, self.least, self.draw_sizes = False, self.each(2, 5), lambda: (2, *self.least)
            whole = (np.array(self.least) - 1) * attributes["strides"] + spans(attributes)
            attributes["output_shape"] = (whole + attributes["output_padding"] - self.each(0, 1)).clip(whole).tolist()
        return self.activated(self.convolution(x, groups, channels, outputs, attributes, "ConvTranspose"))

    def pool(self):
        """After a layer, so that it is fused."""
        channels, x = self.pick(*CHANNELS[3:]), self.start(self.pick(1, 2, 2, 3), 4)
        x = self.convolution(x, 1, 4, channels, self.centred(1))
        op_type = self.pick("MaxPool", "MaxPool", "AveragePool", "AveragePool", "LpPool", "Global")
        if op_type == "Global":
            return self.add(self.pick("GlobalAveragePool", "GlobalMaxPool"), x)
        attributes = self.window(lambda taps: taps - 1, is_dilated := self.chance(0.3))
        self.fit(attributes)
        if is_dilated:  # so that each window has an element
            self.least = spans(attributes).tolist()
        attributes["ceil_mode"] = int("pads" in attributes and self.chance(0.5))
        own = {"AveragePool": {"count_include_pad": self.pick(0, 1)}, "LpPool": {"p": self.pick(1, 2, 3)}}
        return self.add(op_type, x, **attributes, **own.get(op_type, {}))

    def inverted_residual(self):
        narrow, wide, stride = self.pick(8, 16, 24, 29), self.pick(32, 58, 96, 144), self.pick(1, 1, 2)
        x = self.start(self.pick(1, 2, 2, 2), narrow)
        self.longest = {1: 3000, 2: 70}[self.rank]
        y = self.activated(self.convolution(x, 1, narrow, wide, self.centred(1)))
        y = self.activated(self.convolution(y, wide, 1, 1, self.centred(self.pick(3, 5), stride)))
        y = self.convolution(y, 1, wide, narrow, self.centred(1))
        return self.pick(self.add_to, self.joined_to)(y, x) if stride == 1 else y

    def add_to(self, y, x):
        return self.add("Add", y, x)

    def joined_to(self, y, x):
        return self.add("Concat", x, y, axis=1)

    def pointwise(self):
        """Its sums may be long, and its result is kept from before the activation too."""
        channels, outputs = (self.pick(*CHANNELS, 130, 257, 600) for _ in range(2))
        x = self.start(self.pick(1, 2), channels)
        self.outputs.append(y := self.convolution(x, 1, channels, outputs, self.centred(1, self.pick(1, 1, 2))))
        return self.add("Mul", self.add("Relu", y), self.weight(outputs, *[1] * self.rank))

    @property
    def layers(self):
        return [node.name for node in self.nodes if node.op_type in LAYERS]

    def weights(self, kind="normal", seed=0):
        return {name: numbers(shape, kind, seed) / scale(shape, kind) for name, shape in self.weight_shapes.items()}

    def shape(self, batch, *sizes):
        return (batch, *sizes, self.channels) if self.is_channels_last else (batch, self.channels, *sizes)

    def model(self, weights, fed=()):
        """``fed`` has the weights that are inputs too, or instead."""
        dims = ["n", *"hwd"[: self.rank]] if self.is_open else self.sizes[0]
        inputs = {"x0": (np.float32, self.shape(*dims))} | {
            name: (np.float32, self.weight_shapes[name]) for name in fed
        }
        return model_of(self.nodes, inputs, self.outputs, self.constants | weights)

    def inputs(self, kind="normal"):
        return [numbers(self.shape(*sizes), kind, self.seed) for sizes in self.sizes]

    def spoilt_inputs(self):
        """With a few values that are not finite: at a corner, and inside."""
        first, second = (self.inputs()[0] for _ in range(2))
        first.flat[-1], first.flat[self.random.randrange(first.size)] = np.nan, np.inf
        second.flat[0], second.flat[self.random.randrange(first.size)] = -np.inf, np.nan
        return [first, second]

    def check(self, found, x, weights, is_exact=False):
        values = evaluate(self.nodes, self.constants | weights | {"x0": x})
        # An activation may have cut a layer's peak away.
        peak = max(abs(values[name][np.isfinite(values[name])]).max(initial=0) for name in self.layers + self.outputs)
        is_exact = is_exact and not any(node.op_type == "LpPool" for node in self.nodes)
        for result, name in zip(found, self.outputs, strict=True):
            tolerance = 0 if is_exact else TOLERANCE * peak
            np.testing.assert_allclose(result, values[name].astype(np.float32), 0, tolerance, strict=True)


KINDS = [
    Network.any_convolution,
    Network.three_taps,
    Network.depthwise,
    Network.transposed,
    Network.pool,
    Network.inverted_residual,
    Network.pointwise,
]


def fuse_everything(patch):
    """Whatever it gains. A kernel that declines then fails the run, where the runtime's nodes would hide that."""
    patch.setattr("ort_lite._session.cache_key.key_of", lambda *arguments, **keywords: None)
    for name in ("LEAST_GAIN", "LEAST_SHARE"):
        patch.setattr(f"ort_lite.graphs._fusion.planner.{name}", -1e30)
    patch.setattr(
        "ort_lite.graphs._fusion.region_code.CompiledRegion",
        lambda schema, kernels, inner_model: CompiledRegion(schema, kernels, b""),
    )


def fused(network, weights, threads=1, **keywords):
    session = InferenceSession(network.model(weights), quiet_options(threads), fuse=True, **keywords)
    left = [reason for record in session.custom_nodes() for reason in record.left_out]
    assert {name for record in session.custom_nodes() for name in record.replaced} >= set(network.layers), left
    return session


def spans(attributes):
    return (np.array(attributes["kernel_shape"]) - 1) * attributes["dilations"] + 1


def numbers(shape, kind, seed):
    generator = np.random.default_rng([seed, *shape])
    return np.float32(generator.integers(-3, 4, shape) if kind == "integers" else generator.standard_normal(shape))


def scale(shape, kind):
    return 1 if kind == "integers" else math.sqrt(math.prod(shape[1:]))
