"""SmolLM2-135M with its trained weights and a cache of keys and values, in several forms. Each is written once."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import platformdirs
from onnx import helper, numpy_helper

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, KEY_HEADS, HEAD_SIZE = 30, 3, 64
VOCABULARY = 49152
TABLE_SIZE = VOCABULARY * 576
FLOAT32, FLOAT16, FOUR_BITS, ROUNDING = "float32", "float16 weights", "4 bits", "4 bits, accuracy_level=4"
CACHE_NAMES = [f"{kind}{layer}" for layer in range(LAYERS) for kind in ("keys", "values")]
FOLDER = platformdirs.user_cache_path("ort-lite-benchmarks") / "smollm2-decoding"
_BLOCK = 32
_SMALLEST_MATRIX = 1 << 16  # elements


def feeds_for(tokens: list[int], cache: list[Any] | None = None) -> dict[str, Any]:
    cache = cache or [np.zeros((1, KEY_HEADS, 0, HEAD_SIZE), np.float32)] * len(CACHE_NAMES)
    past = cache[0].shape[2]
    return {
        "input_ids": np.array([tokens]),
        "attention_mask": np.ones((1, past + len(tokens)), np.int64),
        "position_ids": past + np.arange(len(tokens))[None],
        **dict(zip(CACHE_NAMES, cache, strict=True)),
    }


def _exported() -> onnx.ModelProto:
    import torch
    import transformers

    class Decoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            load = transformers.LlamaForCausalLM.from_pretrained
            self.network = load(REPOSITORY, dtype=torch.float32, attn_implementation="eager")
            head = self.network.lm_head  # it shares the embedding table, and is quantized apart from it
            head.weight = torch.nn.Parameter(head.weight.detach().clone())

        def forward(self, ids: Any, mask: Any, positions: Any, *past: Any) -> Any:
            cache = transformers.DynamicCache()
            for layer in range(LAYERS):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            logits = self.network(ids, mask, positions, cache).logits
            return logits, *(kept for layer in cache.layers for kept in (layer.keys, layer.values))

    # An exporter would take a size of 1 to be fixed, and two equal sizes to be the same.
    feeds = feeds_for([1] * 4, [np.zeros((1, KEY_HEADS, 5, HEAD_SIZE), np.float32)] * len(CACHE_NAMES))
    samples = tuple(torch.from_numpy(x.repeat(2, 0)) for x in feeds.values())
    axes = [{0: "batch", 1: name} for name in ("length", "past+length", "length")]
    axes += [{0: "batch", 2: "past"}] * len(CACHE_NAMES)
    network, shapes = Decoder().eval(), torch.export.ShapesCollection()
    for sample, open_axes in zip(samples, axes, strict=True):
        shapes[sample] = dict.fromkeys(open_axes, torch.export.Dim.DYNAMIC)
    settings: Any = {"input_names": list(feeds), "opset_version": 21, "verbose": False}
    program = torch.onnx.export(network, samples, dynamic_shapes=shapes.dynamic_shapes(network, samples), **settings)
    assert program is not None
    inputs = zip(program.model.graph.inputs, axes, strict=True)
    program.rename_axes({value.shape[at]: name for value, open_axes in inputs for at, name in open_axes.items()})
    return program.model_proto


def _in_float16() -> onnx.ModelProto:
    """Each matrix is behind a Cast."""
    model = onnx.load(path_of(FLOAT32))
    for tensor in model.graph.initializer:
        if tensor.data_type == tensor.FLOAT and np.prod(tensor.dims) >= _SMALLEST_MATRIX:
            cast = helper.make_node("Cast", [f"{tensor.name}.half"], [tensor.name], to=tensor.FLOAT)
            model.graph.node.insert(0, cast)
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), cast.input[0]))
    return model


def _in_four_bits(level: int) -> onnx.ModelProto:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(path_of(FLOAT32), block_size=_BLOCK, is_symmetric=True, accuracy_level=level)
    quantizer.process()
    return quantizer.model.model


_FORMS: dict[str, tuple[str, Callable[[], onnx.ModelProto]]] = {
    FOUR_BITS: ("int4", lambda: _in_four_bits(0)),
    ROUNDING: ("int4_level4", lambda: _in_four_bits(4)),
    FLOAT16: ("float16", _in_float16),
    FLOAT32: ("float32", _exported),
}
FORMS = list(_FORMS)


def path_of(form: str) -> str:
    stem, make = _FORMS[form]
    path: Path = FOLDER / f"{stem}.onnx"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial.onnx")
        onnx.save(make(), partial)
        partial.replace(path)
    return str(path)
