"""Embeds sentences with MiniLM, with its Gather and Pow nodes running as ort-lite's compiled kernels."""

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


def main() -> None:
    path = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    session = ort_lite.InferenceSession(graphs.move_to_domain(path).model)
    served = Counter((node.op_type, node.path) for node in session.custom_nodes())
    for (op_type, kernel), count in sorted(served.items()):
        print(f"{count} {op_type} nodes, {kernel}")
    embeddings = embed(session, tokenizer)
    for sentence, similarity in zip(SENTENCES, embeddings @ embeddings[0], strict=True):
        print(f"{similarity:5.2f}  {sentence}")
    difference = np.abs(embeddings - embed(onnxruntime.InferenceSession(path), tokenizer)).max()
    print(f"Largest difference from the untouched model: {difference:.1e}")
    if served != {("Gather", "compiled"): 52, ("PowFusion", "compiled"): 13} or not difference <= 2e-5:
        raise SystemExit("expected 65 compiled nodes, and a difference of at most 2e-5")


if __name__ == "__main__":
    main()
