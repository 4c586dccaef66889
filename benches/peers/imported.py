"""Times imported models beside ONNX Runtime, in turns as `run.py` does, and prints its time over ours.

The folder has cases from the scripts in tests/import. Of a model's forms, ONNX Runtime gets the faster ONNX file. The
call that is timed is the first with a batch of 1.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from run import OURS, Worker, build, output_of, prepare, program, show, start
from safetensors.numpy import load_file

# The workloads of `run.py` that are the same models, written in Rust.
BY_HAND = {"minilm": "minilm-1x128", "resnet50": "resnet50", "vit": "vit"}


def model_of(case: Path) -> Path:
    return case / str(json.loads((case / "case.json").read_text())["model"])


def inputs_of(case: Path) -> Path:
    calls = sorted(case.glob("*.inputs.safetensors"))
    return min(calls, key=lambda call: max(own.shape[:1] for own in load_file(call).values()))


def serve_onnx_runtime(case: Path) -> None:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session, inputs = onnxruntime.InferenceSession(model_of(case), options), load_file(inputs_of(case))
    print("{}", flush=True)
    for line in sys.stdin:
        deadline, samples = time.perf_counter() + float(line), list[float]()
        while time.perf_counter() < deadline or len(samples) < 3:
            started = time.perf_counter()
            session.run(None, inputs)
            samples.append(time.perf_counter() - started)
        print(statistics.median(samples), flush=True)


def measure(name: str, cases: list[Path], command: str, rounds: int) -> None:
    with ExitStack() as stack:
        scratch, workers, importing = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}, {}
        for case in cases:
            artifact, started = str(scratch / f"{case.name}.kiln"), time.perf_counter()
            output_of([command, "import", str(model_of(case)), "--output", artifact, "--no-verify"])
            importing[case] = time.perf_counter() - started
            workers[case.name] = Worker([program("imported"), artifact, str(inputs_of(case))], stack)
        peers = {f"ort {case.name}": case for case in cases if model_of(case).suffix != ".pt2"}
        workers |= {key: Worker([sys.executable, __file__, "--serve", str(own)], stack) for key, own in peers.items()}
        if name in BY_HAND:
            prepare(BY_HAND[name], scratch, [])
            workers[OURS] = start(OURS, BY_HAND[name], scratch, stack)
        # The first round only warms up.
        turns = [{key: worker.time(0.2) for key, worker in workers.items()} for _ in range(rounds + 1)][1:]

    def ratio(peer: str, case: Path) -> float:
        return statistics.median(turn[peer] / turn[case.name] for turn in turns)

    for case in cases:
        cells = [name, case.suffix[1:], show(importing[case]), show(statistics.median(own[case.name] for own in turns))]
        cells += [
            f"{min(ratio(peer, case) for peer in peers):.2f}",
            f"{ratio(OURS, case):.2f}" if OURS in workers else "",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--command", help="the tracekiln command, if it is built")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve_onnx_runtime(options.folder)
    command = options.command or build("--manifest-path", "../../Cargo.toml", "--features", "cli")
    cases = sorted(options.folder.resolve().iterdir())
    print("| model | form | import | a call | ONNX Runtime | by hand |\n|---|---|---|---|---|---|")
    for name in options.models or sorted({case.stem for case in cases}):
        measure(name, [case for case in cases if case.stem == name], command, options.rounds)


if __name__ == "__main__":
    main()
