"""Writes the small programs in the folder `programs`, which the tests read: `program_cases.py programs`."""

import json
import shutil
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from exports import Subject, write_forms
from torch import Tensor, nn
from torch._higher_order_ops import while_loop
from torch.nn import functional


def in_place(x: Tensor) -> list[Tensor]:
    y = x.clone()
    column, turned = y[:, 1], y.t()
    y[:, :2] += 1
    turned[2].mul_(2)
    y.view(-1)[0] = 7
    y[y < -1] = 0
    y.split(2, 1)[1].relu_()
    return [y, column + 0, turned.sum(0)]


def sizes(x: Tensor) -> list[Tensor]:
    half, scale = x.shape[0] // 2, x.shape[0] ** -0.5
    stretched = functional.interpolate(x.t()[None], scale_factor=1.5, mode="linear")
    return [x[:half] * scale, torch.arange(x.shape[0] + 1), x.reshape(2, -1), stretched]


def from_data(x: Tensor) -> list[Tensor]:
    count: Any = (x > 0).sum().item()
    torch._check(count >= 0)
    return [x[x > 0] * 2, x.nonzero(), torch.ones(count)]


def control(x: Tensor) -> list[Tensor]:
    halved = while_loop(lambda own: own.abs().amax() > 0.1, lambda own: (own / 2,), (x,))[0]
    return [halved, torch.cond(x.sum() > 0, lambda own: own.sin(), lambda own: own * 3, (x,))]


def spectra(x: Tensor) -> list[Tensor]:
    turns = torch.polar(torch.ones(2), torch.arange(2.0))
    turned = torch.view_as_real(torch.view_as_complex(x.reshape(-1, 2, 2)) * turns[None]).flatten(1)
    power = torch.stft(x.flatten(), 8, 3, window=torch.hann_window(8), return_complex=True)[:, :-1].abs() ** 2
    return [turned, power, torch.fft.irfft(torch.fft.rfft(x, norm="ortho") * 1j, 4)]


def promotion(x: Tensor) -> list[Tensor]:
    small, halves = (x.abs() * 100).to(torch.uint8), (x * 300).half()
    sums = [1.0 - small, torch.add(small.long(), x, alpha=0.5), torch.addcmul(x, small, small)]
    return [*sums, halves.std(), halves[0, 0].round(decimals=3), torch._weight_norm(x, x[:, :1], -2)]


def guarded(x: Tensor) -> Tensor:
    return x + 1 if x.shape[0] % 3 == 0 else x - 1


class Layers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convolution = nn.Sequential(nn.Conv1d(4, 4, 2, padding="same"), nn.BatchNorm1d(4), nn.ReLU(inplace=True))
        self.first, self.tied, self.norm = nn.Linear(4, 4), nn.Linear(4, 4), nn.LayerNorm(4)
        self.lstm, self.gru = nn.LSTMCell(4, 4), nn.GRUCell(4, 4)
        self.tied.weight = self.first.weight

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm(self.first(self.convolution(x.t()[None]).transpose(1, 2)))
        with torch.no_grad():
            y = functional.scaled_dot_product_attention(y, y, y, is_causal=True)
        return torch.as_tensor(self.tied(y) + self.gru(x, self.lstm(x)[1]))


class Stateful(nn.Module):
    total: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, signal: Tensor, gain: Tensor) -> dict[str, Tensor]:
        self.total += signal.sum(0)
        return {"loud": signal * gain, "so_far": self.total * 1}


class Awkward(nn.Module):
    """Its buffers have the names of an input and of an output, and share their memory."""

    mask: Tensor
    scale: Tensor

    def __init__(self, function: Callable[["Awkward", Tensor], object]) -> None:
        super().__init__()
        self.function = function
        self.register_buffer("mask", torch.tensor([2.0, 3.0]))
        self.register_buffer("scale", self.mask[:1])

    def forward(self, mask: Tensor) -> object:
        return self.function(self, mask)


AWKWARD: dict[str, Callable[[Awkward, Tensor], object]] = {
    "names": lambda own, x: {"scale": own.scale * own.mask * (x if x.shape[0] % 3 == 0 else -x)},
    "shared": lambda own, x: own.scale.add_(1) + own.mask * x,
    "same_name": lambda own, x: {"mask": x.add_(1) * 2},
    "overlap": lambda own, x: [y := x.clone(), y.unfold(0, 2, 1)[0].add_(1)],
    "hidden_view": lambda own, x: [y := x.clone(), torch.einsum("ij->ji", y).add_(1)],
    "large": lambda own, x: x + x[0, 0].long().item(),
}


def without_pickles(path: Path) -> None:
    """Drops the example inputs, which no reader here opens."""
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist() if "sample_inputs" not in name}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in entries.items():
            archive.writestr(zipfile.ZipInfo(name), without_metadata(data) if "/models/" in name else data)


def without_metadata(program: bytes) -> str:
    """Its stack traces have the paths of whoever ran this."""

    def drop(fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {"metadata": {}} if "metadata" in fields else fields

    return json.dumps(json.loads(program, object_hook=drop), separators=(",", ":"))


def main(root: Path) -> None:
    shutil.rmtree(root, ignore_errors=True)
    torch.manual_seed(0)
    calls = [[torch.randn(rows, 4)] for rows in (6, 9)]
    functions: list[Callable[[Tensor], object]] = [in_place, sizes, from_data, control, spectra, promotion]
    functions += [guarded, Layers()]
    for function in functions:
        name = getattr(function, "__name__", "layers")
        subject = Subject(function, calls, [{0: "rows"}])
        write_forms(root, name, subject, ["pt2", "core"] if name == "in_place" else ["pt2"])
    rows = {"signal": {0: torch.export.Dim("rows", min=3, max=50)}, "gain": None}
    program = torch.export.export(Stateful(), (torch.ones(4, 2), torch.ones(())), dynamic_shapes=rows)
    torch.export.save(program, root / "stateful.pt2")
    for name, awkward in AWKWARD.items():
        shapes, example = ({0: torch.export.Dim.AUTO},), (torch.ones(6, 2),)
        program = torch.export.export(Awkward(awkward), example, dynamic_shapes=shapes, strict=name == "names")
        torch.export.save(program, root / f"{name}.pt2")
    for path in filter(Path.is_file, root.rglob("*.pt2")):
        without_pickles(path)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
