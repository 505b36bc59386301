"""Speeds up the Kokoro speech model by replacing each Snake activation, five nodes, with one operator.

It downloads 330 MB. `python -m benchmarks models` measures the gain.
"""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from numpy.typing import NDArray

import ort_lite
from ort_lite import onnx_op

REPOSITORY = "onnx-community/Kokoro-82M-v1.0-ONNX"
Floats = NDArray[np.float32]


@onnx_op("kokoro::Snake", elementwise=True)
def snake(x: Floats, alpha: Floats, inverse: Floats) -> Floats:
    return x + inverse * np.sin(alpha * x) ** 2


def _only_user(node: ir.Node | None, op_type: str) -> ir.Node | None:
    users = [use.node for use in node.outputs[0].uses()] if node and not node.outputs[0].is_graph_output() else []
    return users[0] if len(users) == 1 and users[0].op_type == op_type else None


def replace_snakes(original: onnx.ModelProto) -> onnx.ModelProto:
    """The exporter wrote Add(x, Mul(inverse, Pow(Sin(Mul(alpha, x)), 2)))."""
    model = ir.serde.deserialize_model(original)
    for angle in [node for node in model.graph if node.op_type == "Mul"]:
        sine = _only_user(angle, "Sin")
        square = _only_user(sine, "Pow")
        scaled = _only_user(square, "Mul")
        total = _only_user(scaled, "Add")
        if not (sine and square and scaled and total) or total.inputs[0] is not angle.inputs[1]:
            continue
        exponent = ir.convenience.get_const_tensor(square.inputs[1]) if square.inputs[1] else None
        if exponent is None or exponent.numpy().tolist() != 2 or scaled.inputs[1] is not square.outputs[0]:
            continue
        fused = ir.Node("kokoro", "Snake", [angle.inputs[1], angle.inputs[0], scaled.inputs[0]])
        old_nodes = [angle, sine, square, scaled, total]
        ir.convenience.replace_nodes_and_values(model.graph, total, old_nodes, [fused], total.outputs, fused.outputs)
    model.opset_imports["kokoro"] = 1
    return ir.serde.serialize_model(model)


def sample_inputs() -> dict[str, Any]:
    """Phonemes and a voice made up at random: the work does not depend on what is said."""
    generator = np.random.default_rng(0)
    return {
        "input_ids": np.array([[0, *generator.integers(43, 69, 20), 0]]),
        "style": generator.normal(0, 0.1, (1, 256)).astype(np.float32),
        "speed": np.ones(1, np.float32),
    }


def main() -> None:
    from huggingface_hub import hf_hub_download

    path = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    expected = onnxruntime.InferenceSession(path).run(None, sample_inputs())[0]
    session = ort_lite.InferenceSession(replace_snakes(onnx.load(path)))
    difference = np.abs(session.run(None, sample_inputs())[0] - expected).max() / np.abs(expected).max()
    print(f"{len(session.custom_nodes())} Snake nodes; the audio differs by {difference:.1e} of its peak")
    if not session.custom_nodes() or not difference < 1e-4:
        raise SystemExit("expected the same audio within rounding")


if __name__ == "__main__":
    main()
