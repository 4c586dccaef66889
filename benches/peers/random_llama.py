"""Writes a GGUF file with the sizes of Llama 3.2 1B, random blocks, and no tokenizer.

usage: random_llama.py Q8_0|Q4_0|Q4_K_M FILE
"""

import sys
from pathlib import Path

import gguf
import numpy as np

LAYERS, WIDTH, HIDDEN, HEADS, SHARED_HEADS, VOCABULARY = 16, 2048, 8192, 32, 8, 128256
# Where a block has its halves, and values for them that keep the weights near 0.02, around 0.
HALVES = {"Q8_0": {0: 3e-4}, "Q4_0": {0: 4e-3}, "Q4_K": {0: 1e-4, 2: 7.5e-4}, "Q6_K": {208: 1.5e-5}}


def type_of(mixture: str, name: str, layer: int) -> str:
    """As `llama-quantize` chooses, for a model whose embedding is also its output."""
    if mixture != "Q4_K_M":
        return "Q6_K" if name == "token_embd" and mixture == "Q4_0" else mixture
    has_more_bits = layer < LAYERS // 8 or layer >= 7 * LAYERS // 8 or (layer - LAYERS // 8) % 3 == 2
    return "Q6_K" if name == "token_embd" or (name in ("attn_v", "ffn_down") and has_more_bits) else "Q4_K"


def write(mixture: str, path: Path) -> None:
    random, writer = np.random.default_rng(0), gguf.GGUFWriter(path, "llama")

    def add_matrix(prefix: str, name: str, layer: int, rows: int, depth: int) -> None:
        kind = gguf.GGMLQuantizationType[type_of(mixture, name, layer)]
        elements, size = gguf.GGML_QUANT_SIZES[kind]
        blocks = random.integers(0, 256, (rows, depth // elements, size), dtype=np.uint8)
        for start, value in HALVES[kind.name].items():
            blocks[..., start : start + 2] = np.array([value], np.float16).view(np.uint8)
        writer.add_tensor(f"{prefix}{name}.weight", blocks.reshape(rows, -1), raw_dtype=kind)

    writer.add_block_count(LAYERS)
    writer.add_context_length(8192)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(SHARED_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(VOCABULARY)
    writer.add_tokenizer_model("no_vocab")
    add_matrix("", "token_embd", 0, VOCABULARY, WIDTH)
    writer.add_tensor("output_norm.weight", np.ones(WIDTH, np.float32))
    shared = WIDTH // HEADS * SHARED_HEADS
    shapes = {"attn_q": (WIDTH, WIDTH), "attn_k": (shared, WIDTH), "attn_v": (shared, WIDTH)}
    shapes |= {"attn_output": (WIDTH, WIDTH), "ffn_gate": (HIDDEN, WIDTH), "ffn_up": (HIDDEN, WIDTH)}
    for layer in range(LAYERS):
        for name, (rows, depth) in (shapes | {"ffn_down": (WIDTH, HIDDEN)}).items():
            add_matrix(f"blk.{layer}.", name, layer, rows, depth)
        for name in ["attn_norm", "ffn_norm"]:
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


if __name__ == "__main__":
    write(sys.argv[1], Path(sys.argv[2]))
