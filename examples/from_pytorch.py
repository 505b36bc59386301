"""Exports a PyTorch module that has a custom operator, and runs it in ONNX Runtime.

The same name stands in three places: PyTorch's operator, its translation to an ONNX node, and ``onnx_op``.
"""

import numpy as np
import torch
from numpy.typing import NDArray

import ort_lite


@torch.library.custom_op("example::soft_cap", mutates_args=())  # type: ignore[untyped-decorator]
def torch_soft_cap(x: torch.Tensor, limit: float) -> torch.Tensor:
    return limit * torch.tanh(x / limit)


torch_soft_cap.register_fake(lambda x, limit: torch.empty_like(x))


def as_onnx_node(x: torch.Tensor, limit: float) -> torch.Tensor:
    return torch.onnx.ops.symbolic("example::SoftCap", [x], {"limit": limit}, dtype=x.dtype, shape=x.shape, version=1)


@ort_lite.onnx_op("example::SoftCap", elementwise=True)
def soft_cap(x: NDArray[np.float32], *, limit: float) -> NDArray[np.float32]:
    return limit * np.tanh(x / limit)


class Head(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(16, 40)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch_soft_cap(self.linear(x) * 10, 5.0)


def main() -> None:
    module, x = Head().eval(), torch.randn(8, 16)
    program = torch.export.export(module, (x,)).run_decompositions({torch.ops.example.soft_cap.default: as_onnx_node})
    exported = torch.onnx.export(program, verbose=False)
    session = ort_lite.InferenceSession(exported.model_proto)
    (found,) = session.run(None, {"x": x.numpy()})
    np.testing.assert_allclose(found, module(x).detach().numpy(), rtol=1e-5, atol=1e-5)
    print("It matches eager PyTorch:", *session.custom_nodes())


if __name__ == "__main__":
    main()
