"""The GPU workloads in PyTorch, with random weights. `src/bin/gpu/workloads.rs` has the same in tracekiln."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as f

Weights = dict[str, Tensor]


@dataclass
class Workload:
    forward: Callable[..., Tensor]
    inputs: list[Tensor]
    weights: Weights = field(default_factory=dict)
    # A model of timm, whose checkpoint tracekiln reads instead.
    module: Any = None
    # A module that tracekiln imports as a .pt2 file instead.
    exported: Any = None
    # For training: makes a whole step of `forward`, or of its compiled form.
    train: Callable[[Callable[..., Tensor]], Callable[..., object]] | None = None
    # The most that the norm of the error may be, as a share of the result's.
    tolerance: float = 1e-2
    # What makes Inductor its fastest here.
    inductor: dict[str, bool] = field(default_factory=dict)


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16, scale: float = 1) -> Tensor:
    return (scale * torch.randn(shape, device="cuda")).to(dtype)


def formula(forward: Callable[..., Tensor], *shapes: tuple[int, ...]) -> Callable[[], Workload]:
    return lambda: Workload(forward, [normal(*shape) for shape in shapes])


def linear_gelu(rows: int, dtype: torch.dtype) -> Workload:
    inputs = [
        normal(rows, 768, dtype=dtype),
        normal(3072, 768, dtype=dtype, scale=768**-0.5),
        normal(3072, dtype=dtype),
    ]
    tolerance = 1e-5 if dtype == torch.float32 else 1e-2
    return Workload(lambda x, w, b: f.gelu(f.linear(x, w, b)), inputs, tolerance=tolerance)


def encoder(batch: int, length: int, width: int, layers: int, dtype: torch.dtype = torch.bfloat16) -> Workload:
    """BERT with twelve heads, a mask for padding, and one product for queries, keys and values."""
    new, heads = partial(normal, dtype=dtype), 12
    w = {"words": new(30522, width), "places": new(512, width), "heads": torch.tensor(heads)}
    w |= {"gain": 1 + new(width, scale=0.1), "shift": new(width, scale=0.1)}
    for n in range(layers):
        for name, outputs, inputs in [("qkv", 3, 1), ("out", 1, 1), ("up", 4, 1), ("down", 1, 4)]:
            w[f"{n}.{name}"] = new(outputs * width, inputs * width, scale=0.02)
            w[f"{n}.{name}.bias"] = new(outputs * width, scale=0.02)
        for name in ["norm1", "norm2"]:
            w[f"{n}.{name}"], w[f"{n}.{name}.bias"] = 1 + new(width, scale=0.1), new(width, scale=0.1)

    def linear(x: Tensor, name: str) -> Tensor:
        return f.linear(x, w[name], w[f"{name}.bias"])

    def norm(x: Tensor, name: str) -> Tensor:
        return f.layer_norm(x, [width], w[name], w[f"{name}.bias"])

    def forward(ids: Tensor, mask: Tensor) -> Tensor:
        x = f.layer_norm(w["words"][ids] + w["places"][:length], [width], w["gain"], w["shift"])
        padding = 1e4 * (mask.to(dtype) - 1).view(batch, 1, 1, length)
        for n in range(layers):
            q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in linear(x, f"{n}.qkv").chunk(3, -1))
            mixed = f.scaled_dot_product_attention(q, k, v, padding).transpose(1, 2).flatten(2)
            x = norm(x + linear(mixed, f"{n}.out"), f"{n}.norm1")
            x = norm(x + linear(f.gelu(linear(x, f"{n}.up")), f"{n}.down"), f"{n}.norm2")
        return x

    ids = torch.randint(30522, (batch, length), device="cuda")
    return Workload(forward, [ids, torch.ones_like(ids)], w, tolerance=1e-5 if dtype == torch.float32 else 3e-2)


def decoder(width: int, layers: int, heads: int, shared: int, hidden: int, vocabulary: int) -> Workload:
    """One token of a Llama with tied embeddings, at position 128 of a cache for 256."""
    size, capacity, new = width // heads, 256, partial(normal, scale=0.02)
    w = {"words": new(vocabulary, width), "turns": normal(capacity, 2, size // 2, dtype=torch.float32)}
    shapes = {"qkv": ((heads + 2 * shared) * size, width), "out": (width, width), "norm1": (width,), "norm2": (width,)}
    shapes |= {"up": (2 * hidden, width), "down": (width, hidden)}
    for n in range(layers):
        w |= {f"{n}.{name}": new(*shape) for name, shape in shapes.items()}
        w |= {f"{n}.{name}": normal(shared, capacity, size) for name in ["keys", "values"]}

    def forward(token: Tensor, at: Tensor) -> Tensor:
        x, (cos, sin) = w["words"][token], w["turns"][at].unbind(1)
        is_hidden = torch.arange(capacity, device="cuda") > at

        def rotate(y: Tensor) -> Tensor:
            a, b = y.float().chunk(2, -1)
            return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(y.dtype)

        for n in range(layers):
            keys, values = w[f"{n}.keys"], w[f"{n}.values"]
            projected = f.linear(f.rms_norm(x, [width], w[f"{n}.norm1"], 1e-6), w[f"{n}.qkv"])
            q, k, v = projected.view(-1, 1, size).split([heads, shared, shared])
            keys[:, at], values[:, at] = rotate(k), v
            scores = (rotate(q).view(shared, -1, size) @ keys.mT * size**-0.5).masked_fill(is_hidden, -torch.inf)
            x = x + f.linear((scores.softmax(-1) @ values).view(1, width), w[f"{n}.out"])
            gate, up = f.linear(f.rms_norm(x, [width], w[f"{n}.norm2"], 1e-6), w[f"{n}.up"]).chunk(2, -1)
            x = x + f.linear(f.silu(gate) * up, w[f"{n}.down"])
        return f.linear(f.rms_norm(x, [width], None, 1e-6), w["words"])

    inputs = [torch.tensor([number], device="cuda") for number in (5, 128)]
    return Workload(forward, inputs, w, tolerance=3e-2, inductor={"coordinate_descent_tuning": True})


def resnet50(batch: int) -> Workload:
    """The images have their channels last."""
    import timm

    model = timm.create_model("resnet50", zero_init_last=False).eval()
    model = model.to("cuda", torch.bfloat16, memory_format=torch.channels_last)
    images = [normal(batch, 224, 224, 3)]
    return Workload(
        lambda x: model(x.movedim(-1, 1)), images, module=model, tolerance=3e-2, inductor={"freezing": True}
    )


def gpt2(vocabulary: int) -> Workload:
    """A step of AdamW on 8 texts of 1,024 tokens. The parameters are `f32`, and the model computes in `bf16`."""
    width, layers, new = 768, 12, partial(normal, dtype=torch.float32, scale=0.02)
    masters = {"words": new(vocabulary, width), "places": new(1024, width), "gain": 1 + new(width), "shift": new(width)}
    for n in range(layers):
        for name, outputs, inputs in [("qkv", 3, 1), ("out", 1, 1), ("up", 4, 1), ("down", 1, 4)]:
            masters |= {f"{n}.{name}": new(outputs * width, inputs * width), f"{n}.{name}.bias": new(outputs * width)}
        for name in ["norm1", "norm2"]:
            masters |= {f"{n}.{name}": 1 + new(width), f"{n}.{name}.bias": new(width)}

    def forward(text: Tensor) -> Tensor:
        w = {name: master.to(torch.bfloat16) for name, master in masters.items()}

        def linear(x: Tensor, name: str) -> Tensor:
            return f.linear(x, w[name], w[f"{name}.bias"])

        def norm(x: Tensor, name: str) -> Tensor:
            return f.layer_norm(x, [width], w[name], w[f"{name}.bias"])

        x = f.embedding(text[:, :-1], w["words"]) + w["places"]
        for n in range(layers):
            parts = linear(norm(x, f"{n}.norm1"), f"{n}.qkv").chunk(3, -1)
            q, k, v = (part.unflatten(-1, (-1, 64)).transpose(1, 2) for part in parts)
            mixed = f.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + linear(mixed.transpose(1, 2).flatten(2), f"{n}.out")
            x = x + linear(f.gelu(linear(norm(x, f"{n}.norm2"), f"{n}.up")), f"{n}.down")
        logits = f.linear(f.layer_norm(x, [width], w["gain"], w["shift"]), w["words"])
        return f.cross_entropy(logits.flatten(0, 1).float(), text[:, 1:].flatten())

    def train(loss: Callable[..., Tensor]) -> Callable[..., object]:
        parameters = [master.requires_grad_() for master in masters.values()]
        optimizer = torch.optim.AdamW(parameters, 1e-4, fused=True, capturable=True)

        def step(text: Tensor) -> None:
            with torch.enable_grad():
                loss(text).backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    return Workload(forward, [torch.randint(vocabulary, (8, 1025), device="cuda")], masters, train=train)


def vit(batch: int) -> Workload:
    import timm

    model = timm.create_model("vit_base_patch16_224").eval().to("cuda", torch.bfloat16)
    return Workload(model, [normal(batch, 3, 224, 224)], exported=model, tolerance=5e-2)


def whisper_encoder(batch: int) -> Workload:
    """That of Whisper's base model, in `f16`."""
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    class States(WhisperEncoder):
        def forward(self, features: Tensor) -> Tensor:
            return super().forward(features).last_hidden_state

    config = WhisperConfig(d_model=512, encoder_layers=6, encoder_attention_heads=8, encoder_ffn_dim=2048)
    config._attn_implementation = "sdpa"  # noqa: SLF001
    model = States(config).eval().to("cuda", torch.float16)
    return Workload(model, [normal(batch, 80, 3000, dtype=torch.float16)], exported=model)


