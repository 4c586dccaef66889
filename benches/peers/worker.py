"""One peer on one workload, in a process of its own so that thread pools never meet.

usage: worker.py WORKLOAD FOLDER PEER

A worker prints one JSON line once it has a first, checked result. Then, for each line of input, it calls
the function for that many seconds and prints the median time. The peer `data` instead writes the inputs,
the weights and PyTorch's result into FOLDER, for tracekiln's worker.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import torch
import workloads
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file

Run = Callable[[], Any]


def write_data(name: str, workload: workloads.Workload, folder: Path) -> None:
    tensors = {"expected": workload.module(*workload.inputs).contiguous()}
    tensors |= {f"input.{number}": tensor for number, tensor in enumerate(workload.inputs)}
    if name.startswith(("minilm", "resnet")):
        model = workloads.MINILM if name.startswith("minilm") else f"timm/{name}.a1_in1k"
        hf_hub_download(model, "config.json")
        weights = Path(hf_hub_download(model, "model.safetensors"))
        (folder / "checkpoint.txt").write_text(str(weights.parent))
    else:
        tensors |= {f"weight.{number}": tensor.data for number, tensor in enumerate(workload.module.parameters())}
    save_file(tensors, folder / "data.safetensors")


def onnx_model(name: str, workload: workloads.Workload, folder: Path) -> tuple[str, list[Any]]:
    inputs = [tensor.numpy() for tensor in workload.inputs]
    if name.startswith("minilm"):
        return hf_hub_download(*workloads.MINILM_ONNX), [*inputs, numpy.zeros_like(inputs[0])]
    path = folder / "model.onnx"
    torch.onnx.export(workload.module, workload.inputs, path, opset_version=20, external_data=False, verbose=False)
    return str(path), inputs


def prepare(peer: str, name: str, workload: workloads.Workload, folder: Path) -> Callable[[], Run]:
    """Does what is not timed, and returns what is: compiling or loading the model."""
    module, inputs = workload.module, workload.inputs

    def eager() -> Run:
        return lambda: module(*inputs)

    def inductor() -> Run:
        compiled = torch.compile(module, fullgraph=True)
        return lambda: compiled(*inputs)

    def aoti() -> Run:
        package = torch._inductor.aoti_compile_and_package(torch.export.export(module, inputs))
        loader = torch._C._aoti.AOTIModelPackageLoader(package, "model", False, 1, -1)
        return lambda: loader.run(list(inputs))[0]

    if peer in ("eager", "inductor", "aoti"):
        return {"eager": eager, "inductor": inductor, "aoti": aoti}[peer]

    path, arrays = onnx_model(name, workload, folder)
    if peer == "ort":
        import onnxruntime

        def ort() -> Run:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = len(os.sched_getaffinity(0))
            session = onnxruntime.InferenceSession(path, options)
            feed = {slot.name: array for slot, array in zip(session.get_inputs(), arrays, strict=True)}
            return lambda: session.run(None, feed)[0]

        return ort

    import openvino

    def vino() -> Run:
        settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
        request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
        return lambda: request.infer(arrays, share_inputs=True, share_outputs=True)[0]

    return vino


def median_time(run: Run, seconds: float) -> float:
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(samples) < 3:
        started = time.perf_counter()
        run()
        samples.append(time.perf_counter() - started)
    return statistics.median(samples)


def main(name: str, folder: Path, peer: str) -> None:
    # Libraries print as they please, so the protocol gets a stream of its own.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    workload = workloads.build(name)
    if peer == "data":
        write_data(name, workload, folder)
        return
    expected = workload.module(*workload.inputs).numpy()
    start = prepare(peer, name, workload, folder)

    started = time.perf_counter()
    run = start()
    output = run()
    first = time.perf_counter() - started
    error = float(abs(numpy.asarray(output) - expected).max())
    if not error < 2e-3:
        raise SystemExit(f"{peer} is {error} away from PyTorch on {name}")
    print(json.dumps({"first": first, "error": error}), file=replies)
    for line in sys.stdin:
        print(median_time(run, float(line)), file=replies)


if __name__ == "__main__":
    with torch.no_grad():
        main(sys.argv[1], Path(sys.argv[2]), sys.argv[3])
