"""Times imported models beside ONNX Runtime or OpenVINO, in turns as `run.py` does, and prints their time over ours.

The folder has cases from the scripts in tests/import. Of a model's forms, each peer gets the faster ONNX file. The
call that is timed is the first with a batch of 1.
"""

import argparse
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from run import OURS, Worker, build, output_of, prepare, program, show, start
from safetensors.numpy import load_file

# The workloads of `run.py` that are the same models, written in Rust.
BY_HAND = {"minilm": "minilm-1x128", "resnet50": "resnet50", "vit": "vit"}


def model_of(case: Path) -> Path:
    return case / str(json.loads((case / "case.json").read_text())["model"])


def inputs_of(case: Path) -> Path:
    calls = sorted(case.glob("*.inputs.safetensors"))
    return min(calls, key=lambda call: max(own.shape[:1] for own in load_file(call).values()))


def onnx_runtime(model: Path, inputs: dict[str, Any]) -> Callable[[], object]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(model, options)
    return lambda: session.run(None, inputs)


def open_vino(model: Path, inputs: dict[str, Any]) -> Callable[[], object]:
    """It is told the shapes of the call, with which it is fastest."""
    import openvino

    core = openvino.Core()
    read = core.read_model(model)
    read.reshape({name: list(array.shape) for name, array in inputs.items()})
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(read, "CPU", settings).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)


PEERS = {"ort": onnx_runtime, "openvino": open_vino}


def serve(peer: str, case: Path) -> None:
    run = PEERS[peer](model_of(case), load_file(inputs_of(case)))
    print("{}", flush=True)
    for line in sys.stdin:
        deadline, samples = time.perf_counter() + float(line), list[float]()
        while time.perf_counter() < deadline or len(samples) < 3:
            started = time.perf_counter()
            run()
            samples.append(time.perf_counter() - started)
        print(statistics.median(samples), flush=True)


def measure(name: str, cases: list[Path], command: str, peers: list[str], rounds: int) -> None:
    with ExitStack() as stack:
        scratch, workers, importing = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}, {}
        for case in cases:
            artifact, started = str(scratch / f"{case.name}.kiln"), time.perf_counter()
            output_of([command, "import", str(model_of(case)), "--output", artifact, "--no-verify"])
            importing[case] = time.perf_counter() - started
            workers[case.name] = Worker([program("imported"), artifact, str(inputs_of(case))], stack)
        in_onnx = [case for case in cases if model_of(case).suffix != ".pt2"]
        for peer, case in itertools.product(peers, in_onnx):
            workers[f"{peer} {case.name}"] = Worker([sys.executable, __file__, "--serve", peer, str(case)], stack)
        if name in BY_HAND:
            prepare(BY_HAND[name], scratch, [])
            workers[OURS] = start(OURS, BY_HAND[name], scratch, stack)
        # The first round only warms up.
        turns = [{key: worker.time(0.2) for key, worker in workers.items()} for _ in range(rounds + 1)][1:]

    def ratio(peer: str, case: Path) -> float:
        return statistics.median(turn[peer] / turn[case.name] for turn in turns)

    for case in cases:
        cells = [name, case.suffix[1:], show(importing[case]), show(statistics.median(own[case.name] for own in turns))]
        cells += [f"{min(ratio(f'{peer} {own.name}', case) for own in in_onnx):.2f}" for peer in peers]
        cells.append(f"{ratio(OURS, case):.2f}" if OURS in workers else "")
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--command", help="the tracekiln command, if it is built")
    parser.add_argument("--peers", nargs="*", default=["ort"], choices=PEERS)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.serve, options.folder)
    command = options.command or build("--manifest-path", "../../Cargo.toml", "--features", "cli")
    cases = sorted(options.folder.resolve().iterdir())
    header = ["model", "form", "import", "a call", *options.peers, "by hand"]
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for name in options.models or sorted({case.stem for case in cases}):
        measure(name, [case for case in cases if case.stem == name], command, options.peers, options.rounds)


if __name__ == "__main__":
    main()
