"""Times tracekiln beside other runtimes, and prints each peer's time over ours.

Workers take turns in short rounds, and are stopped in between, so that drift in the machine's speed falls
on all alike and no spinning thread disturbs another's turn. A ratio is the median of the rounds' ratios.
"""

import argparse
import functools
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
KERNELS = ["swiglu", "bias-gelu", "softmax", "add-layernorm", "linear-gelu", "attention"]
MODELS = ["minilm-1x16", "minilm-1x128", "minilm-8x128", "resnet18", "resnet50", "decode"]
UNTUNED = ["softmax-odd", "linear-gelu-odd", "attention-odd", "minilm-3x77", "bert-1x128", "vit", "dinov2"]
RUST_PEERS = ["rten", "tract", "candle"]
PEERS = ["eager", "aoti", "ort", "openvino", "jax", *RUST_PEERS]
# tracekiln itself, with one thing changed.
VARIANTS = ["static", "one-thread", "bf16", "tuned"]
OURS = "tracekiln"
LIMIT = "limit"
# What a peer needs in the workload's folder, and the mode of worker.py that writes it.
NEEDS = dict.fromkeys(["ort", "openvino", "rten", "tract"], ("model.onnx", "onnx")) | {"aoti": ("model.pt2", "package")}
AVX2 = {"TRACEKILN_TARGET": "x86-64-v3", "ONEDNN_MAX_CPU_ISA": "AVX2"}
# glibc otherwise gives large blocks back to the system, and a peer that allocates each result then times page faults.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def environment(stack: ExitStack) -> dict[str, str]:
    """An empty cache makes Inductor compile, and freezing lets it pack weights as the others do."""
    cache = stack.enter_context(tempfile.TemporaryDirectory())
    return os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "TORCHINDUCTOR_FREEZING": "1"}


def output_of(command: list[str]) -> str:
    with ExitStack() as stack:
        done = subprocess.run(command, input="", capture_output=True, text=True, env=environment(stack), check=False)
    if done.returncode != 0:
        raise SystemExit(f"{command!r} failed:\n{done.stderr}")
    return done.stdout


class Worker:
    """A process that speaks the protocol in `worker.py`, and runs only during its turns."""

    def __init__(self, command: list[str], stack: ExitStack, **variables: str) -> None:
        self.log = stack.enter_context(tempfile.TemporaryFile("w+"))
        pipe, env = subprocess.PIPE, environment(stack) | KEEP_FREED_MEMORY | variables
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self.log, text=True, env=env)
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

    def ask(self, question: str) -> str:
        self.process.send_signal(signal.SIGCONT)
        print(question, file=self.process.stdin, flush=True)
        return self.reply()

    def time(self, seconds: float) -> float:
        return float(self.ask(str(seconds)))

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()


def build(*what: str, flags: str = "") -> str:
    """Returns the path of the program that cargo builds."""
    command = ["cargo", "build", "--release", "--message-format=json-render-diagnostics", *what]
    env = os.environ | ({"RUSTFLAGS": flags} if flags else {})
    messages = subprocess.run(command, cwd=HERE, check=True, stdout=subprocess.PIPE, text=True, env=env).stdout
    return str(next(path for line in messages.splitlines() if (path := json.loads(line).get("executable"))))


@functools.cache
def program(name: str) -> str:
    if name in RUST_PEERS:
        package = ["--manifest-path", "rust/Cargo.toml", "--target-dir", "rust/target", "--all-features"]
        return build(*package, "--bin", name, flags="-C target-cpu=native")
    return build("--bin", name)


def show(seconds: float) -> str:
    number, unit = next(
        (seconds * scale, unit)
        for scale, unit in [(1, "s"), (1e3, "ms"), (1e6, "us"), (1e9, "ns")]
        if seconds * scale >= 1
    )
    return f"{number:.0f} {unit}" if number >= 100 else f"{number:.3g} {unit}"


def takes_part(peer: str, workload: str) -> bool:
    """JAX has only the formulas, the Rust peers only the models, and none has decoding."""
    is_formula = workload.removesuffix("-odd") in [*KERNELS, "add-3x4"]
    if workload == "decode":
        return peer == "one-thread"
    if workload == "dinov2" and peer in ("candle", "rten"):
        # candle's DINOv2 takes another checkpoint, and rten's result is further than 2e-3 from PyTorch's.
        return False
    return is_formula if peer == "jax" else not (is_formula and peer in RUST_PEERS)


