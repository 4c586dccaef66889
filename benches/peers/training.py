"""Times one training step of a small transformer beside PyTorch's, and compares their peak memory.

A step is forward, backward, clipping and AdamW. The contenders take turns as in `run.py`.
"""

import argparse
import itertools
import json
import os
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch
from run import HERE, OURS, Worker, build, output_of, show
from safetensors.torch import save_file
from worker import median_time

sys.path.append(str(HERE.parents[1] / "examples" / "models" / "tests" / "reference"))
from transformer import Transformer, stepper

PEERS = ["eager", "inductor"]


def example(options: argparse.Namespace) -> tuple[Transformer, torch.Tensor]:
    """The same in every process."""
    torch.manual_seed(0)
    model = Transformer(options.context, options.width, options.heads, options.layers)
    return model, torch.randint(256, (options.batch, options.context + 1))


def work(options: argparse.Namespace) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    model, text = example(options)
    step = stepper(torch.compile(model, fullgraph=True) if options.peer == "inductor" else model, 1e-4)
    loss = float(step(text))
    with torch.profiler.profile(profile_memory=True) as profile:
        step(text)
    events = (event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]")
    in_a_step = max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))
    # Each parameter has two moments.
    lasting = 3 * sum(parameter.nbytes for parameter in model.parameters())
    print(json.dumps({"loss": loss, "peak": lasting + in_a_step}), file=replies)
    for line in sys.stdin:
        print(median_time(lambda: step(text), float(line)), file=replies)


def compare(options: argparse.Namespace) -> None:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model, text = example(options)
        save_file(model.state_dict() | {"text": text}, folder / "data.safetensors")
        ours = [build("--bin", "training"), str(folder / "data.safetensors"), str(options.heads), str(options.layers)]
        workers = {OURS: Worker(ours, stack)}
        workers |= {peer: Worker([sys.executable, *sys.argv, "--peer", peer], stack) for peer in PEERS}
        if any(abs(worker.report["loss"] - workers[OURS].report["loss"]) > 1e-4 for worker in workers.values()):
            raise SystemExit("the first losses differ")
        times = [{name: worker.time(1) for name, worker in workers.items()} for _ in range(options.rounds + 1)][1:]
        print(f"tracekiln: {show(statistics.median(turn[OURS] for turn in times))} for a step")
        for peer in PEERS:
            ratio = statistics.median(turn[peer] / turn[OURS] for turn in times)
            print(f"{peer}: {ratio:.2f} times as long; its tensors peak at {workers[peer].report['peak'] / 1e6:.0f} MB")
        sys.stdout.flush()
        output_of([*ours, "--save"])
        early, late = (json.loads(line) for line in output_of([*ours, "--memory"]).splitlines())
        print(f"tracekiln's process gains {early['early'] / 1e6:.1f} MB by step 50, {late['late'] / 1e6:.1f} by 1,000")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"batch": 16, "context": 128, "width": 128, "heads": 4, "layers": 4, "rounds": 7}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--peer", choices=PEERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    (work if options.peer else compare)(options)


if __name__ == "__main__":
    main()
