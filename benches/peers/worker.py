"""One peer on one workload, in a process of its own so that thread pools never meet.

usage: worker.py WORKLOAD FOLDER PEER

A worker prints one JSON line once it has a first, checked result. Then, for each line of input, it calls
the function for that many seconds and prints the median time. The peers `data`, `onnx` and `package`
instead write what others need into FOLDER: the tensors and the least work, the ONNX file, and AOTInductor's.
"""

import importlib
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
from safetensors.torch import load_file, save_file
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

Run = Callable[[], Any]


def write_checkpoint(model: str, folder: Path) -> Path:
    hf_hub_download(model, "config.json")
    weights = Path(hf_hub_download(model, "model.safetensors"))
    (folder / "checkpoint.txt").write_text(str(weights.parent))
    return weights


def write_data(name: str, folder: Path) -> None:
    """The least work is that of the matrix products, and touching each input, weight and result once."""
    model = workloads.MODELS.get(name.partition("-")[0])
    checkpoint = write_checkpoint(model, folder) if model else None
    if name == "decode" and checkpoint:
        size = checkpoint.stat().st_size
        (folder / "work.json").write_text(json.dumps({"flops": size, "bytes": size}))
        return
    workload = workloads.build(name)
    module, inputs = workload.module, workload.inputs
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        expected = module.requires_grad_(False)(*inputs).contiguous()
    layers = (layer for layer in module.modules() if not isinstance(layer, torch.nn.Embedding))
    touched = [expected, *inputs, *(weight for layer in layers for weight in layer.parameters(recurse=False))]
    tensors = {"expected": expected} | {f"input.{number}": tensor for number, tensor in enumerate(inputs)}
    if not model:
        tensors |= {f"weight.{number}": tensor.data for number, tensor in enumerate(module.parameters())}
    save_file(tensors, folder / "data.safetensors")
    work = {"flops": counter.get_total_flops(), "bytes": sum(tensor.nbytes for tensor in touched)}
    (folder / "work.json").write_text(json.dumps(work))


def write_onnx(name: str, folder: Path) -> None:
    path = folder / "model.onnx"
    if name.startswith("minilm"):
        path.symlink_to(hf_hub_download(*workloads.MINILM_ONNX))
        return
    workload = workloads.build(name)
    torch.onnx.export(workload.module, workload.inputs, path, opset_version=20, external_data=False, verbose=False)


def write_package(name: str, folder: Path) -> None:
    workload = workloads.build(name)
    exported = torch.export.export(workload.module, workload.inputs)
    torch._inductor.aoti_compile_and_package(exported, package_path=str(folder / "model.pt2"))


def prepare(peer: str, name: str, inputs: list[torch.Tensor], folder: Path) -> Callable[[], Run]:
    """Does what is not timed, and returns what is: compiling or loading the model."""
    if peer in ("eager", "inductor"):
        module = workloads.build(name).module
        function = module if peer == "eager" else torch.compile(module, fullgraph=True)
        return lambda: lambda: function(*inputs)

    def aoti() -> Run:
        loader = torch._C._aoti.AOTIModelPackageLoader(str(folder / "model.pt2"), "model", False, 1, -1)
        return lambda: loader.run(inputs)[0]

    if peer == "aoti":
        importlib.import_module("torch._inductor.codecache")
        return aoti

    path, arrays = str(folder / "model.onnx"), [tensor.numpy() for tensor in inputs]
    if peer == "jax":
        import jax

        weights = [weight.detach().numpy() for weight in workloads.build(name).module.parameters()]
        jitted, operands = jax.jit(workloads.in_jax(name)), [jax.numpy.asarray(array) for array in arrays + weights]
        return lambda: lambda: jitted(*operands).block_until_ready()

    if name.startswith("minilm"):
        arrays.append(numpy.zeros_like(arrays[0]))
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
    writers = {"data": write_data, "onnx": write_onnx, "package": write_package}
    if peer in writers:
        writers[peer](name, folder)
        return
    tensors = load_file(folder / "data.safetensors")
    expected = tensors["expected"].numpy()
    start = prepare(peer, name, [tensors[key].clone() for key in sorted(tensors) if key.startswith("input")], folder)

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
