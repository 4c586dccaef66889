"""Writes published ONNX files as cases, judged by ONNX Runtime: `published_cases.py FOLDER [NAME ...]`.

Four of them come with the packages `silero-vad` and `rapidocr`.
"""

import sys
from collections.abc import Callable
from importlib.metadata import files
from pathlib import Path

import numpy as np
from cases import Tensors
from huggingface_hub import hf_hub_download
from runtime_cases import judged

RANDOM = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray:
    return RANDOM.standard_normal(shape, dtype=np.float32)


def packaged(package: str, part_of_name: str) -> Path:
    found = (own for own in files(package) or [] if own.suffix == ".onnx" and part_of_name in own.name)
    return Path(str(next(found).locate()))


def minilm(folder: Path, file: str, **settings: object) -> None:
    def call(batch: int, length: int) -> Tensors:
        ids, mask = RANDOM.integers(1000, 20000, (batch, length)), np.ones((batch, length), np.int64)
        mask[1:, length // 2 :] = 0
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}

    model = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"))
    judged(folder, model, [call(1, 128), call(3, 17), call(1, 1)], **settings)


def silero(folder: Path) -> None:
    def call(batch: int, samples: int, rate: int) -> Tensors:
        return {"input": normal(batch, samples) / 4, "state": normal(2, batch, 128) / 4, "sr": np.array(rate)}

    calls = [call(1, 576, 16000), call(3, 576, 16000), call(2, 288, 8000)]
    judged(folder, packaged("silero-vad", "silero_vad.onnx"), calls)


def rapidocr(folder: Path, stage: str, shapes: list[tuple[int, ...]]) -> None:
    judged(folder, packaged("rapidocr", stage), [{"x": normal(*shape).clip(-1, 1)} for shape in shapes])


def piper(folder: Path) -> None:
    def call(length: int, pace: float) -> Tensors:
        scales = np.array([0, pace, 0], np.float32)
        return {"input": RANDOM.integers(3, 120, (1, length)), "input_lengths": np.array([length]), "scales": scales}

    model = Path(hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"))
    judged(folder, model, [call(60, 1), call(9, 1.3), call(3, 1)], of_greatest=1e-3)


PUBLISHED: dict[str, Callable[[Path], None]] = {
    "minilm": lambda folder: minilm(folder, "model.onnx"),
    # A last bit that differs may round an activation to the next of 256 steps, and later layers spread that.
    "minilm-int8": lambda folder: minilm(folder, "model_quantized.onnx", of_greatest=0.1),
    "silero-vad": silero,
    "rapidocr-det": lambda folder: rapidocr(folder, "det", [(1, 3, 320, 480), (2, 3, 64, 96)]),
    "rapidocr-cls": lambda folder: rapidocr(folder, "cls", [(6, 3, 48, 192), (1, 3, 48, 192)]),
    "rapidocr-rec": lambda folder: rapidocr(folder, "rec", [(1, 3, 48, 320), (3, 3, 48, 100)]),
    "piper": piper,
}

if __name__ == "__main__":
    for name in sys.argv[2:] or PUBLISHED:
        PUBLISHED[name](Path(sys.argv[1]) / name)
