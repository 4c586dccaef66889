"""Writes what PyTorch gives for the inputs that the tests use, beside this script.

usage: python make.py [PART ..]    (needs torch, transformers, sentence-transformers, timm, pillow and safetensors)
"""

import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import save_file
from sentence_transformers import SentenceTransformer
from transformer import Transformer, stepper
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer, SwinForImageClassification
from transformers.models.swin.modeling_swin import SwinLayer

HERE = Path(__file__).parent
# The lengths of the sentences in each batch. The rest of each row is padding.
BATCHES = [[1], [16], [5, 17, 9], [77, 3], [128, 64, 1, 100, 128, 33, 7, 90], [512, 300]]
# A large result is kept as a sample of about this many elements.
SAMPLE = 3000
DECODERS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
PROMPTS = [
    "The",
    "Once upon a time, in a village by the sea,",
    'def fibonacci(n):\n    """Returns the nth number."""\n',
]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
# Widths and heights. At 224 Swin's last stage is one window, below 193 it is less, and from 225 on it is shifted.
IMAGE_SIZES = [(64, 64), (65, 97), (131, 77), (193, 200), (224, 224), (225, 225), (511, 64), (300, 421), (512, 512)]
# Of an image's 1,000 logits, one in so many is kept.
LOGIT_STEP = 5


def minilm() -> None:
    model = AutoModel.from_pretrained(MINILM).eval()
    tensors = {}
    for number, lengths in enumerate(BATCHES):
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
        ids = torch.randint(1000, 30000, mask.shape) * mask
        hidden = model(input_ids=ids, attention_mask=mask).last_hidden_state.flatten()
        positions = torch.randperm(len(hidden))[:SAMPLE]
        tensors[f"{number}.ids"] = ids.int()
        tensors[f"{number}.positions"] = positions.int()
        tensors[f"{number}.hidden"] = hidden[positions]
    save_file(tensors, HERE / "minilm.safetensors")


def greedy() -> None:
    cases = []
    for name in DECODERS:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
        for prompt in PROMPTS:
            ids = AutoTokenizer.from_pretrained(name).encode(prompt, add_special_tokens=False)
            for _ in range(32):
                ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
            cases.append(json.dumps({"model": name, "prompt": prompt, "tokens": ids[-32:]}))
    (HERE / "greedy.json").write_text("[\n" + ",\n".join(cases) + "\n]\n")


