"""RNN, GRU and LSTM. onnx's own ignore ``sequence_lens``, ``clip`` and most activations."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ort_lite.graphs._definitions.node import Node
from ort_lite.graphs._definitions.operators import activations
from ort_lite.graphs._definitions.table import Tensor, defines

Activation = Callable[[Tensor], Tensor]

# Each with the defaults of its alpha and its beta, as far as it takes them.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1, 0)),
    "elu": (activations.elu, (1,)),
    "hardsigmoid": (activations.hard_sigmoid, (0.2, 0.5)),
    "leakyrelu": (activations.leaky_relu, (0.01,)),
    "relu": (activations.relu, ()),
    "scaledtanh": (lambda x, alpha, beta: alpha * np.tanh(beta * x), (1, 1)),
    "sigmoid": (activations.sigmoid, ()),
    "softplus": (activations.softplus, ()),
    "softsign": (activations.softsign, ()),
    "tanh": (np.tanh, ()),
    "thresholdedrelu": (activations.thresholded_relu, (1,)),
}
_DEFAULTS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


@dataclass(frozen=True)
class Cell:
    """One direction. A step takes the weighted input with its bias, then the states, and gives new states."""

    node: Node
    recurrence: Tensor
    bias: Tensor
    peepholes: Tensor
    activations: list[Activation]

    def clip(self, x: Tensor) -> Tensor:
        limit = self.node.get("clip", np.inf)
        return np.clip(x, -limit, limit)

    def rnn(self, fed: Tensor, hidden: Tensor) -> list[Tensor]:
        return [self.activations[0](self.clip(fed + hidden @ self.recurrence.T + self.bias))]

    def gru(self, fed: Tensor, hidden: Tensor) -> list[Tensor]:
        gate, squash = self.activations
        fed_update, fed_reset, fed_new = np.split(fed, 3, 1)
        kept_update, kept_reset, kept_new = np.split(hidden @ self.recurrence.T + self.bias, 3, 1)
        update, reset = gate(self.clip(fed_update + kept_update)), gate(self.clip(fed_reset + kept_reset))
        if self.node.get("linear_before_reset"):
            kept_new = reset * kept_new
        else:
            kept_new = (reset * hidden) @ np.split(self.recurrence, 3)[2].T + np.split(self.bias, 3)[2]
        return [(1 - update) * squash(self.clip(fed_new + kept_new)) + update * hidden]

    def lstm(self, fed: Tensor, hidden: Tensor, cell: Tensor) -> list[Tensor]:
        gate, squash_input, squash_cell = self.activations
        entry, exit_, forget, new = np.split(fed + hidden @ self.recurrence.T + self.bias, 4, 1)
        peep_entry, peep_exit, peep_forget = (0, 0, 0) if self.peepholes is None else np.split(self.peepholes, 3)
        entry = gate(self.clip(entry + peep_entry * cell))
        forget = 1 - entry if self.node["input_forget"] else gate(self.clip(forget + peep_forget * cell))
        cell = forget * cell + entry * squash_input(self.clip(new))
        return [gate(self.clip(exit_ + peep_exit * cell)) * squash_cell(cell), cell]


def _activations(node: Node, directions: int) -> Iterator[Activation]:
    """Each takes the next alpha and the next beta, if it has a use for them."""
    supplies = [iter(node.get(name, ())) for name in ("activation_alpha", "activation_beta")]
    for name in node.get("activations") or _DEFAULTS[node.op_type] * directions:
        if name.lower() not in _ACTIVATIONS:
            raise ValueError(f"ONNX has no activation {name!r}")
        function, defaults = _ACTIVATIONS[name.lower()]
        values = [next(supply, default) for supply, default in zip(supplies, defaults, strict=False)]
        yield functools.partial(function, **dict(zip(("alpha", "beta"), values, strict=False)))


@defines("RNN", compiles=False)
@defines("GRU", compiles=False)
@defines("LSTM", compiles=False)
def _recurrent(
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    biases: Tensor = None,
    lengths: Tensor = None,
    hidden: Tensor = None,
    cell: Tensor = None,
    peepholes: Tensor = None,
    *,
    node: Node,
) -> list[Tensor]:
    def time_first(tensor: Tensor) -> Tensor:
        return tensor.swapaxes(0, 1) if node.get("layout") else tensor

    x = time_first(x)
    (steps, batch, _), (directions, gates, width) = x.shape, recurrence.shape
    lengths = np.full(batch, steps) if lengths is None else lengths
    if lengths.shape != (batch,) or not ((lengths >= 0) & (lengths <= steps)).all():
        raise ValueError(f"sequence_lens must hold {batch} lengths from 0 to {steps}")
    biases = np.zeros((directions, 2 * gates), x.dtype) if biases is None else biases
    initial = [hidden, cell] if node.op_type == "LSTM" else [hidden]
    states = np.stack([np.zeros((directions, batch, width), x.dtype) if s is None else time_first(s) for s in initial])
    y, functions = np.zeros((steps, directions, batch, width), x.dtype), _activations(node, directions)
    for direction in range(directions):
        input_bias, bias = np.split(biases[direction], 2)
        chosen = [next(functions) for _ in _DEFAULTS[node.op_type]]
        unit = Cell(node, recurrence[direction], bias, None if peepholes is None else peepholes[direction], chosen)
        step = {"RNN": unit.rnn, "GRU": unit.gru, "LSTM": unit.lstm}[node.op_type]
        fed = x @ weights[direction].T + input_bias
        for time in reversed(range(steps)) if direction or node["direction"] == "reverse" else range(steps):
            rows = time < lengths
            states[:, direction, rows] = step(fed[time, rows], *states[:, direction, rows])  # type: ignore[operator]
            y[time, direction, rows] = states[0, direction, rows]
    states[:, :, lengths == 0] = 0  # as in the runtime
    return [y.transpose(2, 0, 1, 3) if node.get("layout") else y, *map(time_first, states)]
