"""Embeds sentences with MiniLM: fused, and with its Gather and Pow nodes on the built-in operators."""

from collections import Counter

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import CompiledTokenizer, Tokenizer

import ort_lite
from ort_lite import graphs

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "The kernel runs on the runtime's own threads.",
    "Worker threads of the inference engine execute the operator.",
    "Bring the soup to a boil, then let it simmer for an hour.",
]


def embed(session: onnxruntime.InferenceSession, tokenizer: CompiledTokenizer) -> NDArray[np.float32]:
    embeddings = []
    for sentence in SENTENCES:
        ids = np.array([tokenizer.encode(sentence).ids], np.int64)
        ids = ids[:, ids[0] != 0]  # the tokenizer pads with 0
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        mean = session.run(None, feeds)[0][0].mean(0)
        embeddings.append(mean / np.linalg.norm(mean))
    return np.stack(embeddings)


def check(embeddings: NDArray[np.float32], expected: NDArray[np.float32]) -> None:
    difference = np.abs(embeddings - expected).max()
    print(f"Largest difference from the stock runtime: {difference:.1e}")
    if not difference <= 2e-5:
        raise SystemExit("expected a difference of at most 2e-5")


def main() -> None:
    path = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    expected = embed(onnxruntime.InferenceSession(path), tokenizer)
    for sentence, similarity in zip(SENTENCES, expected @ expected[0], strict=True):
        print(f"{similarity:5.2f}  {sentence}")

    fused = ort_lite.InferenceSession(path, fuse=True)
    regions = fused.custom_nodes()
    print(f"Fused: {len(regions)} regions in place of {sum(len(region.replaced) for region in regions)} nodes")
    check(embed(fused, tokenizer), expected)
    if not regions:
        raise SystemExit("expected regions")

    moved = ort_lite.InferenceSession(graphs.move_to_domain(path).model)
    served = Counter((node.op_type, node.path) for node in moved.custom_nodes())
    for (op_type, kernel), count in sorted(served.items()):
        print(f"Moved: {count} {op_type} nodes, {kernel}")
    check(embed(moved, tokenizer), expected)
    if served != {("Gather", "compiled"): 52, ("PowFusion", "compiled"): 13}:
        raise SystemExit("expected 65 compiled nodes")


if __name__ == "__main__":
    main()
