"""The whole models that the benchmark measures, and their inputs. Each is downloaded or exported once."""

import importlib.util
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import platformdirs

Feeds = dict[str, Any]
Fill = Callable[[np.random.Generator, tuple[int, ...], Mapping[str, int]], Any]  # of a shape and the open sizes
DYNAMO, TORCHSCRIPT = "dynamo", "torchscript"  # PyTorch's two exporters
DECODER_LAYERS = 3
_EXPORTED = platformdirs.user_cache_path("ort-lite-benchmarks")
_SMALL_SIZES = 4  # 0, 1, 2 and 3
_SHARE_OF_SMALL_SIZES = 0.3


class Size(NamedTuple):
    """An open size. Requests bring multiples of ``step``, up to ``most``."""

    typical: int
    most: int
    step: int = 1

    def draw(self, generator: np.random.Generator) -> int:
        """Evenly on a logarithmic scale, but the smallest sizes more often."""
        steps = self.most // self.step
        if generator.random() < _SHARE_OF_SMALL_SIZES:
            return self.step * int(generator.integers(min(_SMALL_SIZES, steps + 1)))
        return self.step * int(math.exp(generator.uniform(0, math.log(steps + 1))))


def _normal(generator: np.random.Generator, shape: tuple[int, ...], sizes: Mapping[str, int]) -> Any:
    return generator.standard_normal(shape, np.float32)


def _integers(low: int, high: int) -> Fill:
    return lambda generator, shape, sizes: generator.integers(low, high, shape)


def _full(value: Any, dtype: Any = np.int64) -> Fill:
    return lambda generator, shape, sizes: np.full(shape, value, dtype)


class Tensor(NamedTuple):
    """An input. An axis is a number, the name of an open size, or a sum such as ``"past+length"``."""

    axes: tuple[int | str, ...]
    fill: Fill = _normal

    @property
    def open_axes(self) -> dict[int, str]:
        return {at: axis for at, axis in enumerate(self.axes) if isinstance(axis, str)}

    def make(self, generator: np.random.Generator, sizes: Mapping[str, int]) -> Any:
        shape = (axis if isinstance(axis, int) else sum(sizes[name] for name in axis.split("+")) for axis in self.axes)
        return self.fill(generator, tuple(shape), sizes)


@dataclass(frozen=True)
class Model:
    """A model with its inputs, and how to tell whether a result is right.

    Args:
        source: The exporter, or a repository of the Hugging Face hub and a file in it.
        essence: What to compare of the first output.
        tolerance: The largest difference in that, as a share of its peak.
    """

    name: str
    title: str
    source: str | tuple[str, str]
    sizes: Mapping[str, Size]
    tensors: Mapping[str, Tensor]
    essence: Callable[[Any], Any] = np.asarray
    tolerance: float = 1e-3

    def difference(self, outputs: Any, expected: Any) -> float:
        if [found.shape for found in outputs] != [wanted.shape for wanted in expected]:
            return np.inf
        if not expected[0].size or np.array_equal(outputs[0], expected[0], equal_nan=True):
            return 0.0
        found, wanted = self.essence(outputs[0]), self.essence(expected[0])
        return float(np.abs(found - wanted).max() / np.abs(wanted).max())

    def inputs(self, **sizes: int) -> Feeds:
        """At the typical sizes, but for those given."""
        generator, typical = np.random.default_rng(0), {name: size.typical for name, size in self.sizes.items()}
        return {name: tensor.make(generator, typical | sizes) for name, tensor in self.tensors.items()}

    def random_sizes(self) -> Iterator[dict[str, int]]:
        """For an endless series of requests, which is always the same."""
        generator = np.random.default_rng(0)
        while True:
            yield {name: size.draw(generator) for name, size in self.sizes.items()}

    @property
    def _exported(self) -> Path:
        return _EXPORTED / f"{self.name}.{self.source}.onnx"

    def is_available(self) -> bool:
        is_published = isinstance(self.source, tuple)
        return bool(is_published or self._exported.exists() or importlib.util.find_spec("transformers"))

    def path(self) -> str:
        if isinstance(self.source, tuple):
            from huggingface_hub import hf_hub_download

            return hf_hub_download(*self.source)
        path = self._exported
        if not path.exists():
            from benchmarks import architectures

            _EXPORTED.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(".partial.onnx")
            architectures.export(self, partial)
            partial.replace(path)
        return str(path)


