"""Finds the calls whose translations are wrong.

The model is run with every value as an output. torch then repeats each call on the values that the model gave it, so
an error in one call, or its rounding, is not blamed on those that follow.
"""

import functools
import operator
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from torch.export.graph_signature import InputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from ort_lite import InferenceSession
from ort_lite._base.runtime_errors import failed_node_name
from ort_lite.pytorch._runners import Arrays, Nudge, as_passed
from ort_lite.pytorch._tensors import as_list, as_tensor
from ort_lite.pytorch._tolerance import Expectation

Outputs = Mapping[Node, Sequence[ir.Value]]


def sources_of(model: ir.Model) -> dict[str, Node]:
    """By a node's name, the call that it comes from."""
    graphs: list[ir.Graph | ir.Function] = [model.graph, *model.functions.values()]
    return {node.name or "": node.meta["node"] for graph in graphs for node in graph.all_nodes() if "node" in node.meta}


def failing_calls(model: ir.Model, error: Exception) -> list[Node]:
    """The runtime's error names the node."""
    sources, name = sources_of(model), failed_node_name(error)
    return [sources[name]] if name in sources else []


def exposing_session(model: ir.Model, outputs: Outputs, path: Path) -> InferenceSession:
    """Its outputs are those of every call."""
    names = {value.name for values in outputs.values() for value in values if value is not None}
    exposed = model.clone()
    values = [value for node in exposed.graph for value in node.outputs if value.name in names]
    graph_outputs = exposed.graph.outputs
    graph_outputs.extend([x for x in values if isinstance(x.type, ir.TensorType) and not x.is_graph_output()])
    ir.save(exposed, path, external_data=f"{path.name}.data")
    return InferenceSession(path, threads=1)


class Replay(torch.fx.Interpreter):
    """``culprits`` has the calls whose results differ from ``found``. ``met_nan`` is whether one of torch's is NaN."""

    def __init__(
        self,
        program: torch.export.ExportedProgram,
        outputs: Outputs,
        found: Mapping[str | None, NDArray[Any]],
        ignores_nan: bool,
    ) -> None:
        super().__init__(program.graph_module)
        self._program, self._outputs, self._found, self._ignores_nan = program, outputs, found, ignores_nan
        self.culprits: list[Node] = []
        self.met_nan = False

    def run_on(self, leaves: Sequence[Any]) -> None:
        given, state = iter(leaves), self._program.state_dict | self._program.constants
        specs = self._program.graph_signature.input_specs
        inputs = [next(given) if spec.kind == InputKind.USER_INPUT else state.get(spec.target) for spec in specs]
        with torch.no_grad():
            self.run(*inputs, enable_io_processing=False)

    def run_node(self, node: Node) -> Any:
        returned = super().run_node(node)
        results = as_list(returned)
        ours = {
            position: self._found[value.name]
            for position, value in enumerate(self._outputs.get(node, ()))
            if value is not None and value.name in self._found and _is_used(node, position)
            if isinstance(results[position], torch.Tensor)
        }
        if not ours or "empty" in str(node.target):
            return returned
        arguments = self.fetch_args_kwargs_from_env(node)
        expected = Expectation(functools.partial(_call, node, arguments, list(ours)), self._ignores_nan)
        has_nan = any(x.isnan().any() for x in pytree.tree_leaves((arguments, results)) if isinstance(x, torch.Tensor))
        self.met_nan |= has_nan
        is_excused = has_nan and self._ignores_nan
        if not is_excused and expected.first_wrong([*ours.values()], False) is not None and not expected.is_random:
            self.culprits.append(node)
        for position, array in ours.items():
            results[position] = _like(results[position], array)
        return results if isinstance(returned, list | tuple) else results[0]


def _is_used(node: Node, position: int) -> bool:
    """Translations fill outputs that are seldom used with anything."""
    return any(user.target is not operator.getitem or (user.args[1] == position and user.users) for user in node.users)


def _call(node: Node, arguments: Any, positions: Sequence[int], nudge: Nudge | None) -> Arrays:
    args, kwargs = pytree.tree_map_only(torch.Tensor, nudge, arguments) if nudge else arguments
    returned = node.target(*args, **kwargs)
    return [as_passed(returned[at] if isinstance(returned, list | tuple) else returned) for at in positions]


def _like(result: torch.Tensor, array: NDArray[Any]) -> torch.Tensor:
    """The model's values in torch's layout, on which later views depend."""
    tensor = as_tensor(np.array(array))
    tensor = torch.view_as_complex(tensor) if result.is_complex() else tensor
    return torch.empty_like(result).copy_(tensor) if tensor.shape == result.shape else result