def picture(width: int, height: int) -> torch.Tensor:
    """As `picture` in classify.rs draws it."""
    y, x = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    ring = ((x - width // 2) ** 2 + (y - height // 2) ** 2).double().sqrt().long()
    return (torch.stack([ring * 9, ring * 5 + x // 2, x + 2 * y], -1) % 510 - 255).abs().byte()


def resnets() -> None:
    tensors = {}
    for name in ["resnet50", "resnet18"]:
        model = timm.create_model(f"{name}.a1_in1k", pretrained=True).eval()
        for width, height in [(224, 224), (131, 77)]:
            image = (picture(width, height) / 64 - 2).movedim(-1, 0)
            tensors[f"{name}.{width}"] = model(torch.stack([image, image.flip(1)]))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    tensors["file"] = model(transform(Image.fromarray(picture(400, 300).numpy()))[None])[0].softmax(0)
    save_file(tensors, HERE / "resnet.safetensors")


def inputs_of(name: str) -> dict[str, Any]:
    """The inputs in a JSON file that the tests read too."""
    return dict(json.loads((HERE / f"{name}.json").read_text()))


def folder_of(model: str, names: list[str], changes: dict[str, Any], scratch: str) -> str:
    """A copy of a model's files, with some replaced by a text or by JSON, or removed."""
    for name in {*names, *changes}:
        path = Path(scratch, name)
        path.parent.mkdir(exist_ok=True)
        if name not in changes:
            shutil.copy(hf_hub_download(model, name), path)
        elif changes[name] is not None:
            path.write_text(changes[name] if isinstance(changes[name], str) else json.dumps(changes[name]))
    return scratch


def embeddings() -> None:
    given, tensors = inputs_of("embeddings"), {}
    sentences = [text * count for text, count in given["sentences"]]
    for name, changes in given["changes"].items():
        with tempfile.TemporaryDirectory() as scratch:
            model = SentenceTransformer(folder_of(MINILM, given["files"], changes, scratch))
            tensors[name] = model.encode(sentences, convert_to_tensor=True)
    save_file(tensors, HERE / "embeddings.safetensors")


def prompts() -> None:
    given, tensors = inputs_of("prompts"), {}
    for name, changes in given["changes"].items():
        with tempfile.TemporaryDirectory() as scratch:
            tokenizer = AutoTokenizer.from_pretrained(folder_of(DECODERS[1], given["files"], changes, scratch))
            chat = [{"role": "user", "content": given["message"]}]
            ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
            tensors[name] = torch.tensor(ids).int()
    save_file(tensors, HERE / "prompts.safetensors")


def decoders() -> None:
    """Tiny models with random weights, under each change to their configuration."""
    torch.manual_seed(0)
    tensors: dict[str, torch.Tensor] = {}
    for kind, given in inputs_of("decoders").items():
        for name, change in given["changes"].items():
            with tempfile.TemporaryDirectory() as scratch:
                Path(scratch, "config.json").write_text(json.dumps(given["config"] | change))
                model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(scratch)).eval()
            for own, weight in model.named_parameters():
                weight.copy_(tensors.setdefault(f"{kind}/{own}", torch.randn(weight.shape) / 2))
            tensors[f"logits/{kind}/{name}"] = model(torch.arange(40)[None] * 7 % 11).logits[0, -1].clone()
    save_file(tensors, HERE / "decoders.safetensors")


def logits_at_each_size(forward: Callable[[torch.Tensor], torch.Tensor]) -> dict[str, torch.Tensor]:
    images = {f"{w}x{h}": (picture(w, h) / 64 - 2).movedim(-1, 0)[None] for w, h in IMAGE_SIZES}
    return {f"logits/{size}": forward(image)[0, ::LOGIT_STEP].clone() for size, image in images.items()}


def swin() -> None:
    model = SwinForImageClassification.from_pretrained("microsoft/swin-tiny-patch4-window7-224").eval()
    shifts = {layer: layer.shift_size for layer in model.modules() if isinstance(layer, SwinLayer)}

    # transformers drops the shift where a side fits in a window, as this does, but for all later calls too. It also
    # shrinks the window to that side, and then fails unless that changed nothing.
    def set_shift(layer: SwinLayer, sides: tuple[int, int]) -> None:
        layer.shift_size = shifts[layer] if min(sides) > layer.window_size else 0

    SwinLayer.set_shift_and_window_size = set_shift
    save_file(logits_at_each_size(lambda image: model(image).logits), HERE / "swin.safetensors")


def noise(seed: int, count: int) -> torch.Tensor:
    """Numbers in -1..1, as `noise` in any_size.rs makes them."""
    prime = 2**31 - 1
    x = (torch.arange(count) * 48271 + seed * 1_000_003 + 1_234_567_891) % prime
    for _ in range(2):
        x = x * x % prime
    return (x.double() / prime * 2 - 1).float()


def efficientnet() -> None:
    """Each weight is `offset + scale * noise`. What is stored is those two numbers, and then its shape."""
    model = timm.create_model("tf_efficientnet_b0").eval()
    weights = {name: weight for name, weight in sorted(model.state_dict().items()) if weight.dim() > 0}
    recipes = {}
    for seed, (name, weight) in enumerate(weights.items()):
        offset = float(weight.dim() == 1 and name.endswith(("weight", "running_var")))
        recipes[name] = torch.tensor([offset, 0.25, *weight.shape])
        weight.copy_(noise(seed, weight.numel()).view(weight.shape) * 0.25 + offset)

    # Each layer is scaled to give a deviation near 1, or the image would fade or swell on its way through. A power of
    # two leaves the weights exact.
    def rescale(layer: torch.nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
        factor = 2 ** -output.std().log2().round()
        layer.weight *= factor
        recipes[f"{layers[layer]}.weight"][1] *= factor
        return layer.forward(*inputs)

    layers = {own: name for name, own in model.named_modules() if isinstance(own, torch.nn.Conv2d | torch.nn.Linear)}
    hooks = [layer.register_forward_hook(rescale) for layer in layers]
    model((picture(224, 224) / 64 - 2).movedim(-1, 0)[None])
    for hook in hooks:
        hook.remove()
    tensors = {f"recipes/{name}": recipe for name, recipe in recipes.items()}
    save_file(tensors | logits_at_each_size(model), HERE / "efficientnet.safetensors")


def training() -> None:
    torch.manual_seed(0)
    model = Transformer(context=12, width=16, heads=2, layers=2)
    tensors = {name: weight.clone() for name, weight in model.state_dict().items()}
    # Each row counts on by its own stride, so that there is something to learn.
    batches = (torch.randint(20, (50, 4, 1)) + torch.randint(1, 3, (50, 4, 1)) * torch.arange(13)) % 20
    step = stepper(model, 1e-2)
    tensors |= {"batches": batches.byte(), "losses": torch.stack([step(batch) for batch in batches])}
    save_file(tensors, HERE / "training.safetensors")


if __name__ == "__main__":
    torch.manual_seed(0)
    for part in [minilm, greedy, resnets, embeddings, prompts, decoders, swin, efficientnet, training]:
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            with torch.set_grad_enabled(part is training):
                part()
