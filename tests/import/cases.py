"""Writes a case as `cases.rs` reads it: a folder with a model, calls of it, and their expected results."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

Tensors = Mapping[str, np.ndarray]

# NumPy's names, and those of safetensors.
DTYPES = {
    "bool": "BOOL",
    "uint8": "U8",
    "int8": "I8",
    "int32": "I32",
    "int64": "I64",
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float64": "F64",
}


def write_tensors(path: Path, tensors: Tensors) -> None:
    header, offset = {}, 0
    for name, tensor in tensors.items():
        span = [offset, offset := offset + tensor.nbytes]
        header[name] = {"dtype": DTYPES[tensor.dtype.name], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + b"".join(own.tobytes() for own in tensors.values()))


def write_case(folder: Path, calls: Sequence[tuple[Tensors, Tensors]], **settings: object) -> None:
    """`settings` are the fields of `Case` in `cases.rs`."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, (inputs, outputs) in enumerate(calls):
        write_tensors(folder / f"{number}.inputs.safetensors", inputs)
        write_tensors(folder / f"{number}.outputs.safetensors", outputs)
    (folder / "case.json").write_text(json.dumps({"calls": len(calls), **settings}))
