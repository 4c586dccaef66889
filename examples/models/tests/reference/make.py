"""Writes what PyTorch gives for the inputs that the tests use, beside this script.

usage: python make.py    (needs torch, transformers, timm, pillow and safetensors)
"""

import json
from pathlib import Path

import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from transformer import Transformer, stepper
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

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


def minilm() -> None:
    model = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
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
    with torch.no_grad():
        minilm()
        greedy()
        resnets()
    training()
