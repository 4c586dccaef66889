"""Asks PyTorch for the result of each sample in the op table, and writes `expected.json.zlib`.

usage: python tests/ops/expect.py

It needs `torch`, `torchvision` and `numpy`. The tests need none of them: they read the file.
"""

import inspect
import itertools
import json
import math
import os
import subprocess
import tempfile
import warnings
import zlib
from pathlib import Path
from typing import Any

import numpy
import torch
import torchvision
from signatures import unused_options
from torch import Tensor, nn

HERE = Path(__file__).resolve().parent
DTYPES = {
    "bool": torch.bool,
    "u8": torch.uint8,
    "i8": torch.int8,
    "i32": torch.int32,
    "i64": torch.int64,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
# How PyTorch refuses. Any other exception is a mistake in the table.
REFUSALS = (RuntimeError, ValueError, IndexError, AssertionError)

Values = tuple[str, list[int], str]


def load(module: nn.Module, **weights: Tensor) -> nn.Module:
    module.load_state_dict(weights)
    return module.eval()


def attention(weight: Tensor, bias: Tensor, batch_first: bool) -> nn.Module:
    output = {"out_proj.weight": weight[1:5], "out_proj.bias": bias[1:5]}
    return load(
        nn.MultiheadAttention(4, 2, 0.5, batch_first=batch_first), in_proj_weight=weight, in_proj_bias=bias, **output
    )


def call(module: nn.Module, x: Tensor, **weights: Tensor) -> object:
    """Unlike `load`, it lets gradients reach the weights."""
    return torch.func.functional_call(module, weights, x, strict=True)


def recurrent(
    module: nn.Module, w: Tensor, x: Tensor, state: object = None, lengths: Tensor | None = None
) -> list[Tensor]:
    """The outputs and the last state. In the order of their names, the parameters start at each element of `w`."""
    parameters = enumerate(sorted(module.named_parameters()))
    weights = {name: w.narrow(0, start, own.numel()).view(own.shape) for start, (name, own) in parameters}
    time_axis = int(module.batch_first)
    given = x if lengths is None else nn.utils.rnn.pack_padded_sequence(x, lengths, module.batch_first, False)
    outputs, last = torch.func.functional_call(module, weights, (given, state), strict=True)
    if lengths is not None:
        outputs, _ = nn.utils.rnn.pad_packed_sequence(outputs, module.batch_first, total_length=x.shape[time_axis])
    return [outputs, *([last] if isinstance(last, Tensor) else last)]


def same(x: Tensor, spans: list[int], strides: list[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Pads the last axes as TensorFlow's `SAME` does."""
    widths: list[int] = []
    for size, span, stride in zip(x.shape[-len(spans) :], spans, strides, strict=True):
        total = max((math.ceil(size / stride) - 1) * stride + span - size, 0)
        widths = [total // 2, total - total // 2, *widths]
    return nn.functional.pad(x, widths, mode, value)


def window_means(x: Tensor, counted: Tensor, kernel: int, stride: int, dilation: int) -> Tensor:
    """The sum of each square window of `x`, over that of `counted`."""
    ones = torch.ones(x.shape[1], 1, kernel, kernel, dtype=x.dtype)
    sums = [nn.functional.conv2d(own, ones, None, stride, 0, dilation, x.shape[1]) for own in (x, counted)]
    return sums[0] / sums[1]


def roi_max(x: Tensor, rois: Tensor, size: tuple[int, int], ratio: int) -> Tensor:
    """ONNX's `RoiAlign` with `mode="max"`, for regions that are inside the image and are not aligned."""

    def neighbours(start: float, end: float, bins: int, number: int, pixels: int) -> list[tuple[int, float]]:
        width = max(end - start, 1) / bins
        count = ratio or math.ceil(width)
        places = [min(start + (number + (sample + 0.5) / count) * width, pixels - 1) for sample in range(count)]
        return [own for at in places for own in [(int(at), 1 - at % 1), (min(int(at) + 1, pixels - 1), at % 1)]]

    bins = []
    for (image, x1, y1, x2, y2), row, column in itertools.product(rois.tolist(), range(size[0]), range(size[1])):
        down, across = neighbours(y1, y2, size[0], row, x.shape[2]), neighbours(x1, x2, size[1], column, x.shape[3])
        bins.append(torch.stack([x[int(image), :, i, j] * (a * b) for i, a in down for j, b in across]).amax(0))
    return torch.stack(bins).unflatten(0, (len(rois), *size)).movedim(-1, 1)


def put(x: Tensor, subscripts: object, value: Tensor | int) -> Tensor:
    x[subscripts] = value
    return x


def refused() -> None:
    raise ValueError


SCOPE = {"torch": torch, "F": nn.functional, "nn": nn, "aten": torch.ops.aten, "inf": math.inf, "nan": math.nan}
SCOPE |= {"load": load, "attention": attention, "refused": refused, "call": call, "put": put, "s": numpy.s_}
SCOPE |= {"recurrent": recurrent, "same": same, "window_means": window_means, "roi_max": roi_max}
SCOPE |= {"torchvision": torchvision, "view_as_real": torch.view_as_real}
SCOPE |= {"view_as_complex": lambda x: torch.view_as_complex(x.contiguous())}
SCOPE |= {"REDUCTIONS": ("none", "sum", "mean")}


def decode(values: Values) -> Tensor:
    name, shape, text = values
    parse = float if DTYPES[name].is_floating_point else int
    return torch.tensor([parse(number) for number in text.split()], dtype=DTYPES[name]).reshape(shape)


def encode(tensor: Tensor) -> Values:
    flat = tensor.flatten()
    if tensor.dtype == torch.float64:
        numbers = [repr(number) for number in flat.tolist()]
    elif tensor.is_floating_point():
        numbers = [str(numpy.float32(number)) for number in flat.tolist()]
    else:
        numbers = [str(int(number)) for number in flat.tolist()]
    # A dtype that tracekiln lacks can only be part of a stated difference, so any other name serves.
    return NAMES.get(tensor.dtype, "bool"), list(tensor.shape), " ".join(numbers)


def answer(code: str, names: list[str], sample: list[Values]) -> list[Values] | None:
    try:
        result = eval(code, SCOPE | dict(zip(names, map(decode, sample), strict=True)))
    except REFUSALS:
        return None
    return [encode(tensor) for tensor in ([result] if isinstance(result, Tensor) else result)]


def gradient(code: str, names: list[str], sample: list[Values], operand: int) -> Values:
    """That of `loss` in gradients.rs. An empty bool tensor stands for none."""
    inputs = [decode(values) for values in sample]
    try:
        leaf = inputs[operand].requires_grad_()
        result = eval(code, SCOPE | {name: tensor.clone() for name, tensor in zip(names, inputs, strict=True)})
        loss = torch.zeros((), dtype=torch.float64)
        for number, output in enumerate([result] if isinstance(result, Tensor) else result):
            if output.dtype in (torch.float32, torch.float64):
                weights = ((torch.arange(output.numel()) * 7 + number) % 5 - 1.5) / 2
                loss = loss + (output.flatten() * weights.to(output.dtype)).sum()
        return encode(torch.autograd.grad(loss, leaf)[0])
    except REFUSALS:
        return encode(torch.zeros(0, dtype=torch.bool))


def respond(question: dict[str, Any], sample: list[Values]) -> list[Values] | None:
    code, names = question["code"], question["names"]
    with torch.no_grad():
        results = answer(code, names, sample)
    if results is None or not question["gradients"]:
        return results
    # With no results there is nothing to differentiate, and for `pdist` PyTorch crashes on it.
    if all(0 in shape for _, shape, _ in results):
        return None
    return [gradient(code, names, sample, operand) for operand in range(len(sample))]


def core_aten() -> list[str]:
    names = set()
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        if namespace == "aten" and torch.Tag.core in getattr(getattr(torch.ops.aten, name), overload or "default").tags:
            names.add(name)
    return sorted(names)


def questions() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "questions.json"
        command = ["cargo", "test", "--all-features", "--test", "ops", "write_the_questions", "--", "--ignored"]
        subprocess.run(command, cwd=HERE, env=os.environ | {"QUESTIONS": str(path)}, check=True)
        parsed: dict[str, Any] = json.loads(path.read_text())
        return parsed


def main() -> None:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    asked = questions()
    answers = {
        "version": torch.__version__.partition("+")[0],
        "core_aten": core_aten(),
        "unused_options": unused_options([inspect.getsource(attention), *(own["code"] for own in asked.values())]),
        "results": {key: [respond(own, sample) for sample in own["samples"]] for key, own in asked.items()},
    }
    (HERE / "expected.json.zlib").write_bytes(zlib.compress(json.dumps(answers, separators=(",", ":")).encode(), 9))


if __name__ == "__main__":
    main()