def _spectrum(audio: Any) -> Any:
    """The mean log level in ten bands. One ULP in Kokoro's input changes every sample, but this by only 2%."""
    frames = audio.reshape(-1, 600) * np.hanning(600)
    levels = np.log(np.abs(np.fft.rfft(frames))[:, :300] + 1e-3)
    return levels.reshape(-1, 10, 30).mean((0, 2))


def _embeddings(states: Any) -> Any:
    """Of whole sentences. In a quantized model, one ULP can move a token's value by a whole step."""
    return states.mean(1)


def _between_silences(generator: np.random.Generator, shape: tuple[int, ...], sizes: Mapping[str, int]) -> Any:
    ids = generator.integers(43, 69, shape)
    ids[:, :1] = ids[:, -1:] = 0
    return ids


def _positions(generator: np.random.Generator, shape: tuple[int, ...], sizes: Mapping[str, int]) -> Any:
    return np.zeros(shape, np.int64) + sizes["past"] + np.arange(sizes["length"])


def _images(side: int, most: int, step: int) -> tuple[dict[str, Size], dict[str, Tensor]]:
    sizes = {"batch": Size(1, 3), "height": Size(side, most, step), "width": Size(side, most, step)}
    return sizes, {"x": Tensor(("batch", 3, "height", "width"))}


def _batches(most: int, *axes: int) -> tuple[dict[str, Size], dict[str, Tensor]]:
    return {"batch": Size(1, most)}, {"x": Tensor(("batch", *axes))}


_MINILM = "Xenova/all-MiniLM-L6-v2"
_PIPER = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
_KOKORO = ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")

_TEXT = ("batch", "length")
_SENTENCES = {"batch": Size(4, 5), "length": Size(128, 128)}
_MASKED = {"input_ids": Tensor(_TEXT, _integers(1000, 30000)), "attention_mask": Tensor(_TEXT, _full(1))}
_TYPED = _MASKED | {"token_type_ids": Tensor(_TEXT, _full(0))}
_PIPER_INPUTS = {
    "input": Tensor((1, "phonemes"), _integers(14, 60)),
    "input_lengths": Tensor((1,), lambda generator, shape, sizes: np.array([sizes["phonemes"]])),
    "scales": Tensor((3,), _full([0, 1, 0], np.float32)),  # no noise
}
_KOKORO_INPUTS = {
    "input_ids": Tensor((1, "phonemes"), _between_silences),
    "style": Tensor((1, 256), lambda *arguments: _normal(*arguments) / 10),
    "speed": Tensor((1,), _full(1, np.float32)),
}
_DECODER_SIZES = {"batch": Size(1, 3), "length": Size(1, 48), "past": Size(256, 1024)}
_DECODER_INPUTS = {
    "input_ids": Tensor(_TEXT, _integers(0, 4096)),
    "attention_mask": Tensor(("batch", "past+length"), _full(1)),
    "position_ids": Tensor(_TEXT, _positions),
    **{f"{kind}{at}": Tensor(("batch", 3, "past", 64)) for at in range(DECODER_LAYERS) for kind in ("keys", "values")},
}
_TOKEN_SIZES = {"batch": Size(1, 3), "length": Size(256, 64)}
_TOKENS = {"input_ids": Tensor(_TEXT, _integers(0, 49152))}
_STREAM_SIZES = {"batch": Size(1, 8), "frames": Size(4, 100)}
_STREAM = {"spectrum": Tensor(("batch", "frames", 257, 2)), "state": Tensor((4, "batch", 128, 4))}
_VOLUME_SIZES = {"batch": Size(1, 2), **dict.fromkeys(("depth", "height", "width"), Size(32, 40, 4))}
_VOLUME = {"x": Tensor(("batch", 1, "depth", "height", "width"))}
_TABLE = {"numbers": Tensor(("batch", 13)), "categories": Tensor(("batch", 8), _integers(0, 1000))}