def prepare(workload: str, folder: Path, peers: list[str]) -> None:
    """Writes the files that the workers need, unless they are there."""
    folder.mkdir(parents=True, exist_ok=True)
    for file, mode in [("work.json", "data"), *(NEEDS[peer] for peer in peers if peer in NEEDS)]:
        if not (folder / file).exists():
            output_of([sys.executable, str(HERE / "worker.py"), workload, str(folder), mode])


def start(name: str, workload: str, folder: Path, stack: ExitStack) -> Worker:
    if name == LIMIT:
        work = json.loads((folder / "work.json").read_text())
        return Worker([program(LIMIT), str(work["flops"]), str(work["bytes"])], stack)
    if name in RUST_PEERS:
        return Worker([program(name), workload, str(folder)], stack)
    if name not in (OURS, *VARIANTS):
        return Worker([sys.executable, str(HERE / "worker.py"), workload, str(folder), name], stack)
    ours = [program("tracekiln-peers"), workload, str(folder)]
    if name == "one-thread":
        return Worker([*ours, "run", "plain"], stack, RAYON_NUM_THREADS="1")
    variant = "plain" if name == OURS else name
    compiled = json.loads(output_of([*ours, "compile", variant]))
    worker = Worker([*ours, "run", variant], stack)
    worker.report["compiled"] = compiled.get("first")
    return worker


def notes_on(workers: dict[str, Worker]) -> list[str]:
    ours, limit = workers[OURS].report, workers[LIMIT].report
    notes = [f"the hardware does {limit['peak'] / 1e9:.0f} GFLOP/s, and reads {limit['bandwidth'] / 1e9:.0f} GB/s"]
    if "error" not in ours:
        return notes
    notes += [f"trace to first result {show(ours['compiled'])}", f"load to first result {show(ours['first'])}"]
    if "inductor" in workers:
        notes.append(f"Inductor compiles in {show(workers['inductor'].report['first'])}")
    notes.append(f"within {ours['error']:.1e} of PyTorch")
    if "bf16" in workers:
        notes.append("with bf16 within {error:.1e}, or {relative:.1e} of its norm".format(**workers["bf16"].report))
    notes.append(f"a warm call allocates {ours['extra_bytes']} bytes besides its output")
    return [*notes, f"peak memory {ours['peak_bytes'] / 1e6:.0f} MB"]


def measure(workload: str, folder: Path, options: argparse.Namespace) -> str:
    """Prints the workload's row of the table, and returns its notes."""
    peers = [peer for peer in options.peers if takes_part(peer, workload)]
    prepare(workload, folder, peers)
    with ExitStack() as stack:
        workers = {name: start(name, workload, folder, stack) for name in [OURS, *peers, LIMIT]}
        # The first round only warms up.
        times = [{name: w.time(options.seconds) for name, w in workers.items()} for _ in range(options.rounds + 1)][1:]
    ratios = {name: statistics.median(turn[name] / turn[OURS] for turn in times) for name in workers}
    fastest = min((peer for peer in peers if peer not in VARIANTS), key=ratios.__getitem__, default=None)
    cells = [workload, show(statistics.median(turn[OURS] for turn in times))]
    for peer in options.peers:
        cells.append(
            "" if peer not in peers else f"**{ratios[peer]:.2f}**" if peer == fastest else f"{ratios[peer]:.2f}"
        )
    print(f"| {' | '.join(cells)} | {ratios[LIMIT]:.0%} |", flush=True)
    return f"- {workload}: {'; '.join(notes_on(workers))}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads = [*KERNELS, *MODELS, *UNTUNED]
    parser.add_argument("workloads", nargs="*", default=workloads, help=f"of {', '.join(workloads)}, or minilm-BxL")
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=[*PEERS, "inductor", *VARIANTS])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=0.2, help="the length of one turn")
    parser.add_argument("--avx2", action="store_true", help="hold tracekiln and OpenVINO to AVX2")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the peers' files from one run to the next")
    options = parser.parse_args()
    os.environ.update(AVX2 if options.avx2 else {})

    header = ["workload", OURS, *options.peers, "of the limit"]
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    notes = []
    for workload in options.workloads:
        with tempfile.TemporaryDirectory() as scratch:
            notes.append(measure(workload, (options.keep or Path(scratch)).resolve() / workload, options))
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
