"""Well-known architectures with random weights, and their export. It needs PyTorch and transformers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks import small_architectures, zoo

_EAGER: Any = {"attn_implementation": "eager"}


def _llama(vocabulary: int, layers: int, use_cache: bool) -> Any:
    return transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=layers,
        num_attention_heads=9,
        num_key_value_heads=3,
        use_cache=use_cache,
        **_EAGER,
    )


def _smollm2() -> Any:
    return transformers.LlamaModel(_llama(49152, 6, use_cache=False))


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


def _deberta() -> Any:
    """Three of the twelve layers of DeBERTa-v3-xsmall."""
    config = transformers.DebertaV2Config(
        vocab_size=30000,
        hidden_size=384,
        intermediate_size=1536,
        num_hidden_layers=3,
        num_attention_heads=6,
        relative_attention=True,
        position_buckets=256,
        norm_rel_ebd="layer_norm",
        share_att_key=True,
        pos_att_type=["p2c", "c2p"],
        position_biased_input=False,
    )
    return transformers.DebertaV2Model(config)


class _CachedDecoder(torch.nn.Module):
    """Layers like SmolLM2's. It takes and gives the keys and the values of each."""

    def __init__(self) -> None:
        super().__init__()
        self.network = transformers.LlamaForCausalLM(_llama(4096, zoo.DECODER_LAYERS, use_cache=True))

    def forward(self, ids: Any, mask: Any, positions: Any, *past: Any) -> Any:
        cache = transformers.DynamicCache()
        for layer in range(zoo.DECODER_LAYERS):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = self.network(ids, mask, positions, cache).logits
        return logits, *(kept for layer in cache.layers for kept in (layer.keys, layer.values))


class _FirstOutput(torch.nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, *inputs: Any) -> Any:
        return self.network(*inputs)[0]


_BUILDERS: dict[str, Callable[[], Any]] = {
    "smollm2": lambda: _FirstOutput(_smollm2()),
    "whisper": lambda: _FirstOutput(_whisper()),
    "swin": lambda: _FirstOutput(_swin()),
    "convnext": lambda: _FirstOutput(_convnext()),
    "efficientnet": lambda: _FirstOutput(_efficientnet()),
    "segformer": lambda: _FirstOutput(_segformer()),
    "deberta": lambda: _FirstOutput(_deberta()),
    "decoder": _CachedDecoder,
    "resnet18": small_architectures.resnet18,
    "resnet50": small_architectures.resnet50,
    "mobilenet": small_architectures.mobilenet,
    "volumes": small_architectures.VolumeSegmenter,
    "detector": small_architectures.Detector,
    "unet": small_architectures.UNet,
    "shufflenet": small_architectures.shufflenet,
    "small_cnn": small_architectures.small_cnn,
    "denoiser": small_architectures.Denoiser,
    "tabular": small_architectures.Tabular,
}


def _make_lifelike(network: Any, samples: tuple[Any, ...]) -> None:
    """Fresh weights are unlike trained ones in two ways that change the timing."""
    kinds = torch.nn.BatchNorm2d, torch.nn.BatchNorm3d
    normalizations = [layer for layer in network.modules() if isinstance(layer, kinds)]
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
            network(*samples)
    network.eval()


def export(model: zoo.Model, path: Path) -> None:
    torch.manual_seed(0)
    # An exporter would take a size of 1 to be fixed, and two equal sizes to be the same.
    sizes = {name: max(size.typical, 2 + at) for at, (name, size) in enumerate(model.sizes.items())}
    feeds = model.inputs(**sizes)
    network, samples = _BUILDERS[model.name](), tuple(map(torch.from_numpy, feeds.values()))
    _make_lifelike(network, samples)
    axes = {name: given.open_axes for name, given in model.tensors.items()}
    common: Any = {"input_names": list(feeds), "opset_version": 18, "verbose": False}
    if model.source == zoo.TORCHSCRIPT:
        torch.onnx.export(network, samples, path, dynamo=False, dynamic_axes=axes, **common)
        return
    shapes = torch.export.ShapesCollection()
    for sample, open_axes in zip(samples, axes.values(), strict=True):
        shapes[sample] = dict.fromkeys(open_axes, torch.export.Dim.DYNAMIC)
    program = torch.onnx.export(network, samples, dynamic_shapes=shapes.dynamic_shapes(network, samples), **common)
    assert program is not None
    names = {value.shape[at]: name for value in program.model.graph.inputs for at, name in axes[value.name].items()}
    program.rename_axes(names)
    program.save(path, external_data=False)
