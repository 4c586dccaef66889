"""The workloads, in PyTorch. `src/main.rs` has the same ones in tracekiln."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, randn
from torch.nn import functional

MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "bert": "google-bert/bert-base-uncased",
    "vit": "google/vit-base-patch16-224",
    "dinov2": "facebook/dinov2-small",
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "decode": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
# The export that users download, and that the runtimes' fusions were written for.
MINILM_ONNX = ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


class Formula(torch.nn.Module):
    """A function of the inputs and then the weights."""

    def __init__(self, function: Callable[..., Tensor], weights: list[Tensor]) -> None:
        super().__init__()
        self.function = function
        self.weights = torch.nn.ParameterList(weights)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs, *self.weights)


class Encoder(torch.nn.Module):
    def __init__(self, model: str) -> None:
        from transformers import AutoModel

        super().__init__()
        self.bert = AutoModel.from_pretrained(model, add_pooling_layer=False, attn_implementation="sdpa")

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        hidden: Tensor = self.bert(input_ids=ids, attention_mask=mask).last_hidden_state
        return hidden


class Classifier(torch.nn.Module):
    def __init__(self, model: str) -> None:
        from transformers import AutoModelForImageClassification

        super().__init__()
        self.model = AutoModelForImageClassification.from_pretrained(model, attn_implementation="sdpa")

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.model(images).logits
        return logits


class ImageEncoder(torch.nn.Module):
    def __init__(self, model: str) -> None:
        from transformers import AutoModel

        super().__init__()
        self.model = AutoModel.from_pretrained(model, attn_implementation="sdpa")

    def forward(self, images: Tensor) -> Tensor:
        hidden: Tensor = self.model(images).last_hidden_state
        return hidden


@dataclass
class Workload:
    module: torch.nn.Module
    inputs: tuple[Tensor, ...]


def build(name: str) -> Workload:
    """The same tensors in every process."""
    torch.manual_seed(0)
    family, _, sizes = name.partition("-")
    if family in ("minilm", "bert"):
        shape = [int(size) for size in sizes.split("x")]
        inputs = (torch.randint(1000, 20000, shape), torch.ones(shape, dtype=torch.long))
        return Workload(Encoder(MODELS[family]).eval(), inputs)
    if family in ("vit", "dinov2"):
        kind = Classifier if family == "vit" else ImageEncoder
        return Workload(kind(MODELS[family]).eval(), (randn(1, 3, 224, 224),))
    if family.startswith("resnet"):
        import timm

        return Workload(timm.create_model(f"{name}.a1_in1k", pretrained=True).eval(), (randn(1, 3, 224, 224),))

    def formula(function: Callable[..., Tensor], shapes: list[list[int]], *weights: Tensor) -> Workload:
        return Workload(Formula(function, list(weights)).eval(), tuple(randn(shape) for shape in shapes))

    is_odd = name.endswith("-odd")
    rows, width, heads, length, head_width = (333, 517, 7, 197, 40) if is_odd else (512, 768, 12, 256, 64)
    match name.removesuffix("-odd"):
        case "add-3x4":
            return formula(torch.add, [[3, 4]] * 2)
        case "swiglu":
            return formula(lambda gate, up: functional.silu(gate) * up, [[rows, 2 * width]] * 2)
        case "bias-gelu":
            return formula(lambda x, bias: functional.gelu(x + bias), [[rows, 2 * width]], randn(2 * width))
        case "softmax":
            return formula(lambda x, mask: (x * 0.125 + mask).softmax(-1), [[heads, length, length], [length, length]])
        case "add-layernorm":
            return formula(
                lambda x, y, *affine: functional.layer_norm(x + y, [width], *affine),
                [[rows, width]] * 2,
                randn(width),
                randn(width),
            )
        case "linear-gelu":
            return formula(
                lambda *operands: functional.gelu(functional.linear(*operands)),
                [[rows, width]],
                randn(4 * width, width) / 28,
                randn(4 * width),
            )
        case "attention":
            return formula(functional.scaled_dot_product_attention, [[1, heads, rows, head_width]] * 3)
    raise SystemExit(f"there is no workload {name!r}")


def in_jax(name: str) -> Callable[..., Any]:
    """The same formulas, of the inputs and then the weights."""
    from jax import Array, lax, nn

    def layer_norm(x: Array, weight: Array, bias: Array) -> Array:
        return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * weight + bias

    formulas: dict[str, Callable[..., Any]] = {
        "add-3x4": lambda x, y: x + y,
        "swiglu": lambda gate, up: nn.silu(gate) * up,
        "bias-gelu": lambda x, bias: nn.gelu(x + bias, approximate=False),
        "softmax": lambda x, mask: nn.softmax(x * 0.125 + mask),
        "add-layernorm": lambda x, y, *affine: layer_norm(x + y, *affine),
        "linear-gelu": lambda x, weight, bias: nn.gelu(x @ weight.T + bias, approximate=False),
        "attention": lambda q, k, v: nn.softmax(q @ k.swapaxes(-1, -2) * q.shape[-1] ** -0.5) @ v,
    }
    return formulas[name.removesuffix("-odd")]
