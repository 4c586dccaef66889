"""Times eager mode beside PyTorch's on one thread, in turns as `run.py` does, and the making of a large random weight.

Each model is exported as a .pt2 file, which tracekiln interprets op by op.
"""

import argparse
import json
import math
import os
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch
from run import Worker, output_of, program, show
from safetensors.torch import save_file
from worker import median_time
from workloads import Workload, build

MODELS = ["minilm-1x128", "efficientnet_b0"]
TABLE = (50257, 768)


def workload(name: str) -> Workload:
    if name.startswith("minilm"):
        return build(name)
    import timm

    torch.manual_seed(0)
    return Workload(timm.create_model(name).eval(), (torch.randn(1, 3, 224, 224),))


def serve(name: str) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    own = workload(name)
    torch.set_num_threads(1)
    with torch.inference_mode():
        print(json.dumps({"size": float(own.module(*own.inputs).abs().sum())}), file=replies)
        for line in sys.stdin:
            print(median_time(lambda: own.module(*own.inputs), float(line)), file=replies)


def compare(name: str, rounds: int) -> None:
    with ExitStack() as stack:
        folder, own = Path(stack.enter_context(tempfile.TemporaryDirectory())), workload(name)
        exported = torch.export.export(own.module, own.inputs)
        torch.export.save(exported, folder / "model.pt2")
        names = map(str, exported.graph_signature.user_inputs)
        save_file(dict(zip(names, own.inputs, strict=True)), folder / "inputs.safetensors")
        ours = Worker([program("eager"), str(folder / "model.pt2"), str(folder / "inputs.safetensors")], stack)
        theirs = Worker([sys.executable, __file__, "--serve", name], stack)
        if not math.isclose(ours.report["size"], theirs.report["size"], rel_tol=1e-3):
            raise SystemExit(f"the results of {name} differ")
        turns = [(ours.time(0.5), theirs.time(0.5)) for _ in range(rounds)]
    ratio = statistics.median(other / own for own, other in turns)
    print(f"| {name} | {show(statistics.median(own for own, _ in turns))} | {ratio:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.serve)
    print("| model | tracekiln | PyTorch |\n|---|---|---|")
    for name in MODELS:
        compare(name, options.rounds)
    made = json.loads(output_of([program("eager"), *map(str, TABLE), "--random"]))
    times = made["peak"] / (4 * math.prod(TABLE))
    print(f"\na random weight of {TABLE} takes {show(made['seconds'])}, and {times:.1f} times its size")


if __name__ == "__main__":
    main()
