"""Well-known architectures with random weights, exported from transformers' classes. It needs PyTorch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

_EAGER: Any = {"attn_implementation": "eager"}


def _smollm2() -> Any:
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=6,
        num_attention_heads=9,
        num_key_value_heads=3,
        use_cache=False,
        **_EAGER,
    )
    return transformers.LlamaModel(config)


def _whisper() -> Any:
    return transformers.WhisperModel(transformers.WhisperConfig(**_EAGER)).get_encoder()


def _swin() -> Any:
    return transformers.SwinForImageClassification(transformers.SwinConfig(num_labels=1000, **_EAGER))


def _convnext() -> Any:
    config = transformers.ConvNextV2Config(hidden_sizes=[40, 80, 160, 320], depths=[2, 2, 6, 2], num_labels=1000)
    return transformers.ConvNextV2ForImageClassification(config)


def _efficientnet() -> Any:
    config = transformers.EfficientNetConfig(
        image_size=224, width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280, num_labels=1000
    )
    network = transformers.EfficientNetForImageClassification(config)
    network.efficientnet.pooler = torch.nn.AdaptiveAvgPool2d(1)  # in place of a window far larger than the image
    return network


def _segformer() -> Any:
    return transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(num_labels=150, **_EAGER))


_BUILDERS: dict[str, Callable[[], Any]] = {
    "smollm2": _smollm2,
    "whisper": _whisper,
    "swin": _swin,
    "convnext": _convnext,
    "efficientnet": _efficientnet,
    "segformer": _segformer,
}


class _FirstOutput(torch.nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Any) -> Any:
        return self.network(x)[0]


def _make_lifelike(network: Any, sample: Any) -> None:
    """Fresh weights are unlike trained ones in two ways that change the timing."""
    normalizations = [layer for layer in network.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    network.eval()
    # Without statistics of its real inputs, each layer shrinks its values, down to subnormal ones.
    for layer in normalizations:
        layer.reset_parameters()
        layer.momentum = 1.0
        layer.train()
    with torch.no_grad():
        # The exporter removes an addition of zeros and a product with ones.
        for weights in network.parameters():
            if weights.min() == weights.max():
                weights += 0.1 * torch.randn_like(weights)
        if normalizations:
            network(sample)
    network.eval()


def export(name: str, feeds: dict[str, Any], path: Path) -> None:
    torch.manual_seed(0)
    network, (sample,) = _FirstOutput(_BUILDERS[name]()), map(torch.from_numpy, feeds.values())
    _make_lifelike(network, sample)
    program = torch.onnx.export(network, (sample,), input_names=list(feeds), opset_version=18, verbose=False)
    program.save(path, external_data=False)
