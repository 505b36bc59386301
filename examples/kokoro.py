"""Speeds up the Kokoro speech model by fusing it. It downloads 330 MB.

One ULP inside this model changes every sample of its audio, so the spectra are compared. `ort-lite compare`
checks each region by itself, and `python -m benchmarks fused --only kokoro` measures the gain.
"""

from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

import ort_lite

REPOSITORY = "onnx-community/Kokoro-82M-v1.0-ONNX"
FRAME = 600  # the audio's length is a multiple of this


def sample_inputs() -> dict[str, Any]:
    """Phonemes and a voice made up at random: the work does not depend on what is said."""
    generator = np.random.default_rng(0)
    return {
        "input_ids": np.array([[0, *generator.integers(43, 69, 30), 0]]),
        "style": generator.normal(0, 0.1, (1, 256)).astype(np.float32),
        "speed": np.ones(1, np.float32),
    }


def decibels_by_band(audio: NDArray[np.float32]) -> NDArray[np.float64]:
    spectra = np.fft.rfft(audio.reshape(-1, FRAME) * np.hanning(FRAME))[:, : FRAME // 2]
    return 20 * np.log10(np.abs(spectra) + 1e-3).reshape(len(spectra), 10, -1).mean((0, 2))


def main() -> None:
    path = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    session = ort_lite.InferenceSession(path, fuse=True)
    regions = session.custom_nodes()
    print(f"{len(regions)} regions in place of {sum(len(region.replaced) for region in regions)} nodes")
    (audio,) = session.run(None, sample_inputs())
    (expected,) = onnxruntime.InferenceSession(path).run(None, sample_inputs())
    difference = np.abs(decibels_by_band(audio) - decibels_by_band(expected)).max()
    print(f"The spectrum differs from the stock runtime's by {difference:.1f} dB")
    if not regions or audio.shape != expected.shape or not difference < 1:
        raise SystemExit("expected regions, and audio of the same length and spectrum")


if __name__ == "__main__":
    main()
