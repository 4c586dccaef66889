"""Times tracekiln beside other runtimes, and prints each peer's time over ours.

Workers take turns in short rounds, and are stopped in between, so that drift in the machine's speed falls
on all alike and no spinning thread disturbs another's turn. A ratio is the median of the rounds' ratios.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
KERNELS = ["add-3x4", "swiglu", "bias-gelu", "softmax", "add-layernorm", "linear-gelu", "attention"]
WORKLOADS = [*KERNELS, "minilm-1x16", "minilm-1x128", "minilm-8x128", "resnet18", "resnet50"]
PEERS = ["eager", "inductor", "aoti", "ort", "openvino"]
OURS = "tracekiln"


class Worker:
    """A process that speaks the protocol in `worker.py`, and runs only during its turns."""

    def __init__(self, command: list[str], folder: Path, stack: ExitStack) -> None:
        # An empty cache makes Inductor compile, and freezing lets it pack weights as the others do.
        cache = tempfile.mkdtemp(dir=folder)
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "TORCHINDUCTOR_FREEZING": "1"}
        self.log = stack.enter_context(tempfile.TemporaryFile("w+"))
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self.log, text=True, env=environment)
        stack.callback(self.close)
        self.report: dict[str, Any] = json.loads(self.reply())

    def reply(self) -> str:
        assert self.process.stdout is not None
        line: str = self.process.stdout.readline()
        if not line:
            self.log.seek(0)
            raise SystemExit(f"{self.process.args!r} failed:\n{self.log.read()}")
        self.process.send_signal(signal.SIGSTOP)
        return line

    def time(self, seconds: float) -> float:
        self.process.send_signal(signal.SIGCONT)
        print(seconds, file=self.process.stdin, flush=True)
        return float(self.reply())

    def close(self) -> None:
        self.process.send_signal(signal.SIGCONT)
        self.process.communicate()


def build(*what: str) -> str:
    """Returns the path of the program that cargo builds."""
    command = ["cargo", "build", "--release", "--message-format=json-render-diagnostics", *what]
    messages = subprocess.run(command, cwd=HERE, check=True, stdout=subprocess.PIPE, text=True).stdout
    return str(next(path for line in messages.splitlines() if (path := json.loads(line).get("executable"))))


def show(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def measure(workload: str, ours: str, peers: list[str], rounds: int, seconds: float) -> list[str]:
    """Prints the workload's row of the table, and returns its notes."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        python = [sys.executable, str(HERE / "worker.py"), workload, str(folder)]
        subprocess.run([*python, "data"], check=True, capture_output=True)
        workers = {OURS: Worker([ours, workload, str(folder)], folder, stack)}
        workers |= {peer: Worker([*python, peer], folder, stack) for peer in peers}
        # The first round only warms up.
        times = [{name: worker.time(seconds) for name, worker in workers.items()} for _ in range(rounds + 1)][1:]
        loaded = Worker([ours, workload, str(folder), "--loaded"], folder, stack).report
        artifact_bytes = (folder / "model.kiln").stat().st_size

    cells = [workload, show(statistics.median(turn[OURS] for turn in times))]
    cells += [f"{statistics.median(turn[peer] / turn[OURS] for turn in times):.2f}" for peer in peers]
    print(f"| {' | '.join(cells)} |", flush=True)
    if workload in KERNELS:
        return []
    first = workers[OURS].report["first"]
    notes = [f"trace to first result {show(first)}", f"load to first result {show(loaded['first'])}"]
    if "inductor" in workers:
        theirs = workers["inductor"].report["first"]
        notes[0] += f" (Inductor {show(theirs)}, {theirs / first:.0f} times as long)"
    if "ort" in workers:
        theirs = workers["ort"].report["first"]
        notes[1] += f" (ONNX Runtime {show(theirs)}, {theirs / loaded['first']:.1f} times as long)"
    notes.append(f"within {loaded['error']:.1e} of PyTorch")
    notes.append(f"a warm call allocates {loaded['extra_bytes']} bytes besides its output")
    notes.append(f"peak memory {loaded['peak_bytes'] / 1e6:.0f} MB for an artifact of {artifact_bytes / 1e6:.0f} MB")
    return [f"- {workload}: {'; '.join(notes)}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help=f"of {', '.join(WORKLOADS)}, or minilm-BxL")
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=0.3, help="the length of one turn")
    options = parser.parse_args()

    ours = build("--bin", "tracekiln-peers")
    print(f"| workload | {' | '.join([OURS, *options.peers])} |\n|{'---|' * (len(options.peers) + 2)}", flush=True)
    notes = [measure(name, ours, options.peers, options.rounds, options.seconds) for name in options.workloads]
    print("", *(line for lines in notes for line in lines), sep="\n")


if __name__ == "__main__":
    main()
