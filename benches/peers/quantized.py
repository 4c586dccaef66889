"""Times quantized models beside llama.cpp, in turns as `run.py` does, and compares the errors of both.

LLAMA is llama.cpp's source, built for this machine in its folder `build`. This makes its GGUF files in FOLDER.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import random_llama
from huggingface_hub import snapshot_download
from run import HERE, Worker, build, output_of, program, show
from tokenizers import Tokenizer

SMOLLM, MINILM = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
TIMED = ["smollm-Q8_0", "smollm-Q4_0", "llama-Q4_K_M", "llama-Q8_0"]
SCORED = ["smollm-Q8_0", "smollm-Q5_1", "smollm-Q5_0", "smollm-Q4_1", "smollm-Q4_0", "smollm-Q4_K_M"]
PROMPT, DECODED, CHUNKS = 256, 64, 4
THREADS = str(len(os.sched_getaffinity(0)))


def folder_of(model: str) -> str:
    return str(snapshot_download(model, allow_patterns=["*.json", "model.safetensors", "*.txt"]))


class Bench:
    def __init__(self, llama: Path, folder: Path, rounds: int) -> None:
        self.llama, self.folder, self.rounds = llama, folder, rounds

    def tool(self, name: str, *arguments: str) -> list[str]:
        return [str(self.llama / "build/bin" / f"llama-{name}"), *arguments]

    def file(self, name: str) -> str:
        path, (model, kind) = self.folder / f"{name}.gguf", name.split("-")
        if path.exists():
            return str(path)
        if model == "llama":
            random_llama.write(kind, path)
        elif kind == "F32":
            converter = [sys.executable, str(self.llama / "convert_hf_to_gguf.py"), folder_of(SMOLLM)]
            output_of([*converter, "--outtype", "f32", "--outfile", str(path)])
        else:
            output_of(self.tool("quantize", self.file(f"{model}-F32"), str(path), kind))
        return str(path)

    def in_turns(self, ours: Callable[[], float], theirs: Callable[[], float]) -> tuple[float, float, float]:
        """The median of our times, of theirs, and of theirs over ours."""
        turns = [(ours(), theirs()) for _ in range(self.rounds)]
        medians = [statistics.median(times) for times in zip(*turns, strict=True)]
        return medians[0], medians[1], statistics.median(peer / own for own, peer in turns)

    def speed(self, name: str, mode: str, precision: str) -> None:
        path, runs = self.file(name), "3" if name.startswith("smollm") else "1"
        count = PROMPT if mode == "prompt" else DECODED
        sizes = (
            ["-p", str(PROMPT), "-n", "0"] if mode == "prompt" else ["-p", "0", "-n", str(DECODED), "-d", str(PROMPT)]
        )
        peer = self.tool("bench", "-m", path, "-t", THREADS, "-r", runs, "-o", "json", *sizes)
        with ExitStack() as stack:
            worker = Worker([program("quantized"), mode, path, precision], stack)
            own, other, ratio = self.in_turns(
                lambda: float(worker.ask(runs)), lambda: json.loads(output_of(peer))[0]["avg_ns"] / 1e9
            )
            share = ""
            if mode == "decode":
                limit = Worker([program("limit"), "0", str(Path(path).stat().st_size)], stack)
                ratio_to_limit = self.in_turns(lambda: float(worker.ask(runs)) / DECODED, lambda: limit.time(0.5))[2]
                share = f"{ratio_to_limit:.0%}"
        print(f"| {name} | {mode} | {count / own:.0f} | {count / other:.0f} | {ratio:.2f} | {share} |", flush=True)

    def error(self, name: str, text: Path) -> None:
        base, tokens = self.folder / "logits.bin", self.folder / "tokens.json"
        options = ["-f", str(text), "-t", THREADS, "--chunks", str(CHUNKS), "--kl-divergence-base", str(base)]
        if not base.exists():
            output_of(self.tool("perplexity", "-m", self.file("smollm-F32"), *options))
        report = output_of(self.tool("perplexity", "-m", self.file(name), "--kl-divergence", *options))
        theirs = float(re.findall(r"Mean\s+KLD:\s+(\S+)", report)[0])
        ids = Tokenizer.from_file(f"{folder_of(SMOLLM)}/tokenizer.json").encode(text.read_text()).ids
        tokens.write_text(json.dumps(ids[: 512 * CHUNKS]))
        int8, full = (
            float(
                output_of(
                    [program("quantized"), "divergence", self.file(name), own, self.file("smollm-F32"), str(tokens)]
                )
            )
            for own in ("int8", "full")
        )
        size = Path(self.file(name)).stat().st_size / 1e6
        print(f"| {name} | {size:.0f} MB | {full:.4f} | {int8:.4f} | {theirs:.4f} | {int8 / theirs:.2f} |", flush=True)

    def start(self, name: str, generate: str) -> None:
        """From starting the process until it prints some new text. llama-simple prints the prompt first."""
        artifact, prompt = str(self.folder / f"{name}.kiln"), "The capital of France is"
        output_of([generate, "--model", self.file(name), "--save", artifact])

        def until(command: list[str], characters: int) -> float:
            started = time.perf_counter()
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, bufsize=0) as process:
                assert process.stdout is not None
                assert all(process.stdout.read(1) for _ in range(characters)), f"{command!r} printed too little"
                return time.perf_counter() - started

        own, other, ratio = self.in_turns(
            lambda: until([generate, "--model", artifact, "--raw", "--tokens", "8", prompt], 1),
            lambda: until(self.tool("simple", "-m", self.file(name), "-n", "8", prompt), len(prompt) + 1),
        )
        print(f"| {name} | {show(own)} | {show(other)} | {ratio:.2f} |", flush=True)

    def minilm(self, precision: str, quantization: str) -> None:
        command = [program("quantized"), "minilm", folder_of(MINILM)]
        with ExitStack() as stack:
            small, exact = Worker([*command, precision, quantization], stack), Worker([*command, "full"], stack)
            own, _, ratio = self.in_turns(lambda: small.time(0.3), lambda: exact.time(0.3))
        print(f"| {quantization}, {precision} | {show(own)} | {ratio:.2f} | {small.report['cosine']:.5f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("table", choices=["speed", "error", "start", "minilm"])
    parser.add_argument("files", nargs="*", help="such as smollm-Q4_0 or llama-Q4_K_M; for minilm, quantizations")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--precision", default="int8", choices=["int8", "full"])
    parser.add_argument("--text", type=Path, default=HERE / "../../LICENSE", help="what the errors are measured on")
    parser.add_argument("--generate", help="the generate command, if it is built")
    options = parser.parse_args()
    bench = Bench(options.llama, options.folder, options.rounds)
    if options.table == "speed":
        print("| file | | tokens a second | llama.cpp | ratio | share of the bandwidth |")
        for name, mode in ((name, mode) for name in options.files or TIMED for mode in ("prompt", "decode")):
            bench.speed(name, mode, options.precision)
    elif options.table == "error":
        print("| file | size | KL divergence | with Int8 | llama.cpp | ratio |")
        for name in options.files or SCORED:
            bench.error(name, options.text)
    elif options.table == "start":
        generate = options.generate or build("--manifest-path", "../../examples/models/Cargo.toml", "--bin", "generate")
        print("| file | to the first token | llama.cpp | ratio |")
        for name in options.files or TIMED[:2]:
            bench.start(name, generate)
    else:
        print("| weights | a call | f32 over that | cosine |")
        for quantization in options.files or ["Q8_0", "Q4_0"]:
            bench.minilm(options.precision, quantization)


if __name__ == "__main__":
    main()
