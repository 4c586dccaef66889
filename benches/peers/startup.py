"""What it costs to start: MiniLM from loading to a first result on 16 tokens, each time in a fresh process.

It also reports the size of a program that only loads and calls, and the memory of four of them on one artifact.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import workloads
from huggingface_hub import hf_hub_download
from run import HERE, build

ROUNDS = 9
WORKLOAD = "minilm-1x16"
ORT = """
import sys, time, numpy, onnxruntime
ids = numpy.full((1, 16), 1996)
started = time.perf_counter()
session = onnxruntime.InferenceSession(sys.argv[1])
session.run(None, {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0})
print(time.perf_counter() - started)
"""


def output_of(command: list[str]) -> str:
    return subprocess.run(command, input="", capture_output=True, text=True, check=True).stdout


def time_loading(folder: Path) -> None:
    ours = [build("--bin", "tracekiln-peers"), WORKLOAD, str(folder)]
    output_of([sys.executable, str(HERE / "worker.py"), WORKLOAD, str(folder), "data"])
    output_of(ours)
    output_of([*ours, "--save-encoder"])
    onnx = hf_hub_download(*workloads.MINILM_ONNX)
    peers = {
        "ONNX Runtime": [sys.executable, "-c", ORT, onnx],
        "rten": [build("--bin", "rten", "--features", "rten"), onnx],
    }
    rounds = [
        {"tracekiln": json.loads(output_of([*ours, "--loaded"]))["first"]}
        | {name: float(output_of(command)) for name, command in peers.items()}
        for _ in range(ROUNDS)
    ]
    for name in rounds[0]:
        ratio = statistics.median(turn[name] / turn["tracekiln"] for turn in rounds)
        print(f"{name}: {statistics.median(turn[name] for turn in rounds) * 1e3:.0f} ms, {ratio:.1f} times ours")


def proportional_bytes(process: subprocess.Popen[bytes]) -> int:
    """Its memory, with each shared page divided among the processes that share it."""
    lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("Pss:"))


def measure_minimal(artifact: Path) -> None:
    minimal = build("--manifest-path", "../../Cargo.toml", "--no-default-features", "--example", "minimal")
    stripped = artifact.with_name("minimal")
    subprocess.run(["strip", "-o", stripped, minimal], check=True)
    print(f"a stripped program that loads and calls: {stripped.stat().st_size / 1e6:.2f} MB")

    command = [str(stripped), str(artifact), *["1996"] * 16, "--wait"]
    processes = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(4)]
    if not all(process.stdout and process.stdout.readline() for process in processes):
        raise SystemExit("a process gave no result")
    total = sum(proportional_bytes(process) for process in processes)
    print(f"four processes on an artifact of {artifact.stat().st_size / 1e6:.0f} MB: {total / 1e6:.0f} MB in all")
    for process in processes:
        process.communicate(b"\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        time_loading(Path(name))
        measure_minimal(Path(name) / "encoder.kiln")
