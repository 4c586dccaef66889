"""Times tracekiln on a GPU beside PyTorch, checks each result, and prints each peer's time over ours.

A peer is replayed as one CUDA graph, with no Python and no guards. tracekiln goes through its ordinary `call`. A time
is the median of 20 samples of 10 calls, after 5 samples to warm up.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from gpu_workloads import WORKLOADS, Workload
from run import OURS, build
from safetensors.torch import save_file

PEERS = ["eager", "inductor"]


def ask(*command: str | Path, env: dict[str, str] | None = None) -> Any:  # noqa: ANN401
    """What tracekiln's worker prints."""
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, env=env).stdout)


def save(tensors: dict[str, torch.Tensor], path: Path) -> None:
    save_file({name: tensor.contiguous().cpu() for name, tensor in tensors.items()}, path)


def save_resnet50(model: torch.nn.Module, folder: Path) -> None:
    save(model.state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"architecture": "resnet50", "num_classes": 1000}))


def median_micros(call: Callable[[], object], calls: int = 10) -> float:
    samples = []
    for _ in range(25):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        samples.append((time.perf_counter() - started) * 1e6 / calls)
    return statistics.median(samples[5:])


def time_peer(peer: str, workload: Workload) -> float:
    torch.compiler.reset()
    forward = workload.forward
    if peer == "inductor":
        forward = torch.compile(forward, fullgraph=True, dynamic=False, options=workload.inductor)
    # Libraries must have made their workspaces before a capture, on a stream like the capture's own.
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            forward(*workload.inputs)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        forward(*workload.inputs)
    return median_micros(graph.replay)


def time_ours(name: str, workload: Workload, options: argparse.Namespace, *quantization: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        tensors = {f"input.{number}": tensor for number, tensor in enumerate(workload.inputs)} | workload.weights
        save(tensors | {"expected": workload.forward(*workload.inputs)}, Path(scratch) / "data.safetensors")
        if workload.module is not None:
            save_resnet50(workload.module, Path(scratch))
        return dict(ask(options.worker, "profile" if options.profile else "time", name, scratch, *quantization))


def compare_transfers(worker: str) -> None:
    ours, pageable = ask(worker, "transfer"), torch.ones(1 << 27, dtype=torch.uint8)
    on_gpu, pinned = pageable.cuda(), pageable.pin_memory()
    peers = {
        "up": (pageable.cuda, lambda: on_gpu.copy_(pinned)),
        "down": (on_gpu.cpu, lambda: pinned.copy_(on_gpu)),
    }
    for way, calls in peers.items():
        ordinary, link = (pageable.nbytes / median_micros(call, 1) / 1e3 for call in calls)
        print(f"128 MiB {way}: {ours[way] / 1e9:.1f} GB/s; PyTorch {ordinary:.1f}, or {link:.1f} with pinned memory")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
    parser.add_argument("--worker", help="the program `gpu` of this package, on a machine with no cargo")
    parser.add_argument("--profile", action="store_true", help="print the time of each of tracekiln's kernels")
    parser.add_argument("--transfers", action="store_true", help="also time copies to and from the GPU")
    parser.add_argument("--quantize", nargs="*", default=[], help="also time tracekiln with weights in these types")
    options = parser.parse_args()
    options.worker = options.worker or build("--bin", "gpu")
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True

    header, wrong = ["workload", OURS, *options.peers, "error", "first call"], []
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for name in options.workloads:
        torch.manual_seed(0)
        workload = WORKLOADS[name]()
        ours, theirs = time_ours(name, workload, options), [time_peer(peer, workload) for peer in options.peers]
        cells = [f"{ours['micros']:.0f} us", *(f"{micros:.0f} us, {micros / ours['micros']:.2f}" for micros in theirs)]
        # JSON has a NaN as null.
        error = float("nan") if ours["error"] is None else ours["error"]
        print(f"| {name} | {' | '.join(cells)} | {error:.1e} | {ours['first']:.2f} s |", flush=True)
        for kind in options.quantize:
            small = time_ours(name, workload, options, kind)
            gain = f"{small['micros']:.0f} us, {ours['micros'] / small['micros']:.2f} times as fast"
            print(
                f"| in {kind} | {gain} |{' |' * len(theirs)} {small['error']:.1e} | {small['first']:.2f} s |",
                flush=True,
            )
        wrong += [] if error <= workload.tolerance else [name]
    if options.transfers:
        compare_transfers(options.worker)
    if wrong:
        raise SystemExit(f"the results of {wrong} are not PyTorch's")


if __name__ == "__main__":
    main()
