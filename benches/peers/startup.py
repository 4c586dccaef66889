"""What it costs to start: MiniLM from loading to a first result on 16 tokens, each time in a fresh process.

It also reports the size of a program that only loads and calls, and the memory of four of them on one artifact.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from run import HERE, build, output_of, prepare, program

ROUNDS = 9
WORKLOAD = "minilm-1x16"


def time_loading(folder: Path) -> None:
    prepare(WORKLOAD, folder, ["ort"])
    ours = [program("tracekiln-peers"), WORKLOAD, str(folder)]
    output_of([*ours, "compile", "plain"])
    output_of([*ours, "save-encoder", "plain"])
    commands = {
        "tracekiln": [*ours, "run", "plain"],
        "ONNX Runtime": [sys.executable, str(HERE / "worker.py"), WORKLOAD, str(folder), "ort"],
        "rten": [program("rten"), WORKLOAD, str(folder)],
    }
    rounds = [{name: json.loads(output_of(each))["first"] for name, each in commands.items()} for _ in range(ROUNDS)]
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