QUANTIZED = Model(
    "minilm_int8", "MiniLM, quantized", (_MINILM, "onnx/model_quantized.onnx"), _SENTENCES, _TYPED, _embeddings, 0.15
)
MODELS = [
    Model("minilm", "MiniLM, 4x128 tokens", (_MINILM, "onnx/model.onnx"), _SENTENCES, _TYPED),
    Model("piper", "piper, 60 phonemes", _PIPER, {"phonemes": Size(60, 24)}, _PIPER_INPUTS),
    Model("kokoro", "Kokoro, 32 phonemes", _KOKORO, {"phonemes": Size(32, 12)}, _KOKORO_INPUTS, _spectrum, 0.15),
    Model("smollm2", "SmolLM2-135M, 6 layers, 256 tokens", DYNAMO, _TOKEN_SIZES, _TOKENS),
    Model("whisper", "Whisper-tiny's encoder", DYNAMO, *_batches(2, 80, 3000)),
    Model("swin", "Swin-T", TORCHSCRIPT, *_batches(3, 3, 224, 224)),
    Model("convnext", "ConvNeXt-V2 atto", DYNAMO, *_images(224, 256, 32)),
    Model("efficientnet", "EfficientNet-B0", TORCHSCRIPT, *_images(224, 256, 1)),
    Model("segformer", "SegFormer-B0, 384x384", TORCHSCRIPT, *_images(384, 256, 32)),
    Model("deberta", "DeBERTa-v3-xsmall, 3 layers, 4x128 tokens", TORCHSCRIPT, _SENTENCES, _MASKED),
    Model("decoder", "A decoder's step, 256 cached tokens", DYNAMO, _DECODER_SIZES, _DECODER_INPUTS),
    Model("detector", "A detector like YOLOv8n, 320x320", TORCHSCRIPT, *_images(320, 320, 32)),
    Model("unet", "A U-Net, 128x128", DYNAMO, *_images(128, 160, 4)),
    Model("shufflenet", "ShuffleNetV2", TORCHSCRIPT, *_images(224, 256, 1)),
    Model("resnet18", "ResNet-18", TORCHSCRIPT, *_images(224, 256, 1)),
    Model("resnet50", "ResNet-50", DYNAMO, *_images(224, 256, 32)),
    Model("mobilenet", "MobileNetV2", DYNAMO, *_images(224, 256, 32)),
    Model("volumes", "A 3-D segmenter, 32x32x32", TORCHSCRIPT, _VOLUME_SIZES, _VOLUME),
    Model("small_cnn", "A small CNN, 32x32", DYNAMO, {"batch": Size(1, 64)}, {"x": Tensor(("batch", 3, 32, 32))}),
    Model("denoiser", "A streaming denoiser, 4 frames", DYNAMO, _STREAM_SIZES, _STREAM),
    Model("tabular", "A tabular network, 32 rows", TORCHSCRIPT, {"batch": Size(32, 2048)}, _TABLE),
    QUANTIZED,
]
BY_NAME = {model.name: model for model in MODELS}
_CLASSIFIERS = ("resnet18", "resnet50", "mobilenet", "efficientnet", "shufflenet", "convnext")
FAMILIES = {
    "convolutional": (*_CLASSIFIERS, "detector", "unet", "volumes", "piper", "kokoro"),
    "transformers": ("minilm", "smollm2", "whisper", "swin", "segformer", "deberta", "decoder"),
}


def chosen(only: str) -> list[Model]:
    """Those whose names or titles hold one of the comma-separated texts, or whose family is one."""
    texts = only.split(",")
    named = {name for text in texts for name in FAMILIES.get(text, ())}
    named |= {model.name for model in MODELS if any(text in f"{model.name} {model.title}" for text in texts)}
    found = [model for model in MODELS if model.name in named]
    if missing := [model.name for model in found if not model.is_available()]:
        print(f"Left out, since exporting them needs the bench-models extra: {', '.join(missing)}", file=sys.stderr)
    return [model for model in found if model.is_available()]
