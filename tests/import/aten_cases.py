"""Writes samples of PyTorch's own table of operators as .pt2 cases. It needs `expecttest` and `hypothesis`.

usage: aten_cases.py FOLDER [START OF A NAME]
"""

import contextlib
import sys
from pathlib import Path

import torch
from exports import Subject, write_forms
from torch import Tensor
from torch.testing._internal.common_methods_invocations import OpInfo, SampleInput, op_db
from torch.utils._pytree import tree_flatten, tree_unflatten

SAMPLES = 4
# Their results are random, are not set, or are one of several right answers.
UNSETTLED = (
    "rand",
    "empty",
    "dropout",
    "normal",
    "bernoulli",
    "multinomial",
    "uniform",
    "rrelu",
    "resize",
    "fractional",
)


def subject_of(op: OpInfo, sample: SampleInput) -> Subject:
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))

    def function(*tensors: Tensor) -> object:
        given = iter(tensors)
        first, args, kwargs = tree_unflatten(
            [next(given) if isinstance(own, Tensor) else own for own in leaves], structure
        )
        result = op(first, *args, **kwargs)
        return (
            torch.view_as_real(result.resolve_conj()) if isinstance(result, Tensor) and result.is_complex() else result
        )

    return Subject(function, [[own.contiguous() for own in leaves if isinstance(own, Tensor)]])


def main(root: Path, start: str = "") -> None:
    torch.set_num_threads(1)
    for op in (own for own in op_db if own.name.startswith(start)):
        if torch.float32 not in op.supported_dtypes("cpu") or any(part in op.name for part in UNSETTLED):
            continue
        samples = list(op.sample_inputs("cpu", torch.float32))
        for number in range(len(samples))[:: -max(1, len(samples) // SAMPLES)][:SAMPLES]:
            # Some samples are sparse or complex, which no case can hold.
            with contextlib.suppress(Exception):
                write_forms(root, f"{op.full_name}.{number}", subject_of(op, samples[number]), ["pt2"])


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
