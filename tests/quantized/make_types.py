"""Writes types.gguf: random blocks of each type, beside the values that PyPI's `gguf` widens them to.

usage: python tests/quantized/make_types.py
"""

from pathlib import Path

import gguf
import numpy as np

TYPES = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "F16", "BF16"]


def main() -> None:
    random = np.random.default_rng(0)
    writer = gguf.GGUFWriter(Path(__file__).with_name("types.gguf"), "test")
    writer.add_custom_alignment(64)
    writer.add_uint8("u8", 255)
    writer.add_int8("i8", -128)
    writer.add_uint16("u16", 65535)
    writer.add_int16("i16", -2)
    writer.add_int32("i32", -3)
    writer.add_uint64("u64", 2**64 - 1)
    writer.add_int64("i64", -(2**63))
    writer.add_float32("f32", 0.5)
    writer.add_float64("f64", 0.1)
    writer.add_bool("bool", True)
    writer.add_array("texts", ["é", "<s>"])
    writer.add_array("lists", [[1, 2], [3]])
    for name in [*TYPES, "IQ4_NL"]:
        kind = gguf.GGMLQuantizationType[name]
        elements, size = gguf.GGML_QUANT_SIZES[kind]
        rows, depth = (3, 512) if elements == 256 else (18, 96)
        blocks = random.integers(0, 256, (rows, depth // elements * size), dtype=np.uint8)
        writer.add_tensor(name, blocks, raw_dtype=kind)
        if name in TYPES:
            # Random scales are sometimes subnormal, infinite or NaN.
            with np.errstate(all="ignore"):
                writer.add_tensor(f"{name}.values", gguf.dequantize(blocks, kind))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


if __name__ == "__main__":
    main()
