"""Times compiled array code beside PyTorch's eager mode, in turns as `run.py` does, and prints its time over ours.

`everyday` is a few pieces of common code, and `layers` is attention, other layers and gradients. `table` is every row
of the op table, in f32 and in f64, with its sizes multiplied until an operand or a result has about 2^20 elements. A
result that PyTorch gives as a view is made contiguous, as ours is. Each result's sum of magnitudes is checked against
PyTorch's.
"""

import argparse
import json
import math
import re
import statistics
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from run import HERE, Worker, program, show


def serve_pytorch(file: str) -> None:
    sys.path.insert(0, str(HERE.parents[1] / "tests" / "ops"))
    import torch
    from expect import REFUSALS, SCOPE
    from safetensors.torch import load_file
    from worker import median_time

    def stencil(u: torch.Tensor) -> torch.Tensor:
        mean = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) * 0.25
        return u.slice_scatter(u[1:-1].slice_scatter(mean, 1, 1, -1), 0, 1, -1)

    def gradient_of_distances(*rows: torch.Tensor) -> object:
        with torch.enable_grad():
            leaves = [own.detach().requires_grad_() for own in rows]
            return torch.autograd.grad(torch.cdist(*leaves).sum(), leaves)

    def gradients(f: Callable[..., torch.Tensor], *operands: torch.Tensor) -> object:
        with torch.enable_grad():
            leaves = [own.detach().requires_grad_() for own in operands]
            return torch.autograd.grad(f(*leaves).square().sum(), leaves)

    def step_of_bilstm(x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> object:
        leaves = [(own / 50).requires_grad_() for way in (0, 1) for own in (a[way], b[way], *c[way])]
        state = [torch.zeros(2, x.shape[1], b.shape[2])] * 2
        with torch.enable_grad():
            loss = torch.lstm(x, state, leaves, True, 1, 0.0, True, True, False)[0].square().sum()
            found = torch.autograd.grad(loss, leaves)
        return [leaf - gradient * 0.01 for leaf, gradient in zip(leaves, found, strict=True)]

    def prepare(code: str) -> Callable[[], list[torch.Tensor]]:
        operands = {name: tensor.clone() for name, tensor in load_file(file).items()}
        scope = SCOPE | {f.__name__: f for f in (stencil, gradient_of_distances, gradients, step_of_bilstm)} | operands
        call = eval(f"lambda: ({code})", scope)
        is_one = isinstance(call(), torch.Tensor)
        return lambda: [y.contiguous() for y in ([call()] if is_one else call())]

    torch.set_grad_enabled(False)
    print("{}", flush=True)
    run: Callable[[], list[torch.Tensor]] = list
    for line in sys.stdin:
        request = json.loads(line)
        if not isinstance(request, str):
            print(median_time(run, request), flush=True)
            continue
        try:
            run = prepare(request)
            kept = run()
            addresses = {y.untyped_storage().data_ptr() for y in kept}
            is_view = addresses == {y.untyped_storage().data_ptr() for y in run()}
            print(
                json.dumps({"sizes": [float(y.double().abs().nansum()) for y in kept], "is_view": is_view}), flush=True
            )
        except REFUSALS:
            print("null", flush=True)


def agree(ours: list[float | None] | None, theirs: list[float]) -> bool:
    """JSON has no infinity, so ours is then null."""
    pairs = zip(ours or [], theirs, strict=False)
    return all(math.isclose(math.inf if a is None else a, b, rel_tol=1e-3, abs_tol=1e-3) for a, b in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=["everyday", "layers", "table", "serve"])
    parser.add_argument("pattern", nargs="?", default="", help="only the cases whose names have this expression")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.02, help="the length of one turn")
    options = parser.parse_args()
    if options.suite == "serve":
        return serve_pytorch(options.pattern)

    rows: list[tuple[float, str]] = []
    left_out: dict[str, list[str]] = {
        "with fixed sizes or no floats": [],
        "refused by PyTorch": [],
        "only views in PyTorch": [],
    }
    print("| case | operands | tracekiln | PyTorch |\n|---|---|---|---|")
    with ExitStack() as stack:
        file = str(Path(stack.enter_context(tempfile.TemporaryDirectory())) / "operands.safetensors")
        ours = Worker([program("arrays"), options.suite, file], stack)
        theirs = Worker([sys.executable, __file__, "serve", file], stack)
        for number, name in enumerate(ours.report["names"]):
            if not re.search(options.pattern, name):
                continue
            case: dict[str, Any] | None = json.loads(ours.ask(f"#{number}"))
            if case and "error" in case:
                rows.append((1e-3, f"| {name} | {case['error']} | | fails |"))
                print(rows[-1][1], flush=True)
                continue
            peer = case and json.loads(theirs.ask(json.dumps(case["code"])))
            if not case or not peer or peer["is_view"]:
                left_out[list(left_out)[bool(case) + bool(peer)]].append(name)
                continue
            turns = [(ours.time(options.seconds), theirs.time(options.seconds)) for _ in range(options.rounds)]
            ratio = statistics.median(other / own for own, other in turns)
            verdict = f"{ratio:.2f}" + ("" if agree(case["sizes"], peer["sizes"]) else ", with another result")
            cells = [" ".join(name.split()), case["sample"], show(statistics.median(own for own, _ in turns)), verdict]
            rows.append((ratio, f"| {' | '.join(cells)} |"))
            print(rows[-1][1], flush=True)
    print(f"\ngeometric mean of {len(rows)}: {statistics.geometric_mean(ratio for ratio, _ in rows):.2f}")
    print(*(f"left out, {reason}: {len(names)}" for reason, names in left_out.items()), sep="\n")
    print("\nthe worst:", *(row for _, row in sorted(rows)[:10]), sep="\n")


if __name__ == "__main__":
    main()
