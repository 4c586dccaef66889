"""Writes those of ONNX's node tests whose inputs are tensors that we can hold: `node_cases.py FOLDER`."""

import sys
import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from cases import DTYPES, write_case
from onnx.backend.test.case.node import collect_testcases

# The integer types that a wider dtype holds.
WIDER = {"int2": "int8", "int4": "int8", "uint2": "uint8", "uint4": "uint8"}
WIDER |= {"int16": "int32", "uint16": "int32", "uint32": "int64", "uint64": "int64"}
RANDOM = ("Bernoulli", "Multinomial", "Random")


def arrays(infos: Iterable[onnx.ValueInfoProto], values: Iterable[object]) -> dict[str, np.ndarray]:
    """By name, with the items of a sequence numbered."""
    named: dict[str, np.ndarray] = {}
    for info, value in zip(infos, values, strict=True):
        if isinstance(value, list):
            named |= {f"{info.name}.{number}": np.asarray(item) for number, item in enumerate(value)}
        elif value is not None:
            is_proto = isinstance(value, onnx.TensorProto)
            named[info.name] = onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)
    return named


def widened(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: own.astype(WIDER.get(own.dtype.name, own.dtype)) for name, own in tensors.items()}


def main(root: Path) -> None:
    warnings.simplefilter("ignore")
    for test in collect_testcases(None):
        graph = test.model.graph
        if not all(info.type.HasField("tensor_type") for info in graph.input):
            continue
        calls = [(arrays(graph.input, given), arrays(graph.output, wanted)) for given, wanted in test.data_sets]
        dtypes = {own.dtype.name for call in calls for tensors in call for own in tensors.values()}
        if not dtypes <= DTYPES.keys() | WIDER.keys():
            continue
        is_plain = dtypes <= DTYPES.keys() and all(info.type.HasField("tensor_type") for info in graph.output)
        write_case(
            root / test.name,
            [(widened(given), widened(wanted)) for given, wanted in calls],
            model="model.onnx",
            group="our dtypes" if is_plain else "wider dtypes or sequences",
            rtol=test.rtol,
            atol=test.atol,
            is_random=any(node.op_type.startswith(RANDOM) for node in graph.node),
        )
        onnx.save(test.model, root / test.name / "model.onnx")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
