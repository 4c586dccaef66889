"""Times tracekiln on a GPU beside PyTorch, checks each result, and prints each peer's time over ours.

A peer is replayed as one CUDA graph, with no Python and no guards. tracekiln goes through its ordinary `call`. A time
is the median of 20 samples of 10 calls, after 5 samples to warm up.
"""

import argparse
import copy
import gc
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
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
    save_file({name: tensor.detach().contiguous().cpu() for name, tensor in tensors.items()}, path)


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


@dataclass
class Timing:
    micros: float
    # The seconds of the first call, which compiles.
    first: float
    # The memory that was taken from the driver.
    bytes: int
    error: float | None = None


def time_peer(peer: str, workload: Workload) -> Timing:
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    forward = workload.forward
    if peer == "inductor":
        forward = torch.compile(forward, fullgraph=True, dynamic=False, options=workload.inductor)
    step, started, times = forward if workload.train is None else workload.train(forward), time.perf_counter(), []
    # Libraries must have made their workspaces before a capture, on a stream like the capture's own.
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step(*workload.inputs)
            torch.cuda.synchronize()
            times.append(time.perf_counter() - started)
    reserved = torch.cuda.max_memory_reserved()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step(*workload.inputs)
    return Timing(median_micros(graph.replay), times[0], reserved)


def write(workload: Workload, folder: Path) -> None:
    """What tracekiln's worker reads."""
    tensors = {f"input.{number}": tensor for number, tensor in enumerate(workload.inputs)} | workload.weights
    save(tensors | {"expected": workload.forward(*workload.inputs)}, folder / "data.safetensors")
    if workload.module is not None:
        save_resnet50(workload.module, folder)
    if workload.exported is not None:
        on_host = copy.deepcopy(workload.exported).cpu()
        torch.export.save(torch.export.export(on_host, (workload.inputs[0].cpu(),)), folder / "model.pt2")


def seconds_to_start(worker: str, folder: Path) -> float:
    """From a new process to its first result."""
    started = time.perf_counter()
    with subprocess.Popen([worker, "start", folder], stdout=subprocess.PIPE, env=with_cache(folder / "start")) as child:
        assert child.stdout is not None
        json.loads(child.stdout.readline())
        return time.perf_counter() - started


def with_cache(folder: Path) -> dict[str, str]:
    """The environment in which the driver keeps what it compiles in `folder`."""
    return os.environ | {"CUDA_CACHE_PATH": str(folder)}


def compare(name: str, options: argparse.Namespace, folder: Path) -> bool:
    """Prints the workload's row, and returns whether tracekiln's results are PyTorch's."""
    torch.manual_seed(0)
    workload, timings = WORKLOADS[name](), []
    write(workload, folder)

    def time_ours(*option: str) -> Timing:
        command = [options.worker, "profile" if options.profile else "time", name, folder, *option]
        timings.append(Timing(**ask(*command, env=with_cache(folder / "cache"))))
        return timings[-1]

    ours, theirs = time_ours(), [time_peer(peer, workload) for peer in options.peers]
    can_be_tuned = options.tune and workload.train is None and "turns" not in workload.weights
    cells = [f"{ours.micros:.0f}", f"{time_ours(str(options.tune)).micros:.0f}" if can_be_tuned else ""]
    cells += [f"{peer.micros:.0f}, {peer.micros / ours.micros:.2f}" for peer in theirs]
    cells += [f"{ours.error or 0:.1e}", ", ".join(f"{own.first:.2f}" for own in [ours, *theirs[-1:]])]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)

    if workload.train is not None:
        print("  GB:", ", ".join(f"{own.bytes / 1e9:.2f}" for own in [ours, *theirs]))
    if options.dynamic and "heads" in workload.weights:
        for form, title in [("dynamic", "for any batch and length"), ("varied", "after another length")]:
            micros = time_ours(form).micros
            print(f"  {title}: {micros:.0f} us, {micros / ours.micros:.3f} of the time")
        if name == "minilm-1x128":
            cold, warm = (seconds_to_start(options.worker, folder) for _ in range(2))
            print(f"  a new process has a result from it in {cold:.2f} s, or {warm:.2f} s with the driver's cache")
    # JSON has a NaN as null.
    is_right = all(own.error is not None and own.error <= workload.tolerance for own in timings)
    for kind in options.quantize:
        small = time_ours(kind)
        print(
            f"  in {kind}: {small.micros:.0f} us, {ours.micros / small.micros:.2f} times as fast, error {small.error}"
        )
    return is_right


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
    parser.add_argument("--tune", type=int, metavar="SECONDS", help="also time tracekiln after autotuning this long")
    parser.add_argument("--dynamic", action="store_true", help="also time each encoder as an artifact for any sizes")
    options = parser.parse_args()
    options.worker = options.worker or build("--bin", "gpu")
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True

    header, wrong = ["workload", f"{OURS}, us", "tuned", *options.peers, "error", "first calls, s"], []
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            wrong += [] if compare(name, options, Path(folder)) else [name]
    if options.transfers:
        compare_transfers(options.worker)
    if wrong:
        raise SystemExit(f"the results of {wrong} are not PyTorch's")


if __name__ == "__main__":
    main()
