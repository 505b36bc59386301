"""A region's own nodes as a model, which the runtime runs for the inputs that the region's kernel declines.

The bridge expects its inputs to be named x0, x1 and so on, and its outputs y0, y1 and so on. It declares no shapes.
Where the region's node has a weight only in a packed form, the model first unpacks it.
"""

from collections.abc import Collection, Iterable, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ort_lite._base.element_types import DType, code_of
from ort_lite._base.kernel_faults import WRONG_ON_LARGE_INT64
from ort_lite._compiler.program import steps
from ort_lite._compiler.program.steps import Step
from ort_lite._compiler.program.unpacking import positions_read_by
from ort_lite._host import failures
from ort_lite.graphs._definitions import nodes_on_data
from ort_lite.graphs._model import runtime

_MAY_TRAP = ("Div", "Mod")  # an integer divided by zero ends the process in some runtimes
_IR_VERSION = 8


def model_of(
    function: onnx.FunctionProto,
    input_dtypes: Sequence[DType],
    output_dtypes: Sequence[DType],
    arguments: Sequence[int | Step],
) -> onnx.ModelProto:
    """``arguments`` has each input of the function: the position of one of the model's, or a step on those."""
    graph = helper.make_graph([], "region", _declared("x", input_dtypes), _declared("y", output_dtypes))
    names = {"": ""}
    unpacked = _add_unpacking(graph, [argument for argument in arguments if isinstance(argument, Step)])
    for name, argument in zip(function.input, arguments, strict=True):
        names[name] = f"x{argument}" if isinstance(argument, int) else unpacked[argument]
    copies = []
    for position, name in enumerate(function.output):
        if name in names:
            copies.append(helper.make_node("Identity", [names[name]], [f"y{position}"]))
        names.setdefault(name, f"y{position}")

    def renamed(given: Iterable[str]) -> list[str]:
        return [names.setdefault(name, f"v{len(names)}") for name in given]

    for node in function.node:
        operands = {"input": renamed(node.input), "output": renamed(node.output)}
        graph.node.add(domain=node.domain, op_type=node.op_type, attribute=node.attribute, **operands)
    graph.node.extend(copies)
    return onnx.ModelProto(ir_version=_IR_VERSION, graph=graph, opset_import=function.opset_import)


def _declared(letter: str, dtypes: Iterable[DType]) -> list[onnx.ValueInfoProto]:
    return [helper.make_tensor_value_info(f"{letter}{at}", code_of(dtype), None) for at, dtype in enumerate(dtypes)]


def _add_unpacking(graph: onnx.GraphProto, weights: Sequence[Step]) -> dict[Step, str]:
    """With nodes whose form is the same in every opset. Returns the steps' names."""
    names: dict[Step, str] = {}

    def integers(values: object) -> str:
        graph.initializer.append(numpy_helper.from_array(np.array(values, np.int64), f"i{len(graph.initializer)}"))
        return graph.initializer[-1].name

    for step in steps.in_order(weights):
        if isinstance(step, steps.Input):
            names[step] = f"x{step.position}"
        if isinstance(step, steps.Input) or step.is_known:
            continue
        source, result = names[step.source], [names.setdefault(step, f"w{len(names)}")]
        match step:
            case steps.Transpose():
                node = helper.make_node("Transpose", [source], result, perm=step.order)
            case steps.Slice() | steps.Gather():
                node = helper.make_node("Gather", [source, integers(positions_read_by(step))], result, axis=step.axis)
            case steps.Concatenate():
                node = helper.make_node("Concat", [names[part] for part in step.operands], result, axis=step.axis)
            case steps.Map():
                node = helper.make_node("Cast", [source], result, to=code_of(step.dtype))
            case _:
                node = helper.make_node("Reshape", [source, integers(step.shape)], result)
        graph.node.append(node)
    return names


def can_be_trusted(model: onnx.ModelProto, constants: Collection[int]) -> bool:
    """Whether the runtime has its nodes, and gets them right. ``constants`` has positions of inputs. It is changed."""
    doubtful = {
        node.output[0]: node.op_type
        for node in nodes_on_data(model.graph, [f"x{position}" for position in constants])
        if node.op_type in (*_MAY_TRAP, *WRONG_ON_LARGE_INT64)
    }
    shown = doubtful.keys() - {output.name for output in model.graph.output}
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, sorted(shown)))
    try:
        types = {output.name: output.type for output in runtime.open_unoptimized(model).get_outputs()}
    except Exception as error:
        failures.reraise_interrupt(error)
        return False
    return all(("int" if op in _MAY_TRAP else "int64") not in types[name] for name, op in doubtful.items())