WIDE, ROW = (16384, 4096), (4096,)
WORKLOADS: dict[str, Callable[[], Workload]] = {
    "copy": formula(lambda x: x.flip(0), (16384, 16384)),
    "swiglu": formula(lambda a, b: f.silu(a) * b, WIDE, WIDE),
    "bias-gelu": formula(lambda x, b: f.gelu(x + b), WIDE, ROW),
    "softmax": formula(lambda x, mask: (x * 0.125 + mask).softmax(-1), (64, 1024, 1024), (1024, 1024)),
    "add-layernorm": formula(lambda x, r, w, b: f.layer_norm(x + r, ROW, w, b), WIDE, WIDE, ROW, ROW),
    "matmul": formula(f.linear, (4096, 4096), (4096, 4096)),
    "linear-gelu": partial(linear_gelu, 16384, torch.bfloat16),
    "linear-gelu-f32": partial(linear_gelu, 4096, torch.float32),
    "attention": formula(f.scaled_dot_product_attention, *3 * [(32, 12, 512, 64)]),
    "attention-causal": formula(partial(f.scaled_dot_product_attention, is_causal=True), *3 * [(4, 16, 4096, 128)]),
    "minilm-1x128": partial(encoder, 1, 128, 384, 6),
    "minilm-1x128-f32": partial(encoder, 1, 128, 384, 6, torch.float32),
    "minilm-256x128": partial(encoder, 256, 128, 384, 6),
    "bert-32x512": partial(encoder, 32, 512, 768, 12),
    "resnet50-1": partial(resnet50, 1),
    "resnet50-64": partial(resnet50, 64),
    "smollm2-135m": partial(decoder, 576, 30, 9, 3, 1536, 49152),
    "llama-1b": partial(decoder, 2048, 16, 32, 8, 8192, 128256),
    "gpt2-training": partial(gpt2, 50304),
    # Other shapes and types, and imported models.
    "matmul-odd": formula(f.linear, (3001, 1003), (5003, 1003)),
    "attention-causal-odd": formula(partial(f.scaled_dot_product_attention, is_causal=True), *3 * [(3, 20, 1111, 96)]),
    "bert-7x333-f16": partial(encoder, 7, 333, 768, 12, torch.float16),
    "vit-b16-32": partial(vit, 32),
    "whisper-base-8": partial(whisper_encoder, 8),
    "gpt2-training-odd": partial(gpt2, 50257),
}
