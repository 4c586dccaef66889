"""Turns a PyTorch function into cases: one for each way to export it, all judged by eager PyTorch."""

import contextlib
import io
import logging
import shutil
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cases import write_case
from torch import Tensor, nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

# .pt2 as exported and decomposed, and ONNX from the present exporter and from the one that traces TorchScript.
FORMS = ("pt2", "core", "onnx", "script")


@dataclass
class Subject:
    """The first of `calls` is the example. `axes` has the names of each input's dynamic axes."""

    function: Callable[..., Any]
    calls: Sequence[Sequence[Tensor]]
    axes: Sequence[dict[int, str]] = ()
    module: nn.Module | None = None
    settings: dict[str, Any] = field(default_factory=dict)


class Flat(nn.Module):
    """Takes and gives a flat tuple of tensors."""

    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self.function, self.module = subject.function, subject.module

    def forward(self, *x: Tensor) -> tuple[Tensor, ...]:
        return tuple(own for own in tree_leaves(self.function(*x)) if isinstance(own, Tensor))


def with_no_zeros(model: nn.Module) -> nn.Module:
    """Some scales start as zeros, which would hide the layers before them."""
    for parameter in model.parameters():
        if parameter.is_floating_point() and not parameter.any():
            nn.init.normal_(parameter, std=0.1)
    return model.eval()


def named(names: Iterable[str], tensors: Iterable[Tensor]) -> dict[str, np.ndarray]:
    return {name: own.detach().numpy() for name, own in zip(names, tensors, strict=True)}


def write_forms(root: Path, name: str, subject: Subject, forms: Sequence[str] = FORMS) -> None:
    """A form that PyTorch cannot export is left out, and so is a call that its own program refuses."""
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    module, example = Flat(subject).eval().requires_grad_(False), tuple(subject.calls[0])
    axes = list(subject.axes) or [{} for _ in example]
    calls = [(call, module(*(own.clone() for own in call))) for call in subject.calls]
    inputs, outputs = [f"x_{own}" for own in range(len(example))], [f"output.{own}" for own in range(len(calls[0][1]))]
    program = None
    for form in forms:
        folder = root / f"{name}.{form}"
        folder.mkdir(parents=True, exist_ok=True)
        path, taken = folder / ("model.pt2" if form in ("pt2", "core") else "model.onnx"), calls
        try:
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                if form == "script":
                    dynamic = dict(zip(inputs, axes, strict=True))
                    names: dict[str, Any] = {"input_names": inputs, "output_names": outputs}
                    torch.onnx.export(module, example, path, dynamic_axes=dynamic, dynamo=False, **names)
                else:
                    shapes = (tuple(dict.fromkeys(own, Dim.AUTO) for own in axes),)
                    program = program or torch.export.export(module, example, dynamic_shapes=shapes)
                    program.example_inputs = example, {}
                    taken = calls[:1] + [call for call in calls[1:] if takes(program, call[0])]
                    save(program, form, path, outputs)
        except Exception as error:
            print(f"PyTorch cannot export {name} as {form}: {str(error).strip()[:100]!r}", file=sys.stderr)
            shutil.rmtree(folder)
            if program is None and form != "script":
                return write_forms(root, name, subject, ["script"]) if "script" in forms else None
            continue
        settings = {"model": path.name, "group": form, "rtol": 1e-4, "atol": 1e-6, "of_greatest": 1e-4}
        listed = [(named(inputs, given), named(outputs, wanted)) for given, wanted in taken]
        write_case(folder, listed, **settings | subject.settings)


def takes(program: torch.export.ExportedProgram, call: Sequence[Tensor]) -> bool:
    try:
        program.module()(*(own.clone() for own in call))
    except (AssertionError, RuntimeError):
        return False
    return True


def save(program: torch.export.ExportedProgram, form: str, path: Path, outputs: list[str]) -> None:
    if form == "onnx":
        torch.onnx.export(program, f=path, output_names=outputs, verbose=False)
    else:
        torch.export.save(program.run_decompositions() if form == "core" else program, path)
