"""The workloads, in PyTorch. `src/main.rs` has the same ones in tracekiln."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, randn
from torch.nn import functional

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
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
    def __init__(self) -> None:
        from transformers import AutoModel

        super().__init__()
        self.bert = AutoModel.from_pretrained(MINILM, attn_implementation="sdpa")

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        hidden: Tensor = self.bert(input_ids=ids, attention_mask=mask).last_hidden_state
        return hidden


@dataclass
class Workload:
    module: torch.nn.Module
    inputs: tuple[Tensor, ...]


def build(name: str) -> Workload:
    """The same tensors in every process."""
    torch.manual_seed(0)
    if name.startswith("minilm-"):
        shape = [int(size) for size in name.removeprefix("minilm-").split("x")]
        inputs = (torch.randint(1000, 20000, shape), torch.ones(shape, dtype=torch.long))
        return Workload(Encoder().eval(), inputs)

    if name.startswith("resnet"):
        import timm

        return Workload(timm.create_model(f"{name}.a1_in1k", pretrained=True).eval(), (randn(1, 3, 224, 224),))

    def formula(function: Callable[..., Tensor], shapes: list[list[int]], *weights: Tensor) -> Workload:
        return Workload(Formula(function, list(weights)).eval(), tuple(randn(shape) for shape in shapes))

    match name:
        case "add-3x4":
            return formula(torch.add, [[3, 4]] * 2)
        case "swiglu":
            return formula(lambda gate, up: functional.silu(gate) * up, [[512, 1536]] * 2)
        case "bias-gelu":
            return formula(lambda x, bias: functional.gelu(x + bias), [[512, 1536]], randn(1536))
        case "softmax":
            return formula(lambda x, mask: (x * 0.125 + mask).softmax(-1), [[12, 256, 256], [256, 256]])
        case "add-layernorm":
            return formula(
                lambda x, y, *affine: functional.layer_norm(x + y, [768], *affine),
                [[512, 768]] * 2,
                randn(768),
                randn(768),
            )
        case "linear-gelu":
            return formula(
                lambda *operands: functional.gelu(functional.linear(*operands)),
                [[512, 768]],
                randn(3072, 768) / 28,
                randn(3072),
            )
        case "attention":
            return formula(functional.scaled_dot_product_attention, [[1, 12, 512, 64]] * 3)
    raise SystemExit(f"there is no workload {name!r}")
