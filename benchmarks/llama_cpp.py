"""llama.cpp on the language model's weights, at Q4_0. It needs ``llama-bench`` on the PATH, and ``gguf`` once."""

import importlib.util
import json
import shutil
import statistics
import subprocess
from pathlib import Path

from benchmarks.language_model import FOLDER, HEAD_SIZE, LAYERS, REPOSITORY

_FILE = FOLDER / "q4_0.gguf"
_TOKENS, _REPETITIONS = 16, 3


def is_available() -> bool:
    return bool(shutil.which("llama-bench") and (_FILE.exists() or importlib.util.find_spec("gguf")))


def _write(path: Path) -> None:
    """With no vocabulary, which timing does not need. The head is the embedding table, so it is quantized too."""
    import gguf
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_text())
    writer, names = gguf.GGUFWriter(path, "llama"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, LAYERS)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(LAYERS)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    for name, tensor in load_file(hf_hub_download(REPOSITORY, "model.safetensors")).items():
        weights = tensor.float().numpy()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, where transformers rotates halves
            weights = weights.reshape(-1, 2, HEAD_SIZE // 2, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        kind = gguf.GGMLQuantizationType.Q4_0 if weights.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(name, [".weight"]), gguf.quantize(weights, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _seconds(threads: int, prompt: int, generated: int, cached: int) -> float:
    if not _FILE.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        _write(partial := _FILE.with_suffix(".partial"))
        partial.replace(_FILE)
    flags = {"-m": _FILE, "-t": threads, "-p": prompt, "-n": generated, "-d": cached, "-r": _REPETITIONS, "-o": "json"}
    command = ["llama-bench", *(str(word) for pair in flags.items() for word in pair)]
    (result,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return statistics.median(result["samples_ns"]) / 1e9


def seconds_of_a_token(threads: int, cached: int) -> float:
    return _seconds(threads, 0, _TOKENS, cached) / _TOKENS


def seconds_of_a_prompt(threads: int, length: int) -> float:
    """It computes the head for the last token only, and the ONNX model does so for all."""
    return _seconds(threads, length, 0, 0)
