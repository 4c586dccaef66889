"""Checks the example models on a GPU against PyTorch there. Only MiniLM needs real weights."""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import timm
import torch
from gpu import ask, save, save_resnet50
from run import HERE, build
from transformers import AutoModel, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

sys.path.append(str(HERE.parents[1] / "examples" / "models" / "tests" / "reference"))
from transformer import Transformer, stepper

WORDS = "a compiler can fuse loops and so save memory traffic while the dough rests until nine".split()


def report(what: str, error: float | None, tolerance: float) -> bool:
    is_right = error is not None and error <= tolerance
    print(f"{what}: off by {error}, where {tolerance} is allowed{'' if is_right else ': WRONG'}", flush=True)
    return is_right


def embed(address: str, texts: list[str]) -> torch.Tensor:
    body, headers = json.dumps({"texts": texts}).encode(), {"content-type": "application/json"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(f"http://{address}/embed", body, headers)) as reply:
        return torch.tensor(json.load(reply)["embeddings"])


def serve(program: str, artifact: Path) -> tuple[subprocess.Popen[bytes], str]:
    """Starts the service on the GPU, and returns it with its address once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    tokenizer, started = artifact.with_name("tokenizer.json"), time.perf_counter()
    service = subprocess.Popen([program, artifact, "--tokenizer", tokenizer, "--device", "cuda", "--listen", address])
    while service.poll() is None:
        try:
            embed(address, ["ready"])
        except OSError:
            time.sleep(0.01)
        else:
            print(f"the service answered {time.perf_counter() - started:.2f} s after its start")
            return service, address
    raise SystemExit("the service ended")


def minilm(options: argparse.Namespace, folder: Path) -> bool:
    """The artifacts are built with the GPU hidden, and the service has no compiler."""
    for name in ["config.json", "model.safetensors", "tokenizer.json"]:
        (folder / name).symlink_to(options.minilm.resolve() / name)
    assert not ask(options.worker, "encoder", folder, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})["had_gpu"]
    model = AutoModel.from_pretrained(folder).float().cuda().eval()
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), pad_token="[PAD]")
    outcomes = []
    # The second start of an artifact finds its kernels in the driver's cache.
    for dtype, tolerance in [("f32", 1e-4), ("f16", 5e-3), ("f16", 5e-3)]:
        (service, address), errors = serve(options.service, folder / f"{dtype}.kiln"), []
        try:
            for batch, words in [(1, 1), (1, 126), (3, 14), (7, 75), (32, 40), (64, 250), (2, 500)]:
                texts = [" ".join((40 * WORDS)[row : row + max(1, words - 3 * row)]) for row in range(batch)]
                tokens = tokenizer(texts, padding=True, return_tensors="pt").to("cuda")
                mask = tokens["attention_mask"].unsqueeze(-1)
                with torch.no_grad():
                    expected = ((model(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1)).cpu()
                got, expected = (torch.nn.functional.normalize(own) for own in (embed(address, texts), expected))
                errors.append((got - expected).norm(dim=1).max())
        finally:
            service.terminate()
            service.wait()
        outcomes.append(report(f"MiniLM's embeddings in {dtype}", float(torch.stack(errors).max()), tolerance))
    return all(outcomes)


def llama(options: argparse.Namespace, folder: Path) -> bool:
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    # Larger weights than usual keep a random model from repeating one token.
    config = LlamaConfig(num_hidden_layers=8, vocab_size=8192, initializer_range=0.06, **sizes)
    model, tokens = LlamaForCausalLM(config).cuda().eval(), torch.randint(8192, (21,)).tolist()
    model.save_pretrained(folder)
    (folder / "prompt.json").write_text(json.dumps(tokens))
    ours = ask(options.worker, "llama", folder)["tokens"]
    with torch.no_grad():
        for _ in ours:
            tokens.append(int(model(torch.tensor([tokens], device="cuda")).logits[0, -1].argmax()))
    differing = sum(a != b for a, b in zip(ours, tokens[-len(ours) :], strict=True))
    return report(f"a Llama's {len(ours)} greedy tokens, {len(set(ours))} of them distinct", differing, 0)


def resnet(options: argparse.Namespace, folder: Path) -> bool:
    model = timm.create_model("resnet50", zero_init_last=False).cuda().eval()
    images = torch.randn(3, 3, 224, 224, device="cuda")
    save_resnet50(model, folder)
    save({"images": images, "expected": model(images).detach()}, folder / "data.safetensors")
    return report("ResNet-50's logits", ask(options.worker, "resnet", folder)["error"], 1e-4)


def training(options: argparse.Namespace, folder: Path) -> bool:
    model = Transformer(context=128, width=128, heads=4, layers=4).cuda()
    # Each byte is a little more than the one before it, which gives the model something to learn.
    texts = torch.randint(4, (50, 16, 129), device="cuda").cumsum(-1) % 256
    save(model.state_dict() | {"texts": texts}, folder / "data.safetensors")
    ours, step = torch.tensor(ask(options.worker, "train", folder)["losses"]), stepper(model, 1e-3)
    theirs = torch.stack([step(text) for text in texts]).cpu()
    what = f"the losses of {len(ours)} training steps, from {ours[0]:.2f} to {ours[-1]:.2f}"
    return report(what, float((ours - theirs).abs().max()), 1e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("minilm", type=Path, help="a folder with all-MiniLM-L6-v2's config, weights and tokenizer")
    parser.add_argument("--worker", help="the program `gpu` of this package, on a machine with no cargo")
    parser.add_argument("--service", help="the program of examples/service, likewise")
    options = parser.parse_args()
    options.worker = options.worker or build("--bin", "gpu")
    options.service = options.service or build("--manifest-path", "../../examples/service/Cargo.toml")
    # cuDNN would otherwise round the operands of a convolution to TF32.
    torch.backends.cudnn.allow_tf32 = False
    outcomes = []
    for check in [llama, resnet, training, minilm]:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as scratch:
            outcomes.append(check(options, Path(scratch)))
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
