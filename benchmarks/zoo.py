"""The whole models that the benchmark measures, and their inputs. Each is downloaded or exported once."""

import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

Feeds = dict[str, Any]
_EXPORTED = platformdirs.user_cache_path("ort-lite-benchmarks")


@dataclass(frozen=True)
class Model:
    """A model with its inputs, and how to tell whether a result is right.

    Args:
        published: A repository of the Hugging Face hub and a file in it. Without it, the model is exported.
        essence: What to compare of the first output.
        tolerance: The largest difference in that, as a share of its peak.
    """

    name: str
    title: str
    make_inputs: Callable[[np.random.Generator], Feeds]
    published: tuple[str, str] | None = None
    essence: Callable[[Any], Any] = np.asarray
    tolerance: float = 1e-3

    def difference(self, outputs: Any, expected: Any) -> float:
        if outputs[0].shape != expected[0].shape:
            return np.inf
        found, wanted = self.essence(outputs[0]), self.essence(expected[0])
        return float(np.abs(found - wanted).max() / np.abs(wanted).max())

    def inputs(self) -> Feeds:
        return self.make_inputs(np.random.default_rng(0))

    @property
    def _exported(self) -> Path:
        return _EXPORTED / f"{self.name}.onnx"

    def is_available(self) -> bool:
        return bool(self.published or self._exported.exists() or importlib.util.find_spec("transformers"))

    def path(self) -> str:
        if self.published:
            from huggingface_hub import hf_hub_download

            return hf_hub_download(*self.published)
        path = self._exported
        if not path.exists():
            from benchmarks import architectures

            _EXPORTED.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(".partial.onnx")
            architectures.export(self.name, self.inputs(), partial)
            partial.replace(path)
        return str(path)


def _sentences(generator: np.random.Generator) -> Feeds:
    ids = generator.integers(1000, 30000, (4, 128))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def _piper_phonemes(generator: np.random.Generator) -> Feeds:
    no_noise = np.array([0, 1, 0], np.float32)
    return {"input": generator.integers(14, 60, (1, 60)), "input_lengths": np.array([60]), "scales": no_noise}


def _kokoro_phonemes(generator: np.random.Generator) -> Feeds:
    return {
        "input_ids": np.array([[0, *generator.integers(43, 69, 30), 0]]),
        "style": generator.normal(0, 0.1, (1, 256)).astype(np.float32),
        "speed": np.ones(1, np.float32),
    }


def _tokens(generator: np.random.Generator) -> Feeds:
    return {"input_ids": generator.integers(0, 49152, (1, 256))}


def _normal(*shape: int) -> Callable[[np.random.Generator], Feeds]:
    return lambda generator: {"x": generator.standard_normal(shape, np.float32)}


def _spectrum(audio: Any) -> Any:
    """The mean log level in ten bands. One ULP in Kokoro's input changes every sample, but this by only 2%."""
    frames = audio.reshape(-1, 600) * np.hanning(600)
    levels = np.log(np.abs(np.fft.rfft(frames))[:, :300] + 1e-3)
    return levels.reshape(-1, 10, 30).mean((0, 2))


def _embeddings(states: Any) -> Any:
    """Of whole sentences. In a quantized model, one ULP can move a token's value by a whole step."""
    return states.mean(1)


_MINILM = "Xenova/all-MiniLM-L6-v2"
_PIPER = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
_KOKORO = ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
QUANTIZED = Model(
    "minilm_int8", "MiniLM, quantized", _sentences, (_MINILM, "onnx/model_quantized.onnx"), _embeddings, 0.15
)
MODELS = [
    Model("minilm", "MiniLM, 4x128 tokens", _sentences, (_MINILM, "onnx/model.onnx")),
    Model("piper", "piper, 60 phonemes", _piper_phonemes, _PIPER),
    Model("kokoro", "Kokoro, 32 phonemes", _kokoro_phonemes, _KOKORO, _spectrum, 0.15),
    Model("smollm2", "SmolLM2-135M, 6 layers, 256 tokens", _tokens),
    Model("whisper", "Whisper-tiny's encoder", _normal(1, 80, 3000)),
    Model("swin", "Swin-T", _normal(1, 3, 224, 224)),
    Model("convnext", "ConvNeXt-V2 atto", _normal(1, 3, 224, 224)),
    Model("efficientnet", "EfficientNet-B0", _normal(1, 3, 224, 224)),
    Model("segformer", "SegFormer-B0, 384x384", _normal(1, 3, 384, 384)),
    QUANTIZED,
]
BY_NAME = {model.name: model for model in MODELS}


def chosen(only: str) -> list[Model]:
    """Those whose names or titles hold one of the comma-separated texts."""
    found = [model for model in MODELS if any(text in f"{model.name} {model.title}" for text in only.split(","))]
    if missing := [model.name for model in found if not model.is_available()]:
        print(f"Left out, since exporting them needs the bench-models extra: {', '.join(missing)}", file=sys.stderr)
    return [model for model in found if model.is_available()]
