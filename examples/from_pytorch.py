"""Exports a PyTorch module that torch.onnx.export refuses, and runs it in ONNX Runtime at another batch size."""

import tempfile

import numpy as np
import torch
from numpy.typing import NDArray

import ort_lite
from ort_lite import pytorch


@torch.library.custom_op("example::soft_cap", mutates_args=())  # type: ignore[untyped-decorator]
def torch_soft_cap(x: torch.Tensor, limit: float) -> torch.Tensor:
    return limit * torch.tanh(x / limit)


torch_soft_cap.register_fake(lambda x, limit: torch.empty_like(x))


@ort_lite.onnx_op("example::SoftCap", elementwise=True)
def soft_cap(x: NDArray[np.float32], *, limit: float) -> NDArray[np.float32]:
    return limit * np.tanh(x / limit)


class Head(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)
        self.register_buffer("edges", torch.linspace(-1, 1, 5))

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        inverse = torch.linalg.inv(self.linear(x) + 8 * torch.eye(4))
        return torch_soft_cap(inverse * 40, 5.0), torch.searchsorted(self.edges, x)


def main() -> None:
    module, x = Head().eval(), torch.randn(7, 4, 4)
    with tempfile.TemporaryDirectory() as folder:
        # linalg.inv and searchsorted become nodes that call torch. The custom operator would too, without replace.
        path, example = f"{folder}/head.onnx", (torch.randn(2, 4, 4),)
        print(pytorch.export(module, example, path, dynamic_shapes=[{0: "batch"}], replace={torch_soft_cap: soft_cap}))
        session = ort_lite.InferenceSession(path)
    for found, expected in zip(session.run(None, {"x": x.numpy()}), module(x), strict=True):
        np.testing.assert_allclose(found, expected.detach().numpy(), rtol=1e-5, atol=1e-5)
    print("It matches eager PyTorch:", *session.custom_nodes(), sep="\n")


if __name__ == "__main__":
    main()
